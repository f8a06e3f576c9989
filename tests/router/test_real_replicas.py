"""The commands as a user runs them: two real replicas, behind the proxy and behind Envoy with the
picker.
"""

import contextlib
import json
import re
import subprocess

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.browser import expect
from tests.support.console import column, signed_in
from tests.support.envoy import EnvoyConfig, run_envoy
from tests.support.server import lora_modules, run_router, serve, wait_until
from tests.support.tiny import reference_model

PROMPT, TOKENS = "The quick brown fox", 12


@pytest.fixture(scope="module")
def texts(tiny_llama, tiny_adapters):
    """What PEFT generates."""
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    texts = {}
    for name, folder in {"base": None, **tiny_adapters}.items():
        with torch.no_grad():
            output = reference_model(tiny_llama, folder).generate(
                input_ids=ids, max_new_tokens=TOKENS, do_sample=False
            )
        texts[name] = tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
    assert len(set(texts.values())) == len(texts)
    return texts


def curl(url, model):
    """The streamed text, and the replica that the header names."""
    body = json.dumps(
        {"model": model, "prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "stream": True}
    )
    headers = ["-H", "content-type: application/json", "-H", "authorization: Bearer key"]
    command = [
        "curl",
        "-sSNi",
        "--fail-with-body",
        "--noproxy",
        "*",
        *headers,
        "-d",
        body,
        f"{url}/v1/completions",
    ]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    *chunks, done = re.findall(r"^data: (.*)$", output, re.MULTILINE)
    assert done == "[DONE]"
    text = "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)
    return text, re.search(r"x-manylora-route: replica=(\S+);", output)[1]


def port_of(server):
    return int(server.url.rpartition(":")[2])


@pytest.mark.slow
def test_adapters_keep_their_text_through_a_death_and_a_restart(
    tiny_llama, tiny_adapters, texts, tmp_path
):
    flags = (
        tiny_llama,
        "--served-model-name",
        "base",
        "--allow-runtime-lora",
        *lora_modules({"a": tiny_adapters["a"]}),
    )
    with contextlib.ExitStack() as stack:
        start = stack.enter_context
        replicas = [start(serve(*flags, api_key="key", wait=False)) for _ in range(2)]
        listed = [word for replica in replicas for word in ("--replica", replica.url)]
        proxy = start(run_router(*listed, api_key="key"))
        picking = "--picker", "--grpc-port", 0, "--grpc-health-port", 0, "--fallback-endpoints", 1
        picker = start(run_router(*listed, *picking, api_key="key"))
        for router in (proxy, picker):
            wait_until(lambda router=router: router.http.get("/health").is_success)
        picker_port = int(re.search(r"Picking on port (\d+) \(TLS\)", picker.log())[1])
        envoy = start(run_envoy(EnvoyConfig(picker_port, map(port_of, replicas)), tmp_path))
        assert picker.post("/v1/completions", model="a").status_code == 404

        name = "<b>b</b>"
        assert proxy.post(
            "/v1/load_lora_adapter", lora_name=name, lora_path=str(tiny_adapters["b"])
        ).is_success
        assert [model.id for model in proxy.client.models.list()] == ["base", "a", name]
        stream = proxy.client.completions.create(
            model=name, prompt=PROMPT, max_tokens=TOKENS, temperature=0, stream=True
        )
        assert "".join(chunk.choices[0].text for chunk in stream) == texts["b"]
        assert curl(envoy, name)[0] == texts["b"]
        assert curl(envoy, "base")[0] == texts["base"]
        text, home = curl(envoy, "a")
        assert text == texts["a"]
        assert curl(proxy.url, "a") == (text, home)

        doomed, survivor = sorted(replicas, key=lambda replica: replica.url != home)
        doomed.process.kill()
        for url in (envoy, proxy.url, envoy, envoy):
            assert curl(url, "a") == (texts["a"], survivor.url)

        restarted = start(serve(*flags, "--port", port_of(doomed), api_key="key"))
        wait_until(lambda: name in [model.id for model in restarted.client.models.list()])
        wait_until(lambda: curl(envoy, "a") == (texts["a"], restarted.url))
        assert proxy.metric("manylora:router_replica_metrics_readable", replica=survivor.url) == 1

        with signed_in(picker, "key") as page:
            expect(column(page, "replicas", "State")).to_have_text(["up", "up"])
            expect(page.locator("nav a:visible")).to_have_text(["Overview", "Adapters"])
            expect(page.locator("#top-adapters")).to_contain_text(survivor.url)
    assert proxy.process.returncode == picker.process.returncode == 0
