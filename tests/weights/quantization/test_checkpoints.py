"""Checkpoints that each format's own library wrote, against that library's logprobs."""

import json
import logging
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError
from manylora.kernels.cuda import workspace
from manylora.kernels.cuda.quantized.fp8 import Fp8
from manylora.kernels.formats import Dense, Joined
from manylora.layers import Linear
from manylora.runner.runner import Runner
from manylora.weights.sharding import Ranks
from tests.support.adapter_kinds import edit_config
from tests.support.compiling import CARDS
from tests.support.engine import Driver
from tests.support.families import open_base, save_base
from tests.support.formats import FORMATS, fp8_by_channel, gptq, nvfp4, write_quantized
from tests.support.marks import WITHOUT_GPU, quick
from tests.support.quantized import CHECKPOINTS, TOKENS, make_base, save_adapter, stored_logprobs
from tests.support.tiny import SPREAD, reference_model

NAMES = sorted(folder.name for folder in CHECKPOINTS.iterdir())
SMALL = {
    "kv_cache_memory_bytes": 2**20,
    "adapter_memory": 2**20,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
}
SKIPPED = {"llm_int8_skip_modules": ["lm_head", "model.layers.0.self_attn.k_proj"]}
FP4 = {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {"base": None} | {
        kind: save_adapter(root / kind, use_dora=kind == "dora") for kind in ("lora", "dora")
    }


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    make_base().bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def gaps(driver, adapters, name):
    """Between our logprobs and the library's, for the adapters in one batch."""
    work = [(TOKENS, folder and driver.load(folder)) for folder in adapters.values()]
    answers, theirs = driver.generate(work, max_tokens=1, prompt_logprobs=0), stored_logprobs(name)
    ours = torch.tensor([[entry.logprob for entry in answer.prompt_logprobs] for answer in answers])
    assert (
        (theirs["lora"] - theirs["base"]).abs().mean()
        > 0.1
        < (theirs["dora"] - theirs["lora"]).abs().mean()
    )
    return (ours - torch.stack([theirs[kind] for kind in adapters])).abs()


def assert_exact(base, adapters, name, **settings):
    with Driver(base, device="cpu", **SMALL, **settings) as driver:
        assert gaps(driver, adapters, name).max() < 1e-4


def formats(driver):
    weights = [
        layer.weights.weight
        for layer in driver.engine._runner._model.modules()
        if isinstance(layer, Linear)
    ]
    return {
        type(part)
        for weight in weights
        for part in (weight.parts if isinstance(weight, Joined) else [weight])
    }


def edited(name, folder, edit=None, **fields):
    shutil.copytree(CHECKPOINTS / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= fields
    (folder / "config.json").write_text(json.dumps(config))
    if edit:
        edit(tensors := load_file(CHECKPOINTS / name / "model.safetensors"))
        save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_matches_its_library(name, adapters):
    assert_exact(CHECKPOINTS / name, adapters, name)


def test_under_transformers_own_code(adapters):
    assert_exact(CHECKPOINTS / "awq", adapters, "awq", model_impl="transformers")


@pytest.mark.parametrize(("name", "settings"), [("nf4", SKIPPED), ("fp4", FP4)])
def test_quantizing_at_load_gives_what_bitsandbytes_gives(name, settings, base, adapters):
    overrides = {"quantization_config": settings}
    with Driver(
        base, quantization="bitsandbytes", hf_overrides=overrides, device="cpu", **SMALL
    ) as driver:
        assert gaps(driver, adapters, name).max() < 1e-4
        assert gaps(driver, adapters, "ct-int8").mean() > 0.02


def test_fp8_at_load_is_nearer_the_base_than_four_bits(base, adapters):
    with Driver(base, quantization="fp8", device="cpu", **SMALL) as driver:
        assert (
            0.005
            < gaps(driver, adapters, "ct-int8").mean()
            < gaps(driver, adapters, "nf4").mean() / 2
        )


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("gptq-desc-act", 2),
        *[pytest.param(name, 2, marks=pytest.mark.slow) for name in NAMES if "desc" not in name],
    ],
)
def test_tensor_parallel(name, size, adapters, forked_ranks):
    assert_exact(CHECKPOINTS / name, adapters, name, tensor_parallel_size=size)


