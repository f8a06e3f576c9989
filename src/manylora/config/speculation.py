"""vLLM's --speculative-config, for the methods that need no draft model."""

from typing import Any

from manylora.config.engine import Speculation
from manylora.config.flags import parse_object
from manylora.errors import ConfigError


def read_speculation(given: Any) -> tuple[Speculation | None, str]:
    """The settings, and what to tell the user about any that have no effect."""
    fields = {name: value for name, value in parse_object(given or {}).items() if value is not None}
    if not fields:
        return None, ""
    method = fields.pop("method", None) or fields.get("model")
    if method not in ("ngram", "suffix"):
        return (
            None,
            f"--speculative-config asks for {method!r}, which is not used: only ngram and suffix "
            "are.",
        )

    def take(name: str, default: Any, kind: Any = int) -> Any:
        if (
            isinstance(value := fields.pop(name, default), bool)
            or not isinstance(value, kind)
            or not value > 0
        ):
            wanted = "a whole number of 1 or more" if kind is int else "a number above 0"
            raise ConfigError(f"--speculative-config has {name}: {value!r}; use {wanted}.")
        return value

    fields.pop("model", None)
    if method == "suffix":
        longest = take("suffix_decoding_max_tree_depth", 24)
        factor = take("suffix_decoding_max_spec_factor", 1.0, int | float)
        speculation = Speculation(
            method, take("num_speculative_tokens", longest), min(2, longest), longest, factor
        )
    else:
        longest = take("prompt_lookup_max", fields.get("prompt_lookup_min", 5))
        shortest = take("prompt_lookup_min", longest)
        if shortest > longest:
            raise ConfigError(
                "--speculative-config has prompt_lookup_min above prompt_lookup_max. Swap them."
            )
        speculation = Speculation(method, take("num_speculative_tokens", 8), shortest, longest)
    return (
        speculation,
        f"Not used of --speculative-config: {', '.join(sorted(fields))}." if fields else "",
    )
