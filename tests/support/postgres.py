"""A real PostgreSQL on loopback, which `make slow` installs."""

import glob
import os
import shutil
import socket
import subprocess
from pathlib import Path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Postgres:
    def __init__(self, folder):
        self._folder = folder
        self._port = free_port()
        self.url = f"postgresql://manylora@127.0.0.1:{self._port}/postgres"
        self._run("initdb", "--username", "manylora", "--auth", "trust", "--no-sync")

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k ''"
        self._run("pg_ctl", "start", "--options", options, "--log", self._folder / "log")

    def crash(self):
        self._run("pg_ctl", "stop", "--mode", "immediate")

    def _run(self, program, *arguments):
        initdb = shutil.which("initdb") or max(
            glob.glob("/usr/lib/postgresql/*/bin/initdb") or [""]
        )
        assert initdb, "PostgreSQL is not installed; `make slow` installs it."
        # It refuses to run as root.
        as_user = ["unshare", "--map-user=1", "--map-group=1"] if os.geteuid() == 0 else []
        command = [*as_user, Path(initdb).with_name(program), "-D", self._folder, *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
