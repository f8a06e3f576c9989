"""One tenant's settings in the file given with --tenants."""

from typing import Annotated, Any

import msgspec
import yaml

from manylora.config.flags import parse_size
from manylora.errors import ConfigError
from manylora.tenancy.caller import Caller, Names, Rights

DEFAULT_MAX_ADAPTERS = 1000
DEFAULT_MAX_STORED_BYTES = 20 * 2**30
"""About a hundred adapters of rank 16 for an 8B base, in float32."""

_UNLIMITED = "unlimited"
_Text = Annotated[str, msgspec.Meta(min_length=1)]
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _TenantEntry(msgspec.Struct, forbid_unknown_fields=True):
    keys: _Text | list[_Text]
    adapters: _Text | list[_Text] = []
    load: _Text | list[_Text] = []
    load_from: _Text | list[_Text] = []
    pin: str = "false"
    weight: Annotated[float, msgspec.Meta(ge=0.001, le=1000)] = 1.0
    max_requests: Annotated[int, msgspec.Meta(ge=0)] | None = None
    requests_per_minute: str = _UNLIMITED
    tokens_per_minute: str = _UNLIMITED
    max_adapters: str = str(DEFAULT_MAX_ADAPTERS)
    max_stored_bytes: str = str(DEFAULT_MAX_STORED_BYTES)


class TextLoader(yaml.CBaseLoader):
    """Reads every value as text, since YAML would make 83 of the key 0123, and False of the name
    no.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise ValueError(
                    f"line {key.start_mark.line + 1} repeats the name before its colon"
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_tenant(name: str, settings: Any) -> tuple[Caller, list[str]]:
    """Return the tenant and its keys, or raise ValueError with the cause."""
    if not name.strip() or not name.isprintable() or name.startswith("("):
        raise ValueError("a name must be printable text that does not start with a bracket")
    entry = msgspec.convert(settings, _TenantEntry, strict=False)
    keys = _listed(entry.keys)
    adapters = _listed(entry.adapters)
    load = _listed(entry.load)
    if not all(key.strip() and key.isascii() and key.isprintable() for key in keys):
        raise ValueError("a key must be printable ASCII, as it travels in a header")
    wrong = [each for each in (*adapters, *load) if "," in each]
    if wrong:
        raise ValueError(
            f"no adapter's name has a comma, so write {wrong[0]!r} as a list, in square brackets"
        )
    if isinstance(entry.load, str) and entry.load.lower() in _SWITCHES:
        load = adapters if _SWITCHES[entry.load.lower()] else []
    if entry.pin.lower() not in _SWITCHES:
        raise ValueError(f"pin is {entry.pin!r}; write true or false")
    rights = Rights(
        adapters=Names(adapters),
        load=Names(load),
        load_from=tuple(_listed(entry.load_from)),
        pin=_SWITCHES[entry.pin.lower()],
        max_requests=entry.max_requests,
        requests_per_minute=_quota("requests_per_minute", entry.requests_per_minute, least=1),
        tokens_per_minute=_quota("tokens_per_minute", entry.tokens_per_minute, least=1),
        max_adapters=_quota("max_adapters", entry.max_adapters),
        max_stored_bytes=_quota("max_stored_bytes", entry.max_stored_bytes),
    )
    return Caller(tenant=name, weight=entry.weight, rights=rights), keys


def _quota(setting: str, text: str, least: int = 0) -> int | None:
    if text.lower() == _UNLIMITED:
        return None
    problem = (
        f"{setting} is {text!r}; write {least} or more, as in 600, 50k or 2GiB, or {_UNLIMITED}"
    )
    if text.replace(".", "", 1).isdigit() and not text.isdigit():  # 1.000 may mean a thousand
        raise ValueError(problem)
    try:
        quota = parse_size(text)
    except ConfigError:
        raise ValueError(problem) from None
    if quota < least:
        raise ValueError(problem)
    return quota


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
