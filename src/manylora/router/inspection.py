"""Reads from a request's body the two things that routing needs, and leaves the rest unparsed."""

import hashlib
import re
import zlib
from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import parse_qs

import msgspec

from manylora.errors import RequestError
from manylora.http.bodies import decode_json
from manylora.http.identity import SESSION_HEADER
from manylora.http.routes import UPLOAD_PREFIX, find_route
from manylora.placement.policy import prefix_marks
from manylora.registry.registry import Registry
from manylora.router import plain
from manylora.tenancy.caller import Caller

_LONGEST_PREFIX = 2**17
_INLINE_FILE = re.compile(rb';base64,|"data": ?"')
"""Where an image's bytes begin, in OpenAI's form and in Anthropic's."""


class _RoutingFields(msgspec.Struct):
    model: Annotated[str, msgspec.Meta(max_length=4096)] | None = None
    messages: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()
    token_ids: msgspec.Raw = msgspec.Raw()
    content_parts: msgspec.Raw = msgspec.Raw()
    features: msgspec.Raw = msgspec.Raw()


class _User(msgspec.Struct):
    user: Any = None


class _Salt(msgspec.Struct):
    cache_salt: Any = None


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
    if head.messages:
        prompt = _with_checksums(bytes(head.messages))
    else:
        prompt = bytes(memoryview(head.prompt or head.token_ids)[:_LONGEST_PREFIX])
    # Among token ids, all images of one size look alike.
    for images in (head.content_parts, head.features):
        if len(images) > len(b"null"):
            prompt = _checksum(images) + prompt
    return head.model, prefix_marks(caller.tenant.encode() + prompt)


def _with_checksums(messages: bytes) -> bytes:
    """The start of the messages, with each image's checksum in front of its bytes.

    Files of one size and origin share their first kilobytes, but no prefix in a replica's cache.
    """
    prefix = bytearray()
    position = 0
    while match := _INLINE_FILE.search(messages, position, _LONGEST_PREFIX):
        end = messages.find(b'"', match.end())
        if end < 0:
            break
        prefix += messages[position : match.end()]
        prefix += _checksum(memoryview(messages)[match.end() : end])
        prefix += messages[match.end() : min(end, _LONGEST_PREFIX)]
        position = end
    return bytes(prefix) + messages[position:_LONGEST_PREFIX]


def _checksum(data: Any) -> bytes:
    return zlib.crc32(data).to_bytes(4)


def model_in_url(method: str, path: str, query: str) -> str | None:
    """Return the model that a request with no body is about."""
    route = find_route(method, path)
    if route and route.name == "show_adapter":
        return path.removeprefix(UPLOAD_PREFIX)
    if route and route.name == "tokenizer_info":
        return parse_qs(query).get("model", [""])[-1]
    return None


def body_for_plain(
    registry: Registry, caller: Caller, body: bytes, model: str, headers: Mapping[str, str]
) -> tuple[bytes, str]:
    """Resolve an alias or a digest for a replica that cannot. Return the body and its model."""
    if not body or plain.names_for(registry, model) == {model}:
        return body, model
    user = decode_json(body, _User).user
    session = "" if user is None else str(user)
    own_name = plain.name_for(registry, caller, model, session or headers.get(SESSION_HEADER, ""))
    return with_model(body, own_name), own_name


def with_model(body: bytes, model: str) -> bytes:
    """The same request for another model. The body has passed `inspect_body`."""
    fields = decode_json(body, dict[str, msgspec.Raw])
    return msgspec.json.encode({**fields, "model": model})


def with_tenant_salt(caller: Caller, body: bytes) -> bytes:
    """Give a tenant its own prefix cache on a replica that knows no tenants."""
    if not body or not caller.rights:
        return body
    own_salt = decode_json(body, _Salt).cache_salt
    # vLLM limits a salt's length and its characters.
    salt = hashlib.sha256(msgspec.json.encode([caller.tenant, own_salt])).hexdigest()
    fields = decode_json(body, dict[str, msgspec.Raw])
    return msgspec.json.encode({**fields, "cache_salt": salt})
