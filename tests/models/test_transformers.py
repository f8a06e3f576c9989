"""Decoders that no built-in family fits run as transformers' code: exactly, or not at all."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from manylora import AdapterError, ConfigError
from manylora.config.engine import EngineConfig
from manylora.models.loading.spec import read_model_spec
from manylora.models.transformers.decoder import TransformersDecoder
from tests.models.test_state import WITHOUT_GPU, check, check_a_hard_life
from tests.support.engine import Driver, random_prompt
from tests.support.families import Case, open_base, save_trained
from tests.support.marks import quick
from tests.support.shrunk import shrunk_config
from tests.support.tiny import SPREAD, save_adapter

TRIED = {
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 0.7, "attention_multiplier": 0.2},
    "cohere2": {"logit_scale": 2.0},
    # As Granite 4.0 Micro: a hybrid type, but only attention.
    "granitemoehybrid": {
        "layer_types": ["attention"] * 4,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "position_embedding_type": "rope",
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
    },
    "olmo3": {},
    "smollm3": {},
    "glm4": {},
    "gpt_neox": {},
    "olmoe": {},
    "opt": {"init_std": 0.1},
}
_LATENT = {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
_LATENT |= {"qk_rope_head_dim": 16}
NEEDED = {
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "youtu"], _LATENT),
    "granitemoehybrid": TRIED["granitemoehybrid"] | {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}
"""The defaults of these types lack a setting, or disagree with the smaller sizes."""


def save_shrunk(model_type, folder, **settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        shrunk_config(model_type, **settings), dtype=torch.float32
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.1 if parameter.dim() == 1 else 0.02))
    model.save_pretrained(folder)
    return folder


def build_case(model_type, root):
    base = save_shrunk(model_type, root / "base", **TRIED[model_type])
    plain = open_base(base)
    embedding = next(
        name for name, module in plain.named_modules() if module is plain.get_input_embeddings()
    )
    norm = next(name for name, _ in plain.named_modules() if name.endswith("norm"))
    adapters = {
        "all": {"r": 8, "target_modules": "all-linear"},
        "head": {"r": 3, "target_modules": ["lm_head"]},
        "extras": {
            "r": 4,
            "target_modules": [embedding, "o_proj"],
            "use_dora": True,
            "modules_to_save": [norm],
        },
    }
    references = {
        root / key: save_trained(base, "generate", root / key, seed, **settings)
        for seed, (key, settings) in enumerate(adapters.items())
    }
    return Case(model_type, "generate", base, {None: plain} | references)


@pytest.mark.parametrize("model_type", quick(TRIED, "cohere2", "granitemoehybrid"))
def test_on_the_cpu(model_type, tmp_path):
    check_a_hard_life(build_case(model_type, tmp_path), 1e-4, 1e-4, device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", TRIED)
def test_through_graphs(model_type, tmp_path):
    """Mixtures run in float32, since in half precision a near tie between two experts falls either
    way.
    """
    case = build_case(model_type, tmp_path)
    dtype, mean = ("float32", 1e-3) if "moe" in model_type else ("float16", 0.02)
    steps, replays = check_a_hard_life(case, mean, SPREAD * mean, device="cuda", dtype=dtype)
    assert replays == steps


@WITHOUT_GPU
@pytest.mark.slow
def test_interpreted(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYLORA_KERNELS", "triton")
    case = build_case("granite", tmp_path)
    with Driver(case.base, max_num_batched_tokens=13, max_num_seqs=4) as driver:
        work = [(random_prompt(5, 1), folder and driver.load(folder)) for folder in case.references]
        check(
            driver.generate(work, max_tokens=2, prompt_logprobs=0),
            case.references,
            case,
            1e-4,
            1e-4,
        )


def test_it_can_be_asked_for_and_accounts_for_every_tensor(tiny_llama, tiny_adapters, tmp_path):
    other = save_adapter(save_shrunk("gpt_neox", tmp_path / "other"), tmp_path / "adapter")
    with Driver(tiny_llama, device="cpu", model_impl="transformers") as driver:
        assert isinstance(driver.engine._runner._model, TransformersDecoder)
        [ours] = driver.generate([(random_prompt(20, 0), driver.load(tiny_adapters["a"]))])
        with pytest.raises(AdapterError, match="has no such module"):
            driver.load(other)
    with Driver(tiny_llama, device="cpu") as driver:
        [built_in] = driver.generate([(random_prompt(20, 0), driver.load(tiny_adapters["a"]))])
    assert [each.logprob for each in ours.logprobs] == pytest.approx(
        [each.logprob for each in built_in.logprobs], 1e-4
    )


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("mamba", {}, "it needs Mamba layers"),
        ("minicpm3", {}, "it needs latent attention"),
        ("bloom", {}, "it needs attention .*of its own"),
        ("granite", {"model_impl": "vllm"}, "granite is unknown.*--model-impl vllm rules out"),
        ("granite", {"convert": "embed"}, "cannot embed; it can generate"),
    ],
)
def test_a_refusal_names_the_missing_part(model_type, settings, message, tmp_path):
    shrunk_config(model_type).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=message):
        read_model_spec(EngineConfig(model=str(tmp_path), **settings))


@pytest.mark.slow
def test_tensor_parallelism_is_refused_by_name(tiny_llama):
    with pytest.raises(ConfigError, match="tensor parallelism needs a built-in family"):
        Driver(tiny_llama, device="cpu", model_impl="transformers", tensor_parallel_size=2)


def test_a_model_with_code_of_its_own_is_not_taken_for_its_types_class(tiny_llama):
    own = {
        "architectures": ["AcmeForCausalLM"],
        "auto_map": {"AutoModelForCausalLM": "acme.AcmeForCausalLM"},
    }
    with pytest.raises(
        ConfigError, match="AcmeForCausalLM is unknown, and a checkpoint's own code is not run"
    ):
        read_model_spec(EngineConfig(model=str(tiny_llama), hf_overrides=own))


def test_half_precision_and_an_fp8_cache_leave_the_routers_bias_in_float32(tmp_path):
    with Driver(
        save_shrunk("glm4_moe", tmp_path), device="cpu", dtype="bfloat16", kv_cache_dtype="fp8"
    ) as driver:
        buffers = dict(driver.engine._runner._model.named_buffers())
        assert {each.dtype for name, each in buffers.items() if "correction_bias" in name} == {
            torch.float32
        }
        assert driver.generate([(random_prompt(20, 0), None)])[0].last.finish_reason == "length"


def test_the_proof_catches_a_model_that_ignores_our_positions(tmp_path, monkeypatch):
    base, rotary = (
        save_shrunk("granite", tmp_path),
        transformers.models.granite.modeling_granite.GraniteRotaryEmbedding,
    )
    forward = rotary.forward
    monkeypatch.setattr(
        rotary,
        "forward",
        lambda self, x, position_ids: forward(self, x, torch.ones_like(position_ids).cumsum(1)),
    )
    with pytest.raises(ConfigError, match="other states than alone"):
        Driver(base, device="cpu")


def with_experts(model, targets):
    """Routed experts and routers are parameters to PEFT."""
    parents = [
        name.rpartition(".")[0]
        for name, module in model.named_modules()
        if hasattr(module, "has_gate")
    ]
    # PEFT cannot load these beside routed experts: it doubles their rank, or takes a router for a
    # Linear.
    if parents:
        targets = [
            name
            for name in targets
            if not name.endswith(("gate_proj", "up_proj", "down_proj", ".router"))
        ]
    parameters = [
        name
        for name, tensor in model.named_parameters()
        if name.rsplit(".", 2)[0] in parents
        and not name.endswith("proj.weight")
        and name.rpartition(".")[0] not in targets
        and tensor.ndim > 1
    ]
    return {
        "target_modules": targets,
        "target_parameters": [name for name in parameters if "bias" not in name] or None,
    }


def test_experts_and_their_router_take_adapters(tmp_path):
    assert try_model_type("glm4_moe", tmp_path)
    assert {"gate.lora_A.weight", "experts.lora_A.weight"} < {
        key.partition("mlp.")[2]
        for key in load_file(tmp_path / "adapter/adapter_model.safetensors")
    }


def try_model_type(model_type, root):
    """Whether it is served. It must then match PEFT."""
    settings = NEEDED.get(model_type, {})
    try:
        config = shrunk_config(model_type, **settings)
    except Exception:
        # Some cannot be made without further settings. The bare type must then be refused.
        config = None
    (root / "config").mkdir(parents=True)
    (root / "config/config.json").write_text(
        config.to_json_string() if config else f'{{"model_type": "{model_type}"}}'
    )
    try:
        read_model_spec(EngineConfig(model=str(root / "config"), runner="generate"))
        base = save_shrunk(model_type, root / "base", **settings)
        driver = Driver(base, device="cpu", max_num_batched_tokens=23)
    except ConfigError as error:
        print(f"{model_type} is refused: {error}")
        return False
    with driver:
        plain = open_base(base)
        linear = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
        targets = [
            name
            for name, module in plain.named_modules()
            if isinstance(module, linear) and name != "lm_head"
        ]
        if model_type == "nemotron_h":  # PEFT refuses Mamba's out_proj there
            targets = [name for name in targets if not name.endswith("out_proj")]
        adapted = save_trained(
            base, "generate", root / "adapter", 0, r=4, **with_experts(plain, targets)
        )
        case = Case(model_type, "generate", base, {None: plain, root / "adapter": adapted})
        work = [
            (random_prompt(41, 1), folder and driver.load(folder)) for folder in case.references
        ]
        check(driver.generate(work, prompt_logprobs=0), case.references, case, 1e-4, 1e-3)
    return True


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_causal_model_type_matches_peft_or_is_refused(tmp_path):
    served, wrong = set(), {}
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            served |= {model_type} if try_model_type(model_type, tmp_path / model_type) else set()
        except Exception as error:
            wrong[model_type] = repr(error)[:300]
    assert not wrong
    assert len(served) >= 60
    page = (Path(__file__).parents[2] / "docs/reference/models.md").read_text()
    listed = page.partition("<summary>")[2].partition("</details>")[0]
    assert set(re.findall(r"`([\w-]+)`", listed)) == served
