"""The routes that change adapters, and that hand out their files."""

import asyncio

from fastapi import HTTPException, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from manylora.http.identity import ADAPTER_HEADER, format_identity
from manylora.http.uploads import archive_pieces, read_pieces, unpacking
from manylora.registry.aliases import parse_alias
from manylora.server.routes.schemas import ClearRequest, LoadRequest, UnloadRequest
from manylora.server.service import CallerOf, Service, service_of
from manylora.tenancy.caller import Caller


async def load(body: LoadRequest, request: Request, caller: CallerOf) -> Response:
    """Load an adapter, a mix or an alias under a new name, or with `load_inplace` swap it in under
    an existing one.
    """
    service = allowing_changes(request)
    view = service.engine.catalog.view(caller)
    name = body.lora_name
    body.check_one_source()
    if body.alias is not None:
        targets = parse_alias(body.alias)
        await view.alias(name, targets, inplace=body.load_inplace, pinned=body.pinned)
        record = service.engine.catalog.registry.get(name)
        return _loaded(name, record.digest if record else None)
    version = await view.load(
        name, body.source(), inplace=body.load_inplace, confined=True, pinned=body.pinned
    )
    return _loaded(name, version.digest)


async def upload(
    name: str, request: Request, caller: CallerOf, pinned: bool | None = None
) -> Response:
    """Load or swap an adapter from the body, which is its folder as an uncompressed tar archive."""
    service = allowing_changes(request)
    fill = unpacking(read_pieces(request.receive))
    version = await service.engine.catalog.view(caller).upload(name, fill, pinned=pinned)
    return _loaded(name, version.digest)


async def unload(body: UnloadRequest, request: Request, caller: CallerOf) -> Response:
    """Forget a name and its versions. Running requests finish, and then the memory is freed."""
    return await delete(body.lora_name, request, caller)


async def delete(name: str, request: Request, caller: CallerOf) -> Response:
    """As /v1/unload_lora_adapter."""
    service = allowing_changes(request)

    async def change() -> None:
        await service.engine.catalog.view(caller).unload(name)
        service.metrics.forget(name)

    await asyncio.shield(change())  # A client that leaves does not cut it short.
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


async def download(model: str, request: Request, caller: Caller) -> Response:
    """Send the files of NAME or NAME@DIGEST. A server that takes no changes gives none out."""
    version, archive = await allowing_changes(request).engine.catalog.view(caller).download(model)
    headers = {
        ADAPTER_HEADER: format_identity(version.name, version.digest),
        "content-length": str(archive.size),
    }
    return StreamingResponse(
        archive_pieces(archive), headers=headers, media_type="application/x-tar"
    )


async def clear_errors(body: ClearRequest, request: Request, caller: CallerOf) -> Response:
    """Forget the last error of one name, or of all."""
    service_of(request).engine.catalog.view(caller).clear_errors(body.lora_name)
    return PlainTextResponse("Success.")


def allowing_changes(request: Request) -> Service:
    """Return the service, or refuse the request if the server takes no changes."""
    service = service_of(request)
    if not service.allow_runtime_lora:
        raise HTTPException(
            403,
            "Loading, unloading, downloading and pausing are off. Start the server with "
            "--allow-runtime-lora.",
        )
    return service


def _loaded(name: str, digest: str | None) -> Response:
    headers = {ADAPTER_HEADER: format_identity(name, digest)} if digest else None
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.", headers=headers)
