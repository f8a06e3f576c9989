"""Reads the token counts out of the answers of a replica that keeps no usage, such as vLLM's."""

import contextlib
from typing import Any

import msgspec

from manylora.http.bodies import decode_json

_USAGE_ON_REQUEST = ("/v1/completions", "/v1/chat/completions")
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


class _Answer(msgspec.Struct):
    usage: _Counts | None = None
    choices: msgspec.Raw = msgspec.Raw()
    response: "_Answer | None" = None
    message: "_Answer | str | None" = None


class Meter:
    """The counts of one request. In a stream each is cumulative, and may come in its own event."""

    def __init__(self, path: str, body: bytes) -> None:
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.body = body
        """The request to send, which asks for the counts."""
        self._hides_counts = False
        if path in _USAGE_ON_REQUEST and b'"stream"' in body:
            self._ask_for_counts()

    def read_answer(self, text: bytes) -> bool:
        """Take the counts of a whole answer or of one event. Return whether it has only those."""
        try:
            answer = msgspec.json.decode(text, type=_Answer)
        except msgspec.DecodeError:
            return False
        inner = answer.response or answer.message
        counts = inner.usage if isinstance(inner, _Answer) else answer.usage
        if counts is None:
            return False
        self._note(counts)
        return b"".join(bytes(answer.choices).split()) == b"[]"

    def read_events(self, events: bytes) -> bytes:
        """Return the events without any that only the router has asked for."""
        if b'"usage"' not in events:
            return events
        kept = []
        for event in events.split(b"\n\n"):
            is_counts = self.read_answer(event.partition(b"data:")[2])
            if not (is_counts and self._hides_counts):
                kept.append(event)
        return b"\n\n".join(kept)

    def _ask_for_counts(self) -> None:
        fields = decode_json(self.body, dict[str, msgspec.Raw])
        with contextlib.suppress(msgspec.ValidationError):  # the replica says what is wrong
            if not msgspec.json.decode(fields.get("stream", b"null"), type=bool | None):
                return
            given = fields.get("stream_options", b"null")
            options = msgspec.json.decode(given, type=dict[str, Any] | None) or {}
            if not options.get("include_usage"):
                asking = {**fields, "stream_options": {"include_usage": True}}
                self.body = msgspec.json.encode(asking)
                self._hides_counts = True

    def _note(self, counts: _Counts) -> None:
        details = counts.prompt_tokens_details or counts.input_tokens_details or _Details()
        read_apart = counts.cache_read_input_tokens or 0  # Anthropic's input is without these
        prompt_tokens = (counts.prompt_tokens or counts.input_tokens or 0) + read_apart
        completion_tokens = counts.completion_tokens or counts.output_tokens or 0
        self.prompt_tokens = max(self.prompt_tokens, prompt_tokens)
        self.cached_tokens = max(self.cached_tokens, details.cached_tokens or read_apart)
        self.completion_tokens = max(self.completion_tokens, completion_tokens)
