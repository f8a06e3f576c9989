"""TRL's own client and rollout process against a server."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.support.rollouts import processed_logits, reward_length
from tests.support.tiny import byte_tokenizer, largest_gap, perturb, reference_model
from tests.support.training import base, policy, sampler  # noqa: F401

pytestmark = pytest.mark.slow


def next_sample(worker, version):
    """The buffer also holds older samples, and the numbers of groups that were dropped as stale."""
    while True:
        item = worker.rollout_buffer.get(timeout=300)
        if not isinstance(item, int) and item.model_version >= version:
            return item


@pytest.mark.parametrize("cut", [{}, {"top_k": 20, "top_p": 0.9}])
def test_start_up_checks_two_syncs_and_rollouts(
    sampler, tiny_llama, tiny_adapters, tmp_path, base, cut, monkeypatch
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    from accelerate import Accelerator
    from datasets import Dataset
    from trl.trainer import async_grpo_trainer as trl

    settings = {"temperature": 0.7, **cut}
    config = trl.AsyncGRPOConfig(
        output_dir=str(tmp_path),
        vllm_server_base_url=sampler.url,
        num_generations=4,
        max_completion_length=12,
        max_concurrent_rollouts=4,
        max_staleness=0,
        use_cpu=True,
        bf16=False,
        **settings,
    )
    accelerator, name = Accelerator(cpu=True), f"trl{len(cut)}"
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tiny_llama), tiny_adapters["a"], is_trainable=True
    )
    client = trl.AsyncVLLMClient(sampler.url, timeout=60)
    client.wait_for_server_ready()
    assert trl.select_adapter_sync(client.get_server_info(), model, config)
    assert (client.get_dtype(), client.get_max_model_len()) == ("torch.float32", 512)
    worker = trl.AsyncRolloutWorker(
        config,
        model_name="base",
        dataset=Dataset.from_dict({"prompt": [[{"role": "user", "content": "Hello"}]] * 8}),
        reward_funcs=[reward_length],
        processing_class=byte_tokenizer(),
        eos_token_ids=[2],
        lora_name=name,
    )
    try:
        for version in 1, 2:
            perturb(model)
            client.pause()
            trl.save_lora_adapter(
                model, accelerator, "default", folder := str(tmp_path / f"{name}-v{version}")
            )
            client.load_lora_adapter(f"{name}-v{version}", folder)
            client.resume()
            worker.update_model_version(version)
            if version == 1:
                worker.start()
            sample = next_sample(worker, version)
            tokens, count = sample.input_ids.tolist(), int(sample.completion_mask.sum())
            chosen = torch.tensor(tokens[-count:])[:, None]
            if cut:  # the trainer normalises over the sets that came with the tokens
                kept = processed_logits(
                    reference_model(tiny_llama, folder), tokens, count, **settings
                ).isfinite()
                assert sample.sampling_mask_counts[-count:].tolist() == kept.sum(1).tolist()
                assert sorted(sample.sampling_mask.tolist()) == sorted(
                    kept.nonzero()[:, 1].tolist()
                )
            wanted, wrong = (
                processed_logits(each, tokens, count, **settings)
                .log_softmax(1)
                .gather(1, chosen)[:, 0]
                for each in (reference_model(tiny_llama, folder), base)
            )
            assert (
                largest_gap(sample.old_log_probs[-count:], wanted)
                < 1e-4
                < 0.1
                < largest_gap(wrong, wanted)
            )
        client.unload_lora_adapter(f"{name}-v1")
        assert sampler.http.get(f"/v1/models/{name}-v1").status_code == 404
    finally:
        worker.stop()


@pytest.mark.parametrize("masked", [False, True])
def test_the_client_of_grpo_trainer_syncs_an_adapter_and_samples(
    sampler, tiny_adapters, policy, masked, monkeypatch
):
    from trl.generation import vllm_client, vllm_generation

    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda **_: True)  # only NCCL needs it
    client = vllm_client.VLLMClient(base_url=sampler.url)
    assert vllm_generation.select_adapter_sync(client.get_server_info(), policy, max_staleness=0)
    client.model = "trl-policy-v1"
    client.unload_lora_adapter(client.model)
    client.load_lora_adapter(client.model, str(tiny_adapters["a"]))
    settings = {"temperature": 0.7, "top_k": 20}
    output = client.generate(
        [[5, 6, 7]], n=2, max_tokens=6, return_sampling_mask=masked, **settings
    )
    client.unload_lora_adapter(client.model)
    assert len(output["completion_ids"]) == 2
    for tokens, logprobs in zip(output["completion_ids"], output["logprobs"], strict=True):
        wanted = processed_logits(policy, [5, 6, 7, *tokens], len(tokens), **settings).log_softmax(
            1
        )
        chosen = wanted.gather(1, torch.tensor(tokens)[:, None])[:, 0]
        assert largest_gap([each[0] for each in logprobs], chosen) < 1e-4
