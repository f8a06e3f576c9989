"""A real `manylora serve` on a free loopback port."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

START_SECONDS = 600


def wait_until(condition, seconds=120):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.05)
    return value


class Server:
    def __init__(self, process, log_path, api_key):
        self.process = process
        self.api_key = api_key
        self._log_path = log_path

    def log(self):
        return self._log_path.read_text(errors="replace")

    @functools.cached_property
    def url(self):
        """Waits until the server listens."""

        def announced():
            found = re.search(r'Listening on ([^\s"]+)[\n"]', self.log())
            assert found or self.process.poll() is None, f"the server exited:\n{self.log()}"
            return found

        return wait_until(announced, START_SECONDS)[1]

    @functools.cached_property
    def http(self):
        headers = {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=300, trust_env=False)

    @functools.cached_property
    def client(self):
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.api_key or "none", max_retries=0
        )

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def metric(self, name, **labels):
        """The sum of the series with this name and these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [
            sample for family in families for sample in family.samples if sample.name == name
        ]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self):
        if self.process.poll() is not None:
            return
        descendants = self.descendants()
        self.process.terminate()
        try:
            self.process.wait(90)
        except subprocess.TimeoutExpired:
            self.process.kill()
            for process in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            raise


@contextlib.contextmanager
def serve(
    *arguments, api_key=None, env=None, cwd=None, wait=True, command=("-m", "manylora", "serve")
):
    """Run `manylora serve ARGUMENTS`.

    With `wait=False` several can start side by side; `.url` then waits.
    """
    arguments = [*map(str, arguments), *(["--api-key", api_key] if api_key else [])]
    port = [] if "--port" in arguments else ["--port", "0"]
    with tempfile.TemporaryDirectory() as folder, open(log_path := Path(folder, "log"), "w") as log:
        process = subprocess.Popen(
            [sys.executable, *command, *arguments, *port],
            stdout=log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
        )
        server = Server(process, log_path, api_key)
        try:
            if wait:
                assert server.url
            yield server
        finally:
            server.stop()


def run_router(*arguments, **options):
    """Run `manylora route ARGUMENTS`."""
    return serve(*arguments, command=("-m", "manylora", "route"), **options)


@contextlib.contextmanager
def healthy_router(*arguments, **options):
    with run_router(*arguments, **options) as router:
        wait_until(lambda: router.http.get("/health").is_success)
        yield router


def lora_modules(adapters):
    return ["--lora-modules", *(f"{name}={folder}" for name, folder in adapters.items())]
