import contextlib
import os
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest
import yaml

from manylora.sources import identify
from tests.support.engine import random_prompt
from tests.support.isolation import in_namespaces
from tests.support.server import wait_until
from tests.support.tiny import largest_gap, mean_gap, reference_logprobs, reference_model

URL = "http://127.0.0.1:8000"


@pytest.fixture(scope="module")
def client(tiny_llama, tiny_adapters):
    assert in_namespaces(), "Ray Serve listens on every interface"
    settings = [
        f"model={tiny_llama}",
        f"adapter_source={tiny_adapters['a'].parent}",
        "served_model_name=base",
    ]
    settings += ["device=cpu", "num_replicas=2", "enforce_eager=true", "max_num_seqs=8"]
    command = [Path(sys.executable).with_name("serve"), "run", "serve_app:build", *settings]
    with subprocess.Popen(
        command, cwd="examples/ray", env=os.environ | {"MANYLORA_API_KEY": "key"}
    ) as process:

        def answers():
            assert process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{URL}/health", trust_env=False, timeout=60).status_code == 200

        try:
            wait_until(answers, 800)
            yield openai.OpenAI(
                base_url=f"{URL}/v1", api_key="key", http_client=httpx.Client(trust_env=False)
            )
        finally:
            process.kill()


def test_each_adapter_answers_as_in_peft(client, tiny_llama, tiny_adapters):
    prompt = random_prompt(30, 0)
    for name, folder in tiny_adapters.items():
        answer = client.completions.create(
            model=name, prompt=prompt, max_tokens=0, echo=True, logprobs=0
        )
        ours = answer.choices[0].logprobs.token_logprobs[1:]
        assert (
            largest_gap(ours, reference_logprobs(reference_model(tiny_llama, folder), prompt))
            < 1e-4
        )
        assert mean_gap(ours, reference_logprobs(reference_model(tiny_llama), prompt)) > 0.01
        assert answer.system_fingerprint == f"{name}@{identify(name, folder).digest}"


def test_an_adapter_stays_on_its_replica(client):
    """Only the replica that has seen the prompt has it in its prefix cache."""
    for seed in range(6):
        ask = {"model": "a", "prompt": random_prompt(40, seed + 1), "max_tokens": 1}
        usages = [client.completions.create(**ask).usage for _ in range(2)]
        assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 32]


def test_streams_and_refusals(client):
    ask = {
        "model": "b",
        "messages": [{"role": "user", "content": "Hello"}],
        "temperature": 0,
        "max_tokens": 12,
    }
    pieces = [
        chunk.choices[0].delta.content or ""
        for chunk in client.chat.completions.create(**ask, stream=True)
    ]
    assert "".join(pieces) == client.chat.completions.create(**ask).choices[0].message.content
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="nowhere", prompt="a")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    broken = httpx.post(
        f"{URL}/v1/completions",
        content="{",
        headers={"authorization": "Bearer key"},
        trust_env=False,
    )
    assert broken.status_code == 400


def test_the_kuberay_manifest_builds_this_application(monkeypatch):
    from ray.serve.schema import ServeDeploySchema

    monkeypatch.syspath_prepend("examples/ray")
    account, service = yaml.safe_load_all(Path("deploy/kuberay.yaml").read_text())
    [application] = ServeDeploySchema(
        **yaml.safe_load(service["spec"]["serveConfigV2"])
    ).applications
    module, builder = application.import_path.split(":")
    assert getattr(__import__(module), builder)(application.args)
    cluster = service["spec"]["rayClusterConfig"]
    for group in cluster["headGroupSpec"], *cluster["workerGroupSpecs"]:
        assert group["template"]["spec"]["serviceAccountName"] == account["metadata"]["name"]
