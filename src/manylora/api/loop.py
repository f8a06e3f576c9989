"""What blocking callers run on: an AsyncLLM on a private event loop, its engine on a thread."""

import asyncio
import concurrent.futures
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from manylora.api.async_llm import AsyncLLM
from manylora.config.args import EngineArgs
from manylora.engine.channel import ChannelFactory
from manylora.engine.thread import ThreadChannel
from manylora.errors import EngineDeadError

T = TypeVar("T")

_TICK_SECONDS = 0.2
"""How often a waiting caller updates its progress bar, and checks that the loop is alive."""


class EngineLoop:
    """An event loop on a thread.

    It stops, and stops the engine, when the last reference to it goes.
    """

    def __init__(self, args: EngineArgs, channel: ChannelFactory | None) -> None:
        self.engine = AsyncLLM(args, channel=channel, offline=ThreadChannel)
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(
            target=_run_loop, args=[self._loop], name="manylora-front-end", daemon=True
        )
        thread.start()
        self.stop = weakref.finalize(self, _stop, self.engine, self._loop, thread)

    def call(
        self, coroutine: Coroutine[Any, Any, T], on_tick: Callable[[], None] = lambda: None
    ) -> T:
        """Wait for a coroutine on the loop. Ctrl-C cancels it, which aborts its requests."""
        if not self.stop.alive:
            coroutine.close()
            raise EngineDeadError("The engine was shut down.")
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            while not concurrent.futures.wait([future], _TICK_SECONDS).done:
                if self._loop.is_closed() and (future.cancelled() or not future.done()):
                    raise EngineDeadError("The engine was shut down.")
                on_tick()
            return future.result()
        finally:
            future.cancel()
            del future  # an error's traceback holds this frame, and the future holds the error


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()


def _stop(engine: AsyncLLM, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    engine.shutdown()
    loop.call_soon_threadsafe(loop.stop)
    # The garbage collector may call this on one of our own threads, which must not wait.
    if not threading.current_thread().name.startswith(("manylora", "asyncio")):
        thread.join()
