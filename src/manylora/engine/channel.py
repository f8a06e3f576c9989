"""The way to an engine: commands go in, and events come out on a thread of the channel's."""

import contextlib
import functools
import importlib.util
import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

import cloudpickle

from manylora.concurrency.processes import LOOK_SECONDS, Stall, describe_exit, start_module
from manylora.config.args import EngineArgs
from manylora.config.engine import EngineConfig, PoolConfig
from manylora.errors import ConfigError, EngineDeadError
from manylora.protocol import Command, Event, ModelInfo, Ping, Shutdown

Deliver = Callable[[Event | BaseException], None]
"""Takes each event, from any thread, and at the last the exception that stopped the engine, if one
did.
"""

_EXIT_SECONDS = 10
_ENGINE = "manylora.engine.process"
_SPIN_TIMEOUTS = 10
"""A process that waits for a hung GPU keeps using the CPU, but no step there takes this many hang
timeouts.
"""


class Channel(Protocol):
    def wait_ready(self) -> ModelInfo:
        """Block until the engine has started, or raise what stopped it. Called once."""

    def send(self, command: Command) -> None:
        """Never blocks. A command to a stopped engine is dropped."""

    def close(self) -> None:
        """Stop the engine, and wait until its memory is free."""


ChannelFactory = Callable[[EngineConfig, Deliver], Channel]
"""Returns at once, so that the engine can start while the tokenizer loads."""


class ProcessChannel:
    """An engine in a child process, which ends when this one does."""

    def __init__(self, config: EngineConfig, deliver: Deliver, module: str = _ENGINE) -> None:
        self._ready: Future[ModelInfo] = Future()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # cloudpickle carries a class that the child cannot import, such as an architecture in
        # __main__.
        self._outbox.put(
            cloudpickle.dumps((logging.getLogger("manylora").getEffectiveLevel(), config))
        )
        self.process, self._connection = start_module(module)
        self._writer = threading.Thread(target=self._write, name="manylora-commands", daemon=True)
        self._reader = threading.Thread(
            target=self._read, args=[deliver], name="manylora-events", daemon=True
        )
        self._heard, self._ended = threading.Event(), threading.Event()
        self._hang: EngineDeadError | None = None
        self._writer.start()
        self._reader.start()
        if module == _ENGINE:  # each replica on Ray has a channel, and so a watchdog, of its own
            threading.Thread(
                target=self._watch,
                args=[config.hang_timeout],
                name="manylora-watchdog",
                daemon=True,
            ).start()

    def wait_ready(self) -> ModelInfo:
        return self._ready.result()

    def send(self, command: Command) -> None:
        if self._writer.is_alive():
            self._outbox.put(pickle.dumps(command, pickle.HIGHEST_PROTOCOL))

    def close(self) -> None:
        if self._ready.done():
            self.send(Shutdown())
        self._reap(_EXIT_SECONDS if self._ready.done() else 0)
        self._reader.join(_EXIT_SECONDS)

    def _reap(self, patience: float) -> int:
        try:
            return self.process.wait(patience)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def _watch(self, timeout: float) -> None:
        """End an engine that neither answers nor computes."""
        silence, stall = 0.0, Stall(self.process.pid)
        while not self._ended.wait(LOOK_SECONDS):
            if self._heard.is_set() or not self._ready.done() or self._ready.exception():
                self._heard.clear()
                silence, stall = 0.0, Stall(self.process.pid)
                continue
            if not silence:
                self.send(Ping())
            silence += LOOK_SECONDS
            spins = self._ready.result().device != "cpu" and silence > _SPIN_TIMEOUTS * timeout
            if stall.has_lasted(timeout) or spins:
                self._hang = EngineDeadError(
                    f"The engine made no progress for {silence:.0f} s, and was ended. "
                    "If it was merely paused, as by a debugger, raise --hang-timeout."
                )
                return self.process.kill()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports why
            while (message := self._outbox.get()) is not None:
                self._connection.send_bytes(message)

    def _read(self, deliver: Deliver) -> None:
        try:
            cause: BaseException = self._relay(deliver)
        except (EOFError, OSError):
            cause = self._hang or EngineDeadError(
                f"The engine's process {describe_exit(self._reap(_EXIT_SECONDS))}."
            )
        except Exception as error:
            cause = error
        (deliver if self._ready.done() else self._ready.set_exception)(cause)
        self._ended.set()
        self._outbox.put(None)
        self._reap(_EXIT_SECONDS)
        self._writer.join()
        self._connection.close()

    def _relay(self, deliver: Deliver) -> BaseException:
        while not isinstance(message := self._connection.recv(), BaseException):
            if isinstance(message, ModelInfo):
                self._ready.set_result(message)
            elif isinstance(message, logging.LogRecord):
                logging.getLogger(message.name).handle(message)
            else:
                self._heard.set()
                deliver(message)
        return message


def choose_channel(args: EngineArgs, single: ChannelFactory) -> ChannelFactory:
    """`single` is for an engine on one device."""
    if args.data_parallel_size > 1 or args.ray_address:
        return functools.partial(open_pool, size=args.data_parallel_size, address=args.ray_address)
    # torch.distributed's group belongs to a process, and a rank that hangs must be killable.
    return ProcessChannel if args.tensor_parallel_size > 1 else single


def is_one_device(args: EngineArgs) -> bool:
    return args.data_parallel_size == args.tensor_parallel_size == 1 and not args.ray_address


def open_pool(
    config: EngineConfig, deliver: Deliver, *, size: int, address: str | None = None
) -> Channel:
    """Replicas on Ray: at `address`, or else where this process has joined, at RAY_ADDRESS, or on a
    new local one.
    """
    if importlib.util.find_spec("ray") is None:
        raise ConfigError(
            "Data parallelism runs on Ray. Install it with: pip install 'manylora[ray]'"
        )
    runtime_env = {}
    if not address and (ray := sys.modules.get("ray")) and ray.is_initialized():
        context = ray.get_runtime_context()
        address, runtime_env = context.gcs_address, dict(context.runtime_env)
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    pool = PoolConfig(
        **vars(config),
        size=size,
        address=None if address == "local" else address,
        runtime_env=runtime_env,
    )
    return ProcessChannel(pool, deliver, module="manylora.engine.data_parallel.coordinator")
