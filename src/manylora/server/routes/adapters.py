"""The routes that list, load and unload adapters."""

import asyncio
import contextlib

from fastapi import HTTPException, Request, Response
from fastapi.responses import PlainTextResponse

from manylora.catalog.version import Version
from manylora.http.errors import word
from manylora.http.identity import ADAPTER_HEADER, format_identity
from manylora.http.uploads import from_thread, read_pieces
from manylora.server.routes.route import json_response
from manylora.server.routes.schemas import ClearRequest, LoadRequest, Object, UnloadRequest
from manylora.server.service import CallerOf, Service, service_of
from manylora.sources.upload import Upload
from manylora.tenancy.caller import Caller


async def list_models(request: Request, caller: CallerOf) -> Response:
    """The base model under each of its names, then every loaded adapter, resident or not."""
    service = service_of(request)
    cards = [_card(service, caller, name) for name in service.base_names]
    cards += [
        _card(service, caller, version.name, version)
        for version in service.engine.catalog.statuses()
    ]
    return json_response({"object": "list", "data": cards})


async def show_model(name: str, request: Request, caller: CallerOf) -> Response:
    """One entry of /v1/models."""
    service = service_of(request)
    version = None if name in service.base_names else service.engine.catalog.status(name)
    return json_response(_card(service, caller, name, version))


async def list_adapters(request: Request, caller: CallerOf) -> Response:
    """Each adapter's digest, rank, targets, tier, traffic and last error."""
    service = service_of(request)
    engine = service.engine
    entries = [
        _entry(service, version.name) | _details(version, caller)
        for version in engine.catalog.statuses()
    ]
    for name, error in engine.catalog.failures().items():
        failure = {
            "last_error": word(error, caller),
            "retryable": engine.catalog.failure_may_pass(name),
        }
        entries.append(_entry(service, name) | failure)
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
        "data": entries,
    }
    return json_response(content)


async def load(body: LoadRequest, request: Request) -> Response:
    """Load an adapter or a mix under a new name, or with `load_inplace` swap it in under an
    existing one.
    """
    service = allowing_changes(request)
    name = body.lora_name
    version = await service.engine.catalog.load(
        name,
        body.source(),
        inplace=body.load_inplace,
        confined=True,
        pinned=body.pinned,
        via="runtime",
    )
    return _loaded(version)


async def upload(name: str, request: Request, pinned: bool | None = None) -> Response:
    """Load or swap an adapter from the body, which is its folder as an uncompressed tar archive."""
    catalog = allowing_changes(request).engine.catalog
    loop = asyncio.get_running_loop()

    def fill(files: Upload) -> None:
        with contextlib.closing(from_thread(read_pieces(request.receive), loop)) as pieces:
            files.unpack(pieces)

    return _loaded(await catalog.upload(name, fill, pinned=pinned))


async def unload(body: UnloadRequest, request: Request) -> Response:
    """Forget a name. Running requests finish, and then the memory is freed."""
    service = allowing_changes(request)

    async def change() -> None:
        await service.engine.catalog.unload(body.lora_name)
        service.metrics.adapters.forget(body.lora_name)

    await asyncio.shield(change())  # A client that leaves does not cut it short.
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


async def clear_errors(body: ClearRequest, request: Request) -> Response:
    """Forget the last error of one name, or of all."""
    service_of(request).engine.catalog.clear_errors(body.lora_name)
    return PlainTextResponse("Success.")


def allowing_changes(request: Request) -> Service:
    """Return the service, or refuse the request if the server takes no changes."""
    service = service_of(request)
    if not service.allow_runtime_lora:
        raise HTTPException(
            403,
            "Loading, unloading and pausing are off. Start the server with --allow-runtime-lora.",
        )
    return service


def _loaded(version: Version) -> Response:
    headers = {ADAPTER_HEADER: format_identity(version.name, version.adapter.ref.digest)}
    return PlainTextResponse(
        f"Success: LoRA adapter '{version.name}' added successfully.", headers=headers
    )


def _card(service: Service, caller: Caller, name: str, version: Version | None = None) -> Object:
    if caller.rights:
        root = name  # a tenant sees no path
    elif version:
        root = version.source
    else:
        root = service.engine.args.model
    return {
        "id": name,
        "object": "model",
        "created": int(version.loaded_at if version else service.metrics.started_at),
        "owned_by": "manylora",
        "root": root,
        "parent": service.base_names[0] if version else None,
        "max_model_len": None if version else service.engine.max_model_len,
        "permission": [],
    }


def _entry(service: Service, name: str) -> Object:
    totals = service.metrics.adapters.totals(name)
    return {
        "id": name,
        "object": "adapter",
        **dict.fromkeys(("origin", "source", "digest", "rank", "bytes", "tier")),
        "targets": [],
        "pinned": False,
        "requests": totals.requests,
        "tokens": totals.tokens,
        "warnings": [],
    }


def _details(version: Version, caller: Caller) -> Object:
    return {
        "origin": version.via,
        "source": None if caller.rights else version.source,
        "digest": version.adapter.ref.digest,
        "rank": version.adapter.rank,
        "bytes": version.adapter.nbytes,
        "tier": version.tier,
        "targets": version.adapter.targets,
        "pinned": version.pinned,
        "warnings": [word(warning, caller) for warning in version.adapter.warnings],
        "last_error": version.last_error and word(version.last_error, caller),
    }
