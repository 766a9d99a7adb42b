"""The steps that an update goes through between a client and the server, such as clipping."""
