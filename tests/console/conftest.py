import shutil

import pytest

from tests.support.console import route
from tests.support.server import serve

TENANTS = """
acme: {keys: acme, adapters: [acme/*, shared], load: [acme/*]}
beta: {keys: beta, adapters: [beta/*, shared], max_requests: 2}
idle: {keys: idle, adapters: shared}
"""
SOURCE = {"acme/one": "a", "acme/broken": "a", "beta/secret": "b", "shared": "c"}


@pytest.fixture(scope="session")
def root(tiny_adapters, tmp_path_factory):
    root = tmp_path_factory.mktemp("console")
    for name, kind in SOURCE.items():
        shutil.copytree(tiny_adapters[kind], root / "source" / name)
    (root / "source/acme/broken/adapter_model.safetensors").unlink()
    (root / "tenants.yaml").write_text(TENANTS)
    return root


@pytest.fixture(scope="session")
def server(tiny_llama, root):
    flags = ["--adapter-source", root / "source", "--tenants", root / "tenants.yaml"]
    flags += ["--served-model-name", "base", "--allow-runtime-lora", "--root-path", "/llm"]
    with serve(tiny_llama, *flags, "--registry", root / "registry", api_key="operator") as running:
        yield running


@pytest.fixture(scope="session")
def router(server, root):
    flags = ["--tenants", root / "tenants.yaml", "--registry", root / "registry"]
    with route([server], *flags, "--root-path", "/llm") as running:
        yield running


@pytest.fixture(params=[pytest.param("server", marks=pytest.mark.slow), "router"])
def front(request):
    """What the router shows comes from the server, so the quick suite goes through both."""
    return request.getfixturevalue(request.param)
