"""Bases and adapters that name model code of their own are served rightly, or refused."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaModel

from manylora import LLM, AdapterError, ConfigError, LoRARequest, models
from manylora.config.engine import EngineConfig
from manylora.models.loading.spec import read_model_spec
from tests.support.adapter_kinds import edit_config, load, survey
from tests.support.families import save_base

IDS = [5, 9, 17, 33, 21, 8, 40, 12]
SMALL = {"dtype": "float32", "device": "cpu", "kv_cache_memory_bytes": 2**24, "convert": "embed"}


class TwoWayLlama(LlamaModel):
    def forward(self, *args, **options):
        return super().forward(*args, **options | {"is_causal": False})


def build(folder, fields, **settings):
    return read_model_spec(EngineConfig(model=str(folder), hf_overrides=fields, **settings))


def with_fields(base, folder, **fields):
    shutil.copytree(base, folder)
    edit_config(folder, file="config.json", **fields)
    return folder


def test_an_adapter_from_a_bidirectional_class_is_refused_and_the_cure_works(tiny_llama, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(TwoWayLlama.from_pretrained(tiny_llama), config).eval()
    model.save_pretrained(tmp_path)
    states = model(input_ids=torch.tensor([IDS])).last_hidden_state[0].detach()
    trained = torch.nn.functional.normalize(states.mean(0), dim=0)

    def distance(llm):
        request = LoRARequest("a", 1, str(tmp_path))
        [result] = llm.embed([{"prompt_token_ids": IDS}], lora_request=request, use_tqdm=False)
        return (torch.tensor(result.outputs.embedding) - trained).norm()

    with LLM(tiny_llama, pooler_config={"pooling_type": "MEAN"}, **SMALL) as llm:
        with pytest.raises(AdapterError, match=r"auto_mapping names .*TwoWayLlama.*is_causal"):
            distance(llm)
        edit_config(tmp_path, auto_mapping=None)
    with LLM(tiny_llama, pooler_config={"pooling_type": "MEAN"}, **SMALL) as llm:
        assert distance(llm) > 0.1
    with LLM(tiny_llama, hf_overrides={"is_causal": False}, **SMALL) as llm:
        assert distance(llm) < 1e-4


@pytest.mark.parametrize(
    ("module", "name", "convert", "is_served"),
    [
        ("transformers.models.llama.modeling_llama", "LlamaModel", "embed", True),
        ("transformers_modules.org.name.modeling_llama", "LlamaForCausalLM", "auto", True),
        ("unsloth_compiled_module_llama", "LlamaModel", "embed", True),
        ("torch._dynamo.eval_frame", "OptimizedModule", "auto", True),
        ("transformers_modules.org.name.modeling_llama", "LlamaModel", "embed", False),
        ("__main__", "PrefixLlama", "auto", False),
    ],
)
def test_classes_that_an_adapter_names(
    tiny_llama, tiny_adapters, tmp_path, module, name, convert, is_served
):
    folder = shutil.copytree(tiny_adapters["b"], tmp_path / "mine")
    edit_config(folder, auto_mapping={"base_model_class": name, "parent_library": module})
    base = survey(tiny_llama, convert=convert)
    if is_served:
        assert load(folder, base).changes
    else:
        with pytest.raises(AdapterError, match=name):
            load(folder, base)


@pytest.mark.parametrize(
    ("auto_class", "convert"),
    [
        ("AutoModel", "embed"),
        ("AutoModelForCausalLM", "auto"),
        ("AutoModelForSequenceClassification", "classify"),
    ],
)
def test_a_base_with_its_own_class_for_the_task_is_refused(
    tiny_llama, tmp_path, auto_class, convert
):
    folder = with_fields(
        tiny_llama, tmp_path / "base", auto_map={auto_class: "org/code--two_way.TwoWayLlama"}
    )
    with pytest.raises(ConfigError, match=r"auto_map.*TwoWayLlama"):
        build(folder, {}, convert=convert, trust_remote_code=True)
    assert build(folder, {"auto_map": None}, convert=convert).classes >= {"TwoWayLlama"}


def test_an_embedders_copy_of_a_decoder_must_say_whether_it_is_causal(tiny_llama, tmp_path):
    folder = with_fields(
        tiny_llama, tmp_path / "base", auto_map={"AutoModel": "modeling_llama.LlamaModel"}
    )
    with pytest.raises(ConfigError, match="is_causal"):
        build(folder, {}, convert="embed")
    assert build(folder, {"is_causal": False}, convert="embed").model.pooling == "mean"
    assert build(folder, {"is_causal": True}, convert="embed").model.pooling == "lasttoken"
    assert build(folder, {}).model.task == "generate"


@pytest.mark.parametrize("convert", ["auto", "embed", "classify"])
def test_a_base_whose_class_transformers_has_since_taken_in_is_served(tmp_path, convert):
    auto_map = {
        "AutoConfig": "configuration_phi3.Phi3Config",
        "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
        "AutoModelForSequenceClassification": "modeling_phi3.Phi3ForSequenceClassification",
    }
    folder = with_fields(
        save_base("phi3", "generate", tmp_path / "plain"), tmp_path / "base", auto_map=auto_map
    )
    assert isinstance(build(folder, {}, convert=convert).model, models.Phi3)


@pytest.mark.parametrize("own", [0, 1, 2])
def test_a_sentence_transformers_module_from_other_code_is_refused(
    tiny_llama, tiny_adapters, tmp_path, own
):
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in kinds.items()
    ]
    modules[own]["type"] = modules[own]["type"].replace("sentence_transformers.models", "custom_st")
    base = shutil.copytree(tiny_llama, tmp_path / "base")
    adapter = shutil.copytree(tiny_adapters["b"], tmp_path / "adapter")
    for folder in base, adapter:
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "mean"}')
    with pytest.raises(ConfigError, match="custom_st"):
        LLM(base, **SMALL)
    with LLM(tiny_llama, **SMALL) as llm, pytest.raises(AdapterError, match="custom_st"):
        llm.embed("Hello", lora_request=LoRARequest("a", 1, str(adapter)), use_tqdm=False)