@WITHOUT_GPU
@pytest.mark.parametrize("name", quick(NAMES, "ct-w4a16"))
def test_stays_packed_under_the_interpreter(name, adapters, monkeypatch, caplog):
    monkeypatch.setenv("MANYLORA_KERNELS", "triton")
    with caplog.at_level(logging.INFO), Driver(CHECKPOINTS / name, **SMALL) as driver:
        assert gaps(driver, {"lora": adapters["lora"]}, name).max() < 1e-4
        assert formats(driver) != {Dense} and "expanded" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_graph_replay(name, adapters):
    """In the dtype that users get.

    FP8 activations add their own error, as they do in the library.
    """
    with Driver(CHECKPOINTS / name, **SMALL) as driver:
        found, kinds = gaps(driver, adapters, name), formats(driver)
        print(
            name,
            driver.engine.info.dtype,
            [kind.__name__ for kind in kinds],
            found.mean(),
            found.max(),
        )
        assert driver.engine._runner.backend.replays and kinds != {Dense}
    tolerance = 0.08 if Fp8 in kinds else 0.015
    assert found.mean() < tolerance and found.max() < SPREAD * tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ct-fp8-channel", "nf4"])
def test_the_paths_of_an_ampere_card(name, adapters, monkeypatch):
    monkeypatch.setattr(workspace, "read_device_info", lambda _: CARDS["sm_86"])
    with Driver(CHECKPOINTS / name, **SMALL) as driver:
        found = gaps(driver, adapters, name)
        assert Fp8 not in formats(driver)
    assert found.mean() < 0.015 and found.max() < SPREAD * 0.015


def group(**weights):
    return {"config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 32} | weights}}}


def gptq_zeros_less_one(tensors):
    for name in [name for name in tensors if name.endswith("qzeros")]:
        tensors[name] -= 0x11111111
        tensors[name.replace("qzeros", "bias")] = torch.zeros(tensors[name].shape[1] * 8)


def stored_as_floats(tensors):
    tensors |= {
        name: value.view(-1).view(torch.bfloat16)[:, None]
        for name, value in tensors.items()
        if name.endswith("proj.weight")
    }


def as_modelopt_nvfp4(tensors):
    for name in list(tensors):
        if name.endswith("weight_packed"):
            tensors[name.removesuffix("_packed")] = tensors.pop(name)
        elif name.endswith("weight_global_scale"):
            tensors[name.replace("global_scale", "scale_2")] = 1 / tensors.pop(name)[0]


def with_cache_scales(tensors):
    tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.ones(())


@pytest.mark.parametrize(
    ("name", "edit", "fields"),
    [
        ("gptq-v2-asym", gptq_zeros_less_one, {"checkpoint_format": None, "format": None}),
        ("fp4", stored_as_floats, {"bnb_4bit_quant_storage": "bfloat16"}),
        ("modelopt-fp8", with_cache_scales, {"quant_method": None, "kv_cache_scheme": "FP8"}),
        ("ct-w4a16", with_cache_scales, {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}),
        ("ct-w4a16-asym", None, group(symmetric=True)),
        ("gptq-v2-asym", None, {"sym": True}),
        ("nf4", None, {"quant_method": None}),
        (
            "ct-nvfp4",
            as_modelopt_nvfp4,
            {"quant_method": "modelopt", "quant_algo": "NVFP4"}
            | dict.fromkeys(["format", "quantization_status", "version"]),
        ),
    ],
)
def test_other_layouts_of_the_same_codes(name, edit, fields, adapters, tmp_path):
    assert_exact(edited(name, tmp_path, edit, **fields), adapters, name)


def test_older_modelopt_keeps_its_config_in_a_file_of_its_own(adapters, tmp_path):
    edit_config(edited("modelopt-fp8", tmp_path), file="config.json", quantization_config=None)
    described = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(
        json.dumps({"quantization": described}), "utf-8-sig"
    )
    assert_exact(tmp_path, adapters, "modelopt-fp8")


MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        "a": {"quant_algo": "FP8"},
        "b": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    },
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}


@pytest.mark.parametrize(
    ("quantizers", "config"),
    [
        ({"q_proj": fp8_by_channel, "v_proj": nvfp4, "mlp": nvfp4}, MIXED),
        (
            {"mlp": partial(gptq, stored_zero=8)},
            GPTQ | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}},
        ),
        ({"mlp": partial(gptq, stored_zero=7)}, GPTQ | {"checkpoint_format": "gptq_v2"}),
        (
            {"gate_proj": partial(gptq, bits=8), "down_proj": partial(gptq, size=64), "proj": gptq},
            GPTQ | {"dynamic": {"+:.*gate_proj": {"bits": 8}, ".*down_proj": {"group_size": 64}}},
        ),
    ],
)
def test_the_tensors_show_each_modules_form(quantizers, config, adapters, tmp_path):
    make_base().save_pretrained(base := tmp_path / "base")
    with Driver(
        write_quantized(base, tmp_path / "stored", quantizers, config), device="cpu", **SMALL
    ) as driver:
        [answer] = driver.generate(
            [(TOKENS, driver.load(adapters["dora"]))], max_tokens=1, prompt_logprobs=0
        )
    assert (
        answer.largest_gap(reference_model(base, adapters["dora"]))
        < 1e-4
        < 0.1
        < answer.gap(reference_model(base))
    )


