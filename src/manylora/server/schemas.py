"""Request bodies: their shapes and their limits. `SamplingParams` and the engine's front end check the values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, Field, StrictInt, ValidationError, WrapValidator, model_validator
from pydantic_core import PydanticCustomError

from manylora.errors import RequestError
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
Batch = Annotated[list[T], Field(min_length=1, max_length=MAX_PROMPTS, fail_fast=True)]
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
            raise PydanticCustomError("forms", "Input should be {forms}", {"forms": forms}) from None

    return WrapValidator(validate)


Prompts = Annotated[
    str | Batch[str] | TokenIds | Batch[TokenIds],
    Field(union_mode="left_to_right"),
    _either(f"text, token ids, or a list of up to {MAX_PROMPTS} of either"),
]
Texts = Annotated[str | Batch[str], _either(f"text, or a list of 1 to {MAX_PROMPTS} texts")]
Stops = Annotated[Phrase | Phrases, _either(f"up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters")]
Schema = Annotated[str | Object, _either("an object, or its JSON text")]

_SCALE_FIELDS = ("lora_scale", "lora_weight", "lora_strength", "adapter_scale", "adapter_weight")
_ADAPTER_FIELDS = dict.fromkeys(
    ("lora_request", "lora_name", "lora_path", "lora", "adapter_id", "adapter_name", "adapter"),
    "put the adapter's name in `model`",
) | dict.fromkeys(
    (*_SCALE_FIELDS, "adapters", "loras", "lora_adapters", "lora_weights", "merged_adapters", "adapter_weights", "mix"),
    'load a mix, such as {"lora_name": "blend", "mix": {"sql": 0.7}} at /v1/load_lora_adapter, and put it in `model`',
)


class Body(BaseModel):
    """A null field counts as absent. Unknown fields are ignored, but for those that would change the answer."""

    lacking: ClassVar[Mapping[str, str]] = {}
    """Fields that are refused when set, with what to do instead."""
    neutral: ClassVar[Mapping[str, Any]] = {}
    """The value at which such a field does nothing, where that is not empty, zero or false."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name in cls.lacking.keys() & body.keys():
            is_set = body[name] not in (None, 1) if name in _SCALE_FIELDS else body[name]  # a scale of 0 is not neutral
            if is_set and body[name] != cls.neutral.get(name):
                raise RequestError(f"{name} is not supported; {cls.lacking[name]}.", name)
        return {name: value for name, value in body.items() if value is not None}


class Addressed(Body):
    lacking = _ADAPTER_FIELDS

    model: Name = Field("", description="an adapter's name or the base model's; empty means the base model")


class Inference(Addressed):
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    request_id: Name = ""
    cache_salt: Name = ""


class Function(Body):
    name: Name = Field(min_length=1)
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ToolSubset(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | Tool | AllowedTools,
    _either('"none", "auto", "required", {"type": "function", "function": {"name": ...}} or allowed_tools'),
]


class TemplateFields(Body):
    """What the chat template receives besides the messages."""

    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    documents: Annotated[list[Object], Field(max_length=MAX_PROMPTS, fail_fast=True)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Object = {}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    schema_: Object = Field(alias="schema")


class ResponseFormat(Body):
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
        if given and all(body.get(field.alias or name) is None for name, field in cls.model_fields.items()):
            kinds = "json, regex, choice, grammar, json_object or structural_tag"
            raise RequestError(f"structured_outputs has {given[0][:100]!r}; it takes {kinds}.", "structured_outputs")
        return body


class Sampled(Body):
    """The fields that `SamplingParams` has under the same name. An absent one takes the model's default."""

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


class Generation(Inference, Sampled):
    lacking = _ADAPTER_FIELDS | {
        "use_beam_search": "sample with `n`",
        "length_penalty": "it belongs to beam search",
        "best_of": "use `n` with `logprobs` and choose",
        "suffix": "write the model's fill-in-the-middle tokens into the prompt",
        "prompt_embeds": "send text or token ids",
        "logits_processors": "use logit_bias, allowed_token_ids or structured output",
        "vllm_xargs": "it is for vLLM's plugins",
        "kv_transfer_params": "each replica keeps its own KV cache",
        "mm_processor_kwargs": "only text is served",
        "audio": "only text is served",
        "modalities": "only text is served",
        "web_search_options": "the server reaches no search engine",
        "functions": "use `tools`",
        "function_call": "use `tool_choice`",
        "thinking_token_budget": "use max_tokens",
        "repetition_detection": "use a penalty or max_tokens",
        "logprob_token_ids": "ask for the top logprobs",
        "verbosity": "say it in the prompt",
    }
    neutral = {"length_penalty": 1, "best_of": 1, "modalities": ["text"], "verbosity": "medium"}

    max_tokens: int | None = None
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)  # a default would be deep-copied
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
    prompt: Prompts
    max_tokens: int | None = 16
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatRequest(Generation, TemplateFields):
    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Name | None = None
    include_reasoning: bool = True
    add_special_tokens: bool = False


