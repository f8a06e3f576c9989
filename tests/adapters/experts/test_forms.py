"""Every stored form against the model that it was trained to be, all in one batch with the base."""

import shutil
from copy import deepcopy

import pytest
import torch
import triton
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from manylora.adapters import load_adapter
from manylora.adapters.mix import Part, mix_adapters
from manylora.cli import main
from manylora.errors import AdapterError
from tests.support import expert_forms
from tests.support.adapter_kinds import edit_config, edit_tensors, load, survey
from tests.support.check import assert_check_passes
from tests.support.engine import Driver, random_prompt
from tests.support.expert_forms import BOTH, FORMS, PREFIX, stored_bytes
from tests.support.families import MIXTURES, OTHER_MIXTURES, open_base, save_base
from tests.support.marks import WITHOUT_GPU
from tests.support.mixtures import moe, trained  # noqa: F401
from tests.support.tiny import reference_logprobs, reference_model, save_adapter

FEW = ["packed", "single", "tinker"]
QUICK = [(family, list(FORMS) if family == "qwen3-moe" else FEW) for family in MIXTURES]
EVERY = [
    pytest.param(family, list(FORMS), marks=pytest.mark.slow)
    for family in MIXTURES
    if family != "qwen3-moe"
]
for family in OTHER_MIXTURES:
    EVERY.append(pytest.param(family, FEW, marks=() if family == "granite4" else pytest.mark.slow))
ON_GPU = {
    "max_num_seqs": 16,
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": 2**26,
    "adapter_memory": 2**26,
}


def compare(driver, base, adapters, length=24, tolerance=1e-4, **sampling):
    work = [
        (random_prompt(length + n, n), driver.load(each.folder)) for n, each in enumerate(adapters)
    ]
    plain, *answers = driver.generate(
        [(random_prompt(length, 99), None), *work], prompt_logprobs=0, **sampling
    )
    assert plain.largest_gap(open_base(base)) < tolerance
    for answer, each in zip(answers, adapters, strict=True):
        assert answer.largest_gap(each.reference) < tolerance, each.folder.name
        for mistake, model in each.wrong.items():
            assert answer.gap(model) > 0.01, (each.folder.name, mistake)
    return [answer.tokens for answer in answers]


@pytest.mark.parametrize(("family", "forms"), QUICK + EVERY)
def test_forms_match(moe, trained, family, forms):
    with Driver(moe(family), device="cpu", max_num_batched_tokens=100) as driver:
        compare(driver, moe(family), [trained(family, form) for form in forms], max_tokens=3)


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    ("family", "ranks"),
    [("qwen3-moe", 2), *[pytest.param(name, 3, marks=pytest.mark.slow) for name in MIXTURES]],
)
def test_ranks_match_one(moe, trained, family, ranks):
    adapters, tokens = [trained(family, form) for form in FEW], []
    for size in 1, ranks:
        settings = {"tensor_parallel_size": size, "language_model_only": True}
        with Driver(moe(family), device="cpu", **settings) as driver:
            tokens.append(compare(driver, moe(family), adapters, max_tokens=3))
    assert tokens[0] == tokens[1]


@pytest.mark.slow
@WITHOUT_GPU
@pytest.mark.parametrize("family", MIXTURES)
def test_interpreted(moe, trained, family, monkeypatch):
    monkeypatch.setenv("MANYLORA_KERNELS", "triton")
    with Driver(moe(family)) as driver:
        compare(
            driver,
            moe(family),
            [trained(family, form) for form in ("packed", "tinker")],
            5,
            max_tokens=2,
        )


@pytest.mark.gpu
@pytest.mark.parametrize("family", MIXTURES)
def test_graph_replay(moe, trained, family, tmp_path, monkeypatch):
    """In float32, since in half precision a near tie between two experts falls either way."""
    adapters = [trained(family, form) for form in FORMS]
    elsewhere = save_adapter(
        moe(family), tmp_path / "attention", target_modules=["q_proj", "o_proj"]
    )
    elsewhere = expert_forms.Trained(elsewhere, reference_model(moe(family), elsewhere), {})
    compiled = []
    with Driver(moe(family), dtype="float32", enable_prefix_caching=False, **ON_GPU) as driver:
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"])
        )
        for mix in [*adapters, elsewhere], adapters[1:2], [elsewhere]:
            compare(driver, moe(family), mix, tolerance=1e-3, max_tokens=6)
        assert driver.engine._runner.backend.replays == driver.stats.steps
    assert compiled == []


