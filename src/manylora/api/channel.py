"""The way to an engine: commands go in, and events come out on a thread of the channel's."""

import contextlib
import importlib
import logging
import pickle
import queue
import subprocess
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from manylora.config import EngineConfig
from manylora.errors import EngineDeadError
from manylora.protocol import Command, Event, ModelInfo, Shutdown
from manylora.text.sandbox import start_module

Deliver = Callable[[Event | BaseException], None]
"""Takes each event, from any thread, and at the last the exception that stopped the engine, if one did."""

_EXIT_SECONDS = 10


class Channel(Protocol):
    def wait_ready(self) -> ModelInfo:
        """Block until the engine has started, or raise what stopped it. Called once."""

    def send(self, command: Command) -> None:
        """Never blocks. A command to a stopped engine is dropped."""

    def close(self) -> None:
        """Stop the engine, and wait until its memory is free."""


ChannelFactory = Callable[[EngineConfig, Deliver], Channel]
"""Returns at once, so that the engine can start while the tokenizer loads."""


class ThreadChannel:
    """An engine on a thread of this process: nothing is copied, but it shares the interpreter's lock."""

    def __init__(self, config: EngineConfig, deliver: Deliver) -> None:
        self._ready: Future[ModelInfo] = Future()
        self._send: Callable[[Command], None] | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, args=[config, deliver], name="manylora-engine", daemon=True)

    def wait_ready(self) -> ModelInfo:
        # It starts only now, because transformers' lazy imports are not safe from two threads at once.
        importlib.import_module("manylora.engine.engine")  # by name, so that this package never depends on torch
        self._thread.start()
        return self._ready.result()

    def send(self, command: Command) -> None:
        if send := self._send:
            send(command)

    def close(self) -> None:
        self._closed = True
        self.send(Shutdown())
        if self._ready.done() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _attach(self, engine: Any) -> None:
        self._send = engine.send
        self._ready.set_result(engine.info)
        if self._closed:
            engine.send(Shutdown())

    def _run(self, config: EngineConfig, deliver: Deliver) -> None:
        process = _hosting()
        try:
            process.host(config, deliver, self._attach)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the model
            (deliver if self._ready.done() else self._ready.set_exception)(error)
        self._send = None
        process.release_memory()


class ProcessChannel:
    """An engine in a child process, which ends when this one does."""

    def __init__(self, config: EngineConfig, deliver: Deliver, module: str = "manylora.engine.process") -> None:
        setup = _dump_setup(config)
        self._ready: Future[ModelInfo] = Future()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._outbox.put(setup)
        self.process, self._connection = start_module(module)
        self._writer = threading.Thread(target=self._write, name="manylora-commands", daemon=True)
        self._reader = threading.Thread(target=self._read, args=[deliver], name="manylora-events", daemon=True)
        self._writer.start()
        self._reader.start()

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

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports why
            while (message := self._outbox.get()) is not None:
                self._connection.send_bytes(message)

    def _read(self, deliver: Deliver) -> None:
        try:
            cause = self._relay(deliver)
        except (EOFError, OSError):
            cause = EngineDeadError(f"The engine's process {_hosting().describe_exit(self._reap(_EXIT_SECONDS))}.")
        except Exception as error:
            cause = error
        (deliver if self._ready.done() else self._ready.set_exception)(cause)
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
                deliver(message)
        return message


def _hosting() -> Any:
    return importlib.import_module("manylora.engine.process")


def _dump_setup(config: EngineConfig) -> bytes:
    setup = logging.getLogger("manylora").getEffectiveLevel(), config
    if all(isinstance(model, str) for model in config.architectures.values()):
        return pickle.dumps(setup)
    import cloudpickle  # carries a class that the child cannot import, such as one in __main__

    return cloudpickle.dumps(setup)
