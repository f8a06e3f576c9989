"""Reads the token counts out of the answers of a replica that keeps no usage, such as vLLM's."""

from typing import Any, NamedTuple

import msgspec

from manylora.errors import RequestError
from manylora.http.bodies import decode_json

_USAGE_ON_REQUEST = ("/v1/completions", "/v1/chat/completions", "/inference/v1/generate")
"""Their streams have no counts unless the request asks for them."""


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Counts(msgspec.Struct):
    """OpenAI's two forms, and Anthropic's."""

    prompt_tokens: int | None = None
    input_tokens: int | None = None
    completion_tokens: int | None = None
    output_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: int | None = None


class _Choice(msgspec.Struct):
    index: int = 0


class _Answer(msgspec.Struct):
    usage: _Counts | None = None
    choices: list[_Choice] | None = None
    delta: msgspec.Raw = msgspec.Raw()
    response: "_Answer | None" = None
    message: "_Answer | str | None" = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Streaming(msgspec.Struct):
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: int | None = None


class MeteredTokens(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Meter:
    """The counts of one request. A stream is asked for each choice's counts in every chunk, since
    its client may leave before the totals.
    """

    def __init__(self, path: str, body: bytes) -> None:
        self.body = body
        """The request to send, which asks for the counts."""
        self._by_prompt: dict[int, int] = {}
        self._by_choice: dict[int, int] = {}
        self._cached_tokens = 0
        self._num_deltas = 0
        self._choices_per_prompt = 1
        self._hides_totals = False
        self._hides_chunk_counts = False
        if path in _USAGE_ON_REQUEST:
            self._ask_for_counts()

    def counts(self) -> MeteredTokens:
        """Responses and Messages count only at their end. Until then a delta is one token."""
        completion_tokens = sum(self._by_choice.values()) or self._num_deltas
        return MeteredTokens(sum(self._by_prompt.values()), self._cached_tokens, completion_tokens)

    def read_answer(self, text: bytes) -> _Answer:
        """Take the counts of a whole answer or of one event."""
        try:
            answer = msgspec.json.decode(text, type=_Answer)
        except msgspec.DecodeError:
            return _Answer()
        if answer.delta:
            self._num_deltas += 1
        inner = answer.response or answer.message
        counts = inner.usage if isinstance(inner, _Answer) else answer.usage
        if counts and answer.choices == []:  # the totals
            self._by_prompt.clear()
            self._by_choice.clear()
        if counts:
            self._note(counts, answer.choices[0].index if answer.choices else 0)
        return answer

    def read_events(self, events: bytes) -> bytes:
        """Return the events without the counts that only the router has asked for."""
        kept = []
        for event in events.split(b"\n\n"):
            data = event.partition(b"data:")[2]
            answer = self.read_answer(data)
            if answer.usage and answer.choices and self._hides_chunk_counts:
                fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
                del fields["usage"]
                kept.append(b"data: " + msgspec.json.encode(fields))
            elif not (answer.usage and answer.choices == [] and self._hides_totals):
                kept.append(event)
        return b"\n\n".join(kept)

    def _ask_for_counts(self) -> None:
        try:
            # vLLM also streams for "true" and 1.
            asked = msgspec.json.decode(self.body, type=_Streaming, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError(f"The body cannot be used: {error}.") from None
        if not asked.stream:
            return
        options = asked.stream_options or _StreamOptions()
        self._choices_per_prompt = max(asked.n or 1, 1)
        self._hides_totals = not options.include_usage
        self._hides_chunk_counts = self._hides_totals or not options.continuous_usage_stats
        fields: dict[str, Any] = decode_json(self.body, dict[str, msgspec.Raw])
        fields["stream_options"] = _StreamOptions(include_usage=True, continuous_usage_stats=True)
        self.body = msgspec.json.encode(fields)

    def _note(self, counts: _Counts, choice: int) -> None:
        details = counts.prompt_tokens_details or counts.input_tokens_details or _Details()
        read_apart = counts.cache_read_input_tokens or 0  # Anthropic's input is without these
        prompt_tokens = (counts.prompt_tokens or counts.input_tokens or 0) + read_apart
        prompt = choice // self._choices_per_prompt
        self._by_prompt[prompt] = max(self._by_prompt.get(prompt, 0), prompt_tokens)
        self._by_choice[choice] = counts.completion_tokens or counts.output_tokens or 0
        self._cached_tokens = max(self._cached_tokens, details.cached_tokens or read_apart)
