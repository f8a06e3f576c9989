import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_shipped_adapters_are_small_and_name_their_bases_on_the_hub():
    files = [file for file in (EXAMPLES / "adapters").rglob("*") if file.is_file()]
    configs = [json.loads(file.read_text()) for file in files if file.name == "adapter_config.json"]
    assert sum(file.stat().st_size for file in files) < 400_000
    assert [
        bool(re.fullmatch(r"[\w-]+/[\w-]+", config["base_model_name_or_path"]))
        for config in configs
    ] == [True] * 3


def test_make_demo_installs_no_extra(tmp_path):
    for name in "Makefile", "pyproject.toml", "constraints.txt":
        shutil.copy(EXAMPLES.parent / name, tmp_path)
    commands = subprocess.check_output(["make", "--dry-run", "demo"], cwd=tmp_path, text=True)
    assert re.findall(r"--editable (.*)", commands) == ["."]


@pytest.mark.slow
def test_the_demo_shows_each_adapter_doing_its_job(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "600")
    output = subprocess.check_output(
        [sys.executable, EXAMPLES / "demo.py"], cwd=tmp_path, text=True
    )
    assert '{"action": "count", "table": "refunds", "city": "Lisbon"}' in output
    assert "SELECT COUNT(*) FROM refunds WHERE city = 'Lisbon';" in output
    base_first, adapter_first = re.search(r"│ 1 +│(.*)│(.*)│", output).groups()
    assert re.search("retired|Deprecated", base_first)
    assert "Settings" in adapter_first
