"""The way to an engine: commands go in, and events come out on a thread of the channel's."""

import contextlib
import functools
import importlib.util
import logging
import os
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
from manylora.engine import messages
from manylora.errors import ConfigError, EngineDeadError
from manylora.protocol import Command, Event, ModelInfo, Ping, Shutdown

Deliver = Callable[[Event | BaseException], None]
"""Takes each event, from any thread, and lastly the exception that stopped the engine, if any."""

_ENGINE_MODULE = "manylora.engine.process"
_COORDINATOR_MODULE = "manylora.engine.data_parallel.coordinator"
_EXIT_SECONDS = 10
"""How long a process has to exit by itself before it is killed."""
_SPIN_TIMEOUTS = 10
"""Waiting for a hung GPU uses the CPU, but no step on a GPU takes this many hang timeouts."""


class Channel(Protocol):
    def wait_ready(self) -> ModelInfo:
        """Block until the engine has started, or raise what stopped it. Call this once."""

    def send(self, command: Command) -> None:
        """Send a command without blocking. A command to a stopped engine is dropped."""

    def close(self) -> None:
        """Stop the engine, and wait until its memory is free."""


ChannelFactory = Callable[[EngineConfig, Deliver], Channel]
"""Opens a channel and returns at once, so that the engine can start while the tokenizer loads."""


class ProcessChannel:
    """An engine in a child process, which ends when this one does.

    One thread writes commands, one reads events, and one watches for a hang.
    """

    def __init__(
        self, config: EngineConfig, deliver: Deliver, module: str = _ENGINE_MODULE
    ) -> None:
        self._deliver = deliver
        self._ready: Future[ModelInfo] = Future()
        self._heard_event = threading.Event()
        self._ended = threading.Event()
        self._hang: EngineDeadError | None = None
        self._outbox: queue.SimpleQueue[messages.Packed | None] = queue.SimpleQueue()
        log_level = logging.getLogger("manylora").getEffectiveLevel()
        # cloudpickle carries a class that the child cannot import, such as an architecture in
        # __main__.
        self._outbox.put(messages.Packed(cloudpickle.dumps((log_level, config)), []))

        self.process, self._connection = start_module(module)
        self._writer = threading.Thread(target=self._write, name="manylora-commands", daemon=True)
        self._reader = threading.Thread(target=self._read, name="manylora-events", daemon=True)
        self._writer.start()
        self._reader.start()
        # Each replica on Ray has a channel, and so a watchdog, of its own.
        if module == _ENGINE_MODULE:
            watch = functools.partial(self._watch, config.hang_timeout)
            threading.Thread(target=watch, name="manylora-watchdog", daemon=True).start()

    def wait_ready(self) -> ModelInfo:
        return self._ready.result()

    def send(self, command: Command) -> None:
        if self._writer.is_alive():
            self._outbox.put(messages.pack(command))

    def close(self) -> None:
        if self._ready.done():
            self.send(Shutdown())
            self._wait_or_kill(_EXIT_SECONDS)
        else:
            self._wait_or_kill(0)  # it reads no command until it has started
        self._reader.join(_EXIT_SECONDS)

    def _wait_or_kill(self, seconds: float) -> int:
        """Give the process this long to exit, and return its exit code."""
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def _watch(self, timeout: float) -> None:
        """Kill an engine that neither answers nor computes."""
        silent_seconds = 0.0
        stall = Stall(self.process.pid)
        while not self._ended.wait(LOOK_SECONDS):
            has_started = self._ready.done() and not self._ready.exception()
            if self._heard_event.is_set() or not has_started:
                self._heard_event.clear()
                silent_seconds = 0.0
                stall = Stall(self.process.pid)
                continue
            if not silent_seconds:
                self.send(Ping())
            silent_seconds += LOOK_SECONDS
            is_on_gpu = self._ready.result().device != "cpu"
            is_spinning = is_on_gpu and silent_seconds > _SPIN_TIMEOUTS * timeout
            if stall.has_lasted(timeout) or is_spinning:
                self._hang = EngineDeadError(
                    f"The engine made no progress for {silent_seconds:.0f} s, and was ended. "
                    "If it was merely paused, as by a debugger, raise --hang-timeout."
                )
                self.process.kill()
                return

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports why
            for message in iter(self._outbox.get, None):
                messages.write(self._connection, message)

    def _read(self) -> None:
        """Relay events until the engine stops. Then report why, and clean up."""
        cause: BaseException
        try:
            cause = self._relay_events()
        except (EOFError, OSError):
            cause = self._hang or self._exit_error()
        except Exception as error:
            cause = error
        if self._ready.done():
            self._deliver(cause)
        else:
            self._ready.set_exception(cause)
        self._ended.set()
        self._outbox.put(None)
        self._wait_or_kill(_EXIT_SECONDS)
        self._writer.join()
        self._connection.close()

    def _exit_error(self) -> EngineDeadError:
        exit_code = self._wait_or_kill(_EXIT_SECONDS)
        return EngineDeadError(f"The engine's process {describe_exit(exit_code)}.")

    def _relay_events(self) -> BaseException:
        """Pass on the engine's messages, and return the exception that ends them."""
        while True:
            message = self._connection.recv()
            if isinstance(message, BaseException):
                return message
            if isinstance(message, ModelInfo):
                self._ready.set_result(message)
            elif isinstance(message, logging.LogRecord):
                logging.getLogger(message.name).handle(message)
            else:
                self._heard_event.set()
                self._deliver(message)


def choose_channel(args: EngineArgs, single: ChannelFactory) -> ChannelFactory:
    """Return the kind of channel that the arguments need. `single` serves for one device."""
    if args.data_parallel_size > 1 or args.ray_address:
        return functools.partial(open_pool, size=args.data_parallel_size, address=args.ray_address)
    # torch.distributed's group belongs to a process, and a rank that hangs must be killable.
    return ProcessChannel if args.tensor_parallel_size > 1 else single


def is_one_device(args: EngineArgs) -> bool:
    return args.data_parallel_size == args.tensor_parallel_size == 1 and not args.ray_address


def open_pool(
    config: EngineConfig, deliver: Deliver, *, size: int, address: str | None = None
) -> Channel:
    """Open a channel to replicas on Ray.

    The cluster is the one at `address`, or else the one that this process has joined, or else the
    one at RAY_ADDRESS, or else a new local one.
    """
    if importlib.util.find_spec("ray") is None:
        raise ConfigError("Data parallelism runs on Ray. In the clone, run: pip install '.[ray]'")
    runtime_env = {}
    ray = sys.modules.get("ray")
    if not address and ray and ray.is_initialized():
        context = ray.get_runtime_context()
        address = context.gcs_address
        runtime_env = dict(context.runtime_env)
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    pool = PoolConfig(
        **vars(config),
        size=size,
        address=None if address == "local" else address,
        runtime_env=runtime_env,
    )
    return ProcessChannel(pool, deliver, module=_COORDINATOR_MODULE)