@pytest.mark.parametrize("family", ["qwen3-moe", "mixtral"])
def test_peft_reads_single_experts_as_the_tests_do(moe, trained, family):
    each, prompt = trained(family, "single"), random_prompt(20, 0)
    converted = PeftModel.from_pretrained(open_base(moe(family)), each.folder)
    assert (
        reference_logprobs(converted, prompt) - reference_logprobs(each.reference, prompt)
    ).abs().max() < 1e-4


def test_an_adapter_takes_the_memory_of_its_file(moe, trained):
    """Shared factors stay shared, and no rank is padded to another's."""
    with Driver(moe("qwen3-moe"), device="cpu") as driver:
        for form in "tinker", "packed", "single-uneven":
            folder = trained("qwen3-moe", form).folder
            assert stored_bytes(folder) < driver.load(folder).nbytes < stored_bytes(folder) + 12_000


@pytest.mark.parametrize(
    ("family", "form"),
    [
        pytest.param(
            family,
            form,
            marks=[]
            if family == "qwen3-moe" and form in ("packed", "tinker")
            else pytest.mark.slow,
        )
        for family in MIXTURES
        for form in (FORMS if family == "qwen3-moe" else FEW)
    ],
)
def test_check(moe, trained, family, form):
    report = assert_check_passes(moe(family), trained(family, form).folder)
    assert any("experts" in site and "LoRA rank" in what for site, what in report["placed"].items())
    rewritten = any("in PEFT's own layout" in note for note in report["notes"])
    assert rewritten == (not form.startswith(("packed", "gate-up", "down")))


@pytest.mark.slow
@pytest.mark.parametrize("family", MIXTURES)
def test_check_on_quantized_experts(moe, trained, family):
    folder = trained(family, "packed").folder
    assert (
        main(
            [
                "check",
                str(moe(family)),
                str(folder),
                "--quantization",
                "bitsandbytes",
                "--device",
                "cpu",
            ]
        )
        == 0
    )


def test_a_weighted_mix_adds_each_experts_updates(moe, trained):
    base = survey(moe("qwen3-moe"))

    def updates(weights, site):
        change = weights.changes[f"{LAYER}.{site}"]
        return torch.stack(
            [change.b[:, b : b + r] @ change.a[a : a + r] for r, a, b in change.slices.tolist()]
        )

    loaded = {
        form: load(trained("qwen3-moe", form).folder, base)
        for form in ("tinker", "packed", "single-uneven")
    }
    mixed = mix_adapters(
        "mix", [Part(form, each, 0.5 - n) for n, (form, each) in enumerate(loaded.items())]
    )
    for site in "gate_proj", "down_proj":
        wanted = sum((0.5 - n) * updates(each, site) for n, each in enumerate(loaded.values()))
        assert torch.allclose(updates(mixed, site), wanted, atol=1e-5)
    shared = mix_adapters("mix", [Part("tinker", loaded["tinker"], 0.5)] * 2)
    assert len(shared.changes[f"{LAYER}.gate_proj"].a) == shared.rank == 2 * expert_forms.RANK


def test_gpt_oss_in_mxfp4(moe, trained, tmp_path):
    """Against transformers' own unpacking."""
    folder, generator = (
        shutil.copytree(moe("gpt-oss"), tmp_path / "base"),
        torch.Generator().manual_seed(0),
    )
    tensors, reference = (
        load_file(folder / "model.safetensors"),
        deepcopy(trained("gpt-oss", "packed").reference),
    )
    for key in [
        key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]:
        count, inputs, outputs = tensors.pop(key).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), generator=generator).byte()
        scales = torch.randint(121, 124, blocks.shape[:3], generator=generator).byte()
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        module, _, parameter = key.rpartition(".")
        weight = getattr(reference.get_submodule(PREFIX + module).get_base_layer(), parameter)
        weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, file="config.json", quantization_config={"quant_method": "mxfp4"})
    with Driver(folder, dtype="float32", **ON_GPU) as driver:
        adapter = driver.load(trained("gpt-oss", "packed").folder)
        [answer] = driver.generate(
            [(random_prompt(24, 0), adapter)], max_tokens=3, prompt_logprobs=0
        )
    assert (
        answer.largest_gap(reference)
        < 1e-4
        < 0.1
        < answer.gap(trained("gpt-oss", "packed").reference)
    )
    assert (
        main(["check", str(folder), str(trained("gpt-oss", "packed").folder), "--device", "cpu"])
        == 0
    )


