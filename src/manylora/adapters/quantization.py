"""Whether an adapter was trained on a base quantized as this one is. Its files hold only hints of that."""

import json
import re
from collections.abc import Mapping
from typing import Any

from manylora.adapters.findings import Findings
from manylora.adapters.sites import Base
from manylora.config import Scales

_HINTS = (
    ("awq", "awq"),
    ("gptq", "gptq"),
    ("bnb|nf4|loftq", "bitsandbytes"),
    ("fp8", "fp8"),
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp4"),
    ("w4a16|int4", "int4"),
    ("w8a8|w8a16|int8", "int8"),
)
_INTEGERS = {"awq", "gptq", "int4", "int8"}
"""A name may give the method where the config gives the type, or the reverse."""
_RESCALING_WORDS = frozenset({"awq", "smoothquant"})
_CACHED_REPOSITORY = re.compile(r"models--([^/]+)/snapshots/")
_SAME_LAST_PART = 1
_SAME_NAME = 2
_OUTPUT_DIFFERS = "its output will differ."


def check_quantization(config: Mapping[str, Any], base: Base, findings: Findings) -> None:
    served, origin = base.quantization, config.get("base_model_name_or_path")
    if config.get("use_qalora") and served == "gptq":
        findings.refuse("use_qalora = true", "QA-LoRA pools its inputs, which is not implemented. Train a plain LoRA.")
    hint = _hint(_words(origin)) if isinstance(origin, str) else None
    subject = f"base_model_name_or_path = {json.dumps(origin)}"
    if hint and not _is_same_format(hint, served):
        cure = "Serve that checkpoint" + (", or pass --quantization bitsandbytes" if hint == "bitsandbytes" else "")
        findings.warn(
            subject,
            f"this suggests training on a base quantized with {hint}, but this one is "
            f"{f'quantized with {served}' if served else 'not quantized'}, so the output will differ. {cure}.",
        )


def scales_to_fold(config: Mapping[str, Any], base: Base, findings: Findings) -> Scales | None:
    """The base's scales, if the adapter was trained without them. The name that it gives is compared, never opened."""
    rescaling = base.rescaling
    if rescaling is None:
        return None
    origin = config.get("base_model_name_or_path")
    subject = f"base_model_name_or_path = {json.dumps(origin)}"
    name = origin if isinstance(origin, str) else ""
    to_base = max(_likeness(name, own) for own in rescaling.names)
    to_original = _likeness(name, rescaling.original or "")
    is_such_a_checkpoint = _names_such_a_checkpoint(name, base.quantization)
    if to_base == _SAME_LAST_PART and not rescaling.original and not is_such_a_checkpoint:
        to_base = 0  # /int4/llama is no copy of /bf16/llama
    if to_base > to_original:
        return None
    if to_base == to_original > 0:
        findings.refuse(
            subject,
            f"this fits both the rescaled base, {rescaling.names[0]}, and its original, {rescaling.original}. "
            "Set it to the one that the adapter was trained on.",
        )
        return None
    if not to_original and is_such_a_checkpoint:
        findings.warn(subject, f"taken to be this rescaled base. If it is another checkpoint, {_OUTPUT_DIFFERS}")
        return None
    if rescaling.scales:
        if not to_original:
            findings.warn(
                subject,
                f"taken to be {rescaling.original}, so the base's scales are folded in. If the adapter was trained on "
                f"the rescaled base itself, set the field to {rescaling.names[0]}.",
            )
        return rescaling.scales
    if name or rescaling.original:
        findings.refuse(
            subject,
            f"{rescaling.problem} An adapter from the original would see other inputs than in training. Start with "
            "--original-model and the 16-bit model, so that the scales are folded in, or with --ignore-rescaling to "
            "serve adapters as they are.",
        )
    else:
        findings.warn(subject, f"{rescaling.problem} Unless the adapter was trained on this base, {_OUTPUT_DIFFERS}")
    return None


def _names_such_a_checkpoint(name: str, served: str) -> bool:
    words = _words(_model_name(name).rpartition("/")[2])
    if not _RESCALING_WORDS.isdisjoint(words):
        return True
    hint = _hint(words)
    return hint is not None and _is_same_format(hint, served)


def _likeness(first: str, second: str) -> int:
    """How surely two names are one model's. A relative path counts as the same as one that ends in it."""
    first = _model_name(first)
    second = _model_name(second)
    if not first or not second:
        return 0
    if first == second or first.endswith(f"/{second}") or second.endswith(f"/{first}"):
        return _SAME_NAME
    if first.rpartition("/")[2] == second.rpartition("/")[2]:
        return _SAME_LAST_PART
    return 0


def _model_name(text: str) -> str:
    """Without a revision, and with a folder of the Hub's cache as its repository."""
    cached = _CACHED_REPOSITORY.search(text)
    if cached:
        text = cached[1].replace("--", "/")
    return text.removeprefix("hf://").removeprefix("./").partition("@")[0].rstrip("/").lower()


def _words(name: str) -> list[str]:
    return re.split(r"[^a-z0-9]+", name.lower())


def _hint(words: list[str]) -> str | None:
    return next((name for pattern, name in _HINTS if any(re.fullmatch(pattern, word) for word in words)), None)


def _is_same_format(hint: str, served: str) -> bool:
    both = {hint, served}
    return hint == served or (both <= _INTEGERS and not both.isdisjoint({"int4", "int8"}))
