"""What is particular to the families with latent attention."""

import json
from copy import deepcopy

import pytest
import torch

from manylora.errors import ConfigError
from tests.support.adapter_kinds import edit_base_tensors, edit_config, survey
from tests.support.check import assert_check_passes
from tests.support.engine import Driver, random_prompt
from tests.support.families import open_base, save_base, save_trained
from tests.support.marks import WITHOUT_GPU
from tests.support.mixtures import moe  # noqa: F401
from tests.support.shrunk import shrunk_config

ABSORBED = ["kv_b_proj"]
KINDS = {
    "plain": {"target_modules": ABSORBED, "r": 20, "lora_alpha": 30},
    "dora": {"target_modules": ABSORBED, "use_dora": True},
    "bias": {"target_modules": ABSORBED, "lora_bias": True},
    "saved": {"target_modules": ["o_proj"], "modules_to_save": [*ABSORBED, "q_a_layernorm"]},
}


@pytest.fixture(scope="module")
def base(moe):
    return moe("glm4.7-flash")


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        root / name: save_trained(base, "generate", root / name, seed, **settings)
        for seed, (name, settings) in enumerate(KINDS.items())
    }


def without_half(model, rows):
    """The same model, with those rows of each head's kv_b_proj as the base has them."""
    model = deepcopy(model)
    heads = model.config.num_attention_heads
    for name, parameter in model.named_parameters():
        if "kv_b_proj.lora_B" in name:
            parameter.data.unflatten(0, (heads, -1))[:, rows] = 0
    return model


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    ("kernels", "settings"),
    [
        ("", {"device": "cpu"}),
        pytest.param("", {"device": "cpu", "tensor_parallel_size": 3}, marks=pytest.mark.slow),
        pytest.param("triton", {}, marks=[WITHOUT_GPU, pytest.mark.slow]),
        pytest.param("", {"dtype": "float32", "device": "cuda"}, marks=pytest.mark.gpu),
    ],
)
def test_every_kind_of_adapter_on_the_absorbed_matrix(
    base, adapters, kernels, settings, monkeypatch
):
    if kernels:
        monkeypatch.setenv("MANYLORA_KERNELS", kernels)
    sizes = {"max_num_batched_tokens": 25, "max_num_seqs": 8, "adapter_memory": 2**24}
    with Driver(base, kv_cache_memory_bytes=2**24, **sizes, **settings) as driver:
        work = [
            (random_prompt(9, 1), folder and driver.load(folder)) for folder in [*adapters, None]
        ]
        *answers, plain = driver.generate(work, max_tokens=3, prompt_logprobs=0)
    tolerance = 1e-3 if settings.get("device") == "cuda" else 1e-4
    original = open_base(base)
    assert plain.largest_gap(original) < tolerance
    for answer, (folder, reference) in zip(answers, adapters.items(), strict=True):
        assert answer.largest_gap(reference) < tolerance, folder.name
        assert answer.gap(original) > 0.02, folder.name
    keys = original.config.qk_nope_head_dim
    for rows in slice(None, keys), slice(keys, None):
        assert answers[0].gap(without_half(next(iter(adapters.values())), rows)) > 0.01


def test_the_cache_holds_only_the_latent_and_the_shared_key(base):
    config = json.loads((base / "config.json").read_text())
    values = config["num_hidden_layers"] * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
    with Driver(base, device="cpu", kv_cache_memory_bytes=2**20) as driver:
        [pool] = driver.engine._runner.limits.pools
    assert pool.pages == 2**20 // (16 * values * 4)


def test_kimis_config_and_a_drafting_layer(tmp_path):
    """Published checkpoints name code of their own, and have one more layer than they use."""
    base = save_base("deepseek-v3", "generate", tmp_path)
    reference = open_base(base)
    drafter = {"model.layers.2.eh_proj.weight": torch.ones(64, 128)}
    edit_base_tensors(base, lambda tensors: tensors | drafter)
    fields = {"model_type": "kimi_k2", "num_nextn_predict_layers": 1, "scoring_func": "sigmoid"}
    fields["auto_map"] = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    edit_config(base, file="config.json", **fields)
    with Driver(base, device="cpu") as driver:
        [answer] = driver.generate([(random_prompt(20, 1), None)])
    assert answer.largest_gap(reference) < 1e-4
    with pytest.raises(ConfigError, match="scoring_func to 'softmax'"):
        survey(base, hf_overrides={"scoring_func": "softmax"})


@pytest.mark.parametrize(
    ("model_type", "part"),
    [
        ("deepseek_v32", "sparse attention"),
        pytest.param("glm_moe_dsa", "sparse attention", marks=pytest.mark.slow),
        pytest.param("kimi_linear", "linear attention", marks=pytest.mark.slow),
    ],
)
def test_a_relative_is_refused_by_the_part_that_it_needs(model_type, part, tmp_path):
    shrunk_config(model_type).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=part), Driver(tmp_path, load_format="dummy"):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dora", "all-linear"])
def test_check_agrees_with_peft(base, kind, tmp_path):
    save_trained(base, "generate", tmp_path, 0, **KINDS.get(kind, {"target_modules": kind}))
    assert_check_passes(base, tmp_path)
