"""A session's own process: its start time and memory are then its own, and so is any crash."""

import contextlib
import os
import re
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import psutil

from manylora.bench.plan import Session
from manylora.bench.systems import environment, start_system
from manylora.errors import ManyloraError

_EXIT_SECONDS = 20
_LOG_TAIL = 3000


class WorkerError(ManyloraError):
    """A system under test has failed."""


class Worker:
    def __init__(self, session: Session, log: Path) -> None:
        self.session, self._log = session, log
        self.connection, theirs = Pipe()
        env = (
            os.environ
            | environment(session.system)
            | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        )
        self._launched = time.time()
        with log.open("w") as output, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
            )
        self.connection.send(session)
        self._idle = False
        self.broken = False
        """Its process or its engine has died."""

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_ready(self) -> float:
        """The seconds from launching Python to an engine that takes requests."""
        return self._receive() - self._launched

    def call(self, method: str, *arguments: Any) -> Any:
        self._idle = False
        with contextlib.suppress(OSError):  # the answer's absence says more
            self.connection.send((method, arguments))
        return self._receive()

    def _receive(self) -> Any:
        try:
            while not self.connection.poll(1):
                if not self.alive:  # a child of the worker may hold the connection open
                    raise EOFError
            value, error = self.connection.recv()
        except (EOFError, OSError):
            value, error = None, f"The process ended with status {self._process.wait()}."
        self._idle = True
        if error:
            # vLLM's has that name too.
            self.broken |= not self.alive or error.startswith("EngineDeadError")
            raise WorkerError(error + log_tail(self._log))
        return value

    def peak_memory(self) -> int:
        """Resident host memory, summed over the process and its children."""
        total = 0
        for process in process_family(self._process):
            with contextlib.suppress(psutil.Error, OSError):
                status = Path(f"/proc/{process.pid}/status")
                peak = (
                    re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
                )
                total += int(peak[1]) * 1024 if peak else process.memory_info().rss
        return total

    def close(self) -> None:
        family = process_family(self._process)
        self.connection.close()
        end_family(self._process, family, patient=self._idle)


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


def _describe(error: Exception) -> str:
    if not isinstance(error, ManyloraError):
        traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"


def _main() -> None:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    try:
        system = start_system(connection.recv())
    except Exception as error:
        return connection.send((None, _describe(error)))
    with contextlib.closing(system), contextlib.suppress(EOFError, OSError):
        connection.send((time.time(), None))
        answer: tuple[Any, str | None]
        while True:
            method, arguments = connection.recv()
            try:
                answer = getattr(system, method)(*arguments), None
            except Exception as error:
                answer = None, _describe(error)
            connection.send(answer)


if __name__ == "__main__":
    _main()
    os._exit(0)  # unloading torch takes seconds