class Pooled(Inference):
    lacking = _ADAPTER_FIELDS | {
        "normalize": "use use_activation",
        "softmax": "use use_activation",
        "activation": "use use_activation",
        "padding": "inputs are never padded",
        "mm_processor_kwargs": "only text is served",
    }
    neutral = {"padding": "do_not_pad"}

    use_activation: bool | None = None
    add_special_tokens: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_switched_off_activation(cls, body: Any) -> Any:
        """These older names do something when false, too."""
        for name in ("normalize", "softmax", "activation"):
            if isinstance(body, dict) and body.get(name) is False:
                raise RequestError(f"{name} is not supported; {cls.lacking[name]}.", name)
        return body


class ClassifyRequest(Pooled, TemplateFields):
    input: Prompts | None = None
    messages: Messages | None = None


class EmbeddingRequest(ClassifyRequest):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"
    prompt_name: Name | None = Field(None, description="one of a sentence-transformers model's prompts")


class Scored(Pooled):
    lacking = Pooled.lacking | {
        "rank_fields": "send each document as one text",
        "max_chunks_per_doc": "use max_tokens_per_doc",
    }

    instruction: str | None = Field(None, description="for a cross-encoder's template")
    chat_template_kwargs: Object = {}
    max_tokens_per_query: int = Field(0, ge=0)
    max_tokens_per_doc: int = Field(0, ge=0)


class ScoreRequest(Scored):
    text_1: Texts = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: Texts = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))


class Document(Body):
    text: str


class RerankRequest(Scored):
    query: str
    documents: Batch[Annotated[str | Document, _either('text, or an object with "text"')]]
    top_n: int = Field(0, ge=0)
    return_documents: bool = True


class TokenizeRequest(Addressed, TemplateFields):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Addressed):
    tokens: TokenIds


class ClearRequest(Body):
    lora_name: Name | None = Field(None, description="absent means every name")


class UnloadRequest(Body):
    lora_name: Name = Field(min_length=1)


class LoadRequest(UnloadRequest):
    lora_path: Name = ""
    mix: Object | None = Field(None, description="in place of lora_path: loaded adapters' names, with their weights")
    load_inplace: bool = False
    pinned: bool | None = Field(None, description="keep the adapter on the device")

    def source(self) -> str:
        if bool(self.lora_path) == (self.mix is not None):
            raise RequestError("Give one of lora_path, which is not empty, and mix.", "lora_path")
        return self.lora_path or mix_spec(self.mix)


def describe_invalid(problems: Sequence[Mapping[str, Any]]) -> RequestError:
    """One error from pydantic's list. It repeats no input, which could be large or private."""
    if isinstance(refusal := problems[0].get("ctx", {}).get("error"), RequestError):
        return refusal
    places = [".".join(map(str, problem["loc"][1:]))[:200] for problem in problems[:5]]
    complaints = [f"{place or 'The body'}: {problem['msg']}." for place, problem in zip(places, problems, strict=False)]
    return RequestError(" ".join(complaints), places[0].partition(".")[0] or None)
