"""Request bodies: their shapes and their limits.

`SamplingParams` and the engine's front end check the values.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    Field,
    PrivateAttr,
    StrictInt,
    ValidationError,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from manylora.errors import RequestError
from manylora.server.routes.fields import ADAPTER_FIELDS, Body
from manylora.sources.mix import mix_spec

MAX_PROMPTS = 2048
MAX_N = 128
MAX_SEQUENCES = 4096
"""Prompts times `n`."""
MAX_ANSWER_LOGPROBS = 2**22
"""In the prompts of an answer, and again in what it generates."""
MAX_ALLOWED_TOKENS = 2**22
"""allowed_token_ids times sequences."""
MAX_DETOKENIZED = 2**19
MAX_STOP_TOKENS = 16_384
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_LOGIT_BIASES = 16_384
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_NAME_LENGTH = 4096

T = TypeVar("T")
PromptList = Annotated[list[T], Field(min_length=1, max_length=MAX_PROMPTS, fail_fast=True)]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Phrase = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Phrases = Annotated[list[Phrase], Field(max_length=MAX_STOPS, fail_fast=True)]
Name = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]
Object = dict[str, Any]
Messages = Annotated[list[Object], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


def _either(forms: str) -> WrapValidator:
    """Say what a union accepts, in place of one complaint for each of its members."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError(
                "forms", "Input should be {forms}", {"forms": forms}
            ) from None

    return WrapValidator(validate)


Prompts = Annotated[
    str | PromptList[str] | TokenIds | PromptList[TokenIds],
    Field(union_mode="left_to_right"),
    _either(f"text, token ids, or a list of up to {MAX_PROMPTS} of either"),
]
Stops = Annotated[
    Phrase | Phrases, _either(f"up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters")
]
Schema = Annotated[str | Object, _either("an object, or its JSON text")]

MAX_TOKENS_NAMES = (
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"),
    *("max_tokens_to_sample", "max_gen_len", "n_predict", "num_predict"),
)
_OTHER_SAMPLERS = (
    *("typical_p", "tfs_z", "top_a", "mirostat", "mirostat_mode"),
    *("dry_multiplier", "xtc_probability", "no_repeat_ngram_size"),
)
_NO_MEDIA_OPTIONS = "transparent pixels are put on white, and video is not read"
_IMAGE_FIELDS = dict.fromkeys(
    ("image", "images", "image_url", "image_data", "multi_modal_data"),
    "send each image as an image_url part of a message, or in content_parts beside token_ids",
)
_SAMPLING_SYNONYMS = {
    **dict.fromkeys(MAX_TOKENS_NAMES, "max_tokens"),
    "min_new_tokens": "min_tokens",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "repeat_penalty": "repetition_penalty",
    "random_seed": "seed",
}


class Addressed(Body):
    lacking = ADAPTER_FIELDS | _IMAGE_FIELDS

    model: Name = Field(
        "", description="an adapter's name or the base model's; empty means the base model"
    )
    user: Any = Field("", description="one user's requests to an alias stay on one of its targets")


class Inference(Addressed):
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    request_id: Name = ""
    cache_salt: Name = ""
    mm_processor_kwargs: Object | None = None


class Function(Body):
    name: Name = Field(min_length=1)
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function
    _sent: Object = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, sent: Any, validate: Callable[[Any], Self]) -> Self:
        tool = validate(sent)
        if isinstance(sent, dict):
            tool._sent = sent
        return tool

    @property
    def definition(self) -> Object:
        """What the template gets: every member, in the order in which it was sent."""
        return self._sent if "type" in self._sent else {"type": self.type, **self._sent}


class ToolSubset(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | Tool | AllowedTools,
    _either(
        '"none", "auto", "required", {"type": "function", "function": {"name": ...}} or '
        "allowed_tools"
    ),
]


