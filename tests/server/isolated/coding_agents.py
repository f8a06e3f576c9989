"""The real Codex CLI and Claude Code finish a tool loop, with an MCP server, under published
templates.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import mcp_shop
from tests.support.chat_formats import marker_tokenizer, write_reply
from tests.support.isolation import in_namespaces
from tests.support.published_templates import published_templates
from tests.support.scripted import Script
from tests.support.server import lora_modules, serve
from tests.support.tiny import save_adapter, save_llama

FORMATS = {
    "qwen3_5_think": "qwen3_xml",
    "gemma4_v10": "gemma4",
    "gptoss": "openai",
    "mistral_medium_3_5": "mistral",
}
KNOWN_TO_CODEX = "gpt-5.5"
"""For a name that it knows, Codex also sends a custom tool, and has the model search for MCP's."""
QUESTION = "What do a bolt and a nut cost?"
ANSWER = "Little enough."
PRICE = "mcp__shop__price"


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("script"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, script):
    assert in_namespaces(), (
        "run tests/server/test_coding_agents.py, which keeps the agents off the network"
    )
    root = tmp_path_factory.mktemp("models")
    tokenizer = marker_tokenizer()
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    base = save_llama(
        root / "base", vocab_size=len(tokenizer), max_position_embeddings=2**17, **sizes
    )
    tokenizer.save_pretrained(base)
    adapters = {name: save_adapter(base, root / name) for name in FORMATS}
    for name, folder in adapters.items():
        shutil.copy(published_templates()[name], folder / "chat_template.jinja")
    adapters[KNOWN_TO_CODEX] = adapters["qwen3_5_think"]
    flags = [
        "--kv-cache-memory-bytes",
        "256MiB",
        "--uvicorn-log-level",
        "info",
        *lora_modules(adapters),
    ]
    with serve(base, *flags, **script.server_options) as running:
        yield running


def run(program, arguments, home, **environment):
    path = os.pathsep.join([str(Path(shutil.which("node")).parent), os.defpath])
    done = subprocess.run(
        [Path(os.environ["MANYLORA_TEST_AGENTS"], program), *arguments],
        env={"HOME": str(home), "PATH": path, **environment},
        cwd=home,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def codex(server, model, home, *settings):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        "\n".join(settings)
        + f"""
        model = "{model}"
        model_provider = "manylora"
        model_context_window = 131072

        [model_providers.manylora]
        name = "manylora"
        base_url = "{server.url}/v1"
        env_key = "MANYLORA_API_KEY"

        [mcp_servers.shop]
        command = "{sys.executable}"
        args = ["-P", "{mcp_shop.__file__}"]
        """
    )
    return run("codex", ["exec", "--skip-git-repo-check", QUESTION], home, MANYLORA_API_KEY="dummy")


def claude(server, model, home):
    servers = {
        "mcpServers": {"shop": {"command": sys.executable, "args": ["-P", mcp_shop.__file__]}}
    }
    arguments = ["-p", QUESTION, "--mcp-config", json.dumps(servers), "--allowedTools", PRICE]
    environment = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": "dummy",
        "ANTHROPIC_MODEL": model,
    }
    environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = "131072"
    return run("claude", arguments, home, **environment)


def price_steps(format, first_cue):
    return [
        (
            first_cue,
            write_reply(format, "Bolts first.", "I will look.", [(PRICE, {"item": "bolt"})]),
        ),
        (
            mcp_shop.PRICES["bolt"],
            write_reply(format, "Nuts next.", "", [(PRICE, {"item": "nut"})]),
        ),
        (mcp_shop.PRICES["nut"], write_reply(format, "Done.", ANSWER, [])),
    ]


@pytest.fixture
def check_loop(server, script):
    """Checks that no request was refused, that the last prompt has it all, and that turns were
    cached.
    """
    logged = len(server.log())
    names = ("vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total")
    before = [server.metric(name) for name in names]

    def check(output, turns):
        assert ANSWER in output
        assert set(re.findall(r'"POST /v1/\S+ HTTP/1.1" (\d+)', server.log()[logged:])) == {"200"}
        prompts = [prompt for prompt in script.prompts() if QUESTION in prompt]
        assert len(prompts) == turns
        for text in ("Bolts first.", "I will look.", "Nuts next.", *mcp_shop.PRICES.values()):
            assert text in prompts[-1]
        assert "'type': 'text'" not in prompts[-1] and "x-anthropic-billing" not in prompts[-1]
        queried, hit = (
            server.metric(name) - earlier for name, earlier in zip(names, before, strict=True)
        )
        # A token is at least a byte, and the longest prompt holds all that had to be computed.
        assert hit > 0 and queried - hit < 1.02 * len(prompts[-1].encode())

    return check


@pytest.mark.parametrize("model", FORMATS)
def test_codex(server, script, check_loop, tmp_path, model):
    script.write(*price_steps(FORMATS[model], QUESTION))
    check_loop(codex(server, model, tmp_path), turns=3)
    assert "hosted tool web_search" in server.log()
    assert "web_search" not in script.prompts()[-1]


@pytest.mark.parametrize("model", FORMATS)
def test_claude_code(server, script, check_loop, tmp_path, model):
    search = write_reply(
        FORMATS[model], "Load it.", "", [("ToolSearch", {"query": f"select:{PRICE}"})]
    )
    script.write((QUESTION, search), *price_steps(FORMATS[model], mcp_shop.ITEM))
    check_loop(claude(server, model, tmp_path), turns=4)


def test_codex_with_a_custom_tool_and_a_search_for_tools(server, script, check_loop, tmp_path):
    patch = "*** Begin Patch\n*** Add File: note.txt\n+bolts\n*** End Patch"
    script.write(
        (QUESTION, write_reply("qwen3_xml", "A note.", "", [("apply_patch", {"input": patch})])),
        ("+bolts", write_reply("qwen3_xml", "Load it.", "", [("tool_search", {"query": "price"})])),
        *price_steps("qwen3_xml", mcp_shop.ITEM),
    )
    check_loop(codex(server, KNOWN_TO_CODEX, tmp_path, 'sandbox_mode = "workspace-write"'), turns=5)
    assert (tmp_path / "note.txt").read_text() == "bolts\n"
