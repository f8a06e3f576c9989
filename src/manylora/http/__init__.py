"""What the server and the router share: the listener, the guard, admission, errors and uploads."""