@pytest.mark.parametrize("family", ["mixtral", "qwen3.5-moe"])
def test_checkpoints_with_experts_single_or_fused(moe, family, tmp_path):
    model = open_base(moe(family))
    for single in True, False:
        model.save_pretrained(folder := tmp_path / str(single), save_original_format=single)
        assert (
            any(".experts.0." in key for key in load_file(folder / "model.safetensors")) == single
        )
        with Driver(folder, device="cpu") as driver:
            [answer] = driver.generate(
                [(random_prompt(9, 0), None)], max_tokens=1, prompt_logprobs=0
            )
        assert answer.largest_gap(model) < 1e-4


def test_threads_read_the_same(moe, trained):
    base = survey(moe("qwen3-moe"))
    for form in FEW:
        files = {
            path.name: path.read_bytes() for path in trained("qwen3-moe", form).folder.iterdir()
        }
        alone, shared = (load_adapter(files, base, form, threads).changes for threads in (1, 3))
        assert list(alone) == list(shared) and all(
            torch.equal(alone[site].b, shared[site].b) for site in alone
        )


def test_experts_in_fp8_blocks(moe, trained, tmp_path):
    """As Qwen's FP8 checkpoints have them, against the same weights expanded."""
    stored, expanded = (
        shutil.copytree(moe("qwen3-moe"), tmp_path / name) for name in ("stored", "expanded")
    )
    tensors = load_file(stored / "model.safetensors")
    values = dict(tensors)
    for key in [key for key in tensors if ".experts." in key]:
        rows, columns = tensors[key].shape
        scales = torch.rand(-(-rows // 32), -(-columns // 32)) / 100 + 0.005
        each = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:rows, :columns]
        tensors |= {key: (tensors[key] / each).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
        values[key] = tensors[key].float() * each
    save_file(tensors, stored / "model.safetensors")
    save_file(values, expanded / "model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    edit_config(stored, file="config.json", quantization_config=scheme)
    packed = trained("qwen3-moe", "packed")
    with Driver(stored, dtype="float32", **ON_GPU) as driver:
        [answer] = driver.generate(
            [(random_prompt(24, 0), driver.load(packed.folder))], max_tokens=3, prompt_logprobs=0
        )
    assert (
        answer.largest_gap(reference_model(expanded, packed.folder))
        < 1e-4
        < answer.gap(packed.reference)
    )


def test_quantizing_at_load_reaches_experts_and_spares_routers(moe, tmp_path):
    model, loaded = open_base(moe("mixtral")), []
    for single in True, False:
        model.save_pretrained(folder := tmp_path / str(single), save_original_format=single)
        with Driver(
            folder, device="cpu", quantization="bitsandbytes", quantize_experts=True
        ) as driver:
            loaded.append(driver.engine._runner._model.model.layers[0].mlp)
    ours, theirs = (
        [mlp.experts.weights.gate_up[1].dense() for mlp in loaded],
        model.model.layers[0].mlp,
    )
    assert (
        torch.equal(*ours)
        and 0.03 < (ours[0] - theirs.experts.gate_up_proj[1]).norm() / ours[0].norm() < 0.15
    )
    assert torch.equal(loaded[0].gate.weights.weight.dense(), theirs.gate.weight)


def _without(ending):
    return lambda folder: edit_tensors(
        folder, lambda ts: {k: t for k, t in ts.items() if ending not in k}
    )


def _adding(key, *shape):
    return lambda folder: edit_tensors(folder, lambda ts: ts | {PREFIX + key: torch.ones(shape)})


def _setting(**fields):
    return lambda folder: edit_config(folder, **fields)


LAYER = "model.layers.1.mlp.experts"
REFUSALS = {
    "unmarked-unsloth": (
        "packed",
        _setting(auto_mapping={"unsloth_fixed": True}),
        ['"lora_B_layout"', "rank_major"],
    ),
    "unknown-layout": ("packed", _setting(lora_B_layout="columns"), ["lora_B_layout", "must be"]),
    "other-rank": (
        "packed",
        _setting(rank_pattern={"down_proj": 4}),
        ["experts.lora_A", "rank_pattern"],
    ),
    "untargeted": (
        "packed",
        _setting(target_parameters=BOTH[1:]),
        ["base_layer", "target_parameters"],
    ),
    "lost-parameter": (
        "packed",
        _without("1.mlp.experts.base_layer"),
        ["gate_up_proj", "no tensors"],
    ),
    "lost-experts": ("packed", _without("experts"), ["no tensors"]),
    "lost-factor": ("packed", _without("experts.lora_B"), ["experts.lora_B.weight", "missing"]),
    "lost-expert": ("single", _without("experts.3.up_proj"), ["experts.3.up_proj", "no tensors"]),
    "more-experts": (
        "single",
        _adding(f"{LAYER}.6.up_proj.lora_A.weight", 3, 64),
        ["only 6 experts"],
    ),
    "dora": (
        "single",
        _adding(f"{LAYER}.0.up_proj.lora_magnitude_vector", 40),
        ["plain LoRA only"],
    ),
    "whole-weight": ("packed", _adding(f"{LAYER}.down_proj", 6, 64, 40), ["whole weight"]),
    "fewer-experts": ("tinker", _adding(f"{LAYER}.w1.lora_B.weight", 4, 40, 3), ["[6, 40, 3]"]),
    "block-lost-layer": ("block", _without("1.mlp.experts"), ["layers.1", "no tensors"]),
    "block-lost-expert": (
        "block-of-singles",
        _without("experts.3.up_proj"),
        ["experts.3.up_proj", "no tensors"],
    ),
    "block-other-rank": ("block", _setting(r=5), ["wrong shape"]),
    "nothing-names-them": ("packed", _setting(target_parameters=None), ["target_parameters"]),
    "excluded": (
        "single",
        _setting(exclude_modules=["0.up_proj"]),
        ["experts.0.up_proj", "does not target"],
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals(moe, trained, tmp_path, name):
    form, damage, words = REFUSALS[name]
    damage(folder := shutil.copytree(trained("qwen3-moe", form).folder, tmp_path / "mine"))
    with pytest.raises(AdapterError) as caught:
        load(folder, survey(moe("qwen3-moe")))
    assert all(word in str(caught.value) for word in words), caught.value


def test_lora_on_the_draft_head_is_left_out(moe, trained, tmp_path):
    original, base = trained("qwen3.5-moe", "packed").folder, survey(moe("qwen3.5-moe"))
    folder = shutil.copytree(original, tmp_path / "mine")
    for module in "mtp.fc", "mtp.layers.0.self_attn.q_proj", "mtp.layers.0.mlp.experts":
        _adding(f"{module}.lora_A.weight", 3, 64)(folder)
        _adding(f"{module}.lora_B.weight", 64, 3)(folder)
    with_head, without = load(folder, base), load(original, base)
    assert with_head.changes.keys() == without.changes.keys()
    assert all(
        torch.equal(change.b, without.changes[site].b) for site, change in with_head.changes.items()
    )
    assert any("mtp" in warning and "left out" in warning for warning in with_head.warnings)


def test_a_square_matrix_is_read_by_its_neighbour_or_the_version(tmp_path):
    base = save_base("qwen3-moe", "generate", tmp_path / "base", moe_intermediate_size=64)
    sites = survey(base)

    def update(folder):
        change = load(folder, sites).changes[f"{LAYER}.down_proj"]
        return change.b @ change.a

    for count in 2, 1:
        folder = expert_forms.packed(
            base, tmp_path / str(count), target_parameters=BOTH[-count:]
        ).folder
        wanted = update(folder)
        expert_forms.swap(folder, 6, "0.18.1" if count == 1 else None)
        assert torch.allclose(update(folder), wanted, atol=1e-5) and not torch.allclose(
            wanted, wanted.T, atol=0.1
        )
    for version in None, "0.19.1.dev0":
        edit_config(folder, peft_version=version)
        with pytest.raises(AdapterError, match="Set peft_version"):
            update(folder)
