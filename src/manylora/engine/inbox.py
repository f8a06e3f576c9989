"""The one way by which other threads reach the engine's."""

import queue
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from manylora.protocol import Command


class Inbox(queue.SimpleQueue[Command | Callable[[], None]]):
    """Holds commands, and functions that the engine's thread calls between steps."""

    def when_done(self, future: Future, handle: Callable[[Future], None]) -> None:
        """Have the engine's thread call `handle` with the future, once it has ended."""
        future.add_done_callback(lambda _: self.put(partial(handle, future)))
