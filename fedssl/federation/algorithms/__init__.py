"""The algorithms, which decide what clients and server exchange and how it is combined."""
