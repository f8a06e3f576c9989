"""How many tokens a second the HTTP front end can stream on one core.

The real server, with a real tokenizer, runs pinned to one core. A fake engine and the clients run
in other processes. The engine gives each request one token a step, and takes the next step when the
clients have them all. So every token is an event of its own: a server that falls behind would
otherwise merge tokens, which costs less.
"""

import argparse
import asyncio
import ctypes
import functools
import json
import statistics
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import uvloop

from manylora.bench.flags import count, number
from manylora.bench.probes import fake_engine
from manylora.bench.record import Recorder
from manylora.bench.systems.server import ServerProcess, start_server

SUMMARY = "how many tokens a second the HTTP front end streams on one core"

_END_OF_RESPONSE = b"\r\n0\r\n\r\n"
_WARM_UP_STEPS = 20


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--connections", type=count, default=256, help="default: %(default)s")
    add("--tokens", type=count, default=256, help="the mean length of an answer")
    add("--seconds", type=number, default=10, help="default: %(default)s")


def run(args: argparse.Namespace, scratch: Path, recorder: Recorder) -> None:
    scratch.mkdir(parents=True, exist_ok=True)
    counter = scratch / "received-tokens"
    counter.write_bytes(bytes(8))
    arguments = [str(counter), "--registry", str(scratch / "registry")]  # so that usage is written
    with start_server(arguments, scratch, module=fake_engine.__name__) as server:
        uvloop.run(_measure(server, fake_engine.shared_counter(counter), args, recorder))


class _CountingClient(asyncio.Protocol):
    """Asks again as soon as an answer ends, and counts tokens without parsing them."""

    def __init__(self, request: bytes, received: ctypes.c_int64) -> None:
        self._request = request
        self._received = received
        self._tail = b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        if b'{"error"' in data:
            raise SystemExit(data.decode())  # the loop would only log any other exception
        self._received.value += data.count(b'"stop_reason"')
        self._tail = (self._tail + data)[-len(_END_OF_RESPONSE) :]
        if self._tail == _END_OF_RESPONSE:
            self._transport.write(self._request)


def _chat_request(max_tokens: int) -> bytes:
    messages = [{"role": "user", "content": "Tell me about lighthouses. " * 20}]
    body = json.dumps({"messages": messages, "max_tokens": max_tokens, "stream": True})
    head = f"host: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    return f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()


async def _time_scrape(port: int) -> float:
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET /metrics HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")
    await reader.read()
    writer.close()
    return time.perf_counter() - start


async def _measure(
    server: ServerProcess, received: ctypes.c_int64, args: argparse.Namespace, recorder: Recorder
) -> None:
    port = urlsplit(server.url).port
    assert port is not None
    loop = asyncio.get_running_loop()
    transports = []
    for index in range(args.connections):
        # The lengths differ, so that the answers do not all end together.
        request = _chat_request(args.tokens // 2 + index * args.tokens // args.connections)
        client = functools.partial(_CountingClient, request, received)
        transport, _ = await loop.create_connection(client, "127.0.0.1", port)
        transports.append(transport)
    while received.value < _WARM_UP_STEPS * args.connections:
        server.check_alive()
        await asyncio.sleep(0.2)

    start = time.monotonic()
    cpu_before = server.cpu_seconds()
    tokens_before = received.value
    scrapes = []
    while time.monotonic() < start + args.seconds:
        scrapes.append(await _time_scrape(port))
        await asyncio.sleep(0.05)  # as a gateway does
    seconds = time.monotonic() - start
    cpu_seconds = server.cpu_seconds() - cpu_before
    tokens = received.value - tokens_before
    for transport in transports:
        transport.abort()

    scrape_ms = 1000 * statistics.median(scrapes)
    recorder.add(
        {
            "seconds": seconds,
            "cpu_seconds": cpu_seconds,
            "tokens_per_second": tokens / seconds,
            "scrape_ms": scrape_ms,
        },
        f"{args.connections} streams of chat, {seconds:.0f} s, server at "
        f"{cpu_seconds / seconds:.0%} of one core",
        f"{tokens / seconds:,.0f} tokens/s; {tokens / cpu_seconds:,.0f} tokens per second of the "
        "server's CPU time",
        f"/metrics beside them: {scrape_ms:.1f} ms at p50",
    )
