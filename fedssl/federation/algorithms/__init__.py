"""What clients and server exchange, and how it is combined: one algorithm a file."""
