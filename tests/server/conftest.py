import shutil

import pytest

from tests.support.server import lora_modules, serve
from tests.support.tiny import CHAT_TEMPLATE, reference_model

TOOL_TEMPLATE = (
    "{% if tools %}Call {{ tools | map(attribute='function.name') | join(' or ') }} "
    "inside <tool_call></tool_call>.{% endif %}"
    + CHAT_TEMPLATE.replace("</s>", "{{ message.tool_calls or '' }}</s>")
)


@pytest.fixture(scope="session")
def source(tiny_adapters, tmp_path_factory):
    """The server's --adapter-source: copies of the tiny adapters, and `tools`, which has a template
    of its own.
    """
    root = tmp_path_factory.mktemp("source")
    for name, folder in tiny_adapters.items():
        shutil.copytree(folder, root / "stock" / name)
    shutil.copytree(tiny_adapters["a"], root / "tools")
    (root / "tools/chat_template.jinja").write_text(TOOL_TEMPLATE)
    return root


@pytest.fixture(scope="session")
def server(tiny_llama, tiny_adapters, source):
    flags = [
        "--served-model-name",
        "base",
        "alias",
        "--adapter-source",
        source,
        "--allow-runtime-lora",
    ]
    with serve(tiny_llama, *flags, *lora_modules(tiny_adapters), api_key="secret") as running:
        yield running


@pytest.fixture(scope="session")
def references(tiny_llama, tiny_adapters):
    adapted = {name: reference_model(tiny_llama, folder) for name, folder in tiny_adapters.items()}
    return adapted | {"base": reference_model(tiny_llama)}
