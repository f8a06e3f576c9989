"""Installs Codex CLI and Claude Code, and runs their tests where only loopback can be reached."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.isolation import has_namespaces, run_isolated

PACKAGES = ("@openai/codex@0.177.4", "@anthropic-ai/claude-code@2.1.358")


@pytest.mark.slow
def test_codex_and_claude_code(tmp_path, monkeypatch):
    if not (has_namespaces() and shutil.which("npm")):
        pytest.skip("needs npm, and network namespaces, since both programs call home")
    subprocess.run(
        ["npm", "install", "--prefix", tmp_path, "--no-audit", "--no-fund", *PACKAGES], check=True
    )
    monkeypatch.setenv("MANYLORA_TEST_AGENTS", str(tmp_path / "node_modules/.bin"))
    file = Path(__file__).parent / "isolated/coding_agents.py"
    run = run_isolated(file, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert run.returncode == 0, run.stdout
