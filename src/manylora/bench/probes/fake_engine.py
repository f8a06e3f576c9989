"""The real server on a fake engine, which the `frontend` probe runs as a program."""

import argparse
import ctypes
import logging
import mmap
import multiprocessing
import os
import random
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from manylora.protocol import ModelInfo, Progress, Sampling, Shutdown, Stats, Submit, Update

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


def shared_counter(path: Path) -> ctypes.c_int64:
    """Map a file of eight bytes as a number that several processes see."""
    with open(path, "r+b") as file:
        return ctypes.c_int64.from_buffer(mmap.mmap(file.fileno(), 8))


def _run_engine(connection: Connection, counter: Path) -> None:
    """Give each request one token a step, and take the next step when the clients have them all."""
    received = shared_counter(counter)
    rng = random.Random(0)
    remaining: dict[Any, int] = {}
    sent = 0
    while True:
        while connection.poll() or received.value < sent or not remaining:
            if not connection.poll(0.001):
                continue
            command = connection.recv()
            if isinstance(command, Shutdown):
                return
            if isinstance(command, Submit):
                for request in command.requests:
                    assert isinstance(request.params, Sampling)
                    remaining[request.id] = request.params.max_tokens
        updates = []
        for key, left in remaining.items():
            token = rng.randrange(300, INFO.vocab_size)
            updates.append(Update(key, None, [token], "length" if left == 1 else None))
        remaining = {key: left - 1 for key, left in remaining.items() if left > 1}
        sent += len(updates)
        connection.send(Progress(updates, Stats(running=len(remaining))))


class _FakeChannel:
    """Like the real channel, it unpickles each step's events on a thread of the server's."""

    def __init__(self, connection: Connection, deliver: Callable[[Any], None]) -> None:
        self.send = connection.send
        threading.Thread(target=self._read, args=[connection, deliver], daemon=True).start()

    def _read(self, connection: Connection, deliver: Callable[[Any], None]) -> None:
        while True:
            deliver(connection.recv())

    def wait_ready(self) -> ModelInfo:
        return INFO

    def close(self) -> None:
        self.send(Shutdown())


def _main() -> None:
    from manylora.config.args import AsyncEngineArgs
    from manylora.http.listener import HttpListener
    from manylora.http.settings import HttpSettings
    from manylora.registry.settings import RegistrySettings
    from manylora.server import lifecycle

    parser = argparse.ArgumentParser()
    parser.add_argument("counter", type=Path, help="where the clients count their tokens")
    HttpSettings.add_flags(parser)
    RegistrySettings.add_flags(parser)
    args = parser.parse_args()
    logging.basicConfig()
    logging.getLogger("manylora").setLevel(logging.INFO)

    context = multiprocessing.get_context("spawn")
    engine_end, server_end = context.Pipe()
    context.Process(target=_run_engine, args=[engine_end, args.counter], daemon=True).start()
    if hasattr(os, "sched_setaffinity"):  # only now, so that the engine may use the other cores
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    def open_channel(config: Any, deliver: Callable[[Any], None]) -> Any:
        return _FakeChannel(server_end, deliver)

    engine_args = AsyncEngineArgs(MODEL, load_format="dummy", disable_log_stats=True)
    listener = HttpListener(HttpSettings.from_flags(args))
    registry_settings = RegistrySettings.from_flags(args)
    lifecycle.run(engine_args, listener, {}, registry_settings, channel=open_channel)


if __name__ == "__main__":
    _main()
