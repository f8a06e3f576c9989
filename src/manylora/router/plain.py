"""Replicas that have no registry, such as vLLM's. They know only names and paths.

Each is given a name's present version under that name, and a version that an alias fixes under
NAME@DIGEST. The router then resolves aliases for it. Stored files reach it only as a path in the
router's registry.
"""

import asyncio
import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from manylora.errors import ManyloraError, NotFoundError
from manylora.http.routes import LOAD_PATH, UNLOAD_PATH
from manylora.registry.aliases import choose_target
from manylora.registry.mirror import changed_at
from manylora.registry.records import NameRecord, VersionRecord, split_digest
from manylora.registry.registry import Registry
from manylora.router.replica import Refused, Replica, ReplicaResponse
from manylora.sources.identity import file_sizes, identify
from manylora.tenancy.caller import Caller

_DIGEST_BYTES = 32


def name_for(registry: Registry, caller: Caller, model: str, session: str) -> str:
    """Return what a plain replica calls the version that this request is to get."""
    record = registry.get(model)
    while record and record.targets:
        target = choose_target(record.name, record.targets, session)
        if record.author == caller.tenant and not caller.sees(target.name):
            raise NotFoundError("This key may no longer use what its alias leads to.")
        model = target.model
        record = registry.get(model)
    return _with_whole_digest(registry, model)


def names_for(registry: Registry, model: str) -> set[str]:
    """Return everything that `name_for` may."""
    names = registry.index.followed(model)
    for name in list(names):
        names.update(target.model for target in registry.index.record(name).targets)
    aliases = {name for name in names if registry.index.record(name).targets}
    return {_with_whole_digest(registry, name) for name in names - aliases}


def describe_path(path: str, max_bytes: int) -> VersionRecord:
    """Make a version of a path that a plain replica has loaded. This blocks.

    If the router cannot read the files, it has no size, and its digest is only a label.
    """
    if os.path.isabs(path) and os.path.isdir(path):
        try:
            digest = identify("", path, max_bytes).digest
            return VersionRecord(digest, path, path, size=sum(file_sizes(Path(path)).values()))
        except (ManyloraError, OSError):
            pass
    return VersionRecord(secrets.token_hex(_DIGEST_BYTES), path, path)


def agrees(registry: Registry, replica: Replica, record: NameRecord) -> bool:
    listed = replica.listing.adapters
    wanted = dict(_wanted(registry, record))
    if record.name in listed and record.name not in wanted:
        return not listed[record.name].explicit
    for name, version in wanted.items():
        if name not in listed or listed[name].source not in _paths(registry, name, version):
            return False
    return True


async def align(registry: Registry, replica: Replica, name: str) -> None:
    record = registry.index.record(name)
    if not changed_at(record):  # the name is the replica's own affair
        return
    listed = replica.listing.adapters
    wanted = dict(_wanted(registry, record))
    for own_name, version in wanted.items():
        paths = _paths(registry, own_name, version)
        is_listed = own_name in listed and listed[own_name].source in paths
        # One path may have held several versions.
        if not is_listed or replica.loaded.get(own_name) != version.digest:
            await _load(replica, own_name, version, paths)

    unwanted = [other for other in listed if _is_spare_version(registry, other)]
    if name not in wanted:
        unwanted.append(name)
    for other in unwanted:
        answer = await restore(replica, other, None)
        if answer.status != 404:
            answer.check()


async def restore(replica: Replica, name: str, path: str | None) -> ReplicaResponse:
    """Take a name back from the router's care: to the replica's own path, or else to nothing."""
    replica.loaded.pop(name, None)
    if path:
        return await replica.call("POST", LOAD_PATH, load_body(name, path))
    return await replica.call("POST", UNLOAD_PATH, json.dumps({"lora_name": name}).encode())


def note_loaded(registry: Registry, replica: Replica, record: NameRecord) -> None:
    """Take it that a replica whose paths agree with a record has that record's versions."""
    for name, version in _wanted(registry, record):
        replica.loaded.setdefault(name, version.digest)


def load_body(name: str, path: str) -> bytes:
    return json.dumps({"lora_name": name, "lora_path": path, "load_inplace": True}).encode()


async def _load(replica: Replica, name: str, version: VersionRecord, paths: list[str]) -> None:
    replica.loaded.pop(name, None)
    for path in paths:
        if await asyncio.to_thread(_may_hold, path, version):
            (await replica.call("POST", LOAD_PATH, load_body(name, path))).check()
            replica.loaded[name] = version.digest
            return
    raise Refused(f"it loads only from a path, and none has version {version.digest[:12]} now")


def _may_hold(path: str, version: VersionRecord) -> bool:
    """The replica cannot check a digest, so the router does if it can read the path."""
    if path != version.source or not version.size or not os.path.isdir(path):
        return True
    return describe_path(path, version.size).digest == version.digest


def _paths(registry: Registry, name: str, version: VersionRecord) -> list[str]:
    """List where a version may be. A path that a later version came from has that one now."""
    record = registry.get(name) or registry.index.record(split_digest(name)[0])
    later = [each.source for each in record.versions if each.created_at > version.created_at]
    paths = []
    if version.location and version.source not in later:
        paths.append(version.source)
    if version.stored and not registry.files.is_remote:
        with contextlib.suppress(NotFoundError):
            paths.append(str(registry.files.fetch(version.digest, version.size)))
    return paths


def _wanted(registry: Registry, record: NameRecord) -> Iterator[tuple[str, VersionRecord]]:
    """Yield the names and versions that a plain replica needs for a record. It has no mixes."""
    versions = {record.name: record.current}
    for target in record.targets:
        if target.digest:
            versions[target.model] = registry.version(target.name, target.digest)
    for name, version in versions.items():
        if version and not version.parts:
            yield name, version


def _with_whole_digest(registry: Registry, model: str) -> str:
    resolved = None if registry.get(model) else registry.resolve(model)
    if resolved and resolved.version:
        return f"{resolved.name}@{resolved.version.digest}"
    return model


def _is_spare_version(registry: Registry, listed_name: str) -> bool:
    name, digest = split_digest(listed_name)
    if digest is None or registry.get(listed_name) or registry.index.record(name).is_empty:
        return False
    return not registry.index.is_referenced(name, digest)
