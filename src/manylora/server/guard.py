"""The guard, for a program that hosts the server's app itself, as examples/ray/serve_app.py does."""

from manylora.http.guard import Guard

__all__ = ["Guard"]
