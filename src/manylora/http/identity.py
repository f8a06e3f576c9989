"""The response header that says what produced an answer: `none`, or `NAME@DIGEST`."""

from urllib.parse import quote, unquote

ADAPTER_HEADER = "x-manylora-adapter"
SESSION_HEADER = "x-session-id"
"""Requests with one value stay on one target of an alias."""


def format_identity(name: str | None, digest: str | None) -> str:
    """The name is percent-encoded, so the result is ASCII and has one `@`."""
    return "none" if name is None else f"{quote(name, safe='/:')}@{digest}"


def parse_identity(value: str) -> tuple[str, str] | None:
    """The adapter's name and digest, or None for the base model."""
    name, separator, digest = value.rpartition("@")
    return (unquote(name), digest) if separator else None
