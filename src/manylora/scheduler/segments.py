"""Divides a sequence into the stretches that are computed, or cached, differently."""

from array import array
from typing import NamedTuple

from manylora.protocol import Adapter


class Segment(NamedTuple):
    """A stretch of a sequence that lasts until the next one starts. No span crosses into another.

    Token ids alone do not say what a page holds, so a segment adds the rest to the page hash.
    """

    start: int
    digest: str | None
    """The adapter that computes these tokens, or None for the base model."""
    hash_key: bytes
    """This is hashed into the page where the segment starts, and so into every later page."""


_BASE_MODEL = Segment(start=0, digest=None, hash_key=b"")


def find_segments(
    adapter: Adapter | None, tokens: array, num_prompt_tokens: int, max_length: int
) -> tuple[Segment, ...]:
    """Return a request's segments in order. The first starts at position 0.

    An aLoRA applies from the last occurrence of its invocation in the prompt. The tokens before
    that are the base model's, and share its cached pages.
    """
    if adapter is None:
        return (_BASE_MODEL,)
    start = 0
    if adapter.invocation:
        found = _find_last(tokens[:num_prompt_tokens], adapter.invocation)
        start = max_length if found is None else found
    digest = adapter.ref.digest
    adapted = Segment(start, digest, f"{digest} {start}".encode())
    if start == 0:
        return (adapted,)
    return (_BASE_MODEL, adapted)


def _find_last(tokens: array, wanted: tuple[int, ...]) -> int | None:
    """Return the position at which `wanted` last starts. Searching bytes keeps the loop in C."""
    text = tokens.tobytes()
    pattern = array(tokens.typecode, wanted).tobytes()
    offset = text.rfind(pattern)
    while offset > 0 and offset % tokens.itemsize:  # these bytes straddle tokens
        offset = text.rfind(pattern, 0, offset + len(pattern) - 1)
    if offset < 0:
        return None
    return offset // tokens.itemsize
