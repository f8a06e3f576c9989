"""The one way in which a benchmark starts a server or a router."""

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from manylora.bench.processes import (
    SystemFailedError,
    end_family,
    log_tail,
    process_family,
    start_module,
)

_LISTENING = re.compile(r"Listening on (\S+)\n")


@dataclass
class ServerProcess:
    process: subprocess.Popen[bytes]
    log: Path
    url: str = ""

    def check_alive(self) -> None:
        status = self.process.poll()
        if status is not None:
            raise SystemFailedError(f"The server ended with status {status}.{log_tail(self.log)}")

    def family(self) -> list[psutil.Process]:
        """Return its process, and then all that it has started."""
        return process_family(self.process)

    def cpu_seconds(self) -> float:
        """Return the processor time of the process itself, without its engine."""
        times = psutil.Process(self.process.pid).cpu_times()
        return times.user + times.system

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self.family())


@contextlib.contextmanager
def start_server(
    arguments: Sequence[str],
    scratch: Path,
    env: Mapping[str, str] = os.environ,
    module: str = "manylora",
) -> Iterator[ServerProcess]:
    """Run `manylora ARGUMENTS` on a free port of loopback, and wait until it listens.

    Leaving the block ends it, and all that it has started.
    """
    # A key or a registry in the environment is meant for another server. On a free port, a server
    # keeps no registry unless its arguments name one.
    others = ("_API_KEY", "MANYLORA_REGISTRY")
    env = {name: value for name, value in env.items() if not name.endswith(others)}
    log = scratch / "logs" / f"server-{os.getpid()}.log"
    process = start_module(module, [*arguments, "--host", "127.0.0.1", "--port", "0"], log, env)
    server = ServerProcess(process, log)
    try:
        server.url = _wait_for_url(server)
        yield server
    finally:
        family = server.family()
        process.terminate()
        end_family(process, family, patient=True)


def _wait_for_url(server: ServerProcess) -> str:
    while True:
        found = _LISTENING.search(server.log.read_text(errors="replace"))
        if found:
            return found[1]
        server.check_alive()
        time.sleep(0.05)
