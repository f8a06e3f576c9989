"""The routes that describe the base model, the adapters and their changes."""

import msgspec
from fastapi import Request, Response

from manylora.catalog.view import NameStatus
from manylora.errors import ErrorText
from manylora.http.errors import word
from manylora.http.records import audit_for, history_for, pointer_for
from manylora.server.routes import adapters
from manylora.server.routes.route import json_response
from manylora.server.routes.schemas import Object
from manylora.server.service import CallerOf, Service, service_of
from manylora.tenancy.caller import OPERATOR, Caller

_REFUSED_SWAP = "This version still serves. Its replacement was not loaded: "


async def list_models(request: Request, caller: CallerOf) -> Response:
    """The base model under each of its names, then every adapter, loaded or not."""
    service = service_of(request)
    cards = [_encoded(_base_card(service, caller, name)) for name in service.base_names]
    async for status in service.engine.catalog.view(caller).statuses():
        if status.is_served:
            cards.append(_encoded(_card(service, caller, status)))
    return json_response({"object": "list", "data": cards})


async def show_model(name: str, request: Request, caller: CallerOf) -> Response:
    """One entry of /v1/models."""
    service = service_of(request)
    if name in service.base_names:
        return json_response(_base_card(service, caller, name))
    status = await service.engine.catalog.view(caller).status(name)
    return json_response(_card(service, caller, status))


async def list_adapters(request: Request, caller: CallerOf) -> Response:
    """Each adapter's digest, rank, targets, tier, traffic and last error."""
    service = service_of(request)
    engine = service.engine
    statuses = engine.catalog.view(caller).statuses()
    entries = [_encoded(adapter_entry(service, caller, status)) async for status in statuses]
    content = {
        "object": "list",
        "base_models": service.base_names,
        "task": engine.info.task,
        "on_demand": bool(engine.args.adapter_source),
        "runtime_loading": service.allow_runtime_lora,
        "device_bytes": engine.stats.adapter_bytes,
        "device_budget": engine.info.adapter_memory,
        "tenants": bool(caller.tenant),
        "tenant": caller.tenant if caller.rights else None,
        "registry": None if caller.rights else engine.catalog.registry.id,
        "data": entries,
    }
    return json_response(content)


async def show_adapter(
    name: str, request: Request, caller: CallerOf, download: bool = False
) -> Response:
    """One entry of /v1/adapters, with its versions. With `download`, its files as a tar archive."""
    if download:
        return await adapters.download(name, request, caller)
    service = service_of(request)
    status = await service.engine.catalog.view(caller).status(name)
    history: Object = {"author": None, "updated_at": None, "versions": []}
    if status.record:
        history = history_for(caller, status.record)
    return json_response(adapter_entry(service, caller, status) | history)


async def list_changes(request: Request, caller: CallerOf) -> Response:
    """Who changed which name, from what to what, and when. The newest come first.

    It takes `name` and `limit`. For the next page, give the last entry's id as `before`.
    """
    registry = service_of(request).engine.catalog.registry
    return json_response(await audit_for(registry, caller, request.url.query))


def _encoded(entry: Object) -> msgspec.Raw:
    """Encode an entry at once, so that a long listing is not encoded in one long call."""
    return msgspec.Raw(msgspec.json.encode(entry))


def _base_card(service: Service, caller: Caller, name: str) -> Object:
    return {
        "id": name,
        "object": "model",
        "created": int(service.metrics.started_at),
        "owned_by": "manylora",
        "root": name if caller.rights else service.engine.args.model,  # a tenant sees no path
        "parent": None,
        "max_model_len": service.engine.max_model_len,
        "permission": [],
    }


def _card(service: Service, caller: Caller, status: NameStatus) -> Object:
    card = _base_card(service, caller, status.name)
    card.update(parent=service.base_names[0], max_model_len=None, root=status.name)
    if status.source and not caller.rights:
        card["root"] = status.source
    if status.record:
        card["created"] = int(status.record.updated_at)
    elif status.version:
        card["created"] = int(status.version.loaded_at)
    return card


def adapter_entry(service: Service, caller: Caller, status: NameStatus) -> Object:
    totals = service.metrics.traffic.of(OPERATOR, status.name)
    error = _last_error(status)
    entry: Object = {
        "id": status.name,
        "object": "adapter",
        "origin": "source" if status.source else None,
        "source": None if caller.rights else status.source,
        **dict.fromkeys(("digest", "alias", "rank", "bytes", "tier")),
        "targets": [],
        "pinned": False,
        "requests": totals.requests,
        "tokens": totals.tokens,
        "warnings": [],
        "last_error": error and word(error, caller),
    }
    if status.failure:
        entry["retryable"] = status.failure.may_pass
    record = status.record
    if record:
        entry.update(origin=record.origin, pinned=record.pinned)
        if record.current:
            entry.update(digest=record.digest, rank=record.current.rank, tier="disk")
        else:
            entry["alias"] = pointer_for(caller, record.pointer)
    version = status.version
    if version:
        entry.update(
            digest=version.digest,
            rank=version.adapter.rank,
            bytes=version.adapter.nbytes,
            tier=version.tier,
            targets=version.adapter.targets,
            warnings=[word(warning, caller) for warning in version.adapter.warnings],
        )
    return entry


def _last_error(status: NameStatus) -> str | None:
    failure = status.failure
    if failure is None:
        return status.version.last_error if status.version else None
    still_serves = status.version or (status.record and failure.is_change)
    return ErrorText(_REFUSED_SWAP, failure.message) if still_serves else failure.message
