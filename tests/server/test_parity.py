"""A real model with ten adapters and the base in one batch, against PEFT and the merged model."""

import asyncio

import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.server import lora_modules, serve
from tests.support.tiny import largest_gap, mean_gap, perturb, reference_logprobs, reference_model

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
ADAPTERS = {
    "r1": {"r": 1, "target_modules": ATTENTION + MLP},
    "r2-value": {"r": 2, "target_modules": ["v_proj"]},
    "r4-mlp": {"r": 4, "target_modules": MLP},
    "r8": {"r": 8, "target_modules": ["q_proj", "v_proj"]},
    "r12-attention": {"r": 12, "target_modules": ATTENTION},
    "r16-rs": {"r": 16, "target_modules": ["up_proj"], "use_rslora": True, "lora_alpha": 4},
    "r32-down": {"r": 32, "target_modules": ["down_proj"]},
    "r64-layers": {
        "r": 64,
        "target_modules": ["o_proj", "gate_proj"],
        "layers_to_transform": [3, 17, 29],
    },
    "r256-key": {"r": 256, "target_modules": ["k_proj"], "lora_alpha": 64},
    "patterns": {
        "r": 6,
        "target_modules": ATTENTION,
        "rank_pattern": {"v_proj": 20},
        "alpha_pattern": {"o_proj": 12},
    },
}
PROMPT = (
    "The old lighthouse keeper climbed the stairs every evening at dusk, "
    "and when the great ships of the northern fleet passed by in the dark he would"
)
NEW_TOKENS = 10
STEP_TOKENS = 48
PAGE_BYTES = 16 * 30 * 2 * 3 * 64 * 4  # tokens, layers, keys and values, heads, head size, fp32


@pytest.fixture(scope="module")
def peft_model(tmp_path_factory):
    torch.manual_seed(0)
    model = reference_model(BASE)
    for name, settings in ADAPTERS.items():
        config = LoraConfig(**{"lora_alpha": settings["r"]} | settings)
        if hasattr(model, "peft_config"):
            model.add_adapter(name, config)
        else:
            model = get_peft_model(model, config, name)
        model.set_adapter(name)
        perturb(model, 0.03)
    model.save_pretrained(folder := tmp_path_factory.mktemp("smol-adapters"))
    return model.eval(), folder


async def ask(client, name):
    answer = await client.completions.create(
        model=name,
        prompt=PROMPT,
        max_tokens=NEW_TOKENS,
        temperature=0,
        logprobs=0,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )
    choice = answer.choices[0]
    assert answer.system_fingerprint.partition("@")[0] == ("none" if name == BASE else name)
    tokens = tuple(choice.prompt_token_ids + choice.token_ids)
    return tokens, choice.logprobs.token_logprobs, answer.usage.prompt_tokens_details.cached_tokens


@pytest.mark.slow
# PEFT, of layers that an adapter does not target.
@pytest.mark.filterwarnings("ignore:Already unmerged")
async def test_ten_adapters_and_the_base_at_once(peft_model):
    model, folder = peft_model
    names = [BASE, *ADAPTERS]
    # Each sequence starts in 2 pages and grows into a third, so eleven of them outgrow 24.
    flags = ["--dtype", "float32", "--max-model-len", 64, "--max-num-batched-tokens", STEP_TOKENS]
    flags += [
        "--kv-cache-memory-bytes",
        24 * PAGE_BYTES,
        *lora_modules({name: folder / name for name in ADAPTERS}),
    ]
    with serve(BASE, *flags) as server:
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="none", max_retries=0
        ) as client:
            alone = await ask(client, BASE)
            crowded = dict(
                zip(
                    names, await asyncio.gather(*(ask(client, name) for name in names)), strict=True
                )
            )
            assert server.metric("vllm:num_preemptions_total") > 0
            again = dict(
                zip(
                    names, await asyncio.gather(*(ask(client, name) for name in names)), strict=True
                )
            )
            after = await ask(client, BASE)

    prompt_length = len(alone[0]) - NEW_TOKENS
    assert STEP_TOKENS % prompt_length, (
        "a step's budget must end inside a prompt, so that it is prefilled in chunks"
    )
    assert not any(crowded[name][2] for name in ADAPTERS), "an adapter read another's prefix"
    assert sum(again[name][2] == 16 for name in ADAPTERS) >= 5
    for tokens, logprobs, _ in (crowded[BASE], again[BASE], after):
        assert tokens == alone[0]
        assert (
            mean_gap(logprobs, torch.tensor(alone[1])) < 1e-4
            and largest_gap(logprobs, torch.tensor(alone[1])) < 0.001
        )

    def gaps(reference, name, measure=largest_gap):
        expected = reference_logprobs(reference, crowded[name][0])[-NEW_TOKENS:]
        return [measure(answers[name][1], expected) for answers in (crowded, again)]

    for name in names:
        assert again[name][0] == crowded[name][0]
        with model.disable_adapter():
            base_gaps = gaps(model, name, largest_gap if name == BASE else mean_gap)
        if name == BASE:
            assert max(base_gaps) < 0.001
            continue
        model.set_adapter(name)
        peft_gaps = gaps(model, name)
        model.merge_adapter()
        merged_gaps = gaps(model, name)
        model.unmerge_adapter()
        print(
            f"{name}: PEFT {max(peft_gaps):.1e}, merged {max(merged_gaps):.1e}, base "
            f"{min(base_gaps):.2f}"
        )
        assert max(peft_gaps + merged_gaps) < 0.001 < 0.01 < min(base_gaps)
