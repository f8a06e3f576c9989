"""The shapes of the answers that a model gives. Routes write plain dicts, which tests compare."""

from typing import Any, Literal, NotRequired, Required, TypedDict

Ending = Literal["stop", "length", "tool_calls", "abort"] | None
ItemType = Literal["reasoning", "message", "function_call", "custom_tool_call", "tool_search_call"]


class CachedTokens(TypedDict):
    cached_tokens: int
    cache_write_tokens: NotRequired[int]


class TokenUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: NotRequired[int]
    prompt_tokens_details: NotRequired[CachedTokens]


class AnswerHead(TypedDict):
    id: str
    model: str
    system_fingerprint: str


class RankedToken(TypedDict):
    logprob: float
    rank: int
    decoded_token: str | None


class PromptDetails(TypedDict, total=False):
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[str, RankedToken] | None] | None


class GeneratedHead(AnswerHead, PromptDetails):
    object: str
    created: int
    usage: NotRequired[TokenUsage]


class ChoiceHead(TypedDict):
    index: int
    finish_reason: Ending
    stop_reason: NotRequired[int | str | None]
    token_ids: NotRequired[list[int]]


class LogprobTable(TypedDict):
    tokens: list[str]
    text_offset: list[int]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]


class TextChoice(ChoiceHead, PromptDetails):
    text: str
    logprobs: LogprobTable | None


class CompletionAnswer(GeneratedHead):
    """A whole completion, or one chunk of a stream."""

    choices: list[TextChoice]


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: NotRequired[list[int]]
    token_id: NotRequired[int]
    rank: NotRequired[int]


class DrawnToken(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class DrawnTokens(TypedDict):
    content: list[DrawnToken]


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class ReplyCall(TypedDict, total=False):
    index: int
    id: str
    type: Literal["function"]
    function: CalledFunction


class ReplyMessage(TypedDict, total=False):
    role: str
    content: str | None
    reasoning: str | None
    refusal: None
    tool_calls: list[ReplyCall]


class ChatChoice(ChoiceHead):
    """A whole answer has `message`, and a chunk of a stream has `delta`."""

    message: NotRequired[ReplyMessage]
    delta: NotRequired[ReplyMessage]
    logprobs: DrawnTokens | None


class ChatAnswer(GeneratedHead):
    choices: list[ChatChoice]


class TokensChoice(ChoiceHead):
    logprobs: DrawnTokens | None
    sampling_mask: list[list[int]] | None


class TokensAnswer(GeneratedHead):
    request_id: NotRequired[str]
    choices: list[TokensChoice]


class ResponsesItem(TypedDict, total=False):
    id: Required[str]
    type: Required[ItemType]
    status: Required[Literal["completed", "incomplete"]]
    role: str
    content: list[dict[str, Any]]
    summary: list[Any]
    call_id: str
    name: str
    namespace: str
    arguments: str | dict[str, Any]
    input: str
    execution: str


class ResponsesUsage(TypedDict):
    input_tokens: int
    input_tokens_details: CachedTokens
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponsesAnswer(AnswerHead):
    """It also repeats the request's settings, as OpenAI's does."""

    object: Literal["response"]
    created_at: int
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[str, str] | None
    output: list[ResponsesItem]
    usage: ResponsesUsage


class ResponsesEvent(TypedDict, total=False):
    type: Required[str]
    sequence_number: Required[int]
    response: dict[str, Any]
    item: dict[str, Any]
    part: dict[str, Any]
    item_id: str
    output_index: int
    content_index: int
    delta: str
    text: str
    logprobs: list[Any]
    name: str
    arguments: str
    input: str


class MessagesBlock(TypedDict, total=False):
    type: Required[Literal["text", "thinking", "tool_use"]]
    text: str
    thinking: str
    signature: str
    id: str
    name: str
    input: dict[str, Any]


class InputTokens(TypedDict):
    input_tokens: int


class MessagesUsage(InputTokens):
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessagesAnswer(AnswerHead):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[MessagesBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: MessagesUsage


class MessagesEvent(TypedDict, total=False):
    type: Required[str]
    message: dict[str, Any]
    index: int
    content_block: MessagesBlock
    delta: dict[str, str | None]
    usage: MessagesUsage


class PooledHead(AnswerHead):
    object: NotRequired[Literal["list"]]
    created: int
    usage: TokenUsage


class EmbeddingItem(TypedDict):
    index: int
    object: Literal["embedding"]
    embedding: list[float] | str


class EmbeddingAnswer(PooledHead):
    data: list[EmbeddingItem]


class ClassItem(TypedDict):
    index: int
    label: str | None
    probs: list[float]
    num_classes: int


class ClassifyAnswer(PooledHead):
    data: list[ClassItem]


class ScoreItem(TypedDict):
    index: int
    object: Literal["score"]
    score: float | list[float]


class ScoreAnswer(PooledHead):
    data: list[ScoreItem]


class RerankItem(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, Any]]


class RerankAnswer(PooledHead):
    results: list[RerankItem]


class TokenizeAnswer(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeAnswer(TypedDict):
    prompt: str


class TokenizerAnswer(TypedDict):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    tokenizer_class: str
    model_max_length: int
    chat_template: str | dict[str, str] | None
