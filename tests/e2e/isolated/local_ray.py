"""Replicas on a Ray that manylora starts itself, or that its caller did."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from manylora import LLM, LoRARequest, SamplingParams
from manylora.errors import ConfigError
from tests.support.engine import random_prompt
from tests.support.rescaled import save_rescaled
from tests.support.server import lora_modules, serve, wait_until
from tests.support.tiny import largest_gap, mean_gap, reference_logprobs, reference_model

IN_MAIN = """
import sys
import ray
from manylora import LLM, ModelRegistry, SamplingParams
from manylora.models import Llama

class Mute(Llama):
    def forward(self, batch):
        return super().forward(batch) * 0

ModelRegistry.register_model("LlamaForCausalLM", Mute)
ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
llm = LLM(sys.argv[1], data_parallel_size=2, tensor_parallel_size=2)
assert len(ray.util.placement_group_table()) == 1
for output in llm.generate(["one", "two"], SamplingParams(temperature=0, max_tokens=3)):
    assert output.outputs[0].token_ids == [0, 0, 0]
"""


def gone(processes):
    return not any(
        process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes
    )


def test_replicas_fold_the_scales_of_a_rescaled_base(tiny_llama, tiny_adapters, tmp_path):
    base = save_rescaled(tiny_llama, tmp_path / "smooth")
    prompts = [random_prompt(30, number) for number in range(8)]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    with LLM(base, original_model=tiny_llama, data_parallel_size=2) as llm:
        outputs = llm.generate(
            prompts, params, lora_request=LoRARequest("a", 1, tiny_adapters["a"])
        )
    trained = reference_model(tiny_llama, tiny_adapters["a"])
    for prompt, output in zip(prompts, outputs, strict=True):
        ours = [output.prompt_logprobs[at][token].logprob for at, token in enumerate(prompt) if at]
        assert largest_gap(ours, reference_logprobs(trained, prompt)) < 2e-4


def test_a_local_ray_stays_on_loopback_and_ends_with_the_llm(tiny_llama, tiny_adapters):
    before = dict(os.environ)
    prompts = [random_prompt(60, number) for number in range(40)]
    work = {
        "sampling_params": SamplingParams(n=2),
        "lora_request": LoRARequest("a", 1, tiny_adapters["a"]),
    }
    with LLM(tiny_llama, data_parallel_size=2) as llm:
        outputs = llm.generate(prompts, **work)
        processes = psutil.Process().children(recursive=True)
        sockets = [each for process in processes for each in process.net_connections()]
        [store] = [process for process in processes if process.name() == "gcs_server"]
        home = Path(store.environ()["HOME"])
        assert home != Path.home() and (home / "ray_bootstrap_config.yaml").read_text() == "{}"
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} <= {"127.0.0.1", "::1"}
    wait_until(lambda: gone(processes), 60)
    assert not home.exists() and os.environ == before and "ray" not in sys.modules
    with LLM(tiny_llama) as alone:  # even unseeded samples do not depend on the replica
        assert [each.outputs for each in outputs] == [
            each.outputs for each in alone.generate(prompts, **work)
        ]


def test_serve_loads_swaps_and_leaves_nothing_when_killed(tiny_llama, tiny_adapters):
    prompts = [random_prompt(200, number) for number in range(12)]
    with serve(
        tiny_llama, "-dp", 2, "--allow-runtime-lora", *lora_modules({"live": tiny_adapters["a"]})
    ) as server:
        for name in "ab":
            path = str(tiny_adapters[name])
            server.post(
                "/v1/load_lora_adapter", lora_name="live", lora_path=path, load_inplace=True
            ).raise_for_status()
            answer = server.client.completions.create(
                model="live", prompt=prompts, max_tokens=0, echo=True, logprobs=0
            )
            reference, base = reference_model(tiny_llama, path), reference_model(tiny_llama)
            for prompt, choice in zip(prompts, answer.choices, strict=True):
                assert (
                    largest_gap(
                        choice.logprobs.token_logprobs[1:], reference_logprobs(reference, prompt)
                    )
                    < 1e-4
                )
                assert (
                    mean_gap(choice.logprobs.token_logprobs[1:], reference_logprobs(base, prompt))
                    > 0.01
                )
        server.post("/v1/unload_lora_adapter", lora_name="live").raise_for_status()
        assert server.post("/v1/completions", model="live", prompt="a").status_code == 404
        wait_until(lambda: server.http.get("/v1/adapters").json()["device_bytes"] == 0)
        processes = server.descendants()
        server.process.kill()
        wait_until(lambda: gone(processes), 60)


def test_the_callers_ray_with_two_ranks_a_replica_and_a_class_from_main(tiny_llama):
    subprocess.run([sys.executable, "-c", IN_MAIN, str(tiny_llama)], check=True)


def test_a_replica_that_cannot_start_gives_its_cause(tiny_llama):
    with pytest.raises(ConfigError, match="The KV cache holds"):
        LLM(tiny_llama, data_parallel_size=2, max_model_len=512, kv_cache_memory_bytes=10_000)
    wait_until(lambda: gone(psutil.Process().children(recursive=True)), 60)


def test_no_cluster_at_the_address(tiny_llama, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address := f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(
            ConfigError, match=f"Cannot join the Ray cluster at '{address}'.*refused"
        ):
            LLM(tiny_llama, data_parallel_size=2)
