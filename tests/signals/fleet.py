"""A router and a replica with tenants, JSON logs and traces."""

import contextlib
import json
import re
import shutil
import uuid

from tests.support.otlp import QUICK_EXPORT
from tests.support.server import START_SECONDS, serve, wait_until

TENANTS = """
acme: {keys: acme, adapters: "*", load: true}
slow: {keys: slow, adapters: "*", requests_per_minute: 1}
"""
PROMPT = "zebra-words"
PARENT = "00f067aa0ba902b7"


def lines(server, **wanted):
    """The log's lines that have these members. Every line must be JSON."""
    parsed = map(json.loads, server.log().split("\n")[:-1])
    return [line for line in parsed if wanted.items() <= line.items()]


def call(server, path="/v1/completions", key="acme", **body):
    """Return the answer, and the id of the trace that the client began."""
    trace = uuid.uuid4().hex
    headers = {"authorization": f"Bearer {key}", "traceparent": f"00-{trace}-{PARENT}-01"}
    if path == "/v1/completions":
        body = {"prompt": PROMPT, "max_tokens": 3, "ignore_eos": True} | body
    return server.http.post(path, json=body, headers=headers), trace


@contextlib.contextmanager
def traced_fleet(base, adapters, folder, replica_endpoint=None, router_endpoint=None):
    for name, source in (adapters | {"broken": adapters["a"]}).items():
        shutil.copytree(source, folder / "source" / name)
    (folder / "source/broken/adapter_model.safetensors").write_bytes(b"no tensors")
    (folder / "tenants.yaml").write_text(TENANTS)
    common = ["--tenants", folder / "tenants.yaml", "--log-format", "json"]
    flags = ["--adapter-source", folder / "source", "--allow-runtime-lora"]
    flags += ["--served-model-name", "base", "--uvicorn-log-level", "info"]
    with _started("serve", replica_endpoint, base, *flags, *common) as replica:
        flags = ["--replica", replica.url]
        with _started("route", router_endpoint, *flags, *common) as router:
            wait_until(lambda: router.http.get("/health").is_success)
            yield router, replica


@contextlib.contextmanager
def _started(command, endpoint, *flags):
    if endpoint:
        flags += ("--otlp-traces-endpoint", endpoint)
    options = {"api_key": "operator", "env": QUICK_EXPORT, "wait": False}
    with serve(*flags, **options, command=("-m", "manylora", command)) as server:

        def announced():
            assert server.process.poll() is None, server.log()
            return re.search(r'Listening on (\S+)"', server.log())

        server.url = wait_until(announced, START_SECONDS)[1]
        yield server
