"""A client's call to load, upload, alias or unload a name, as the router reads it."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qs, quote

import msgspec

from manylora.errors import RequestError
from manylora.http.bodies import decode_json
from manylora.http.routes import LOAD_PATH, UNLOAD_PATH, UPLOAD_PREFIX
from manylora.registry.aliases import parse_alias
from manylora.registry.records import AliasTarget, split_digest
from manylora.sources.mix import MIX, mix_spec, parse_mix
from manylora.sources.upload import UPLOAD

_SWITCH = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True, kw_only=True)
class Change:
    """With neither a source nor targets, it is an unload."""

    name: str
    source: str | None = None
    """A path, `mix:...` or `upload:`."""
    targets: list[AliasTarget] = field(default_factory=list)
    inplace: bool = False
    pinned: bool | None = None
    method: str = "POST"
    path: str
    body: bytes | AsyncIterator[bytes]
    """With the method and the path, this asks a manylora replica for the change."""

    @property
    def is_unload(self) -> bool:
        return self.source is None and not self.targets

    @property
    def is_mix(self) -> bool:
        return self.source is not None and self.source.startswith(MIX)

    def inputs(self) -> set[str]:
        """Return the names of a mix's parts, or of an alias's targets."""
        if self.source and self.is_mix:
            return {split_digest(model)[0] for model, _ in parse_mix(self.source)}
        return {target.name for target in self.targets}


class _Fields(msgspec.Struct):
    lora_name: str = ""
    lora_path: str | None = None
    mix: Any = None
    alias: Any = None
    load_inplace: bool | None = None
    pinned: bool | None = None


def read_load(body: bytes, *, inplace: bool) -> Change:
    """`inplace` is for the routes that always swap."""
    given = decode_json(body)
    fields = _fields(given)
    if inplace:
        given["load_inplace"] = True
    source = fields.lora_path or None
    if source is None and fields.mix is not None:
        source = mix_spec(fields.mix)
    targets = [] if fields.alias is None else parse_alias(fields.alias)
    if bool(source) == bool(targets):
        raise RequestError("The body needs one of lora_path, mix and alias.", "lora_path")
    return Change(
        name=fields.lora_name,
        source=source,
        targets=targets,
        inplace=inplace or bool(fields.load_inplace),
        pinned=fields.pinned,
        path=LOAD_PATH,
        body=msgspec.json.encode(given),
    )


def read_unload(body: bytes) -> Change:
    return unload_of(_fields(decode_json(body)).lora_name)


def unload_of(name: str) -> Change:
    return Change(name=name, path=UNLOAD_PATH, body=msgspec.json.encode({"lora_name": name}))


def read_upload(name: str, query: str, pieces: AsyncIterator[bytes]) -> Change:
    path = UPLOAD_PREFIX + quote(name, safe="")
    pinned = None
    for value in parse_qs(query).get("pinned", ()):
        if value.lower() not in _SWITCH:
            raise RequestError("pinned must be true or false.", "pinned")
        pinned = _SWITCH[value.lower()]
    if pinned is not None:
        path += f"?pinned={pinned:d}"
    return Change(
        name=name, source=UPLOAD, inplace=True, pinned=pinned, method="PUT", path=path, body=pieces
    )


def _fields(given: Mapping[str, Any]) -> _Fields:
    try:
        fields = msgspec.convert(given, _Fields, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"The body cannot be used: {error}.") from None
    if not fields.lora_name:
        raise RequestError("The body needs lora_name, a string that is not empty.", "lora_name")
    return fields
