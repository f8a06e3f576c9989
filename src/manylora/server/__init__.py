"""The HTTP front end. `errors`, `guard`, `identity`, `listener` and `settings` also serve the router."""
