"""A tensor-parallel rank after the first, run as a module with an FD, and its messages.

It mirrors the first rank's runner from plain data. Only the model's own collectives use
torch.distributed.
"""

import contextlib
import logging
import os
import pickle
import shutil
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from manylora.concurrency.processes import keep_freed_memory, portable
from manylora.protocol import Adapter, AdapterRef
from manylora.scheduler.plan import Plan, Transfer

PULSE_SECONDS = 0.5


class Setup(NamedTuple):
    config: bytes
    """A pickled EngineConfig."""
    rank: int
    meeting_place: str
    """A private folder for the rendezvous."""


class RankCall(NamedTuple):
    """A read or an upload, which gets a RankReply.

    Plans, moves and evictions come bare, and get none.
    """

    number: int
    work: AdapterRef | Transfer


class RankReply(NamedTuple):
    number: int
    value: Adapter | None = None
    error: BaseException | None = None


ARRIVED = -1
"""The number of the RankReply that a rank gives, unasked, when it is about to join the others."""


class Pulse(NamedTuple):
    """A heartbeat: how long a rank has been at its present work, and where in the code."""

    busy_seconds: float
    place: str


class Activity:
    """Shows another thread how long this one has been in its `with` block, and where it is."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._since: float | None = None

    def __enter__(self) -> None:
        self._since = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._since = None

    def pulse(self) -> Pulse:
        since = self._since
        frame = sys._current_frames().get(self._thread)
        place = "gone"
        if frame:
            place = f"in {frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})"
        return Pulse(0 if since is None else time.monotonic() - since, place)


class _Follower:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._activity = Activity()
        self._parent = os.getppid()
        self._meeting_place: str | None = None

    def run(self) -> None:
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            self._follow(self._connection.recv())
        except BaseException as error:
            self._send(portable(error))
        self._exit()

    def _follow(self, setup: Setup) -> None:
        self._meeting_place = setup.meeting_place
        from manylora.engine.tensor_parallel.group import ProcessGroup
        from manylora.runner.runner import Runner

        # The first rank gives the same warnings.
        logging.getLogger("manylora").setLevel(logging.ERROR)
        config = pickle.loads(setup.config)
        self._send(RankReply(ARRIVED))
        group = ProcessGroup(config, setup.rank, setup.meeting_place)
        runner = Runner(group.config, group.ranks, lambda _: None)
        if runner.device.type == "cpu":
            keep_freed_memory()
        group.wait_for_all()
        while True:
            message = self._connection.recv()
            with self._activity:
                if isinstance(message, Plan):
                    runner.finish(runner.forward(message), None)
                elif isinstance(message, RankCall):
                    work = message.work
                    future: Future | None
                    if isinstance(work, AdapterRef):
                        future = runner.read(work)
                    else:
                        future = runner.apply(work)
                    assert future
                    future.add_done_callback(partial(self._answer, message.number))
                else:
                    runner.apply(message)

    def _answer(self, number: int, future: Future) -> None:
        error = future.exception()
        if error:
            self._send(RankReply(number, error=portable(error)))
        else:
            self._send(RankReply(number, future.result()))

    def _send(self, message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(message)

    def _beat(self) -> None:
        while os.getppid() == self._parent:
            self._send(self._activity.pulse())
            time.sleep(PULSE_SECONDS)
        self._exit()

    def _exit(self) -> None:
        """Exit at once. An orderly exit would wait for collectives that no other rank will join."""
        if self._meeting_place:
            shutil.rmtree(self._meeting_place, ignore_errors=True)
        os._exit(1)


def main(connection: Connection) -> None:
    os.set_inheritable(connection.fileno(), False)
    _Follower(connection).run()


if __name__ == "__main__":
    # The messages' classes must not be those of __main__.
    import manylora.engine.tensor_parallel.rank

    manylora.engine.tensor_parallel.rank.main(Connection(int(sys.argv[1])))
