"""Which modules are quantized as a base loads: transformers' for QLoRA, and the config's for random
weights.
"""

import json
import re

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers.quantizers.quantizers_utils import should_convert_module

from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError
from manylora.models.loading.spec import read_model_spec
from manylora.weights.checkpoint import Checkpoint, RandomCheckpoint
from manylora.weights.quantization import names
from tests.support.engine import Driver, random_prompt
from tests.support.families import CASES, FAMILIES, MIXTURES, auto_class, save_base
from tests.support.marks import quick
from tests.support.qlora import open_in_nf4
from tests.support.shrunk import shrunk_config
from tests.support.tiny import perturb


def quantized_sites(folder, **settings):
    """The kind of code at each site that has one."""
    model_spec = read_model_spec(EngineConfig(model=str(folder), **settings))
    tensors = RandomCheckpoint(0, torch.device("cpu"), torch.float32)
    sites, _ = model_spec.survey(tensors)
    checkpoint = Checkpoint(tensors, model_spec.quant_config)
    quantizers = {name: checkpoint.quantizer(site) for name, site in sites.sites.items()}
    return {
        name: quantize(torch.ones(2, 128)).kind for name, quantize in quantizers.items() if quantize
    }


def rounded_by_transformers(model):
    rounded = {
        name for name, module in model.named_modules() if type(module).__name__ == "Linear4bit"
    }
    return {name for name in rounded if not re.search("vis(ion|ual)|multi_modal", name)}


def case(name, task, skipped=None):
    is_quick = name in ("gemma4-moe", "qwen3.5-moe", "qwen3-moe", "bert") or skipped is not None
    return pytest.param(name, task, skipped, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "task", "skipped"),
    [
        *[case(name, task) for name, task in CASES if task != "embed"],
        case("llama", "generate", ["down_proj"]),
        case(
            "llama", "generate", ["lm_head", "model.layers.1", r"model.layers.\d.self_attn", "mlp"]
        ),
        case("llama", "classify", []),
        case("bert", "classify", ["classifier"]),
    ],
)
def test_bitsandbytes_rounds_the_modules_that_transformers_rounds(name, task, skipped, tmp_path):
    base = save_base(name, task, tmp_path)
    model_class = auto_class(transformers.AutoConfig.from_pretrained(base), task)
    theirs = rounded_by_transformers(open_in_nf4(base, model_class, llm_int8_skip_modules=skipped))
    overrides = {"quantization_config": {"llm_int8_skip_modules": skipped}}
    assert (
        theirs
        and quantized_sites(base, quantization="bitsandbytes", hf_overrides=overrides).keys()
        == theirs
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", ["falcon", "glm4_moe", "gpt_bigcode", "granitemoe", "olmoe", "qwen2_moe"]
)
def test_also_in_transformers_own_code(model_type, tmp_path):
    transformers.AutoModelForCausalLM.from_config(shrunk_config(model_type)).save_pretrained(
        tmp_path
    )
    theirs = rounded_by_transformers(open_in_nf4(tmp_path))
    assert quantized_sites(tmp_path, quantization="bitsandbytes").keys() == theirs


@pytest.mark.parametrize("name", quick(MIXTURES, "gemma4-moe"))
def test_qlora_on_a_mixture(name, tmp_path):
    base = save_base(name, "generate", tmp_path / "base")
    model_class = auto_class(transformers.AutoConfig.from_pretrained(base), "generate")
    model = open_in_nf4(base, model_class, bnb_4bit_use_double_quant=False)
    perturb(model := get_peft_model(model, LoraConfig(target_modules=FAMILIES[name].targets)))
    model.eval().save_pretrained(tmp_path / "adapter")

    def gaps(**settings):
        overrides = {"quantization_config": {"bnb_4bit_use_double_quant": False}}
        with Driver(
            base, device="cpu", quantization="bitsandbytes", hf_overrides=overrides, **settings
        ) as driver:
            work = [
                (random_prompt(30, 0), adapter)
                for adapter in (driver.load(tmp_path / "adapter"), None)
            ]
            return [
                answer.largest_gap(model)
                for answer in driver.generate(work, max_tokens=2, prompt_logprobs=0)
            ]

    with_adapter, without = gaps()
    assert with_adapter < 1e-4 < 0.05 < without
    assert gaps(quantize_experts=True)[0] > 0.01


