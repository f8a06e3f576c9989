"""The file given with --tenants, and what a change to it does."""

import asyncio
import hashlib
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from manylora.errors import ConfigError
from manylora.tenancy.allowance import Allowance
from manylora.tenancy.caller import Caller
from manylora.tenancy.entries import TextLoader, read_tenant

logger = logging.getLogger(__name__)

_COMMENT = re.compile(r"""(?:^|[\s,\[\]{}"'])#.*""", re.MULTILINE)
_WORD = re.compile(r"""[^\s,\[\]{}"']+""")


def fingerprint(key: str) -> bytes:
    """Keys are looked up by this, so that the time of a look-up says nothing about them."""
    return hashlib.sha256(key.strip().encode(errors="replace")).digest()


@dataclass
class _Reading:
    by_key: dict[bytes, Caller] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


class TenantFile:
    """It is read again when it changes, and a key that has left it stops working.

    Where it then has a mistake, the keys that are still there keep the rights that they had.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._stamp = self._current_stamp()
        self._by_key: dict[bytes, Caller] = {}
        self._allowances: dict[str, Allowance] = {}
        self._reloading: asyncio.Task[None] | None = None
        reading = self._read()
        if reading.problems:
            raise ConfigError(reading.problems[0])
        self._by_key = reading.by_key

    def find(self, key: str) -> Caller | None:
        return self._by_key.get(fingerprint(key))

    async def refresh(self) -> None:
        """Catch up with the file. It is read on a thread, so that running streams go on."""
        if self._current_stamp() == self._stamp:
            return
        if self._reloading:  # it may have begun before the last change
            await asyncio.shield(self._reloading)
        if self._reloading is None and self._current_stamp() != self._stamp:
            self._reloading = asyncio.create_task(self._reload())
        if self._reloading:
            await asyncio.shield(self._reloading)

    async def _reload(self) -> None:
        stamp = self._current_stamp()
        try:
            reading = await asyncio.to_thread(self._read)
        except ConfigError as error:  # such as too many open files, so the next request tries again
            logger.error("%s", error)
            return
        finally:
            self._reloading = None
        self._stamp = stamp
        self._by_key = reading.by_key
        if reading.problems:
            logger.error(
                "%s Keys that have left the file no longer work, and any that a mistake concerns "
                "keep their old rights.",
                reading.problems[0],
            )
        else:
            logger.info("Read the tenants in %s again.", self._path)

    def _current_stamp(self) -> tuple[int, ...]:
        try:
            file = os.stat(self._path)
        except OSError:
            return ()
        return file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns

    def _read(self) -> _Reading:
        try:
            # The parser gives up the interpreter's lock only when it reads from a real file.
            with open(self._path, "rb", buffering=0) as file:
                try:
                    return self._read_entries(yaml.load(file, TextLoader))
                except (ValueError, yaml.YAMLError) as error:
                    file.seek(0)
                    text = _COMMENT.sub("", file.readall().decode(errors="replace"))
                    return _Reading(self._keys_among(_WORD.findall(text)), [self._cannot(error)])
        except (FileNotFoundError, PermissionError) as error:
            return _Reading(problems=[self._cannot(error)])
        except OSError as error:
            raise ConfigError(self._cannot(error)) from None

    def _cannot(self, error: Exception) -> str:
        return f"Cannot read --tenants {self._path}: {' '.join(str(error).split())}."

    def _read_entries(self, entries: Any) -> _Reading:
        if not isinstance(entries, dict):
            raise ValueError(
                "it must map each tenant's name to its settings. Write {} for no tenants"
            )
        reading = _Reading()
        kept: dict[bytes, Caller] = {}
        for name, settings in entries.items():
            try:
                reading.by_key |= self._tenant_keys(name, settings, reading.by_key)
            except ValueError as error:
                reading.problems.append(
                    f"Tenant {name!r} in --tenants {self._path} cannot be used: {error}."
                )
                for key, tenant in self._keys_among(_keys_in(settings)).items():
                    if tenant.tenant == name:
                        kept[key] = tenant
        reading.by_key |= kept
        return reading

    def _tenant_keys(
        self, name: str, settings: Any, taken: dict[bytes, Caller]
    ) -> dict[bytes, Caller]:
        tenant, keys = read_tenant(name, settings)
        fingerprints = [fingerprint(key) for key in keys]
        for key in fingerprints:
            if key in taken:
                raise ValueError(f"one of its keys also belongs to {taken[key].tenant!r}")
        return dict.fromkeys(fingerprints, self._with_allowance(tenant))

    def _with_allowance(self, tenant: Caller) -> Caller:
        """What a tenant has used of its minute outlasts an edit."""
        rights = tenant.rights
        assert rights is not None
        if rights.requests_per_minute is None and rights.tokens_per_minute is None:
            return tenant
        allowance = self._allowances.setdefault(tenant.tenant, Allowance())
        allowance.set_limits(rights.requests_per_minute, rights.tokens_per_minute)
        return replace(tenant, allowance=allowance)

    def _keys_among(self, words: Iterable[str]) -> dict[bytes, Caller]:
        """Return those of the present keys that are among these words."""
        fingerprints = map(fingerprint, words)
        return {key: self._by_key[key] for key in fingerprints if key in self._by_key}


def _keys_in(value: Any) -> list[str]:
    """If `keys` is misspelt, any text may be a key. If not, one under `revoked` is none."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict):
        value = [value["keys"]] if "keys" in value else value.values()
    return [text for item in value for text in _keys_in(item)]
