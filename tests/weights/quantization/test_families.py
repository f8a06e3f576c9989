"""Every family in every format, against PEFT on the same values.

On a GPU, also with each shortcut on and off.
"""

import contextlib
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from transformers.pytorch_utils import Conv1D

from manylora.kernels.cuda import workspace
from manylora.kernels.cuda.quantized.fp8 import Fp8
from manylora.kernels.cuda.work import SMALL_STEP
from manylora.kernels.formats import Dense, Joined
from manylora.models import FastPath
from manylora.protocol import Pooling
from tests.support.adapter_kinds import edit_config
from tests.support.engine import Driver, random_prompt
from tests.support.families import FAMILIES, add_adapters, save_base
from tests.support.formats import FORMATS, is_quantized, write_quantized
from tests.support.marks import WITHOUT_GPU, quick
from tests.support.tiny import reference_logprobs

WIDTHS = {
    "intermediate_size": 256,  # two of FP8's blocks
    "hidden_dim": 256,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 32,
    "hidden_size_per_layer_input": 32,
    "mamba_num_heads": 8,  # GPTQ and AWQ pack outputs in eights
    "mamba_n_heads": 8,
}
SIZES = {
    "kv_cache_memory_bytes": 2**24,
    "adapter_memory": 2**24,
    "max_num_seqs": 16,
    "enable_prefix_caching": False,
}
FLOAT16 = 0.01
"""A bound on the mean gap from rounding to it."""
TRANSFORMERS = "llama, in transformers' code"
NAMES = [*FAMILIES, TRANSFORMERS]


def widened(settings):
    if "text_config" in settings:
        return {"text_config": settings["text_config"] | widened(settings["text_config"])}
    return {name: width for name, width in WIDTHS.items() if settings.get(name)}


def build_case(name, form, root, **overrides):
    name = "llama" if name == TRANSFORMERS else name
    family = FAMILIES[name]
    task = "generate" if "generate" in family.tasks else family.tasks[-1]
    base = save_base(name, task, root / "base", **widened(family.settings) | overrides)
    stored = write_quantized(base, root / "stored", *FORMATS[form])
    case = add_adapters(name, task, base, root)
    for folder in filter(None, case.references):
        # PEFT's copy of the base has its values.
        edit_config(folder, base_model_name_or_path=str(stored))
    return replace(case, base=stored)


def start(name, case, **settings):
    implementation = "transformers" if name == TRANSFORMERS else "auto"
    return Driver(case.base, model_impl=implementation, **SIZES | settings)


def on_the_cpu(name, form):
    """The quick suite has each format once, on families that store or fuse their matrices in
    different ways.
    """
    families = [
        "gemma4-small",
        "qwen3.5-moe",
        "gpt2",
        "qwen3.5",
        "phi3",
        "bert",
        "gpt-oss",
        "gemma4-moe",
    ]
    is_quick = (name, form) in zip(families, FORMATS, strict=True)
    return pytest.param(name, form, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "form"), [on_the_cpu(name, form) for name in NAMES for form in FORMATS]
)
def test_on_the_cpu(name, form, tmp_path):
    case = build_case(name, form, tmp_path)
    with start(name, case, device="cpu") as driver:
        case.assert_exact(driver)


@contextlib.contextmanager
def rounding_inputs(model):
    """The reference rounds the inputs of its base's products to FP8, token by token."""

    def round_input(module, args):
        scales = args[0].abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
        return (args[0] / scales).to(torch.float8_e4m3fn).float() * scales

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            is_base = isinstance(module, torch.nn.Linear | Conv1D) and "lora_" not in name
            if is_base and is_quantized(name.removesuffix(".base_layer")):
                hooks.callback(module.register_forward_pre_hook(round_input).remove)
        yield


@torch.no_grad()
def expected(case, reference, answer):
    """What the reference gives in place of the numbers of `returned`."""
    if case.task == "generate":
        return reference_logprobs(reference, answer.prompt + answer.tokens)[
            -len(returned(case, answer)) :
        ].numpy()
    output = reference(input_ids=torch.tensor([answer.prompt]))
    if case.task == "classify":
        return output.logits[0].numpy()
    hidden = output.last_hidden_state[0]
    return (hidden[-1] if FAMILIES[case.name].causal else hidden.mean(0)).numpy()


def returned(case, answer):
    assert answer.last.error is None, answer.last.error
    if case.task == "generate":
        return np.array([entry.logprob for entry in answer.prompt_logprobs + answer.logprobs])
    return answer.last.pooled


