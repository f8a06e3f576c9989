"""vLLM's --speculative-config, for lookups and for draft heads."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from manylora.config.constraints import Constraints
from manylora.config.engine import Speculation
from manylora.config.flags import parse_object
from manylora.config.settings import Positive
from manylora.errors import ConfigError

_Factor = Annotated[float, Meta(gt=0, description="a number above 0")]
_HEAD_METHODS = ("mtp", "qwen3_next_mtp", "qwen3_5_mtp", "gemma4_mtp")
_DEFAULT = Speculation("auto", tokens=12, shortest=1, longest=8, head_tokens=3)
"""A short match is drafted from only for adapters whose short matches prove right."""


class SpeculationChoice(NamedTuple):
    speculation: Speculation | None
    warning: str = ""
    """What to tell the user about settings that have no effect."""


@dataclass(kw_only=True)
class _NgramOptions:
    num_speculative_tokens: Positive = 8
    prompt_lookup_min: Positive | None = None
    prompt_lookup_max: Positive | None = None

    def speculation(self) -> Speculation:
        longest = self.prompt_lookup_max or self.prompt_lookup_min or 5  # vLLM's default
        shortest = self.prompt_lookup_min or longest
        if shortest > longest:
            raise ConfigError(
                "--speculative-config has prompt_lookup_min above prompt_lookup_max. Swap them."
            )
        return Speculation("ngram", self.num_speculative_tokens, shortest, longest)


@dataclass(kw_only=True)
class _SuffixOptions:
    num_speculative_tokens: Positive | None = None
    suffix_decoding_max_tree_depth: Positive = 24
    suffix_decoding_max_spec_factor: _Factor = 1.0

    def speculation(self) -> Speculation:
        longest = self.suffix_decoding_max_tree_depth
        return Speculation(
            method="suffix",
            tokens=self.num_speculative_tokens or longest,
            shortest=min(2, longest),
            longest=longest,
            factor=self.suffix_decoding_max_spec_factor,
        )


@dataclass(kw_only=True)
class _HeadOptions:
    num_speculative_tokens: Positive = _DEFAULT.head_tokens
    model: str | None = None

    def speculation(self) -> Speculation:
        count = self.num_speculative_tokens
        tokens = max(count, _DEFAULT.tokens)
        return _DEFAULT._replace(
            method="mtp", tokens=tokens, head_tokens=count, assistant=self.model
        )


def read_speculation(config: Any) -> SpeculationChoice:
    given = {name: value for name, value in parse_object(config or {}).items() if value is not None}
    if given in ({}, {"method": "auto"}):
        return SpeculationChoice(_DEFAULT)
    method = given.pop("method", None)
    model = given.get("model")
    if model in ("ngram", "suffix", *_HEAD_METHODS):  # vLLM also takes a method by this name
        method = method or given["model"]
        del given["model"]
    elif method in (None, "draft_model") and "assistant" in str(model).lower():
        method = "mtp"

    kind: Any
    if method == "none":
        return SpeculationChoice(None)
    if method in _HEAD_METHODS:
        kind = _HeadOptions
    elif method in ("ngram", "suffix"):
        kind = _NgramOptions if method == "ngram" else _SuffixOptions
    else:
        warning = (
            f"--speculative-config asks for {method or model!r}, which is not used: only auto, "
            "ngram, suffix, mtp and none are."
        )
        return SpeculationChoice(_DEFAULT, warning)

    known = {field.name for field in fields(kind)}
    options = kind(**{name: given[name] for name in given.keys() & known})
    violation = Constraints(kind).violation(options)
    if violation:
        raise ConfigError(f"--speculative-config has {violation.field} wrong: {violation.message}")
    unused = sorted(given.keys() - known)
    warning = f"Not used of --speculative-config: {', '.join(unused)}." if unused else ""
    return SpeculationChoice(options.speculation(), warning)
