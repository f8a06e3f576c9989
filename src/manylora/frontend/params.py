"""What a caller asks for, under vLLM's names.

Values are checked when they are made, and again when they are used.
"""

import copy
import enum
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from msgspec import Meta

from manylora.chat.replies.parser import ReplyFormat
from manylora.config.constraints import (
    FLOAT_MAX,
    Constraints,
    fraction,
    number,
    one_of,
    whole_number,
)
from manylora.errors import RequestError
from manylora.text.unicode import check_unicode

_Count = Annotated[int, whole_number(0)]
_Positive = Annotated[int, whole_number(1)]
_Penalty = Annotated[float, number(-2, 2)]
_Temperature = Annotated[float, Meta(ge=0, le=3e38, description="a finite number of 0 or more")]
"""The engine keeps a temperature as a float32."""
_Word = Annotated[str, Meta(min_length=1)]
_Words = Annotated[list[_Word], Meta(description="a list of strings, none of them empty")]
_TokenIds = Annotated[list[Any], Meta(description="a list of token ids")]
"""The model checks the items when they are used, and takes any integer, such as a tensor's item."""
_SomeTokenIds = Annotated[list[Any], Meta(min_length=1, description="one or more token ids")]
_Finite = Annotated[float, Meta(ge=-FLOAT_MAX, le=FLOAT_MAX)]
_Biases = Annotated[
    dict[Any, int | _Finite], Meta(description="a dict from token ids to finite numbers")
]

_CONSTRAINT_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0
    """Each output holds everything so far."""
    DELTA = 1
    """Each output holds what is new."""
    FINAL_ONLY = 2


@dataclass(slots=True)
class StructuredOutputsParams:
    """A constraint on the generated text. Set exactly one of the first six fields."""

    json: str | dict[str, Any] | type | None = None
    """A JSON schema, or a pydantic model."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """A grammar in Lark or GBNF."""
    json_object: bool | None = None
    structural_tag: str | dict[str, Any] | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        self.constraint()

    def constraint(self) -> tuple[str, Any]:
        """The name and value of the one field that is set."""
        given = []
        for kind in _CONSTRAINT_KINDS:
            value = getattr(self, kind)
            if value is not None and value is not False:
                given.append(kind)
        if len(given) != 1:
            raise RequestError(
                f"Structured output needs exactly one of {', '.join(_CONSTRAINT_KINDS)}; got "
                f"{' and '.join(given) or 'none'}.",
                "structured_outputs",
            )
        return given[0], getattr(self, given[0])


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    n: _Positive = 1
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, number(1e-6, 1e6)] = 1.0
    temperature: _Temperature = 1.0
    top_p: Annotated[float, fraction()] = 1.0
    top_k: Annotated[int, whole_number(-1)] = 0
    """0 or -1 keeps every token."""
    min_p: Annotated[float, number(0, 1)] = 0.0
    seed: Annotated[int, whole_number()] | None = None
    """Choice i is drawn with seed + i."""
    stop: _Word | _Words | None = None
    stop_token_ids: _TokenIds | None = None
    ignore_eos: bool = False
    max_tokens: _Positive | None = 16
    """None generates until the context is full."""
    min_tokens: _Count = 0
    logprobs: _Count | None = None
    prompt_logprobs: _Count | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    """The older name of `structured_outputs`."""
    logit_bias: _Biases | None = None
    allowed_token_ids: _SomeTokenIds | None = None
    bad_words: _Words | None = None
    suppress_tokens: _TokenIds | None = None
    """Token ids that are never generated. None: those of the model's generation config."""
    extra_args: dict[str, Any] | None = None
    skip_sampling_mask: bool = False
    """Leave the sampling mask out, even if the engine has `return_sampling_mask`."""
    thinking_token_budget: Annotated[int, whole_number(-1)] | None = None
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
        given = {name: value for name, value in values.items() if value is not None}
        if "max_tokens" in values:
            given["max_tokens"] = values["max_tokens"]
        return cls(**given)

    def clone(self) -> Self:
        return copy.deepcopy(self)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        if isinstance(self.stop, str):
            return (self.stop,)
        return tuple(self.stop or ())

    @property
    def structured(self) -> StructuredOutputsParams | None:
        """The constraint on the text, under whichever of its two names it was given."""
        return self.structured_outputs or self.guided_decoding

    def check(self) -> None:
        """Raise RequestError for any value that is wrong whatever the model."""
        if self.bad_words:
            check_unicode(self.bad_words, "bad_words")
        _check_fields(self, _SAMPLING_CONSTRAINTS)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            message = f"min_tokens is {self.min_tokens}, above max_tokens ({self.max_tokens})."
            raise RequestError(message, "min_tokens")
        if self.stop and not self.detokenize:
            message = "Stop strings need text; set detokenize=True or use stop_token_ids."
            raise RequestError(message, "stop")
        if not isinstance(self.output_kind, RequestOutputKind):
            message = f"output_kind is {self.output_kind!r}; use a RequestOutputKind."
            raise RequestError(message, "output_kind")
        if not isinstance(self.structured, StructuredOutputsParams | None):
            message = "structured_outputs must be a StructuredOutputsParams."
            raise RequestError(message, "structured_outputs")
        if self.structured_outputs and self.guided_decoding:
            message = "Set structured_outputs or guided_decoding, not both."
            raise RequestError(message, "guided_decoding")
        if self.extra_args:
            message = "extra_args are for vLLM's plugins, which manylora cannot run."
            raise RequestError(message, "extra_args")


@dataclass(slots=True, kw_only=True)
class PoolingParams:
    use_activation: bool | None = None
    """Normalise an embedding, or turn logits into probabilities. None: as the checkpoint says."""
    dimensions: Annotated[int, whole_number(1, 2**31 - 1)] | None = None
    """Keep this many leading dimensions of an embedding."""
    task: Annotated[str, one_of("embed", "classify", "score")] | None = None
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
        _check_fields(self, _POOLING_CONSTRAINTS)
        for name in ("step_tag_id", "returned_token_ids", "extra_kwargs"):
            if getattr(self, name) not in (None, {}):
                message = f"{name} is for vLLM's step pooling or plugins; leave it out."
                raise RequestError(message, name)


@dataclass(slots=True)
class LoRARequest:
    """An adapter by its place: a folder, a Hub id or an s3:// URL. It is loaded on first use.

    The path decides which weights answer. The name and the id are labels for results and for
    `remove_lora`.
    """

    lora_name: Annotated[str, Meta(min_length=1, description="a name for the adapter")]
    lora_int_id: _Positive
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False
    """Read the files again, in case they have changed."""
    is_3d_lora_weight: bool = False
    """Unused: the loader reads each tensor's layout from the file."""

    def __post_init__(self) -> None:
        _check_fields(self, _LORA_CONSTRAINTS)
        if not self.lora_path:
            message = "lora_path is empty; give the adapter's folder, Hub id or s3:// URL."
            raise RequestError(message, "lora_path")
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


_SAMPLING_CONSTRAINTS = Constraints(SamplingParams)
_POOLING_CONSTRAINTS = Constraints(PoolingParams)
_LORA_CONSTRAINTS = Constraints(LoRARequest)


def _check_fields(params: object, constraints: Constraints) -> None:
    violation = constraints.violation(params)
    if violation:
        raise RequestError(violation.message, violation.field)
