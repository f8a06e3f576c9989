"""Child processes: how one is started, tuned and watched, and how its end is described."""

import contextlib
import ctypes
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from multiprocessing.connection import Connection, Pipe

import psutil

from manylora.errors import ManyloraError

LOOK_SECONDS = 0.5
"""How often a watchdog looks at its process."""
_WORKING_SHARE = 0.02
"""A process that uses less than this share of a core is not working."""

# The options of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


def start_module(module: str) -> tuple[subprocess.Popen[bytes], Connection]:
    """Run `python -m module FD` with our import path, away from the terminal's signals, and connect
    to it.
    """
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, ours


class Stall:
    """Tells a process that is stopped or deadlocked from one that is slow, which still uses the
    CPU.
    """

    def __init__(self, *pids: int) -> None:
        self._pids = pids
        self._used: deque[float] = deque()

    def has_lasted(self, seconds: float) -> bool:
        """Return whether a stall has lasted this long. Call it every LOOK_SECONDS.

        Time is counted in looks, so that a pause of the whole machine is no stall.
        """
        with contextlib.suppress(psutil.Error):  # its end is noticed elsewhere
            self._used.append(sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in self._pids))
        if len(self._used) <= max(seconds / LOOK_SECONDS, 1):
            return False
        return self._used[-1] - self._used.popleft() < _WORKING_SHARE * seconds


@contextlib.contextmanager
def killed_if_stalled(
    process: subprocess.Popen[bytes],
    seconds: float,
    workers: Iterable[int] = (),
    threads: Executor | None = None,
) -> Iterator[None]:
    """Kill the process if it and its `workers` stall during the block.

    A block that waits for the process then gets the end of the connection. The watch runs on
    `threads`, or else on a new thread.
    """
    done = threading.Event()
    stall = Stall(process.pid, *workers)

    def watch() -> None:
        while not done.wait(LOOK_SECONDS):
            if stall.has_lasted(seconds):
                process.kill()
                return

    if threads:
        threads.submit(watch)
    else:
        threading.Thread(target=watch, name="manylora-watchdog", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def portable(error: BaseException) -> BaseException:
    """Return a copy that survives pickling. One not raised on purpose notes its traceback."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, ManyloraError):
        error.add_note(f"In the engine's process:\n{trace}")
    return error


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL, which often means that the machine ran out of memory"
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}"


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """For importing torch, which makes no garbage, but enough objects to set off many searches."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """Stop glibc from giving large buffers back, only to fault them in again at the next use.

    That is most of the time for a layer's activations on a CPU, and for parsing a large body.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TOP_PAD, 64 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
