"""The bill: what is counted for a request, and the route that reads it."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial

from fastapi import Request, Response

from manylora.frontend.job import Job
from manylora.http.usage import read_query, usage_response
from manylora.registry.registry import Registry
from manylora.registry.usage import UsageLog
from manylora.server.service import CallerOf, Service, service_of


async def show_usage(request: Request, caller: CallerOf) -> Response:
    """Requests and tokens by day, tenant, adapter and digest.

    The filters are `tenant`, `adapter`, `digest`, `since` and `until`. `format=csv` gives CSV.
    `top=adapter` or `top=tenant` sums the rows by day and by the largest of those.
    """
    usage = service_of(request).usage
    query = read_query(caller, request.url.query, request.headers)
    rows = await usage.read(query.wanted)
    return await usage_response(rows, query, usage.registry_id)


@contextlib.asynccontextmanager
async def recording_usage(service: Service, registry: Registry) -> AsyncIterator[None]:
    """Count the requests that end while the block runs."""
    service.engine.on_job_done = partial(_record, service.usage)
    async with service.usage.writing_to(registry):
        yield


def _record(usage: UsageLog, job: Job) -> None:
    """A request that fails before its client has had any of it is free, as it may be retried."""
    if job.error and not job.has_answered:
        return
    counts = job.token_counts()
    if any(counts):
        metrics = job.first_metrics
        usage.add(metrics.tenant, metrics.adapter_name or "", metrics.adapter_digest or "", *counts)
