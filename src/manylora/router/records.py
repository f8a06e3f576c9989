"""The routes that the router answers from its own registry."""

from typing import Any

from manylora.errors import NotFoundError, RequestError
from manylora.http.records import history_for, pointer_for
from manylora.registry.records import NameRecord
from manylora.router.fleet import Fleet
from manylora.tenancy.caller import Caller


def list_adapters(fleet: Fleet, caller: Caller) -> dict[str, Any]:
    """For a fleet in which no replica can say more."""
    records = [record for record in fleet.registry.records() if caller.sees(record.name)]
    return {"object": "list", "data": [_entry(caller, record) for record in records]}


def show_adapter(fleet: Fleet, caller: Caller, name: str, query: str) -> dict[str, Any]:
    if query:
        raise RequestError("A download needs a manylora replica, and none is up.")
    record = fleet.registry.get(name)
    if record is None or not caller.sees(name):
        raise NotFoundError(f"No adapter named {name[:256]!r} was loaded through the router.")
    return _entry(caller, record) | history_for(caller, record)


def _entry(caller: Caller, record: NameRecord) -> dict[str, Any]:
    current = record.current
    return {
        "id": record.name,
        "object": "adapter",
        "origin": record.origin,
        "source": current.source if current and not caller.rights else None,
        "digest": record.digest,
        "alias": pointer_for(caller, record.pointer) if record.targets else None,
        "pinned": record.pinned,
    }
