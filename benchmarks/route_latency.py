"""Times a routing decision among 256 replicas, and what `manylora route` adds to a request.

    python benchmarks/route_latency.py

The proxy runs as its own process, before a stub replica in another. Requests alternate between the
stub and the proxy.
"""

import asyncio
import contextlib
import json
import multiprocessing
import re
import socket
import subprocess
import sys
import time
from collections import deque

import aiohttp
import numpy as np
import psutil
import uvloop
from aiohttp import web

from manylora.router.fleet import Fleet
from manylora.router.inspection import inspect_body
from manylora.router.replica import Replica
from manylora.router.reports import Listing
from manylora.router.settings import FleetSettings

REPLICAS, ADAPTERS, IN_FLIGHT_EACH, DECISIONS = 256, 100_000, 35, 50_000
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
    """From a 1 KB body to a replica, with Zipf traffic and busy replicas. In ms."""
    weights = 1 / np.arange(1, ADAPTERS + 1)
    ranks = np.random.default_rng(0).choice(ADAPTERS, DECISIONS, p=weights / weights.sum())
    async with contextlib.aclosing(Fleet(FleetSettings())) as fleet:
        for number in range(REPLICAS):  # Entered by hand, so that nothing polls them.
            replica = fleet.replicas[url] = Replica(
                url := f"http://replica-{number}:80", fleet.session, fleet.settings
            )
            replica.listing = Listing(frozenset({"base"}), on_demand=True, native=True)
            fleet.directory.replace(Listing(), replica.listing)
            fleet.placement.add(url)
        routes, times = deque(), []
        for number, rank in enumerate(ranks.tolist()):
            body = request_body("base" if base else f"adapter-{rank}", number)
            start = time.perf_counter()
            routes.append(fleet.choose(*inspect_body(body)))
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
    """For each URL, the time to the end of each streamed answer. In ms."""
    times = np.empty((len(urls), REQUESTS))
    async with aiohttp.ClientSession(headers={"content-type": "application/json"}) as session:
        while not (await session.get(f"{urls[-1]}/health")).ok:
            await asyncio.sleep(0.1)
        for number in range(REQUESTS):
            for index, url in enumerate(urls):
                body, start = request_body("sql", number), time.perf_counter()
                async with session.post(
                    f"{url}/v1/completions", data=body, raise_for_status=True
                ) as response:
                    await response.read()
                times[index, number] = 1000 * (time.perf_counter() - start)
    return times


def show(label: str, times: np.ndarray) -> None:
    print(
        f"{label:46} p50 {np.percentile(times, 50):.3f} ms   p99 {np.percentile(times, 99):.3f} ms"
    )


def main() -> None:
    show(f"decision at {REPLICAS} replicas, adapters", uvloop.run(time_decisions(base=False)))
    show(f"decision at {REPLICAS} replicas, base model", uvloop.run(time_decisions(base=True)))

    listener = socket.create_server(("127.0.0.1", 0))
    stub = multiprocessing.Process(target=run_stub, args=(listener,), daemon=True)
    stub.start()
    direct = f"http://127.0.0.1:{listener.getsockname()[1]}"
    command = [sys.executable, "-m", "manylora", "route", "--replica", direct, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as proxy:
        try:
            proxied = next(
                found[1]
                for line in proxy.stderr
                if (found := re.search(r"Listening on (\S+)", line))
            )
            before = sum(psutil.Process(proxy.pid).cpu_times()[:2])
            alone, through = uvloop.run(time_requests(direct, proxied))
            spent = sum(psutil.Process(proxy.pid).cpu_times()[:2]) - before
        finally:
            proxy.terminate()
    show("request, direct", alone)
    show("request, through the proxy", through)
    print(f"the proxy adds {np.median(through) - np.median(alone):.2f} ms at p50", end=", ")
    print(f"and uses {1000 * spent / REQUESTS:.2f} ms of CPU a request")


if __name__ == "__main__":
    main()
