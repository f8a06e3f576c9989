"""How the first rank starts the others, writes to them, and notices when any dies or hangs."""

import contextlib
import itertools
import math
import os
import pickle
import shutil
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future

import cloudpickle

from manylora.concurrency.processes import describe_exit, start_module
from manylora.config.engine import EngineConfig
from manylora.engine.tensor_parallel.rank import (
    ARRIVED,
    PULSE_SECONDS,
    Activity,
    Pulse,
    RankCall,
    Setup,
)
from manylora.errors import ConfigError, EngineDeadError, ManyloraError
from manylora.protocol import AdapterRef
from manylora.scheduler.plan import Plan, Transfer

_TIMEOUT_VARIABLE = "MANYLORA_RANK_TIMEOUT"
_TIMEOUT_SECONDS = 300
_START_TIMEOUTS = 6
"""Loading a large model may take this many times as long as a step may."""


class _FollowerHandle:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.process, self.connection = start_module("manylora.engine.tensor_parallel.rank")
        self.calls: dict[int, Future] = {ARRIVED: Future()}
        self.arrived = self.calls[ARRIVED]
        self.pulse = Pulse(0, "starting")
        self.silent_beats = 0


class Followers:
    """The other ranks. The first failure kills all, which frees a first rank that awaits them."""

    def __init__(self, config: EngineConfig, on_failure: Callable[[BaseException], None]) -> None:
        self._timeout = _read_timeout()
        self._on_failure = on_failure
        self.activity = Activity()
        self.started = False
        self.failure: BaseException | None = None
        self.ended = threading.Event()
        self._ending = threading.Lock()
        self._numbers = itertools.count()
        packed = cloudpickle.dumps(config)  # carries a class that the child cannot import
        self.meeting_place = tempfile.mkdtemp(prefix="manylora-ranks-")
        self._all = [_FollowerHandle(rank) for rank in range(1, config.tensor_parallel_size)]
        self._listeners = [
            threading.Thread(target=self._listen, args=[each], daemon=True) for each in self._all
        ]
        for thread in (*self._listeners, threading.Thread(target=self._watch, daemon=True)):
            thread.start()
        for each in self._all:
            _write(each, pickle.dumps(Setup(packed, each.rank, self.meeting_place)))

    def wait_arrived(self) -> None:
        while not all(each.arrived.done() for each in self._all):
            if self.ended.wait(0.05):
                raise self.failure or EngineDeadError("The ranks were stopped.")

    def tell(self, message: Plan | Transfer | RankCall) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for each in self._all:
            _write(each, data)

    def ask(self, work: AdapterRef | Transfer) -> list[Future]:
        """Send work, and return a future for each follower. After a failure, these never end."""
        number = next(self._numbers)
        futures = [each.calls.setdefault(number, Future()) for each in self._all]
        self.tell(RankCall(number, work))
        return futures

    def close(self) -> None:
        self._end(None)
        for each, listener in zip(self._all, self._listeners, strict=True):
            listener.join()
            each.connection.close()
        shutil.rmtree(self.meeting_place, ignore_errors=True)

    def _end(self, failure: BaseException | None) -> None:
        with self._ending:
            if self.ended.is_set():
                return
            self.failure = failure
            self.ended.set()
        for each in self._all:
            each.process.kill()
        if failure:
            self._on_failure(failure)

    def _listen(self, follower: _FollowerHandle) -> None:
        name = f"Tensor-parallel rank {follower.rank}"
        try:
            error = self._receive_until_error(follower)
        except (EOFError, OSError):
            self._end(EngineDeadError(f"{name} {describe_exit(follower.process.wait())}."))
        else:
            # If this is only the echo of another rank's death, that goes first.
            self.ended.wait(PULSE_SECONDS)
            self._end(_blame(name, error))
        follower.process.wait()

    def _receive_until_error(self, follower: _FollowerHandle) -> BaseException:
        while True:
            message = follower.connection.recv()
            if isinstance(message, BaseException):
                return message
            follower.silent_beats = 0
            if isinstance(message, Pulse):
                follower.pulse = message
                continue
            future = follower.calls.pop(message.number)
            if message.error:
                future.set_exception(message.error)
            else:
                future.set_result(message.value)

    def _watch(self) -> None:
        # Silence is counted in our own beats, so that a machine that was suspended does not look
        # hung.
        while not self.ended.wait(PULSE_SECONDS):
            for each in self._all:
                each.silent_beats += 1
                if each.silent_beats * PULSE_SECONDS > self._timeout:
                    self._hung(
                        f"Tensor-parallel rank {each.rank} has not responded for "
                        f"{self._timeout:g} s"
                    )
            limit = self._timeout * (1 if self.started else _START_TIMEOUTS)
            pulses = [self.activity.pulse(), *(each.pulse for each in self._all)]
            if any(pulse.busy_seconds > limit + 2 * PULSE_SECONDS for pulse in pulses):
                places = "; ".join(
                    f"rank {rank} is {pulse.place}" for rank, pulse in enumerate(pulses)
                )
                phase = "step" if self.started else "start"
                self._hung(f"The ranks' {phase} has taken over {limit:g} s: {places}")

    def _hung(self, what: str) -> None:
        self._end(
            EngineDeadError(f"{what}. If the machine is merely slow, raise {_TIMEOUT_VARIABLE}.")
        )


def _write(follower: _FollowerHandle, data: bytes) -> None:
    with contextlib.suppress(OSError):  # its listener says why
        follower.connection.send_bytes(data)


def _blame(name: str, error: BaseException) -> ManyloraError:
    if isinstance(error, ConfigError):
        return type(error)(f"{name}: {error}")
    failure = EngineDeadError(f"{name} failed with {type(error).__name__}: {error}")
    for note in getattr(error, "__notes__", ()):
        failure.add_note(note)
    return failure


def _read_timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE) or str(_TIMEOUT_SECONDS)
    with contextlib.suppress(ValueError):
        if 1 <= float(text) < math.inf:
            return float(text)
    raise ConfigError(f"{_TIMEOUT_VARIABLE} is {text!r}; use a number of seconds, 1 or more.")
