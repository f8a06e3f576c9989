"""What a user gets from pip, in a new environment far from the checkout."""

import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest

from tests.support.tiny import largest_gap, mean_gap, reference_logprobs, reference_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

CHECKOUT = Path(__file__).parents[2]
PROMPT = list(range(40, 70))


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip(folder, "install", f"torch=={version('torch').partition('+')[0]}")
    return folder


def pip(venv, command, *arguments):
    options = ["--no-compile"] if command == "install" else ["--yes"]
    subprocess.run(
        [venv / "bin/pip", command, "--quiet", *options, *arguments], check=True, cwd=venv
    )


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, CHECKOUT], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{CHECKOUT.as_uri()}"


def test_the_demo_runs_without_any_extra(venv, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    pip(venv, "install", CHECKOUT)
    assert "SELECT" in subprocess.check_output(
        [venv / "bin/python", CHECKOUT / "examples/demo.py"], text=True
    )


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_server_answers_with_an_adapter(
    package, venv, tiny_llama, tiny_adapters, tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    pip(venv, "uninstall", "manylora")
    pip(venv, "install", package(tmp_path))
    command = [
        venv / "bin/manylora",
        "serve",
        tiny_llama,
        "--lora-modules",
        f"a={tiny_adapters['a']}",
        "--port",
        "0",
    ]
    log = tmp_path / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, cwd=tmp_path) as server,
    ):
        try:
            while not (listening := re.search(r"Listening on (\S+)\n", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            with httpx.Client(base_url=listening[1], timeout=300, trust_env=False) as client:
                body = {
                    "model": "a",
                    "prompt": PROMPT,
                    "max_tokens": 1,
                    "echo": True,
                    "logprobs": 0,
                }
                answer = client.post("/v1/completions", json=body).raise_for_status().json()
                chat = {
                    "model": "a",
                    "messages": [{"role": "user", "content": "Hello"}],
                    "max_tokens": 2,
                }
                client.post("/v1/chat/completions", json=chat).raise_for_status()
                client.get("/").raise_for_status()
        finally:
            server.terminate()
    ours = answer["choices"][0]["logprobs"]["token_logprobs"][1 : len(PROMPT)]
    assert (
        largest_gap(
            ours, reference_logprobs(reference_model(tiny_llama, tiny_adapters["a"]), PROMPT)
        )
        < 1e-3
    )
    assert mean_gap(ours, reference_logprobs(reference_model(tiny_llama), PROMPT)) > 0.05
