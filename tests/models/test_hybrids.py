"""What is particular to Qwen4, the Mamba hybrids and LFM. The shared tests cover the rest."""

import json

import pytest
import transformers
from safetensors.torch import load_file

from manylora.errors import AdapterError, ConfigError
from tests.adapters.experts.test_forms import compare
from tests.support.adapter_kinds import edit_config, edit_tensors, load, survey
from tests.support.check import assert_check_passes
from tests.support.engine import Driver, random_prompt
from tests.support.expert_forms import Trained
from tests.support.families import OTHER_MIXTURES, build_case, open_base, save_base, save_trained
from tests.support.marks import quick
from tests.support.mixtures import moe, trained  # noqa: F401


def assert_matches(base, folder, reference):
    wrong = {"base": open_base(base)}
    with Driver(base, device="cpu") as driver:
        compare(driver, base, [Trained(folder, reference, wrong)], max_tokens=2)


def test_the_indexer_and_its_adapter_decide_what_a_long_context_sees(tmp_path):
    base = save_base("qwen4", "generate", tmp_path / "base")
    unlimited = save_base("qwen4", "generate", tmp_path / "unlimited", indexer_budget=128)
    folder = tmp_path / "indexer"
    reference = save_trained(base, "generate", folder, 0, r=8, target_modules=["index_qk_proj"])
    with Driver(base, device="cpu", max_num_batched_tokens=30) as driver:
        work = [(random_prompt(length, 0), driver.load(folder)) for length in (17, 90)]
        short, long = driver.generate(work, max_tokens=3, prompt_logprobs=0)
    assert long.largest_gap(reference) < 1e-4
    assert long.gap(open_base(base)) > 0.02
    assert long.gap(open_base(unlimited)) > 0.02
    assert short.largest_gap(open_base(unlimited)) < 1e-4


def test_ngram_embeddings_are_refused_by_name(tmp_path):
    config = {"model_type": "qwen4_exp", "architectures": ["Qwen4ExpForConditionalGeneration"]}
    config["text_config"] = {"ple_layer_ids": [2], "eos_token_id": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="n-gram embeddings are not implemented"):
        Driver(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("model_type", "missing"), [("lfm2_moe", "layer_types"), ("qwen4_exp_text", "indexer_n_heads")]
)
def test_a_setting_without_a_default_is_asked_for(model_type, missing, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ConfigError, match=f"lacks {missing}"):
        Driver(tmp_path, device="cpu", runner="generate")


def test_a_family_that_transformers_lacks_asks_for_a_newer_one(tmp_path, monkeypatch):
    config = {"model_type": "lfm3", "architectures": ["Lfm3ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    older = {name: None for name in transformers.CONFIG_MAPPING if name != "lfm3"}
    monkeypatch.setattr("transformers.CONFIG_MAPPING", older)
    with pytest.raises(ConfigError, match=r"^transformers .* too old .* lfm3 .* --upgrade"):
        Driver(tmp_path, device="cpu")


def test_a_saved_router_brings_its_buffer(moe, tmp_path):
    base = moe("nemotron")
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}
    reference = save_trained(base, "generate", tmp_path, 0, **settings)
    assert_matches(base, tmp_path, reference)
    edit_tensors(tmp_path, lambda old: {key: old[key] + ("bias" in key) for key in old})
    with pytest.raises(AdapterError, match="correction_bias: it changes"):
        load(tmp_path, survey(base))


@pytest.mark.parametrize("settings", [{"bias": "all"}, {"target_modules": ["conv1d"], "r": 176}])
def test_a_changed_convolution_is_refused_as_such(moe, settings, tmp_path):
    base = moe("granite4")
    save_trained(base, "generate", tmp_path, 0, **{"target_modules": ["q_proj"]} | settings)
    with pytest.raises(AdapterError, match=r"conv1d.*changes a convolution"):
        load(tmp_path, survey(base))


def test_nemotron_as_its_own_code_names_it(tmp_path):
    """Its checkpoints, and adapters that were trained with that code, say `backbone`."""
    base = save_base("nemotron", "generate", tmp_path / "base")
    assert "backbone.layers.1.mixer.experts.0.up_proj.weight" in load_file(
        base / "model.safetensors"
    )
    folder = tmp_path / "adapter"
    reference = save_trained(base, "generate", folder, 0, target_modules=["in_proj", "q_proj"])
    edit_tensors(
        folder,
        lambda old: {key.replace("model.layers", "backbone.layers"): old[key] for key in old},
    )
    own_code = {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"}
    fields = {"auto_map": own_code, "hybrid_override_pattern": "ME*-"}
    edit_config(base, ["layers_block_type"], "config.json", **fields)
    assert_matches(base, folder, reference)


def test_tinkers_parts_of_in_proj_must_be_as_wide_as_mambas(moe, trained, tmp_path):
    folder = trained("nemotron", "tinker").folder
    stored = load_file(folder / "adapter_model.safetensors")
    assert any(key.endswith("mixer.x_proj.lora_B.weight") for key in stored)
    narrower = save_base("nemotron", "generate", tmp_path / "base", mamba_head_dim=24)
    with pytest.raises(AdapterError, match="x_proj"):
        load(folder, survey(narrower))


def test_granites_router_as_transformers_4_names_it(moe, tmp_path):
    """It was a linear module there, which "all-linear" took."""
    base = moe("granite4")
    settings = {"target_modules": [], "target_parameters": ["router.weight"]}
    reference = save_trained(base, "generate", tmp_path, 0, **settings)
    edit_tensors(
        tmp_path, lambda old: {key.replace("router.", "router.layer."): old[key] for key in old}
    )
    edit_config(tmp_path, target_modules=["layer"], target_parameters=None)
    assert_matches(base, tmp_path, reference)


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("name", quick(["granite4", "nemotron", "lfm3", "qwen3-next"], "granite4"))
def test_ranks_that_share_a_group_or_hold_padding(name, tmp_path):
    case = build_case(name, "generate", tmp_path)
    ranks = 4 if name == "nemotron" else 3
    with Driver(case.base, device="cpu", tensor_parallel_size=ranks) as driver:
        case.assert_exact(driver)


@pytest.mark.parametrize("family", quick(OTHER_MIXTURES, "nemotron"))
@pytest.mark.parametrize("form", quick(["packed", "tinker"], "packed"))
def test_check(moe, trained, family, form):
    if family == "mistral4":
        pytest.skip("these adapters change its tower too, and the base has no image processor")
    assert_check_passes(moe(family), trained(family, form).folder)
