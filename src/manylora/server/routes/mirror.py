"""The routes by which a router brings this server into line with its registry."""

import asyncio
from typing import Annotated

import msgspec
from fastapi import Query, Request, Response
from fastapi.responses import StreamingResponse

from manylora.errors import RequestError, UnavailableError
from manylora.http.bodies import decode_json
from manylora.http.uploads import archive_pieces, read_pieces, unpacking
from manylora.registry import mirror
from manylora.server.routes.adapters import allowing_changes
from manylora.server.routes.route import json_response
from manylora.server.service import CallerOf, service_of

Digest = Annotated[str, Query(pattern="^[0-9a-f]{64}$")]


async def take_offer(request: Request) -> Response:
    """Take a router's record of one name if that is the later, and answer with this server's."""
    service = allowing_changes(request)
    registry = service.engine.catalog.registry
    try:
        offer = decode_json(await request.body(), mirror.Offer)
    except msgspec.ValidationError as error:
        raise RequestError(f"The body is not a router's record of a name: {error}.") from None
    result = await asyncio.shield(mirror.take(registry, offer))
    name = offer.copy.record.name
    if mirror.changed_at(result.copy.record) and not result.copy.record.is_served:
        service.metrics.forget(name)
    return json_response(result)


async def take_files(request: Request, digest: Digest) -> Response:
    """Store the files of a version, from a tar archive, for a record that follows."""
    engine = allowing_changes(request).engine
    fill = unpacking(read_pieces(request.receive))
    await mirror.take_files(engine.catalog.registry, digest, fill, engine.config.max_adapter_bytes)
    return Response()


async def send_files(request: Request, digest: Digest, size: int) -> Response:
    """The stored files of a version, as a tar archive."""
    registry = allowing_changes(request).engine.catalog.registry
    archive = await mirror.open_files(registry, digest, size)
    return StreamingResponse(archive_pieces(archive), media_type="application/x-tar")


async def follow(
    request: Request, caller: CallerOf, revision: int = 0, load: str | None = None
) -> Response:
    """Answer once this server has reached a revision of its registry, and has loaded a name."""
    catalog = service_of(request).engine.catalog
    registry = catalog.registry
    if registry.revision < revision:
        await registry.catch_up()
    if registry.revision < revision:
        raise UnavailableError(f"The registry has only reached revision {registry.revision}.")
    if load is not None and registry.get(load):
        for name, version, _ in registry.index.leaves(load):
            is_fixed = version is not None and registry.index.record(name).digest != version.digest
            model = f"{name}@{version.digest}" if version and is_fixed else name
            (await catalog.view(caller).acquire(model)).release()
    return Response()
