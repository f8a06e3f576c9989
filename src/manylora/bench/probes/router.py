"""Times a routing decision among 256 replicas, and what `manylora route` adds to a request.

The proxy runs as its own process, before a stub replica in another. Requests alternate between the
stub and the proxy.
"""

import argparse
import asyncio
import json
import multiprocessing
import socket
import time
from collections import deque
from pathlib import Path

import aiohttp
import numpy as np
import uvloop
from aiohttp import web

from manylora.bench.record import Recorder
from manylora.bench.summary import distribution
from manylora.bench.systems.server import start_server
from manylora.registry.registry import Registry
from manylora.router.fleet import Assignment, open_fleet
from manylora.router.inspection import inspect_body
from manylora.router.replica import Replica
from manylora.router.reports import ReplicaListing
from manylora.router.settings import FleetSettings
from manylora.sources.cache import DiskCache
from manylora.tenancy.caller import OPERATOR

SUMMARY = "what the router costs a request"

REPLICAS = 256
ADAPTERS = 100_000
IN_FLIGHT_EACH = 35
DECISIONS = 50_000
REQUESTS = 2000
METRICS = """vllm:num_requests_running 0
vllm:num_requests_waiting 0
vllm:lora_requests_info{max_lora="8",running_lora_adapters="sql"} 1
"""


def request_body(model: str, number: int) -> bytes:
    return json.dumps(
        {"model": model, "prompt": f"{number} " + "word " * 200, "stream": True}
    ).encode()


async def time_decisions(base: bool) -> np.ndarray:
    """Return the ms from a 1 KB body to its replica, with Zipf traffic and busy replicas."""
    weights = 1 / np.arange(1, ADAPTERS + 1)
    ranks = np.random.default_rng(0).choice(ADAPTERS, DECISIONS, p=weights / weights.sum())
    async with open_fleet(FleetSettings(), Registry.transient(DiskCache())) as fleet:
        for number in range(REPLICAS):  # Entered by hand, so that nothing polls them.
            url = f"http://replica-{number}:80"
            replica = Replica(url, fleet.session, fleet.settings)
            fleet.replicas[url] = replica
            replica.listing = ReplicaListing(frozenset({"base"}), on_demand=True, native=True)
            fleet.directory.replace(ReplicaListing(), replica.listing)
            fleet.placement.add(url)
        routes: deque[Assignment] = deque()
        times = []
        for number, rank in enumerate(ranks.tolist()):
            body = request_body("base" if base else f"adapter-{rank}", number)
            start = time.perf_counter()
            routes.append(fleet.choose(OPERATOR, *inspect_body(OPERATOR, body)))
            times.append(time.perf_counter() - start)
            if len(routes) > REPLICAS * IN_FLIGHT_EACH:
                fleet.release(routes.popleft())
    return 1000 * np.array(times[REPLICAS * IN_FLIGHT_EACH :])


def run_stub(listener: socket.socket) -> None:
    pages = {
        "/health": "",
        "/metrics": METRICS,
        "/v1/models": '{"data": [{"id": "sql", "parent": "base"}]}',
    }

    async def answer(request: web.Request) -> web.StreamResponse:
        if request.method == "GET":
            return web.Response(
                text=pages.get(request.path), status=200 if request.path in pages else 404
            )
        await request.read()
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'data: {"choices": [{"text": "word"}]}\n\n')
        await response.write(b"data: [DONE]\n\n")
        return response

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    web.run_app(app, sock=listener, print=None, access_log=None, loop=uvloop.new_event_loop())


async def time_requests(*urls: str) -> np.ndarray:
    """Return, for each URL, the ms to the end of each streamed answer."""
    times = np.empty((len(urls), REQUESTS))
    async with aiohttp.ClientSession(headers={"content-type": "application/json"}) as session:
        while not (await session.get(f"{urls[-1]}/health")).ok:
            await asyncio.sleep(0.1)
        for number in range(REQUESTS):
            for index, url in enumerate(urls):
                body = request_body("sql", number)
                start = time.perf_counter()
                async with session.post(
                    f"{url}/v1/completions", data=body, raise_for_status=True
                ) as response:
                    await response.read()
                times[index, number] = 1000 * (time.perf_counter() - start)
    return times


def add_flags(parser: argparse.ArgumentParser) -> None:
    """This probe has no flags of its own."""


def run(args: argparse.Namespace, scratch: Path, recorder: Recorder) -> None:
    def report(case: str, times: np.ndarray) -> None:
        ms = distribution(times)
        line = f"{case:46} p50 {ms['p50']:.3f} ms   p99 {ms['p99']:.3f} ms"
        recorder.add({"case": case, "ms": ms}, line)

    report(f"decision at {REPLICAS} replicas, adapters", uvloop.run(time_decisions(base=False)))
    report(f"decision at {REPLICAS} replicas, base model", uvloop.run(time_decisions(base=True)))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        stub_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        stub = multiprocessing.Process(target=run_stub, args=[listener], daemon=True)
        stub.start()
    try:
        with start_server(["route", "--replica", stub_url], scratch) as proxy:
            cpu_before = proxy.cpu_seconds()
            direct, proxied = uvloop.run(time_requests(stub_url, proxy.url))
            cpu_ms = 1000 * (proxy.cpu_seconds() - cpu_before) / REQUESTS
    finally:
        stub.kill()
        stub.join()
    report("request, direct", direct)
    report("request, through the proxy", proxied)
    added_ms = float(np.median(proxied) - np.median(direct))
    recorder.add(
        {"added_ms": added_ms, "cpu_ms": cpu_ms},
        f"the proxy adds {added_ms:.2f} ms at p50, and uses {cpu_ms:.2f} ms of CPU a request",
    )
