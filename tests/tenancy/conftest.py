import shutil

import httpx
import pytest

from tests.support.s3 import s3_server  # noqa: F401
from tests.support.server import serve

TENANTS = """
acme:
  keys: [acme-key, 0123]
  adapters: [acme/*, shared]
  load: [acme/*]
  weight: 2
beta:
  keys: beta-key
  adapters: [beta/*, shared]
  max_requests: 1
"""


class Site:
    """A server with two tenants and an operator."""

    def __init__(self, server, root, file):
        self.server, self.root, self.file = server, root, file

    def client(self, key, url=None):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return httpx.Client(
            base_url=url or self.server.url, headers=headers, timeout=300, trust_env=False
        )


@pytest.fixture(scope="session")
def site(tiny_llama, tiny_adapters, tmp_path_factory):
    root = tmp_path_factory.mktemp("tenants-source")
    for name, kind in {
        "acme/one": "a",
        "beta/secret": "b",
        "shared": "c",
        "acme/broken": "a",
    }.items():
        shutil.copytree(tiny_adapters[kind], root / name)
    (root / "acme/broken/adapter_model.safetensors").unlink()
    (file := tmp_path_factory.mktemp("tenants") / "tenants.yaml").write_text(TENANTS)
    flags = [
        "--served-model-name",
        "base",
        "--adapter-source",
        root,
        "--allow-runtime-lora",
        "--tenants",
        file,
    ]
    with serve(tiny_llama, *flags, "--trust-request-chat-template", api_key="operator") as server:
        yield Site(server, root, file)
