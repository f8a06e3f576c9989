"""Relays server-sent events whole, so that a stream which breaks off can end in an error event."""

import json
import re

from manylora.http.errors import error_body, for_anthropic, for_responses
from manylora.http.routes import Dialect, dialect_of

_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d+)')


class EventRelay:
    def __init__(self, path: str) -> None:
        self._dialect = dialect_of(path)
        self._last_sent = b""
        self.held = b""
        """The start of an event whose end has not come."""

    def whole_events(self, chunk: bytes) -> bytes:
        text = self.held + chunk
        end = max(_end_of_last(text, b"\n\n"), _end_of_last(text, b"\r\n\r\n"))
        self.held = text[end:]
        if end:
            self._last_sent = text[:end]
        return text[:end]

    def error_event(self, status: int, message: str) -> bytes:
        body = error_body(status, message)
        if self._dialect is Dialect.OPENAI:
            return f"data: {json.dumps(body)}\n\n".encode()
        if self._dialect is Dialect.ANTHROPIC:
            body = for_anthropic(body)
        else:
            numbers = _SEQUENCE_NUMBER.findall(self._last_sent)
            next_number = int(numbers[-1]) + 1 if numbers else 0
            body = for_responses(body) | {"sequence_number": next_number}
        return f"event: error\ndata: {json.dumps(body)}\n\n".encode()


def _end_of_last(text: bytes, separator: bytes) -> int:
    start = text.rfind(separator)
    return start + len(separator) if start >= 0 else 0
