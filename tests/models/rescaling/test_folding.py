"""An adapter from the original gives its trained output on a rescaled base."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from manylora import LLM, AdapterError, LoRARequest, SamplingParams
from manylora.config.engine import EngineConfig, Rescaling
from manylora.models.rescaling.recover import compare
from manylora.runner.adapters.reader import Reader
from manylora.runner.adapters.reader_process import ReaderProcess
from manylora.sources import identify
from tests.support.adapter_kinds import load, survey
from tests.support.check import check
from tests.support.engine import Driver, random_prompt
from tests.support.expert_forms import FORMS
from tests.support.families import save_base, save_trained
from tests.support.rescaled import save_rescaled, save_rounded
from tests.support.tiny import (
    byte_tokenizer,
    mean_gap,
    reference_logprobs,
    reference_model,
    save_adapter,
)

PROMPT = random_prompt(40, 0)
SMALL = {"dtype": "float32", "device": "cpu", "kv_cache_memory_bytes": 2**24}
slow = pytest.mark.slow


def recovered(base, original):
    comparison = compare(EngineConfig(model=str(base)), str(original), None)
    assert comparison.scales, comparison.mismatch
    return Rescaling(names=(str(base),), original=str(original), scales=comparison.scales)


def gaps(base, references, **settings):
    """The largest gap to PEFT of each adapter."""
    with Driver(base, device="cpu", **settings) as driver:
        work = [(PROMPT, driver.load(folder)) for folder in references]
        answers = driver.generate(work, max_tokens=2, prompt_logprobs=0)
    return [
        answer.largest_gap(model)
        for answer, model in zip(answers, references.values(), strict=True)
    ]


def assert_exact(base, original, references, **settings):
    assert max(gaps(base, references, rescaling=recovered(base, original), **settings)) < 2e-4
    assert min(gaps(base, references)) > 0.02


def served_logprobs(llm, request):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [output] = llm.generate(
        [{"prompt_token_ids": PROMPT}], params, lora_request=request, use_tqdm=False
    )
    return [output.prompt_logprobs[at][token].logprob for at, token in enumerate(PROMPT) if at]


def dense_kinds(family):
    norms = (
        ["ln_1", "ln_2"] if family == "gpt2" else ["input_layernorm", "post_attention_layernorm"]
    )
    saved = {"gpt2": ["c_attn"], "phi3": ["gate_up_proj"]}.get(family, ["v_proj", "down_proj"])
    output = "c_proj" if family == "gpt2" else "o_proj"
    kinds = {
        "plain": {"target_modules": "all-linear"},
        "dora": {"target_modules": "all-linear", "use_dora": True},
        "saved": {"target_modules": [output], "modules_to_save": norms + saved},
    }
    if family in ("llama", "gpt2"):
        kinds["biases"] = {"target_modules": "all-linear", "bias": "all", "lora_bias": True}
    return kinds


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma2",
        *(pytest.param(name, marks=slow) for name in ("gpt2", "phi3", "qwen3.5", "gemma3")),
    ],
)
def test_dense_families(family, tmp_path):
    original = save_base(family, "generate", tmp_path / "original")
    references = {
        tmp_path / name: save_trained(original, "generate", tmp_path / name, seed, **config)
        for seed, (name, config) in enumerate(dense_kinds(family).items())
    }
    assert_exact(save_rescaled(original, tmp_path / "smooth"), original, references)


@pytest.mark.parametrize(
    ("family", "single"),
    [
        ("qwen3-moe", True),
        *(
            pytest.param(name, False, marks=slow)
            for name in ("qwen3-moe", "qwen3.5-moe", "gpt-oss")
        ),
        pytest.param("mixtral", True, marks=slow),
    ],
)
def test_experts(family, single, tmp_path):
    original = save_base(family, "generate", tmp_path / "original")
    byte_tokenizer().save_pretrained(original)
    base = save_rescaled(original, tmp_path / "smooth", save_original_format=single)
    trained = [
        FORMS[form](original, tmp_path / form) for form in ("packed", "single-uneven", "tinker")
    ]
    assert_exact(base, original, {each.folder: each.reference for each in trained})

    changes = load(tmp_path / "packed", survey(base, rescaling=recovered(base, original))).changes
    gate = next(name for name in changes if name.endswith("experts.gate_proj"))
    assert changes[gate].a is changes[gate.replace("gate_proj", "up_proj")].a


@slow
@pytest.mark.usefixtures("forked_ranks")
def test_tensor_parallelism(tiny_llama, tiny_adapters, rescaled_llama):
    references = {folder: reference_model(tiny_llama, folder) for folder in tiny_adapters.values()}
    assert_exact(rescaled_llama, tiny_llama, references, tensor_parallel_size=2)


@slow
def test_transformers_own_code(tiny_llama, tiny_adapters, rescaled_llama):
    references = {tiny_adapters["a"]: reference_model(tiny_llama, tiny_adapters["a"])}
    assert_exact(rescaled_llama, tiny_llama, references, model_impl="transformers")


@slow
def test_the_reader_process_folds_as_the_engine_does(tiny_llama, tiny_adapters, rescaled_llama):
    with Driver(
        rescaled_llama, device="cpu", rescaling=recovered(rescaled_llama, tiny_llama)
    ) as driver:
        reader = driver.engine._runner.arena._reader
    assert isinstance(reader, Reader)
    ref = identify("a", tiny_adapters["a"])
    process = ReaderProcess()
    try:
        process.adopt(reader)
        assert process.wait_ready()
        assert torch.equal(
            process.read(ref).buffer.view(torch.uint8), reader.read(ref).buffer.view(torch.uint8)
        )
    finally:
        process.close()


def test_a_rounded_base_through_the_flag(tiny_llama, tiny_adapters, rescaled_llama, tmp_path):
    """With the real child process, beside a mix and an adapter that was trained on the rescaled
    base.
    """
    base = save_rounded(rescaled_llama, tmp_path / "copy" / rescaled_llama.name)
    own = save_adapter(rescaled_llama, tmp_path / "own")
    first = LoRARequest("a", 1, str(tiny_adapters["a"]))
    trained = reference_logprobs(reference_model(tiny_llama, tiny_adapters["a"]), PROMPT)
    with LLM(base, original_model=tiny_llama, **SMALL) as llm:
        assert mean_gap(served_logprobs(llm, first), trained) < 0.04
        mix = llm.llm_engine.add_lora_mix("same", 2, {first: 1.0})
        assert mean_gap(served_logprobs(llm, mix), trained) < 0.04
        on_rescaled = reference_logprobs(reference_model(rescaled_llama, own), PROMPT)
        assert mean_gap(served_logprobs(llm, LoRARequest("own", 3, str(own))), on_rescaled) < 0.04
    with LLM(base, ignore_rescaling=True, **SMALL) as llm:
        assert mean_gap(served_logprobs(llm, first), trained) > 0.2


def test_scales_survive_four_bits(tiny_llama, rescaled_llama, tmp_path):
    exact = recovered(rescaled_llama, tiny_llama).scales
    rough = recovered(save_rounded(rescaled_llama, tmp_path / "int4", bits=4), tiny_llama).scales
    assert (rough.inputs.keys(), rough.outputs.keys()) == (
        exact.inputs.keys(),
        exact.outputs.keys(),
    )
    for name in exact.inputs:
        ours, right = (
            torch.frombuffer(bytearray(each.inputs[name]), dtype=torch.float32)
            for each in (rough, exact)
        )
        assert (ours / right - 1).abs().mean() < 0.03


def test_a_saved_norm_is_refused_where_a_scale_cannot_be_known(tiny_llama, tmp_path):
    original = shutil.copytree(tiny_llama, tmp_path / "original")
    tensors = load_file(original / "model.safetensors")
    tensors["model.layers.0.input_layernorm.weight"][3] = 0
    save_file(tensors, original / "model.safetensors", {"format": "pt"})
    base = save_rescaled(original, tmp_path / "smooth")
    plain = save_adapter(original, tmp_path / "plain")
    assert_exact(base, original, {plain: reference_model(original, plain)})
    saved = save_adapter(original, tmp_path / "saved", modules_to_save=["input_layernorm"])
    with pytest.raises(AdapterError, match=r"layers\.0\.input_layernorm: a saved norm"):
        load(saved, survey(base, rescaling=recovered(base, original)))


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("llama", None),
        *(
            pytest.param(name, "packed", marks=slow)
            for name in ("qwen3-moe", "qwen3.5-moe", "gpt-oss")
        ),
    ],
)
def test_check(family, form, tmp_path):
    original = save_base(family, "generate", tmp_path / "original")
    byte_tokenizer().save_pretrained(original)
    base = save_rescaled(original, tmp_path / "smooth")
    adapter = tmp_path / "adapter"
    if form:
        FORMS[form](original, adapter)
    else:
        base = save_rounded(base, tmp_path / "int8")
        save_adapter(original, adapter, use_dora=True, modules_to_save=["input_layernorm"])

    assert check(base, adapter)["verdict"] == "refused"
    folded = check(base, adapter, "--original-model", original)
    assert folded["verdict"] == "ok"
    assert folded["gaps"]["peft"] < 1e-4
    assert any("scales are folded" in note for note in folded["notes"])
