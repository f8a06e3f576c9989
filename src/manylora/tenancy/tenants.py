"""The file given with --tenants."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from manylora.errors import ConfigError
from manylora.tenancy.caller import Caller, Names, Rights

logger = logging.getLogger(__name__)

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


class _Loader(yaml.CBaseLoader):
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


def fingerprint(key: str) -> bytes:
    """Keys are looked up by this, so that the time of a look-up says nothing about them."""
    return hashlib.sha256(key.strip().encode(errors="replace")).digest()


class TenantFile:
    """It is read again when it changes. If it then has a mistake, the tenants stay as they were."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._stamp = self._current_stamp()
        self._by_key = _read(path)

    def find(self, key: str) -> Caller | None:
        stamp = self._current_stamp()
        if stamp != self._stamp:
            self._stamp = stamp
            try:
                self._by_key = _read(self._path)
                logger.info("Read the tenants in %s again.", self._path)
            except ConfigError as error:
                logger.error("%s The tenants stay as they were.", error)
        return self._by_key.get(fingerprint(key))

    def _current_stamp(self) -> tuple[int, ...]:
        try:
            file = os.stat(self._path)
        except OSError:
            return ()
        return file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns


def _read(path: str) -> dict[bytes, Caller]:
    try:
        entries = yaml.load(Path(path).read_bytes(), _Loader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(
            f"Cannot read --tenants {path}: {' '.join(str(error).split())}."
        ) from None
    if not isinstance(entries, dict):
        raise ConfigError(
            f"--tenants {path} must map each tenant's name to its settings. Write {{}} for no "
            "tenants."
        )
    by_key: dict[bytes, Caller] = {}
    for name, settings in entries.items():
        try:
            tenant, keys = _tenant(name, settings)
            for key in keys:
                owner = by_key.setdefault(fingerprint(key), tenant)
                if owner is not tenant:
                    raise ValueError(f"one of its keys also belongs to {owner.tenant!r}")
        except ValueError as error:
            raise ConfigError(
                f"Tenant {name!r} in --tenants {path} cannot be used: {error}."
            ) from None
    return by_key


def _tenant(name: str, settings: Any) -> tuple[Caller, list[str]]:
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
    )
    return Caller(tenant=name, weight=entry.weight, rights=rights), keys


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
