"""Reads from a request's body the two things that routing needs, and leaves the rest unparsed."""

from typing import Annotated

import msgspec

from manylora.errors import RequestError
from manylora.http.bodies import decode_json
from manylora.placement.policy import prefix_marks
from manylora.tenancy.caller import Caller

_LONGEST_PREFIX = 2**17


class _RoutingFields(msgspec.Struct):
    model: Annotated[str, msgspec.Meta(max_length=4096)] | None = None
    messages: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()
    token_ids: msgspec.Raw = msgspec.Raw()


def inspect_body(caller: Caller, body: bytes) -> tuple[str | None, list[int]]:
    """The model's name, and the marks of the prompt's prefixes, which are a tenant's own."""
    if not body:
        return None, []
    try:
        head = decode_json(body, _RoutingFields)
    except msgspec.ValidationError as error:
        raise RequestError(
            f"The body must be a JSON object whose `model` is a name: {error}.", "model"
        ) from None
    prompt = bytes(memoryview(head.messages or head.prompt or head.token_ids)[:_LONGEST_PREFIX])
    return head.model, prefix_marks(caller.tenant.encode() + prompt)


def with_model(body: bytes, model: str) -> bytes:
    """The same request for another model. The body has passed `inspect_body`."""
    fields = decode_json(body, dict[str, msgspec.Raw])
    return msgspec.json.encode({**fields, "model": model})
