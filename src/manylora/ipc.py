"""Child processes: how one is started and tuned, what is sent to it, and how its end is described."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe

from manylora.errors import ManyloraError

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def start_module(module: str) -> tuple[subprocess.Popen[bytes], Connection]:
    """Run `python -m module FD` with our import path, away from the terminal's signals, and connect to it."""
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


def portable(error: BaseException) -> BaseException:
    """The error itself if it survives pickling, with its traceback as a note unless it was raised on purpose."""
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
    return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"


def keep_step_memory() -> None:
    """On a CPU, glibc can hand a layer's activations back to the system, and fault them in again for the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, mebibytes in (_M_MMAP_THRESHOLD, 32), (_M_TOP_PAD, 64), (_M_TRIM_THRESHOLD, 128):
            mallopt(option, mebibytes * 2**20)