def test_the_config_may_lie_with_the_language_models_settings(tmp_path):
    base = save_base("qwen3-vl", "generate", tmp_path / "base")
    stored = write_quantized(base, tmp_path / "stored", *FORMATS["fp8"])
    config = json.loads((stored / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (stored / "config.json").write_text(json.dumps(config))
    with Driver(stored, device="cpu", **SMALL) as driver:
        [answer] = driver.generate([(TOKENS, None)], max_tokens=1, prompt_logprobs=0)
    assert answer.largest_gap(open_base(base)) < 1e-4


def start(folder, **settings):
    Runner(
        EngineConfig(model=str(folder), device="cpu", **SMALL | settings), Ranks(), lambda _: None
    ).close()


@pytest.mark.parametrize(
    ("name", "edit", "fields", "cause"),
    [
        ("awq", None, {"quant_method": "hqq"}, 'quant_method is "hqq".*"awq"'),
        ("awq", None, {"version": "gemv"}, 'version is "gemv"'),
        (
            "awq",
            None,
            {"group_size": 16},
            r"q_proj does not agree.*scales has shape \[2, 64\], not \[4, 64\]",
        ),
        ("awq", None, {"group_size": "32"}, "group_size.*whole number"),
        ("gptq-desc-act", None, {"bits": 3}, "bits is 3"),
        (
            "gptq-desc-act",
            None,
            {"dynamic": {".*mlp.*": {"adapter": {"rank": 8}}}},
            r"dynamic\..*adapter is",
        ),
        ("gptq-desc-act", None, {"rotation": "hadamard"}, "rotation is"),
        ("gptq-desc-act", None, {"checkpoint_format": "marlin"}, "checkpoint_format is"),
        (
            "gptq-desc-act",
            lambda t: t["model.layers.0.mlp.up_proj.g_idx"].add_(1),
            {},
            "up_proj.*g_idx",
        ),
        (
            "ct-w4a16",
            None,
            {"transform_config": {"config_groups": {"u": {}}}},
            "transform_config is",
        ),
        (
            "ct-w4a16",
            None,
            {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "sparsity_config is",
        ),
        ("ct-w4a16", None, group(num_bits=5), r"config_groups\.group_0\.weights\.num_bits is 5"),
        ("ct-w4a16", None, group(group_size=64), "in any declared form"),
        ("ct-w4a16", None, group(symmetric=False), "and no weight_zero_point"),
        ("fp8-blocks", None, {"fmt": "e5m2"}, "fmt is"),
        (
            "fp8-blocks",
            lambda t: t.pop("model.layers.0.mlp.up_proj.weight_scale_inv"),
            {},
            "up_proj.*has no weight_s",
        ),
        ("modelopt-fp8", None, {"quant_algo": "W4A8_AWQ"}, "quant_algo is"),
        (
            "modelopt-fp8",
            None,
            MIXED | {"quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}},
            r"a\.quant_algo is",
        ),
        ("gptq-desc-act", None, {"bits": 8}, r"qweight has shape \[8, 64\], not \[16, 64\]"),
        ("nf4", None, {"load_in_8bit": True}, "load_in_8bit is true"),
        (
            "nf4",
            lambda t: t["model.layers.0.mlp.up_proj.weight.quant_map"].neg_(),
            {},
            "quant_map is not that of nf4",
        ),
    ],
)
def test_refused_by_name(name, edit, fields, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        start(edited(name, tmp_path, edit, **fields))


def test_the_flag_must_agree_with_the_checkpoint(base):
    start(CHECKPOINTS / "awq", quantization="awq_marlin")
    start(CHECKPOINTS / "ct-fp8-channel", quantization="fp8")
    with pytest.raises(
        ConfigError, match="--quantization is fp8, but the base is quantized with awq"
    ):
        start(CHECKPOINTS / "awq", quantization="fp8")
    with pytest.raises(ConfigError, match="not quantized, and awq needs"):
        start(base, quantization="awq")
    with pytest.raises(ConfigError, match="F8_E4M3, which no quantization_config"):
        start(CHECKPOINTS / "fp8-blocks", hf_overrides={"quantization_config": None})


@pytest.mark.parametrize(
    ("name", "kind"), [("awq", "int4"), ("fp8-blocks", "e4m3"), ("ct-mxfp4", "e2m1")]
)
def test_random_weights_take_the_format_of_their_config(name, kind):
    with Driver(CHECKPOINTS / name, load_format="dummy", device="cpu", **SMALL) as driver:
        layer = driver.engine._runner._model.model.layers[0].mlp.down_proj
        assert layer.weights.weight.kind == kind
