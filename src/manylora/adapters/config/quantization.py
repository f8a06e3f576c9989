"""Whether an adapter was trained on a base quantized as this one is.

Its files hold only hints of that.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from manylora.adapters.diagnostics import Diagnostics
from manylora.errors import ErrorText, Place
from manylora.weights.sites import Base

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


def check_quantization(config: Mapping[str, Any], base: Base, diagnostics: Diagnostics) -> None:
    served = base.quantization
    origin = config.get("base_model_name_or_path")
    if config.get("use_qalora") and served == "gptq":
        diagnostics.refuse(
            "use_qalora = true",
            "QA-LoRA pools its inputs, which is not implemented. Train a plain LoRA.",
        )
    hint = format_hint(name_words(origin)) if isinstance(origin, str) else None
    subject = ErrorText("base_model_name_or_path = ", Place(f"{json.dumps(origin):.200}"))
    if hint and not is_same_format(hint, served):
        cure = "Serve that checkpoint" + (
            ", or pass --quantization bitsandbytes" if hint == "bitsandbytes" else ""
        )
        diagnostics.warn(
            subject,
            f"this suggests training on a base quantized with {hint}, but this one is "
            f"{f'quantized with {served}' if served else 'not quantized'}, so the output will "
            f"differ. {cure}.",
        )


def name_words(name: str) -> list[str]:
    return re.split(r"[^a-z0-9]+", name.lower())


def format_hint(words: list[str]) -> str | None:
    """The format that the words of a model's name suggest."""
    return next(
        (name for pattern, name in _HINTS if any(re.fullmatch(pattern, word) for word in words)),
        None,
    )


def is_same_format(hint: str, served: str) -> bool:
    both = {hint, served}
    return hint == served or (both <= _INTEGERS and not both.isdisjoint({"int4", "int8"}))
