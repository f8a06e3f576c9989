"""How many tokens a second the HTTP front end can stream on one core.

    python benchmarks/frontend.py

The real server, with a real tokenizer, runs pinned to one core. A fake engine and the clients run in other processes.
The engine gives each request one token a step. A server that falls behind merges tokens into fewer events, so the
figure to read is events a second, which counts no merged token.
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


def fake_engine(connection, step_seconds):
    rng, remaining, due = random.Random(0), {}, time.monotonic()
    while True:
        due = max(due + step_seconds, time.monotonic())
        while connection.poll(max(due - time.monotonic(), 0)):
            command = connection.recv()
            if isinstance(command, Shutdown):
                return
            if isinstance(command, Submit):
                remaining |= {request.id: request.params.max_tokens for request in command.requests}
        updates = [
            Update(key, None, [rng.randrange(300, INFO.vocab_size)], "length" if left == 1 else None)
            for key, left in remaining.items()
        ]
        remaining = {key: left - 1 for key, left in remaining.items() if left > 1}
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
    from manylora.api.args import AsyncEngineArgs
    from manylora.server.listener import Listener
    from manylora.server.replica import run
    from manylora.server.settings import HttpSettings

    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    listener = Listener(HttpSettings(port=0, shutdown_timeout=60))
    report.send(int(listener.url.rpartition(":")[2]))
    args = AsyncEngineArgs(MODEL, load_format="dummy", disable_log_stats=True)
    run(args, listener, {}, channel=lambda config, deliver: FakeChannel(engine_connection, deliver))


class Client(asyncio.Protocol):
    """Asks again as soon as an answer ends, and counts events without parsing them."""

    def __init__(self, request, tally):
        self.request, self.tally, self.tail = request, tally, b""

    def connection_made(self, transport):
        self.transport = transport
        transport.write(self.request)

    def data_received(self, data):
        if b'{"error"' in data:
            raise SystemExit(data.decode())
        self.tally["events"] += data.count(b'data: {"id"')
        self.tail = (self.tail + data)[-7:]
        if self.tail == b"\r\n0\r\n\r\n":
            self.transport.write(self.request)


async def scrape(port):
    """The count of generated tokens, and how long /metrics took to say it."""
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET /metrics HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n")
    lines = (await reader.read()).splitlines()
    writer.close()
    [line] = [line for line in lines if line.startswith(b"vllm:generation_tokens_total")]
    return float(line.split()[-1]), time.perf_counter() - start


async def measure(port, process, args):
    while True:
        try:
            await scrape(port)
            break
        except ConnectionError:
            if not process.is_alive():
                raise
            await asyncio.sleep(0.2)
    tally, transports = {"events": 0}, []
    for index in range(args.connections):
        messages = [{"role": "user", "content": "Tell me about lighthouses. " * 20}]
        length = args.tokens // 2 + index * args.tokens // args.connections  # so that they do not all end together
        body = json.dumps({"messages": messages, "max_tokens": length, "stream": True})
        head = f"host: x\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
        client = Client(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode(), tally)
        transport, _ = await asyncio.get_running_loop().create_connection(lambda c=client: c, "127.0.0.1", port)
        transports.append(transport)
    while tally["events"] < 100 * args.connections:
        await asyncio.sleep(0.2)

    async def snapshot():
        tokens, _ = await scrape(port)
        return time.monotonic(), sum(psutil.Process(process.pid).cpu_times()[:2]), tokens, tally["events"]

    first, scrapes = await snapshot(), []
    while time.monotonic() < first[0] + args.seconds:
        scrapes.append((await scrape(port))[1])
        await asyncio.sleep(0.05)  # as a gateway does
    seconds, cpu, tokens, events = (after - before for before, after in zip(first, await snapshot(), strict=True))
    for transport in transports:
        transport.abort()
    print(f"{args.connections} streams of chat, {seconds:.0f} s, server at {cpu / seconds:.0%} of one core")
    print(f"{tokens / seconds:,.0f} tokens/s in {events / seconds:,.0f} events/s")
    print(f"{tokens / cpu:,.0f} tokens and {events / cpu:,.0f} events per second of the server's CPU time")
    print(f"/metrics beside them: {1000 * statistics.median(scrapes):.1f} ms at p50")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--connections", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=256, help="the mean length of an answer")
    parser.add_argument("--rate", type=int, default=16_000, help="tokens a second that the engine offers")
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    (engine_end, server_end), (port, report) = context.Pipe(), context.Pipe()
    engine = context.Process(target=fake_engine, args=[engine_end, args.connections / args.rate], daemon=True)
    front = context.Process(target=server, args=[server_end, report], daemon=True)
    engine.start()
    front.start()
    try:
        uvloop.run(measure(port.recv(), front, args))
    finally:
        front.terminate()
        front.join()


if __name__ == "__main__":
    main()
