"""The guard, for a program that hosts the server's app itself, as the Ray example does."""

from manylora.http.guard import Guard

__all__ = ["Guard"]
