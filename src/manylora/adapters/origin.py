"""Whether an adapter was trained on a rescaled base or on its original, by the name in its config.

Tenants read these messages, so they name neither model. The log does, at start-up.
"""

import json
import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from manylora.adapters.config.quantization import format_hint, is_same_format, name_words
from manylora.adapters.diagnostics import Diagnostics
from manylora.config.engine import Rescaling, Scales
from manylora.errors import ErrorText, Place
from manylora.weights.sites import Base

_RESCALING_WORDS = frozenset({"awq", "smoothquant"})
_CACHED_REPOSITORY = re.compile(r"models--([^/]+)/snapshots/([^/]*)")


class _Match(IntEnum):
    """How surely two names are one model's."""

    NONE = 0
    LAST_PART = 1
    SAME_MODEL = 2
    """They differ in the revision, or one is a relative path in which the other ends."""
    IDENTICAL = 3


def scales_to_fold(
    config: Mapping[str, Any], base: Base, diagnostics: Diagnostics
) -> Scales | None:
    """The base's scales, if the adapter was trained without them. Its name is never opened."""
    rescaling = base.rescaling
    if rescaling is None:
        return None
    origin = config.get("base_model_name_or_path")
    subject = ErrorText("base_model_name_or_path = ", Place(f"{json.dumps(origin):.200}"))
    name = origin if isinstance(origin, str) else ""
    sounds_rescaled = _sounds_rescaled(name, base.quantization)
    to_original = _match(name, rescaling.original or "")
    to_base = max(_match(name, own) for own in rescaling.names)
    if to_base == _Match.LAST_PART and not to_original:
        # A quantized copy is often kept in a folder with its original's name.
        is_distinctive = sounds_rescaled or _is_copy_of_base(name, rescaling)
        if not is_distinctive:
            to_base = _Match.NONE

    if to_base > to_original:
        return None
    if to_base and to_base == to_original:
        diagnostics.refuse(
            subject,
            "this fits both the rescaled base and its original. Set it to the full name of the "
            "one that the adapter was trained on.",
        )
        return None
    if sounds_rescaled and not to_original:
        diagnostics.warn(
            subject,
            "taken to be this rescaled base. If it is another checkpoint, its output will differ.",
        )
        return None
    if rescaling.scales:
        if not to_original:
            diagnostics.warn(
                subject,
                "taken to be the base's original, so the base's scales are folded in. If the "
                "adapter was trained on the rescaled base itself, set the field to that one's "
                "name.",
            )
        return rescaling.scales
    if name or rescaling.original:
        diagnostics.refuse(
            subject,
            f"{rescaling.problem} An adapter from the original would see other inputs than in "
            "training. Start with --original-model and the 16-bit model, so that the scales are "
            "folded in, or with --ignore-rescaling to serve adapters as they are.",
        )
    else:
        diagnostics.warn(
            subject,
            f"{rescaling.problem} Unless the adapter was trained on this base, its output will "
            "differ.",
        )
    return None


def _sounds_rescaled(name: str, served_format: str) -> bool:
    words = name_words(_last_part(name))
    if not _RESCALING_WORDS.isdisjoint(words):
        return True
    hint = format_hint(words)
    if hint is None or hint == "gptq":  # GPTQ keeps the original's channels
        return False
    return is_same_format(hint, served_format)


def _is_copy_of_base(name: str, rescaling: Rescaling) -> bool:
    """Whether a name that ends as the base's does is told apart from the verified original's."""
    if not rescaling.scales or not rescaling.original:
        return False
    is_folder = name.startswith(("/", ".", "~")) and not _CACHED_REPOSITORY.search(name)
    if is_folder:
        return True
    return _last_part(rescaling.original) in _last_part(name)  # as Llama is in Llama-small


def _match(origin: str, known: str) -> _Match:
    """`origin` is the adapter's name for its base, and `known` one of the operator's."""
    if not _model(origin) or not _model(known):
        return _Match.NONE
    if _normalise(origin) == _normalise(known):
        return _Match.IDENTICAL
    origin = _model(origin)
    known = _model(known)
    if origin == known or known.endswith(f"/{origin}"):
        return _Match.SAME_MODEL
    if "/" in known and origin.endswith(f"/{known}"):
        return _Match.SAME_MODEL
    if _last_part(origin) == _last_part(known):
        return _Match.LAST_PART
    return _Match.NONE


def _normalise(name: str) -> str:
    """A folder of the Hub's cache becomes its repository's name, with the commit as revision."""
    cached = _CACHED_REPOSITORY.search(name)
    if cached:
        repository = cached[1].replace("--", "/")
        name = f"{repository}@{cached[2]}"
    return name.removeprefix("hf://").removeprefix("./").rstrip("/").lower()


def _model(name: str) -> str:
    """The name without its revision."""
    return _normalise(name).partition("@")[0].rstrip("/")


def _last_part(name: str) -> str:
    return _model(name).rpartition("/")[2]
