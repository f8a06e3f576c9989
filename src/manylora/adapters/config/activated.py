"""aLoRA, which applies from its invocation tokens on.

All before them must be exactly the base model's work.
"""

from collections.abc import Mapping

from manylora.adapters.config.settings import Settings
from manylora.adapters.diagnostics import Diagnostics
from manylora.weights.sites import Base, Change

_FIELD = "alora_invocation_tokens"


def read_invocation(
    settings: Settings,
    changes: Mapping[str, Change],
    base: Base,
    vocab_size: int,
    diagnostics: Diagnostics,
) -> tuple[int, ...]:
    """Empty for any other LoRA."""
    tokens = settings.alora_invocation_tokens
    if not tokens:
        return ()
    if base.task != "generate":
        diagnostics.refuse(
            _FIELD, "aLoRA is for generation. Serve a causal language model with --runner generate."
        )
    elif settings.task_type != "CAUSAL_LM":
        diagnostics.refuse(
            _FIELD, 'PEFT never activates an aLoRA unless its task_type is "CAUSAL_LM". Set that.'
        )
    if max(tokens) >= vocab_size:
        diagnostics.refuse(
            _FIELD,
            f"token {max(tokens)} is outside the vocabulary. Use the base that it was trained on.",
        )
    for name, change in changes.items():
        site = base.sites[name]
        if site.stage != "text":
            diagnostics.refuse(
                name,
                "an aLoRA has no invocation among an image's patches. Train it on the language "
                "model alone.",
            )
            continue
        replaces = any(
            part is not None for part in (change.weight, change.rows, change.size, change.scale)
        )
        own_bias = change.bias is not None and not (
            settings.lora_bias and settings.bias == "none" and change.a is not None
        )
        if replaces or own_bias or (change.a is not None and site.kind not in ("linear", "head")):
            diagnostics.refuse(
                name,
                "PEFT applies this to every token, also before aLoRA's invocation, which is not "
                "implemented. Train an aLoRA on linear layers only, without DoRA, `bias`, "
                "modules_to_save or new tokens.",
            )
    return tuple(tokens)