def test_rounding_experts_needs_a_quantization(tiny_llama):
    with pytest.raises(
        ConfigError, match=r"--quantize-experts needs .* --quantization bitsandbytes"
    ):
        quantized_sites(tiny_llama, quantize_experts=True)


def test_a_list_is_read_as_transformers_reads_it():
    modules = [
        "lm_head",
        "model.layers.1.mlp.gate",
        "model.layers.1.mlp.gate_proj",
        "model.layers.11.mlp.up_proj",
    ]
    for entry in (
        "lm_head",
        "model.layers.1",
        "model.layers.*.mlp.gate",
        "gate",
        "mlp",
        "proj",
        "model.",
        "a|model",
    ):
        skipped = names.as_in_transformers([entry])
        assert [name in skipped for name in modules] == [
            not should_convert_module(name, [entry]) for name in modules
        ]


def test_a_list_that_is_no_regular_expression_is_refused_when_it_is_used(tiny_llama):
    overrides = {"quantization_config": {"modules_to_not_convert": ["*.down_proj"]}}
    with pytest.raises(ConfigError, match=r"\*\.down_proj.*no regular expression"):
        quantized_sites(tiny_llama, quantization="fp8", hf_overrides=overrides)


LAYERS = "model.language_model.layers"
DELTA = {"in_proj_qkv", "in_proj_z", "out_proj"}
SCALARS = {"in_proj_a", "in_proj_b"}
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
ROUTED = {"experts.gate_proj", "experts.up_proj", "experts.down_proj"}
SHARED = {"shared_expert.gate_proj", "shared_expert.up_proj", "shared_expert.down_proj"}
NVFP4 = {"quant_algo": "W4A16_NVFP4", "group_size": 16}


def group(targets, **weights):
    return {"targets": targets, "weights": weights}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {
                "quant_method": "fp8",
                "weight_block_size": [128, 128],
                "modules_to_not_convert": [f"{LAYERS}.0.linear_attn.{name}" for name in SCALARS],
            },
            {"e4m3": DELTA | ATTENTION | ROUTED | SHARED},
        ),
        (
            {
                "quant_method": "gptq",
                "bits": 4,
                "group_size": 128,
                "dynamic": {"lm_head": {}, "-:.*attn.*": {}, "+:.*shared_expert.*": {"bits": 8}},
            },
            {"int4": ROUTED, "int8": SHARED},
        ),
        (
            {"quant_method": "awq", "modules_to_not_convert": ["attn", "shared_expert"]},
            {"int4": ROUTED},
        ),
        (
            {
                "quant_algo": "NVFP4",
                "ignore": [f"{LAYERS}.0.linear_attn*", "*shared_expert", "lm_head"],
            },
            {"e2m1": ATTENTION | ROUTED},
        ),
        (
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    f"{LAYERS}.1.self_attn.q_proj": {"quant_algo": "FP8"},
                    f"{LAYERS}.1.mlp.experts": NVFP4,
                    "lm_head": NVFP4,
                },
            },
            {"e4m3": {"q_proj"}, "e2m1": ROUTED | {"lm_head"}},
        ),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "mixed-precision",
                "ignore": ["re:.*linear_attn.*"],
                "config_groups": {
                    "group_0": group(["re:.*self_attn"], type="float"),
                    "group_1": group(["Linear"], num_bits=4, group_size=32),
                },
            },
            {"e4m3": ATTENTION, "int4": ROUTED | SHARED},
        ),
        ({"quant_method": "mxfp4"}, {"e2m1": ROUTED}),
    ],
)
def test_random_weights_follow_the_lists_of_their_config(config, expected, tmp_path):
    family = FAMILIES["qwen3.5-moe"]
    fields = {"model_type": family.model_type, **family.settings, "quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    found = {}
    for name, kind in quantized_sites(tmp_path, load_format="dummy").items():
        found.setdefault(kind, set()).add(re.sub(r".*\d\.\w+\.", "", name))
    assert found == expected
