"""How many tokens a second the HTTP front end can stream on one core.

    python benchmarks/frontend.py

The real server, with a real tokenizer, runs pinned to one core. A fake engine and the clients run
in other processes. The engine gives each request one token a step, and takes the next step when the
clients have them all. So every token is an event of its own: a server that falls behind would
otherwise merge tokens, which costs less.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import statistics
import threading
import time

import psutil
import uvloop

from manylora.protocol import ModelInfo, Progress, Shutdown, Stats, Submit, Update

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer and chat template
INFO = ModelInfo(
    architecture="Fake",
    task="generate",
    device="cpu",
    dtype="float32",
    max_model_len=8192,
    vocab_size=49_152,
    eos_token_ids=(2,),
    labels=(),
    kv_pages=2**16,
    adapter_memory=2**30,
    host_adapter_memory=0,
)


def fake_engine(connection, received):
    rng, remaining, sent = random.Random(0), {}, 0
    while True:
        while connection.poll() or received.value < sent or not remaining:
            if not connection.poll(0.001):
                continue
            command = connection.recv()
            if isinstance(command, Shutdown):
                return
            if isinstance(command, Submit):
                remaining |= {request.id: request.params.max_tokens for request in command.requests}
        updates = [
            Update(
                key, None, [rng.randrange(300, INFO.vocab_size)], "length" if left == 1 else None
            )
            for key, left in remaining.items()
        ]
        remaining = {key: left - 1 for key, left in remaining.items() if left > 1}
        sent += len(updates)
        connection.send(Progress(updates, Stats(running=len(remaining))))


class FakeChannel:
    """Like the real channel, it unpickles each step's events on a thread of the server's."""

    def __init__(self, connection, deliver):
        self.send = connection.send
        threading.Thread(target=self._read, args=[connection, deliver], daemon=True).start()

    def _read(self, connection, deliver):
        while True:
            deliver(connection.recv())

    def wait_ready(self):
        return INFO

    def close(self):
        self.send(Shutdown())


def server(engine_connection, report):
    from manylora.config.args import AsyncEngineArgs
    from manylora.http.listener import Listener
    from manylora.http.settings import HttpSettings
    from manylora.server.lifecycle import run

    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    listener = Listener(HttpSettings(port=0, shutdown_timeout=60))
    report.send(int(listener.url.rpartition(":")[2]))
    args = AsyncEngineArgs(MODEL, load_format="dummy", disable_log_stats=True)
    run(args, listener, {}, channel=lambda config, deliver: FakeChannel(engine_connection, deliver))


class Client(asyncio.Protocol):
    """Asks again as soon as an answer ends, and counts tokens without parsing them."""

    def __init__(self, request, received):
        self.request, self.received, self.tail = request, received, b""

    def connection_made(self, transport):
        self.transport = transport
        transport.write(self.request)

    def data_received(self, data):
        if b'{"error"' in data:
            raise SystemExit(data.decode())
        self.received.value += data.count(b'"stop_reason"')
        self.tail = (self.tail + data)[-7:]
        if self.tail == b"\r\n0\r\n\r\n":
            self.transport.write(self.request)


async def scrape(port):
    """How long /metrics takes."""
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET /metrics HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n")
    await reader.read()
    writer.close()
    return time.perf_counter() - start


async def measure(port, process, received, args):
    while True:
        try:
            await scrape(port)
            break
        except ConnectionError:
            if not process.is_alive():
                raise
            await asyncio.sleep(0.2)
    transports = []
    for index in range(args.connections):
        messages = [{"role": "user", "content": "Tell me about lighthouses. " * 20}]
        # So that they do not all end together.
        length = args.tokens // 2 + index * args.tokens // args.connections
        body = json.dumps({"messages": messages, "max_tokens": length, "stream": True})
        head = f"host: x\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
        client = Client(
            f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode(), received
        )
        transport, _ = await asyncio.get_running_loop().create_connection(
            lambda c=client: c, "127.0.0.1", port
        )
        transports.append(transport)
    while received.value < 20 * args.connections:
        await asyncio.sleep(0.2)

    def snapshot():
        return time.monotonic(), sum(psutil.Process(process.pid).cpu_times()[:2]), received.value

    first, scrapes = snapshot(), []
    while time.monotonic() < first[0] + args.seconds:
        scrapes.append(await scrape(port))
        await asyncio.sleep(0.05)  # as a gateway does
    seconds, cpu, tokens = (after - before for before, after in zip(first, snapshot(), strict=True))
    for transport in transports:
        transport.abort()
    print(
        f"{args.connections} streams of chat, {seconds:.0f} s, server at {cpu / seconds:.0%} of "
        "one core"
    )
    print(
        f"{tokens / seconds:,.0f} tokens/s; {tokens / cpu:,.0f} tokens per second of the server's "
        "CPU time"
    )
    print(f"/metrics beside them: {1000 * statistics.median(scrapes):.1f} ms at p50")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--connections", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=256, help="the mean length of an answer")
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    (engine_end, server_end), (port, report) = context.Pipe(), context.Pipe()
    received = context.RawValue("q", 0)
    engine = context.Process(target=fake_engine, args=[engine_end, received], daemon=True)
    front = context.Process(target=server, args=[server_end, report], daemon=True)
    engine.start()
    front.start()
    try:
        uvloop.run(measure(port.recv(), front, received, args))
    finally:
        front.terminate()
        front.join()


if __name__ == "__main__":
    main()
