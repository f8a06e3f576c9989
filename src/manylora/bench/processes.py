"""Starting a system's process, reading its log, and ending it with all its children."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from manylora.errors import ManyloraError

_EXIT_SECONDS = 20
_LOG_TAIL = 3000


class SystemFailedError(ManyloraError):
    """A system under test has failed."""


def start_module(
    module: str,
    arguments: Sequence[str],
    log: Path,
    env: Mapping[str, str],
    pass_fds: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """Run `python -m module` on the code that this process imports, with its output in `log`."""
    python_path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", module, *arguments],
            pass_fds=pass_fds,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**env, "PYTHONPATH": python_path},
        )


def log_tail(log: Path) -> str:
    tail = log.read_text(errors="replace")[-_LOG_TAIL:].strip()
    return tail and f"\nThe end of {log}:\n{tail}"


def process_family(child: subprocess.Popen[bytes]) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        if child.poll() is None:
            process = psutil.Process(child.pid)
            return [process, *process.children(recursive=True)]
    return []


def end_family(child: subprocess.Popen[bytes], family: list[psutil.Process], patient: bool) -> None:
    """Kill what is left of a child that was asked to exit."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_EXIT_SECONDS if patient else 0)
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
    child.wait()
    deadline = time.monotonic() + _EXIT_SECONDS  # the next engine needs their device memory
    while any(map(_is_running, family)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False