class TemplateFields(Body):
    """What the chat template receives besides the messages."""

    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    documents: Annotated[list[Object], Field(max_length=MAX_PROMPTS, fail_fast=True)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Object = {}
    reasoning_effort: Name | None = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    schema_: Object = Field(alias="schema")


class ResponseFormat(Body):
    lacking = {"schema": 'use {"type": "json_schema", "json_schema": {"schema": ...}}'}

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None
    structures: list[Any] | None = None
    triggers: list[Any] | None = None
    format: Object | None = None


class StructuredOutputs(Body):
    lacking = {"disable_additional_properties": "set additionalProperties in the schema"}

    json_: Schema | None = Field(None, alias="json")
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Schema | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_constraint(cls, body: Any) -> Any:
        """Ignoring it would leave the output unconstrained."""
        given = [name for name, value in body.items() if value] if isinstance(body, dict) else []
        if given and all(
            body.get(field.alias or name) is None for name, field in cls.model_fields.items()
        ):
            kinds = "json, regex, choice, grammar, json_object or structural_tag"
            raise RequestError(
                f"structured_outputs has {given[0][:100]!r}; it takes {kinds}.",
                "structured_outputs",
            )
        return body


class Sampled(Body):
    """The fields that `SamplingParams` has under the same name.

    An absent one takes the model's default.
    """

    n: int = Field(1, le=MAX_N)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: Stops | None = None
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_STOP_TOKENS)] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0
    logit_bias: dict[int, float] | None = Field(None, max_length=MAX_LOGIT_BIASES)
    allowed_token_ids: TokenIds | None = None
    bad_words: Phrases | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    prompt_logprobs: int | None = None
    thinking_token_budget: int | None = None


class Generation(Inference, Sampled):
    lacking = Addressed.lacking | {
        "use_beam_search": "sample with `n`",
        "length_penalty": "it belongs to beam search",
        "best_of": "use `n` with `logprobs` and choose",
        "suffix": "write the model's fill-in-the-middle tokens into the prompt",
        "prompt_embeds": "send text or token ids",
        "logits_processors": "use logit_bias, allowed_token_ids or structured output",
        "vllm_xargs": "it is for vLLM's plugins",
        "kv_transfer_params": "each replica keeps its own KV cache",
        "media_io_kwargs": _NO_MEDIA_OPTIONS,
        "audio": "the reply is text",
        "modalities": "the reply is text",
        "web_search_options": "the server reaches no search engine",
        "functions": "use `tools`",
        "function_call": "use `tool_choice`",
        "repetition_detection": "use a penalty or max_tokens",
        "logprob_token_ids": "ask for the top logprobs",
        "verbosity": "say it in the prompt",
        "num_beams": "sample with `n`",
        "num_return_sequences": "use `n`",
        **dict.fromkeys(
            ("regex", "grammar", "ebnf", "json_schema", "format", "guided_decoding"),
            "use `structured_outputs`",
        ),
        **dict.fromkeys(
            ("sampling_params", "generation_config", "parameters", "options"),
            "put its members in the body itself",
        ),
        **dict.fromkeys(_OTHER_SAMPLERS, "use top_p, top_k, min_p or a penalty"),
        **dict.fromkeys(
            ("enable_thinking", "think"), "use `chat_template_kwargs.enable_thinking` in a chat"
        ),
        **dict.fromkeys(("thinking_budget", "reasoning_budget"), "use `thinking_token_budget`"),
    }
    neutral = {
        **dict.fromkeys(
            (
                "length_penalty",
                "best_of",
                "num_beams",
                "num_return_sequences",
                "typical_p",
                "tfs_z",
            ),
            1,
        ),
        "modalities": ["text"],
        "verbosity": "medium",
    }
    synonyms = _SAMPLING_SYNONYMS

    do_sample: bool | None = None
    max_tokens: int | None = None
    echo: bool = False
    stream: bool = False
    # A default would be deep-copied.
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    structural_tag: Schema | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class CompletionRequest(Generation):
    lacking = Generation.lacking | dict.fromkeys(("system", "tools"), "use /v1/chat/completions")

    prompt: Prompts
    max_tokens: int | None = 16
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatSettings(Generation, TemplateFields):
    """All of a chat request but its messages. The other APIs translate to it."""

    lacking = {
        **Generation.lacking,
        **dict.fromkeys(
            ("system", "system_prompt", "instructions"), "send a message with the role `system`"
        ),
        **dict.fromkeys(
            ("reasoning", "thinking"), "use `reasoning_effort` or `thinking_token_budget`"
        ),
        **dict.fromkeys(
            ("output_config", "output_format"), "use `response_format` or `reasoning_effort`"
        ),
    }

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    add_special_tokens: bool = False