def run(case, driver, adapters):
    """Small steps with every adapter, and a large one with plain LoRA alone.

    Gives each answer with its folder.
    """
    plain = [folder for folder in adapters if not folder or folder.name != "extras"]
    small = [(random_prompt(30, seed), folder) for seed, folder in enumerate(adapters)]
    large = [
        (random_prompt(SMALL_STEP // 12 + 1, 10 + seed), folder)
        for seed, folder in enumerate(plain * 4)
    ]
    results = []
    for work, logprobs in (small, 0), (small[:2], 0), (large, None):
        if case.task == "generate":
            requests = [(prompt, adapters[folder]) for prompt, folder in work]
            answers = driver.generate(requests, max_tokens=4, prompt_logprobs=logprobs)
        else:
            answers = driver.pool(
                [(prompt, adapters[f], Pooling(use_activation=False)) for prompt, f in work]
            )
        results += zip(answers, [folder for _, folder in work], strict=True)
    return results


def mean_gap(first, second):
    return np.abs(np.concatenate(first) - np.concatenate(second)).mean()


def check(case, results, in_fp8):
    """With FP8 activations, we may be twice as far from the reference as rounding them moves the
    reference itself.
    """
    ours = [returned(case, answer) for answer, _ in results]
    theirs = [expected(case, case.references[folder], answer) for answer, folder in results]
    bound = FLOAT16
    if in_fp8:
        with contextlib.ExitStack() as rounding:
            for reference in case.references.values():
                rounding.enter_context(rounding_inputs(reference))
            rounded = [
                expected(case, case.references[folder], answer) for answer, folder in results
            ]
        bound += 2 * mean_gap(rounded, theirs)
    gap = mean_gap(ours, theirs)
    assert gap < bound
    return gap, bound


def check_that_adapters_count(case, results, bound):
    answers = [answer for answer, folder in results if folder and folder.name == "all"]
    ours = [returned(case, answer) for answer in answers]
    assert (
        mean_gap(ours, [expected(case, case.references[None], answer) for answer in answers])
        > bound
    )


def shortcuts(runner):
    """A patch that turns each one off, by its name. Only steps outside graphs see them."""
    steps, model = runner.backend._steps, runner._model
    allows = model.allows
    patches = {
        "LoRA beside the base product": mock.patch.object(steps.workspace, "side_by_side", 0)
    }
    if steps.workspace.rounds_early:
        patches["the FP8 copy"] = mock.patch.object(steps.workspace, "rounds_early", False)
    for path in FastPath.LAST_TOKENS, FastPath.MIXED_HEADS:
        if allows(path) and (model.task == "generate") == (path == FastPath.LAST_TOKENS):
            patches[path.name] = mock.patch.object(
                model, "allows", lambda each, off=path: each != off and allows(each)
            )
    if steps.geometry.max_narrowed:
        patches["FIRST_TOKENS"] = without_narrowing(steps)
    return patches


@contextlib.contextmanager
def without_narrowing(steps):
    geometry = steps.geometry._replace(max_narrowed=0)
    with mock.patch.object(steps, "geometry", geometry):
        yield


def weight_types(steps):
    weights = [linear.weight for linear in steps.linears]
    weights += [weight for layer in steps.experts for weight in (*layer.gate_up, *layer.down)]
    return {
        type(part)
        for weight in weights
        for part in (weight.parts if isinstance(weight, Joined) else [weight])
    }


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", NAMES)
def test_through_graphs_and_with_each_shortcut_off(name, form, tmp_path):
    """The fused product takes no quantized weights; tests/models has it."""
    case = build_case(name, form, tmp_path)
    with start(name, case, dtype="float16", max_num_batched_tokens=SMALL_STEP + 64) as driver:
        adapters = {folder: folder and driver.load(folder) for folder in case.references}
        runner = driver.engine._runner
        types = weight_types(runner.backend._steps)
        in_fp8 = Fp8 in types
        assert types - {Dense} and in_fp8 == (
            form.startswith("fp8") and runner.backend._steps.workspace.device_info.has_fp8
        )

        results = run(case, driver, adapters)
        assert runner.backend.replays == driver.stats.steps
        gap, bound = check(case, results, in_fp8)
        check_that_adapters_count(case, results, bound)
        gaps = {"graphs": gap}
        with mock.patch.object(runner.backend, "_graphs", {}):
            gaps["no graphs"], _ = check(case, run(case, driver, adapters), in_fp8)
            for shortcut, off in shortcuts(runner).items():
                with off:
                    gaps[shortcut], _ = check(case, run(case, driver, adapters), in_fp8)
    print(
        name,
        form,
        f"bound {bound:.3f}",
        {shortcut: round(float(gap), 3) for shortcut, gap in gaps.items()},
    )
    assert gaps.get("the FP8 copy", gaps["no graphs"]) == pytest.approx(gaps["no graphs"], rel=0.1)


@WITHOUT_GPU
@pytest.mark.parametrize("name", quick(NAMES, "gemma4-small"))
def test_the_fp8_copy_changes_nothing_under_the_interpreter(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MANYLORA_KERNELS", "triton")
    monkeypatch.setattr(workspace, "read_device_info", lambda _: workspace.DeviceInfo(89, 4, 0))
    name, implementation = ("llama", "transformers") if name == TRANSFORMERS else (name, "auto")
    task = FAMILIES[name].tasks[0]
    settings = {"dtype": "float16", "quantization": "fp8", "model_impl": implementation}
    with Driver(save_base(name, task, tmp_path), **SIZES | settings) as driver:

        def numbers():
            if task == "generate":
                [answer] = driver.generate([([5, 6, 7, 8], None)], max_tokens=1, prompt_logprobs=0)
                return [entry.logprob for entry in answer.prompt_logprobs]
            [answer] = driver.pool([([5, 6, 7, 8], None, Pooling())])
            return answer.last.pooled.tolist()

        space = driver.engine._runner.backend._steps.workspace
        assert space.rounds_early
        with_copy = numbers()
        space.rounds_early = False
        assert np.isfinite(with_copy).all() and with_copy == numbers()
