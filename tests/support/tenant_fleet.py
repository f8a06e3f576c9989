"""A real router and replica with tenants, whose keys are their names."""

import contextlib
import shutil

from tests.support.otlp import QUICK_EXPORT
from tests.support.server import healthy_router, serve

TENANTS = """
acme: {keys: acme, adapters: [acme/*, shared], load: [acme/*]}
beta: {keys: beta, adapters: [beta/*, shared], max_requests: 2}
idle: {keys: idle, adapters: shared}
slow: {keys: slow, adapters: shared, requests_per_minute: 1}
"""
SOURCE = {"acme/one": "a", "acme/broken": "a", "beta/secret": "b", "shared": "c"}
PROMPT = "zebra-words"


def route(servers, *flags):
    flags = [*flags, *(f"--replica={server.url}" for server in servers), "--listing-interval=0.3"]
    return healthy_router(*flags, api_key="operator", env=QUICK_EXPORT)


@contextlib.contextmanager
def tenant_fleet(base, adapters, folder, *flags, traces=()):
    """Both get the flags. `traces` has the replica's endpoint and the router's."""
    for name, kind in SOURCE.items():
        shutil.copytree(adapters[kind], folder / "source" / name)
    (folder / "source/acme/broken/adapter_model.safetensors").unlink()
    (folder / "tenants.yaml").write_text(TENANTS)
    flags += ("--tenants", folder / "tenants.yaml", "--root-path=/llm")
    tracing = [f"--otlp-traces-endpoint={endpoint}" for endpoint in traces]
    own = [f"--adapter-source={folder}/source", "--allow-runtime-lora", "--served-model-name=base"]
    with (
        serve(base, *own, *flags, *tracing[:1], api_key="operator", env=QUICK_EXPORT) as replica,
        route([replica], *flags, *tracing[1:]) as router,
    ):
        yield router, replica


def ask(server, key, model, headers=None, **fields):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 2, "ignore_eos": True} | fields
    headers = {"authorization": f"Bearer {key}"} | (headers or {})
    return server.http.post("/v1/completions", json=body, headers=headers)
