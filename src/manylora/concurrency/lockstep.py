"""Lets long Python work on a thread leave the interpreter to its event loop.

The loop gives up the interpreter's lock at every system call, and then waits for a busy thread to
be interrupted. Over the hundreds of calls of one iteration, that adds up to a tenth of a second.
"""

import asyncio
import contextlib
import threading
import time

_SLICE_SECONDS = 0.001
_LONGEST_WAIT_SECONDS = 0.1
"""The work goes on after this long, since the loop may have stopped."""


class Lockstep:
    """Make it on the loop. The work calls `give_way` often, and gets a slice of each iteration."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._slice_end = 0.0

    def give_way(self) -> None:
        """If the slice is over, wait for the loop's next iteration. On the loop, do nothing."""
        if time.monotonic() < self._slice_end or threading.get_ident() == self._loop_thread:
            return
        turn = threading.Event()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            # The second callback runs after all that this iteration has to do.
            self._loop.call_soon_threadsafe(self._loop.call_soon, turn.set)
            turn.wait(_LONGEST_WAIT_SECONDS)
        self._slice_end = time.monotonic() + _SLICE_SECONDS
