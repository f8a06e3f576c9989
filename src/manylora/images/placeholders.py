"""Where images stand in a prompt: their placeholders are expanded, and their tokens are found."""

from collections.abc import Callable, Sequence

import numpy as np

from manylora.errors import RequestError
from manylora.images.processors.base import Expansion, ImageProcessor

Ranges = tuple[tuple[int, int], ...]


def expand_text(text: str, processor: ImageProcessor, expansions: Sequence[Expansion]) -> str:
    """Expansion comes before tokenizing, since its line breaks may merge with their neighbours."""
    pieces = text.split(processor.placeholder)
    if len(pieces) - 1 != len(expansions):
        raise miscounted(processor, len(pieces) - 1, len(expansions))
    if any(processor.image_token in piece for piece in pieces):
        raise typed_placeholder("the prompt", processor.image_token)
    expanded = [pieces[0]]
    for expansion, piece in zip(expansions, pieces[1:], strict=True):
        expanded += [expansion.text, piece]
    return "".join(expanded)


def expand_ids(
    token_ids: list[int],
    placeholder_id: int,
    expansions: Sequence[Expansion],
    encode: Callable[[str], list[int]],
    spell: Callable[[int], str],
) -> list[int]:
    """Expand one placeholder for each image. Line breaks beside one are encoded anew with it."""
    expanded: list[int] = []
    start = 0
    for expansion in expansions:
        position = token_ids.index(placeholder_id, start)
        expanded += token_ids[start:position]
        start = position + 1
        text = expansion.text
        if text.startswith("\n") and expanded and _is_line_breaks(spell(expanded[-1])):
            text = spell(expanded.pop()) + text
        following = token_ids[start : start + 1]
        if text.endswith("\n") and following and _is_line_breaks(spell(following[0])):
            text += spell(following[0])
            start += 1
        expanded += encode(text)
    return expanded + token_ids[start:]


def find_ranges(
    token_ids: Sequence[int], feature_id: int, expansions: Sequence[Expansion], cuts_left: bool
) -> dict[int, list[Ranges]]:
    """For each image that truncation has left, by its number, the ranges of each of its inputs."""
    positions = np.flatnonzero(np.asarray(token_ids) == feature_id).tolist()
    numbers = list(range(len(expansions)))
    expected = sum(expansion.num_features for expansion in expansions)
    while expected > len(positions):
        dropped = numbers.pop(0 if cuts_left else -1)
        expected -= expansions[dropped].num_features
    if expected != len(positions):
        raise RequestError(
            "The prompt is too long, and truncating it would cut through an image. Keep more "
            "tokens, shorten the text, or send fewer or smaller images.",
            "truncate_prompt_tokens",
        )
    found: dict[int, list[Ranges]] = {}
    used = 0
    for number in numbers:
        found[number] = []
        for runs in expansions[number].runs:
            ranges = []
            for length in runs:
                start = positions[used]
                used += length
                if positions[used - 1] != start + length - 1:
                    raise RequestError(
                        f"The tokens of image {number} are not laid out as its processor lays them "
                        "out. Give one placeholder for each image, or the ids from /tokenize.",
                        "prompt",
                    )
                ranges.append((start, start + length))
            found[number].append(tuple(ranges))
    return found


def miscounted(processor: ImageProcessor, placeholders: int, images: int) -> RequestError:
    return RequestError(
        f"The prompt has the placeholder {processor.placeholder} {placeholders} times, for "
        f"{images} images. It must have {processor.marker} once for each, and nowhere else.",
        "prompt",
    )


def typed_placeholder(place: str, token: str) -> RequestError:
    return RequestError(
        f"The text of {place} holds {token}, which is the placeholder of an image. Remove it.",
        "messages",
    )


def _is_line_breaks(text: str) -> bool:
    return set(text) == {"\n"}
