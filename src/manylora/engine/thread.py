"""An engine on a thread of the caller's process. Nothing is copied, but it shares the GIL."""

import contextlib
import gc
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from manylora.concurrency.processes import keep_freed_memory, paused_collector
from manylora.config.engine import EngineConfig
from manylora.protocol import Command, Event, ModelInfo, Shutdown


class ThreadChannel:
    """A `Channel` whose engine starts in `wait_ready`."""

    def __init__(
        self, config: EngineConfig, deliver: Callable[[Event | BaseException], None]
    ) -> None:
        self._config = config
        self._deliver = deliver
        self._ready: Future[ModelInfo] = Future()
        self._send: Callable[[Command], None] | None = None
        self._closed = False

    def wait_ready(self) -> ModelInfo:
        # It starts only now, because transformers' lazy imports are not safe from two threads at
        # once.
        with paused_collector():
            from manylora.engine.engine import Engine

        self._thread = threading.Thread(
            target=self._run, args=[Engine], name="manylora-engine", daemon=True
        )
        self._thread.start()
        return self._ready.result()

    def send(self, command: Command) -> None:
        send = self._send  # the engine's thread may clear it at any time
        if send:
            send(command)

    def close(self) -> None:
        self._closed = True
        self.send(Shutdown())
        if self._ready.done() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, engine_class: type) -> None:
        try:
            self._serve(engine_class(self._config, self._deliver))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the model
            if self._ready.done():
                self._deliver(error)
            else:
                self._ready.set_exception(error)
        self._send = None
        _release_memory()

    def _serve(self, engine: Any) -> None:
        if engine.info.device == "cpu":
            keep_freed_memory()
        self._send = engine.send
        self._ready.set_result(engine.info)
        if self._closed:  # while the engine was starting
            engine.send(Shutdown())
        engine.run()


def _release_memory() -> None:
    """Hand a stopped engine's device memory back to the driver."""
    import torch

    gc.collect()
    if torch.cuda.is_initialized():
        # The device may be what broke the engine.
        with contextlib.suppress(RuntimeError, AttributeError):
            torch.cuda.synchronize()
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
