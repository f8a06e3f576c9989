"""The server's routes, and what they share in reading a request and writing its answer."""