class ChatRequest(ChatSettings):
    messages: Messages


class Pooled(Inference):
    lacking = Addressed.lacking | {
        "normalize": "use use_activation",
        "softmax": "use use_activation",
        "activation": "use use_activation",
        "padding": "inputs are never padded",
        "media_io_kwargs": _NO_MEDIA_OPTIONS,
    }
    neutral = {"padding": "do_not_pad"}
    synonyms = {"output_dimension": "dimensions", "output_dimensionality": "dimensions"}

    use_activation: bool | None = None
    add_special_tokens: bool | None = None


class ClassifyRequest(Pooled, TemplateFields):
    input: Prompts | None = None
    messages: Messages | None = None


class EmbeddingRequest(ClassifyRequest):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"
    prompt_name: Name | None = Field(
        None, description="one of a sentence-transformers model's prompts"
    )


class Scoring(Pooled):
    lacking = Pooled.lacking | {
        "rank_fields": "send each document as one text",
        "max_chunks_per_doc": "use max_tokens_per_doc",
    }

    instruction: str | None = Field(None, description="for a cross-encoder's template")
    chat_template_kwargs: Object = {}
    max_tokens_per_query: int = Field(0, ge=0)
    max_tokens_per_doc: int = Field(0, ge=0)


class Parts(Body):
    """A query or a document that has a message's parts, and so may have images."""

    checks_spelling = False

    content: Annotated[list[Object], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


_PARTS = 'an object with parts in "content"'
ScoredItems = Annotated[
    str | Parts | PromptList[str | Parts],
    _either(f"text, {_PARTS}, or a list of 1 to {MAX_PROMPTS} of those"),
]


class ScoreRequest(Scoring):
    text_1: ScoredItems = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: ScoredItems = Field(
        validation_alias=AliasChoices("text_2", "documents", "items", "data_2")
    )


class Document(Body):
    checks_spelling = False  # its other members are the user's data

    text: str


class RerankRequest(Scoring):
    synonyms = {"top_k": "top_n"}

    query: Annotated[str | Parts, _either(f"text, or {_PARTS}")]
    documents: PromptList[
        Annotated[str | Document | Parts, _either(f'text, an object with "text", or {_PARTS}')]
    ]
    top_n: int = Field(0, ge=0)
    return_documents: bool = True

    @field_validator("documents", mode="before")
    @classmethod
    def _list_one_document(cls, documents: Any) -> Any:
        return [documents] if isinstance(documents, dict) and "content" in documents else documents


class TokenizeRequest(Addressed, TemplateFields):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    mm_processor_kwargs: Object | None = None


class DetokenizeRequest(Addressed):
    tokens: TokenIds


class ClearRequest(Body):
    lora_name: Name | None = Field(None, description="absent means every name")


class UnloadRequest(Body):
    lora_name: Name = Field(min_length=1)


class LoadRequest(UnloadRequest):
    lora_path: Name = ""
    mix: Object | None = Field(
        None, description="in place of lora_path: loaded adapters' names, with their weights"
    )
    alias: Object | None = Field(
        None, description="in place of lora_path: NAME or NAME@DIGEST, with shares of the requests"
    )
    load_inplace: bool = False
    pinned: bool | None = Field(None, description="keep the adapter on the device")

    def check_one_source(self) -> None:
        given = [bool(self.lora_path), self.mix is not None, self.alias is not None]
        if sum(given) != 1:
            raise RequestError(
                "Give one of lora_path, which is not empty, mix and alias.", "lora_path"
            )

    def source(self) -> str:
        return self.lora_path or mix_spec(self.mix)


def describe_invalid(problems: Sequence[Mapping[str, Any]]) -> RequestError:
    """One error from pydantic's list. It repeats no input, which could be large or private."""
    refusal = problems[0].get("ctx", {}).get("error")
    if isinstance(refusal, RequestError):
        return refusal
    places = [".".join(map(str, problem["loc"][1:]))[:200] for problem in problems[:5]]
    complaints = [
        f"{place or 'The body'}: {problem['msg']}."
        for place, problem in zip(places, problems, strict=False)
    ]
    return RequestError(" ".join(complaints), places[0].partition(".")[0] or None)
