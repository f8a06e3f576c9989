"""Runs the examples of the guide and of the Python reference, page by page and in order."""

import contextlib
import os
import re
import socket
import subprocess
import sys

import httpx
import pytest

from manylora.sources import identify
from tests.docs import pages
from tests.support.server import serve, wait_until

RELEASING = pages.DOCS / "guide/releasing.md"
RUN_PAGES = [
    pages.ROOT / "README.md",
    *sorted(set((pages.DOCS / "guide").glob("*.md")) - {RELEASING}),
    pages.DOCS / "reference/python.md",
]
# Without this, curl exits with 0 on a 400.
SHELL_PRELUDE = 'curl() { command curl --silent --show-error --fail-with-body "$@"; }\n'


class Reader:
    """Does what a page says in a folder that stands for the clone, but on free ports."""

    def __init__(self, folder):
        self.folder = folder
        self.ports = dict(zip(("8000", "8001", "8002"), _free_ports(3), strict=True))
        self.servers = {}
        self.num_run = 0
        (folder / "examples").symlink_to(pages.ROOT / "examples")

    def follow(self, block):
        code = re.sub(r"\b800[012]\b", lambda shown: self.ports[shown[0]], block.code)
        if block.saved_as:
            (self.folder / block.saved_as).write_text(code)
        elif block.language == "python":
            self._run([sys.executable, "-c", code])
        elif block.language == "sh":
            for command in pages.shell_commands(code):
                self._run_command(command)

    def close(self):
        for server in self.servers.values():
            server.close()

    def _run_command(self, command):
        arguments = pages.manylora_arguments(command)
        if arguments is None:
            self._run(["bash", "-o", "pipefail", "-c", SHELL_PRELUDE + command])
        elif arguments[0] in ("serve", "route"):
            self._start(arguments)
        else:
            self._run([sys.executable, "-m", "manylora", *arguments])

    def _start(self, arguments):
        """Start a server in place of the one that has its port."""
        if "--port" not in arguments:
            arguments = [*arguments, "--port", self.ports["8000"]]
        port = arguments[arguments.index("--port") + 1]
        running = self.servers.setdefault(port, contextlib.ExitStack())
        running.close()
        server = running.enter_context(
            serve(*arguments, cwd=self.folder, command=("-m", "manylora"))
        )
        wait_until(lambda: httpx.get(f"{server.url}/health", trust_env=False).is_success)
        self.num_run += 1

    def _run(self, command):
        result = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
        print(result.stdout)
        self.num_run += 1


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [str(each.getsockname()[1]) for each in sockets]


@pytest.mark.slow
@pytest.mark.parametrize("page", RUN_PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pages.ROOT / "src"), prepend=os.pathsep)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1", prepend=",")
    with contextlib.closing(Reader(tmp_path)) as reader:
        for block in pages.blocks(page):
            if block.is_run:
                reader.follow(block)
    assert reader.num_run > 0


@pytest.mark.parametrize("name", ["sql", "json"])
def test_the_guide_to_releasing_has_the_examples_digests(name):
    digest = identify("", pages.ROOT / "examples/adapters" / name).digest
    assert f"@{digest[:12]}" in pages.read(RELEASING)


@pytest.mark.slow
def test_a_release_ends_as_its_guide_says(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pages.ROOT / "src"), prepend=os.pathsep)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1", prepend=",")
    old, new = (identify("", pages.ROOT / "examples/adapters" / n).digest for n in ("sql", "json"))
    with contextlib.closing(Reader(tmp_path)) as reader:
        for block in pages.blocks(RELEASING):
            reader.follow(block)

        def get(path):
            url = f"http://127.0.0.1:{reader.ports['8000']}/v1/{path}"
            return httpx.get(url, headers={"x-api-key": "sk-acme"}, trust_env=False).json()

        assert get("adapters/acme/prod")["alias"] == {f"acme/bot@{old}": 1}
        assert [each["digest"] for each in get("adapters/acme/bot")["versions"]] == [new, old]
        assert [each["author"] for each in get("audit")["data"]] == ["acme"] * 5
        assert sum(row["requests"] for row in get("usage")["data"]) == 2
    assert identify("", tmp_path / "rejected").digest == new
