"""The HTTP settings, for a program that hosts the server's app itself."""

from manylora.http.settings import HttpSettings

__all__ = ["HttpSettings"]
