"""The HTTP server: its routes, its metrics, and its life from start to drain."""
