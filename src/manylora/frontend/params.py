"""What a caller asks for, under vLLM's names.

Values are checked when they are made, and again when they are used.
"""

import copy
import enum
import math
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Self

from manylora.chat.replies.parser import ReplyFormat
from manylora.errors import RequestError

_INT64 = 2**63
_FLOAT32 = 3e38
# The abstract types alone are slow to test.
_INTEGERS, _NUMBERS = (int, Integral), (float, int, Real)


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0
    """Each output holds everything so far."""
    DELTA = 1
    """Each output holds what is new."""
    FINAL_ONLY = 2


def check_integer(name: str, value: Any, low: int = -_INT64, high: int = _INT64 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise RequestError(f"{name} is {value!r}; use a whole number.", name)
    if int(value) < low:
        raise RequestError(f"{name} is {value}; use {low} or more.", name)
    if int(value) > high:
        raise RequestError(f"{name} is {value}; use {high} or less.", name)


def _check_number(name: str, value: Any, low: float, high: float, *, above: bool = False) -> None:
    if not isinstance(value, _NUMBERS) or not low <= value <= high or (above and value == low):  # type: ignore[operator]
        lower = f"above {low:g}" if above else f"of at least {low:g}"
        upper = f" and at most {high:g}" if high < _FLOAT32 else ""
        raise RequestError(f"{name} is {value!r}; use a finite number {lower}{upper}.", name)


def _check_strings(name: str, values: Any) -> None:
    if not isinstance(values, list | tuple) or not all(
        isinstance(value, str) and value for value in values
    ):
        raise RequestError(f"{name} must be a list of strings, none of them empty.", name)


@dataclass(slots=True)
class StructuredOutputsParams:
    """A constraint on the generated text. Set exactly one of the first six fields."""

    json: str | dict[str, Any] | type | None = None
    """A JSON schema, or a pydantic model."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """Lark or GBNF."""
    json_object: bool | None = None
    structural_tag: str | dict[str, Any] | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        self.constraint()

    def constraint(self) -> tuple[str, Any]:
        """The name and value of the one field that is set."""
        kinds = [each.name for each in fields(self)[:6]]
        given = [
            kind
            for kind in kinds
            if getattr(self, kind) is not None and getattr(self, kind) is not False
        ]
        if len(given) != 1:
            raise RequestError(
                f"Structured output needs exactly one of {', '.join(kinds)}; got "
                f"{' and '.join(given) or 'none'}.",
                "structured_outputs",
            )
        return given[0], getattr(self, given[0])


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    """0 or -1: every token."""
    min_p: float = 0.0
    seed: int | None = None
    """Choice i is drawn with seed + i."""
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    """None: until the context is full."""
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    """The older name of `structured_outputs`."""
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    suppress_tokens: list[int] | None = None
    """Token ids that are never generated. None: those of the model's generation config."""
    extra_args: dict[str, Any] | None = None
    skip_sampling_mask: bool = False
    """Leave it out, though the engine has `return_sampling_mask`."""
    thinking_token_budget: int | None = None
    """Reasoning is closed after this many tokens, and the answer follows. None or -1: no limit."""
    reply_format: ReplyFormat | None = field(default=None, repr=False)
    """Set by a chat, which knows better than its prompt shows how the reply will reason."""

    def __post_init__(self) -> None:
        self.check()

    @classmethod
    def from_optional(cls, **values: Any) -> Self:
        """Like the constructor, but None means the default.

        For `max_tokens` it still means no limit.
        """
        return cls(
            **{
                name: value
                for name, value in values.items()
                if value is not None or name == "max_tokens"
            }
        )

    def clone(self) -> Self:
        return copy.deepcopy(self)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def check(self) -> None:
        """Raise RequestError for any value that is wrong whatever the model."""
        check_integer("n", self.n, 1)
        _check_number("presence_penalty", self.presence_penalty, -2, 2)
        _check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        _check_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        _check_number("temperature", self.temperature, 0, _FLOAT32)
        _check_number("top_p", self.top_p, 0, 1, above=True)
        _check_number("min_p", self.min_p, 0, 1)
        check_integer("top_k", self.top_k, -1)
        check_integer("min_tokens", self.min_tokens, 0)
        for name, low in (
            ("seed", -_INT64),
            ("max_tokens", 1),
            ("logprobs", 0),
            ("prompt_logprobs", 0),
        ):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), low)
        if self.thinking_token_budget is not None:
            check_integer("thinking_token_budget", self.thinking_token_budget, -1)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens is {self.min_tokens}, above max_tokens ({self.max_tokens}).",
                "min_tokens",
            )
        if self.stop is not None:
            _check_strings("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if self.stop and not self.detokenize:
            raise RequestError(
                "Stop strings need text; set detokenize=True or use stop_token_ids.", "stop"
            )
        if self.bad_words is not None:
            _check_strings("bad_words", self.bad_words)
        for name in ("stop_token_ids", "allowed_token_ids", "suppress_tokens"):
            if not isinstance(getattr(self, name), list | tuple | set | frozenset | range | None):
                raise RequestError(f"{name} must be a list of token ids.", name)
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError(
                "allowed_token_ids is empty; list some tokens or leave it out.", "allowed_token_ids"
            )
        if self.logit_bias is not None and not (
            isinstance(self.logit_bias, dict)
            and all(
                isinstance(bias, Real) and -math.inf < bias < math.inf
                for bias in self.logit_bias.values()
            )
        ):
            raise RequestError("logit_bias must map token ids to finite numbers.", "logit_bias")
        if not isinstance(self.output_kind, RequestOutputKind):
            raise RequestError(
                f"output_kind is {self.output_kind!r}; use a RequestOutputKind.", "output_kind"
            )
        if not isinstance(
            self.structured_outputs or self.guided_decoding, StructuredOutputsParams | None
        ):
            raise RequestError(
                "structured_outputs must be a StructuredOutputsParams.", "structured_outputs"
            )
        if self.structured_outputs and self.guided_decoding:
            raise RequestError(
                "Set structured_outputs or guided_decoding, not both.", "guided_decoding"
            )
        if self.extra_args:
            raise RequestError(
                "extra_args are for vLLM's plugins, which manylora cannot run.", "extra_args"
            )


@dataclass(slots=True, kw_only=True)
class PoolingParams:
    use_activation: bool | None = None
    """Normalise an embedding, or turn logits into probabilities. None: as the checkpoint says."""
    dimensions: int | None = None
    """Keep this many leading dimensions of an embedding."""
    task: str | None = None
    """embed, classify or score. None: whichever the model serves."""
    skip_reading_prefix_cache: bool | None = None
    """Has no effect on results."""
    step_tag_id: None = None
    returned_token_ids: None = None
    extra_kwargs: None = None

    def __post_init__(self) -> None:
        self.check()

    def clone(self) -> Self:
        return copy.copy(self)

    def check(self) -> None:
        if self.dimensions is not None:
            check_integer("dimensions", self.dimensions, 1, 2**31 - 1)
        if self.task not in (None, "embed", "classify", "score"):
            raise RequestError(
                f"The pooling task {self.task!r} is not supported; use embed, classify or score.",
                "task",
            )
        for name in "step_tag_id", "returned_token_ids", "extra_kwargs":
            if getattr(self, name) not in (None, {}):
                raise RequestError(
                    f"{name} is for vLLM's step pooling or plugins; leave it out.", name
                )


@dataclass(slots=True)
class LoRARequest:
    """An adapter by its place: a folder, a Hub id or an s3:// URL. It is loaded on first use.

    The path decides which weights answer. The name and the id are labels for results and for
    `remove_lora`.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False
    """Read the files again, in case they have changed."""
    is_3d_lora_weight: bool = False
    """Unused: the loader reads each tensor's layout from the file."""

    def __post_init__(self) -> None:
        check_integer("lora_int_id", self.lora_int_id, 1)
        if not self.lora_path:
            raise RequestError(
                "lora_path is empty; give the adapter's folder, Hub id or s3:// URL.", "lora_path"
            )
        if not isinstance(self.lora_name, str) or not self.lora_name:
            raise RequestError(
                f"lora_name is {self.lora_name!r}; give the adapter a name.", "lora_name"
            )
        self.lora_path = str(self.lora_path)

    def __hash__(self) -> int:
        return hash((self.lora_name, self.lora_int_id, self.lora_path))

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
