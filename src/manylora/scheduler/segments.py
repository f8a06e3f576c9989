"""Divides a sequence into the stretches that are computed, or cached, differently."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from manylora.protocol import Adapter, PromptImage
from manylora.scheduler.plan import ImageRules


class Segment(NamedTuple):
    """A stretch of a sequence that lasts until the next one starts.

    Token ids alone do not say what a page holds, so a segment adds the rest to the page hash.
    """

    start: int
    digest: str | None
    """The adapter that computes these tokens, or None for the base model."""
    hash_key: bytes
    """This is hashed into the page where the segment starts, and so into every later page."""
    image: PromptImage | None = None
    """The image with which the segment begins."""
    unbroken_until: int = 0
    """No span may end between the start and this position."""
    cost: float = 0.0
    """The time that starting it takes beyond its tokens' own, in tokens of a prompt."""
    rotary_shift: int = 0
    """What its image adds to the rotary position of every token after that image."""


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


def with_images(
    segments: tuple[Segment, ...], images: Sequence[PromptImage], rules: ImageRules
) -> tuple[Segment, ...]:
    """Return the segments with one more for each image.

    All images of one size have the same token ids, so it is this that keeps their pages apart.
    """
    if not images:
        return segments
    added = []
    for image in images:
        around = next(segment for segment in reversed(segments) if segment.start <= image.start)
        added.append(
            Segment(
                start=image.start,
                digest=around.digest,
                hash_key=image.identity + repr(image.ranges).encode(),
                image=image,
                unbroken_until=image.stop if rules.two_way else 0,
                cost=rules.cost(image),
                rotary_shift=rules.rotary_shift(image),
            )
        )
    return tuple(sorted([*segments, *added], key=lambda segment: segment.start))


def cut_span(segments: Sequence[Segment], start: int, stop: int) -> int:
    """Return where a span from `start` may end, as near to `stop` as its segments allow.

    It ends before a stretch that must stay unbroken, unless it starts there and so takes it all.
    """
    for segment in segments:
        if segment.start < stop < segment.unbroken_until:
            return segment.start if segment.start > start else segment.unbroken_until
    return stop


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
