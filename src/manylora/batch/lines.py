"""One line of the input, and one of the output."""

import string
import uuid
from typing import Any

import msgspec

from manylora.errors import RequestError
from manylora.http.bodies import decode_json
from manylora.http.identity import parse_identity

MAX_LINE_BYTES = 32 * 2**20
URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/classify",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
)


class _BodyHead(msgspec.Struct):
    model: str | None = None
    stream: bool | None = None


class _Named(msgspec.Struct):
    custom_id: str | int | None = None


class Line(msgspec.Struct):
    custom_id: str | int
    url: str
    body: msgspec.Raw
    method: str = "POST"

    def model(self) -> str:
        """Raises what is wrong with the line, short of what its route checks."""
        if self.method.upper() != "POST" or self.url not in URLS:
            raise RequestError(
                f"A batch cannot {self.method[:20]} {self.url[:200]}; POST to one of "
                f"{', '.join(URLS)}."
            )
        head = _decode(self.body, _BodyHead)
        if head.stream:
            raise RequestError("A batch cannot stream; leave `stream` out.", "stream")
        return head.model or ""


def parse(text: bytes) -> Line:
    if len(text) > MAX_LINE_BYTES:
        raise RequestError(f"The line is over {MAX_LINE_BYTES:,} bytes. Split its request.")
    return _decode(text, Line)


def custom_id_of(text: bytes) -> str | int | None:
    try:
        return _decode(text, _Named).custom_id
    except RequestError:
        return None


def result(custom_id: str | int | None, status: int, body: bytes, identity: str = "") -> bytes:
    """Write an output line from a route's JSON `body`, and the header that names its adapter."""
    name, digest = parse_identity(identity) or (None, None)
    answered = status == 200
    response = {
        "status_code": status,
        "request_id": uuid.uuid4().hex,
        "body": msgspec.Raw(body) if answered else None,
    }
    return msgspec.json.encode(
        {
            "id": f"batch_req_{uuid.uuid4().hex}",
            "custom_id": custom_id,
            "response": response,
            "error": None if answered else msgspec.json.decode(body)["error"],
            "adapter_name": name,
            "adapter_digest": digest,
        }
    )


def is_blank(text: bytes) -> bool:
    return not text.decode("utf-8-sig", errors="replace").strip(string.whitespace)


def format_problem(text: bytes) -> str | None:
    """Say why a line is not even a JSON object, if it is not."""
    if len(text) > MAX_LINE_BYTES and text.startswith(b"{"):
        return None  # it was cut short, so its end cannot be judged
    try:
        _decode(text, dict[str, msgspec.Raw])
    except RequestError as error:
        return str(error)
    return None


def _decode(text: bytes | msgspec.Raw, kind: Any) -> Any:
    try:
        return decode_json(bytes(text), kind, subject="The line")
    except msgspec.ValidationError as error:
        raise RequestError(
            f'{error}. A line is {{"custom_id", "method", "url", "body": {{...}}}}.'
        ) from None
