"""A session's own process: its start time and memory are then its own, and so is any crash."""

import contextlib
import os
import re
import sys
import time
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import psutil

from manylora.bench.plan import Session
from manylora.bench.processes import (
    SystemFailedError,
    end_family,
    log_tail,
    process_family,
    start_module,
)
from manylora.bench.systems import environment, start_system
from manylora.errors import ManyloraError


class SystemProcess:
    def __init__(self, session: Session, log: Path) -> None:
        self.session = session
        self._log = log
        self.connection, theirs = Pipe()
        env = os.environ | environment(session.system)
        self._launched = time.time()
        with theirs:
            descriptor = theirs.fileno()
            self._process = start_module(__name__, [str(descriptor)], log, env, [descriptor])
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
            value = None
            error = f"The process ended with status {self._process.wait()}."
        self._idle = True
        if error:
            # vLLM's has that name too.
            self.broken |= not self.alive or error.startswith("EngineDeadError")
            raise SystemFailedError(error + log_tail(self._log))
        return value

    def peak_memory(self) -> int:
        """Resident host memory, summed over the process and its children."""
        total = 0
        for process in process_family(self._process):
            with contextlib.suppress(psutil.Error, OSError):
                status = Path(f"/proc/{process.pid}/status")
                text = status.read_text() if status.exists() else ""
                peak = re.search(r"VmHWM:\s*(\d+) kB", text)
                total += int(peak[1]) * 1024 if peak else process.memory_info().rss
        return total

    def close(self) -> None:
        family = process_family(self._process)
        self.connection.close()
        end_family(self._process, family, patient=self._idle)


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
