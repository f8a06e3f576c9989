"""The example that trains SmolVLM's tower, from its first step to `manylora check`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import lora_modules, serve

SCRIPT = Path(__file__).parents[2] / "examples/gauges.py"
BASE = "HuggingFaceTB/SmolVLM-256M-Instruct"


def run(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_adapter_beats_the_base_and_passes_the_check(tmp_path):
    adapter = tmp_path / "gauges"
    run(SCRIPT, "train", adapter)
    with serve(BASE, *lora_modules({"gauges": adapter})) as server:
        scores = run(SCRIPT, "test", "gauges", "--url", server.url)
        checked = run("-m", "manylora", "check", BASE, adapter, "--url", server.url, "--json")
    base, tuned = map(int, re.findall(r"(\d+) of 30 right", scores))
    assert base <= 18 and tuned >= 24, scores
    gaps = json.loads(checked)["image_gaps"]
    assert gaps["without_tower"] > 2 * gaps["peft"]
