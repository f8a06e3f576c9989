"""The routes that the console reads."""

import msgspec
from fastapi import Request, Response

from manylora.catalog.view import NameStatus
from manylora.http.console import (
    AdapterDetail,
    AdapterRow,
    ConsoleStatus,
    NameQuery,
    Search,
    may_change,
    rights_of,
)
from manylora.http.page import page_response
from manylora.http.records import history_for, parse_query
from manylora.server.routes.listings import adapter_entry
from manylora.server.routes.route import json_response
from manylora.server.routes.schemas import Object
from manylora.server.service import CallerOf, Service, service_of
from manylora.tenancy.caller import Caller


async def send_file(request: Request) -> Response:
    """The console's page, or one of its scripts."""
    return page_response(request.scope)


async def show_status(request: Request, caller: CallerOf) -> Response:
    """For the console: what is served, what the key may do, and the load."""
    service = service_of(request)
    engine = service.engine
    await engine.check_health()
    traffic = service.metrics.traffic.total(caller)
    if not caller.rights:  # the engine's own counters also have the requests that are running
        traffic = msgspec.structs.replace(
            traffic,
            prompt_tokens=engine.prompt_tokens_total,
            generation_tokens=engine.generation_tokens_total,
        )
    status = ConsoleStatus(
        key=rights_of(caller),
        base_model=service.base_names[0],
        task=engine.info.task,
        takes_images=engine.info.images is not None,
        takes_changes=service.allow_runtime_lora,
        is_paused=await engine.is_paused(),
        running=engine.stats.running,
        waiting=engine.num_waiting,
        stalled_seconds=engine.stalled_seconds,
        traffic=traffic,
        epoch=str(service.metrics.started_at),
        adapter_bytes=engine.stats.adapter_bytes,
        adapter_budget=engine.info.adapter_memory,
    )
    return json_response(status)


async def search_adapters(request: Request, caller: CallerOf) -> Response:
    """For the console: the first `limit` names that contain each word of `name`.

    Those with problems come first, and then the busiest.
    """
    service = service_of(request)
    search: Search[NameStatus] = Search(parse_query(request.url.query, NameQuery))
    view = service.engine.catalog.view(caller)
    async for status in view.statuses(search.matches):
        requests = service.metrics.traffic.of(caller, status.name).requests
        search.add(status.name, (_urgency(status), -requests, status.version is None), status)
    rows = [msgspec.convert(_row(service, caller, status), AdapterRow) for status in search.best()]
    return json_response({"count": search.count, "data": rows, "is_listing": not view.is_listed})


async def show_adapter(request: Request, caller: CallerOf) -> Response:
    """For the console: the adapter called `name`, with each version's traffic and latency."""
    service = service_of(request)
    name = parse_query(request.url.query, NameQuery).name
    status = await service.engine.catalog.view(caller).status(name)
    detail = msgspec.convert(_row(service, caller, status), AdapterDetail)
    detail.may_change = service.allow_runtime_lora and may_change(caller, name)
    names = [name]
    if status.record:
        detail.versions = history_for(caller, status.record)["versions"]
        names += [target.name for target in status.record.targets]
    for each in filter(caller.sees, names):
        detail.traffic[each] = service.metrics.traffic.of(caller, each).versions
    return json_response(detail)


def _urgency(status: NameStatus) -> int:
    version = status.version
    if status.failure or (version and version.last_error):
        return 0
    if version and version.adapter.warnings:
        return 1
    return 2


def _row(service: Service, caller: Caller, status: NameStatus) -> Object:
    row = adapter_entry(service, caller, status)
    row["requests"] = service.metrics.traffic.of(caller, status.name).requests
    row["errors"] = [str(row["last_error"])] if row["last_error"] else []
    return row
