"""Images beside the engine's other features, and what is shared among requests that have them."""

import json
import logging
import re
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from manylora.config.args import EngineArgs
from manylora.config.engine import Rescaling, Scales, Speculation
from manylora.errors import AdapterError, ConfigError, RequestError
from manylora.models.towers.qwen import QwenTower
from manylora.protocol import AdapterRef, Pooling, Request, Sampling
from manylora.runner import memory
from manylora.runner.backends.cpu import CpuBackend
from manylora.runner.images import budgets
from manylora.runner.runner import Runner
from manylora.scheduler.plan import PrefillBudget
from tests.support.adapter_kinds import edit_config
from tests.support.engine import Driver, random_prompt
from tests.support.formats import FORMATS, write_quantized
from tests.support.image_prompts import SAMPLING, ImagePrompt, image_gaps
from tests.support.tiny import save_adapter
from tests.support.vision import (
    open_vision_model,
    save_model_and_adapter,
    save_vision_adapter,
    save_vision_model,
)

EXACT = 1e-4


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_model_and_adapter("qwen3.5", tmp_path_factory.mktemp("qwen"))


def check(answers, base, folder):
    reference = open_vision_model(base, folder)
    for answer in answers:
        assert image_gaps(answer, reference).max() < EXACT


def encoded(driver):
    return driver.engine._runner.images.encoder.num_encoded


def test_an_encoding_is_shared_by_pixels_owner_and_the_towers_weights(qwen, tmp_path):
    base, tower = qwen

    def variant(name, change):
        """The tower's adapter, with each B multiplied by what `change` gives for its key."""
        folder = save_vision_adapter(base, tmp_path / name)
        tensors = load_file(folder / "adapter_model.safetensors")
        changed = {key: b * change(key) if "lora_B" in key else b for key, b in tensors.items()}
        save_file(changed, folder / "adapter_model.safetensors")
        return folder

    untrained_tower = variant("untrained", lambda key: "visual" not in key)
    same_tower = variant("same", lambda key: 1 if "visual" in key else 2)
    language = save_vision_adapter(base, tmp_path / "language", target_modules=["q_proj"])
    prompt = ImagePrompt("qwen3.5", 3, (2, 3, 1), 4)
    with Driver(base, device="cpu", enable_prefix_caching=False) as driver:
        counts = []
        for folder in None, language, untrained_tower, tower, same_tower:
            check(
                driver.generate([(prompt, folder and driver.load(folder))], **SAMPLING),
                base,
                folder,
            )
            counts.append(encoded(driver))
        assert counts == [1, 1, 1, 2, 2]

        request = Request(
            id="own", token_ids=prompt, params=Sampling(max_tokens=1), adapter=None,
            images=prompt.images,
        )  # fmt: skip
        for owner in {"tenant": "t"}, {"cache_salt": "s"}:
            before = encoded(driver)
            driver._answer([replace(request, **owner)])
            assert encoded(driver) == before + 1


def test_a_snapshot_inside_or_after_an_image_is_resumed_without_the_tower(qwen):
    base, folder = qwen
    with Driver(base, device="cpu") as driver:
        adapter = driver.load(folder)
        for prompt in (ImagePrompt("qwen3.5", 3, (9, 10, tail), tail) for tail in (2, 40)):
            driver.generate([(prompt, adapter)], **SAMPLING)
            before = encoded(driver)
            [again] = driver.generate([(prompt, adapter)], **SAMPLING)
            assert again.last.cached_tokens >= 80 and encoded(driver) == before
            check([again], base, folder)


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_preemption_and_drafts_change_no_answer(name, tmp_path):
    base, folder = save_model_and_adapter(name, tmp_path)
    prompts = [ImagePrompt(name, 3, (4, 6, seed), 2, (3, 2, 9), seed) for seed in range(4)]
    settings = {
        "kv_cache_memory_bytes": 160 * 2**10 if name == "gemma3" else 96 * 2**10,
        "max_model_len": 112,
        "max_num_batched_tokens": 40,
        "speculation": Speculation("suffix", 4, 1, 4, 2.0),
    }
    with Driver(base, device="cpu", **settings) as driver:
        work = [(prompt, driver.load(folder)) for prompt in prompts]
        answers = [
            each
            for _ in range(2)
            for each in driver.generate(work, **SAMPLING | {"max_tokens": 40})
        ]
        assert driver.stats.preemptions and driver.stats.accepted
    check(answers, base, folder)


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("qwen3-vl", 1),
        ("qwen3-vl", 2),
        *(
            pytest.param(name, 2, marks=pytest.mark.slow)
            for name in ("qwen2.5-vl", "gemma3", "gemma4-small", "mistral3", "smolvlm")
        ),
    ],
)
def test_images_are_encoded_over_several_steps_on_any_ranks(name, ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(CpuBackend, "prefill_budget", lambda _: PrefillBudget(8, 1e9))
    # The first step ends before any image, and the stream that it starts paces all later ones.
    monkeypatch.setattr(CpuBackend, "step_tokens", lambda *_: 32)
    base, folder = save_model_and_adapter(name, tmp_path)
    prompts = [ImagePrompt(name, 33, (4, 6, seed), 5) for seed in range(2)]
    with Driver(base, device="cpu", online=True, tensor_parallel_size=ranks) as driver:
        encoder = driver.engine._runner.images.encoder
        paused_after = set()
        advance = encoder.advance

        def watched(*arguments):
            advance(*arguments)
            paused_after.add(encoder._paused.num_blocks_done)

        encoder.advance = watched
        adapter = driver.load(folder)
        stream = ([5], adapter, {"max_tokens": 100})  # one adapter, so all start together
        _, *answers = driver.generate([stream, *((each, adapter) for each in prompts)], **SAMPLING)
        assert 1 in paused_after and encoded(driver) == 2
    check(answers, base, folder)


@pytest.mark.parametrize("form", ["nf4", "fp8-blocks"])
def test_a_quantized_base_takes_images(form, tmp_path, monkeypatch):
    """Unsloth's 4-bit checkpoints have the tower quantized too, and published FP8 ones do not."""
    if form == "nf4":
        monkeypatch.setattr(
            "tests.support.formats.is_quantized",
            lambda name: ".layers." in name or ".blocks." in name,
        )
    base = save_vision_model("qwen3-vl", tmp_path / "base")
    quantized = write_quantized(base, tmp_path / "quantized", *FORMATS[form])
    stored = load_file(quantized / "model.safetensors")
    assert any("visual" in key and "absmax" in key for key in stored) == (form == "nf4")
    folder = save_vision_adapter(base, tmp_path / "tower")
    with Driver(quantized, device="cpu") as driver:
        work = [(ImagePrompt("qwen3-vl", 3, (2, 3, 1), 4), driver.load(folder))]
        check(driver.generate(work, **SAMPLING), base, folder)

    # Were the base rescaled, only the language model's scales would be known.
    rescaling = Rescaling(names=("awq",), original=str(base), scales=Scales())
    with Driver(quantized, device="cpu", rescaling=rescaling) as driver:
        if form == "nf4":
            with pytest.raises(AdapterError, match="tower is quantized and may be rescaled"):
                driver.load(folder)
        else:
            check(driver.generate([(work[0][0], driver.load(folder))], **SAMPLING), base, folder)


@torch.no_grad()
def test_qwen3_vl_embeds_images(tmp_path):
    base = save_vision_model("qwen3-vl", tmp_path / "base")
    folder = save_adapter(base, tmp_path / "embedder", auto_class=AutoModel)
    prompts = [ImagePrompt("qwen3-vl", 3, (2, 3, seed), 4, (4, 1, 5), 1) for seed in range(2)]
    with Driver(base, device="cpu", convert="embed") as driver:
        adapters = [None, driver.load(folder)]
        answers = driver.pool([(each, one, Pooling()) for one in adapters for each in prompts])
    model = PeftModel.from_pretrained(AutoModel.from_pretrained(base, dtype=torch.float32), folder)

    def embed(prompt):
        last = model(**prompt.reference_inputs()).last_hidden_state[0, -1]
        return (last / last.norm()).numpy()

    with model.disable_adapter():
        theirs = [embed(prompt) for prompt in prompts]
    theirs += [embed(prompt) for prompt in prompts]
    distances = np.linalg.norm(
        [[one.last.pooled - each for each in theirs] for one in answers], axis=2
    )
    assert distances.diagonal().max() < EXACT
    assert distances[~np.eye(4, dtype=bool)].min() > 0.01


def test_an_image_that_does_not_fit_fails_only_its_own_request(qwen):
    base, _ = qwen

    def broken(**changes):
        prompt = ImagePrompt("qwen3.5", 3, (2, 3, 1), 4)
        [image] = prompt.images
        arrays = image.arrays | changes.pop("arrays", {})
        prompt.images = [replace(image, arrays=arrays, **changes)]
        return prompt

    causes = {
        "do not match": broken(ranges=((4, 9),)),
        "lie in the prompt": broken(ranges=((10, 16),)),
        "has the shape": broken(arrays={"pixel_values": np.zeros((24, 5), np.uint8)}),
        "missing": broken(arrays={"image_grid_thw": None}),
        "one frame": broken(arrays={"image_grid_thw": np.array([[2, 2, 6]])}),
        "--max-image-tokens": ImagePrompt("qwen3.5", 3, (3, 3, 1), 4),
    }
    with Driver(base, device="cpu", max_image_tokens=8) as driver:
        work = [(prompt, None) for prompt in [broken(), *causes.values()]]
        whole, *failed = driver.generate(work, **SAMPLING)
    check([whole], base, None)
    for cause, answer in zip(causes, failed, strict=True):
        assert isinstance(answer.last.error, RequestError) and cause in str(answer.last.error)


@pytest.mark.parametrize("kernels", ["cpu", pytest.param("triton", marks=pytest.mark.slow)])
def test_an_image_that_overflows_the_tower_spoils_no_other(kernels, qwen, monkeypatch):
    monkeypatch.setenv("MANYLORA_KERNELS", kernels)
    base, folder = qwen
    before, huge, after = (ImagePrompt("qwen3.5", 3, (2, 3, seed), 4) for seed in range(3))
    huge.images = [replace(huge.images[0], identity=b"huge", scale=(1e4,) * 3)]
    with Driver(base, device="cpu", dtype="float16") as driver:
        adapter = driver.load(folder)
        answers = driver.generate([(each, adapter) for each in (before, huge, after)], **SAMPLING)
        assert "no finite output" in str(answers.pop(1).last.error)
        answers += driver.generate([(each, adapter) for each in (after, before, after)], **SAMPLING)
        assert encoded(driver) == 3
    reference = open_vision_model(base, folder)
    assert max(image_gaps(answer, reference).max() for answer in answers) < 0.05


def test_a_tenants_image_is_encoded_in_steps_that_have_no_tokens(qwen, monkeypatch):
    """Another tenant may come at any time, so steps stay short even with nothing else to run."""
    monkeypatch.setattr(CpuBackend, "prefill_budget", lambda _: PrefillBudget(8, 1e9))
    base, _ = qwen
    prompt = ImagePrompt("qwen3.5", 3, (4, 6, 1), 5)
    params = Sampling(**SAMPLING, temperature=0, logprobs=0)
    request = Request(
        id="a", token_ids=prompt, params=params, adapter=None, images=prompt.images, tenant="t"
    )
    with Driver(base, device="cpu", online=True) as driver:
        answers = driver._answer([request])
        assert driver.stats.steps > len(prompt) // 8 + 10
    check(answers, base, None)


def test_a_mix_sums_its_parts_on_the_tower_and_has_its_own_encoding(qwen):
    base, folder = qwen
    prompt = ImagePrompt("qwen3.5", 3, (2, 3, 1), 4)
    with Driver(base, device="cpu") as driver:
        part = driver.load(folder).ref
        work = []
        for name, weight in ("half", 0.25), ("whole", 0.75):
            ref = AdapterRef(name, name, "", ((part, 0.25), (part, weight)))
            work.append((prompt, driver.engine._runner.arena.read(ref).result()))
        _, whole = driver.generate(work, **SAMPLING)
        assert encoded(driver) == 2
    check([whole], base, folder)


def test_a_lost_replicas_request_goes_on_with_its_images(qwen):
    base, _ = qwen
    prompt = ImagePrompt("qwen3.5", 3, (4, 6, 1), 4)
    params = Sampling(**SAMPLING, temperature=0, logprobs=0)
    request = Request(id="a", token_ids=prompt, params=params, adapter=None, images=prompt.images)
    with Driver(base, device="cpu", enable_prefix_caching=False) as driver:
        [whole] = driver._answer([request])
        resumed = replace(request, token_ids=prompt + whole.tokens[:2], generated=2)
        [rest] = driver._answer([resumed])
    theirs = [entry.logprob for entry in whole.logprobs[2:]]
    assert [entry.logprob for entry in rest.logprobs] == pytest.approx(theirs, abs=EXACT)


def test_an_image_limit_that_cannot_be_met_is_reported(tmp_path, caplog):
    base = save_vision_model("gemma4-unified", tmp_path)
    with Driver(base, device="cpu", max_image_tokens=140) as driver:
        assert driver.engine.info.images.max_tokens == 72
    assert "only 72 tokens, not the 140" in caplog.text


@pytest.mark.parametrize(("more_layers", "cause"), [(1, "has no tensor"), (-1, "does not explain")])
def test_a_tower_that_cannot_load_names_the_flag_that_leaves_it_out(more_layers, cause, tmp_path):
    base = save_vision_model("smolvlm", tmp_path)
    config = json.loads((base / "config.json").read_text())
    config["vision_config"]["num_hidden_layers"] += more_layers
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=f"{cause}.*--language-model-only"):
        Driver(base, device="cpu")


@pytest.mark.parametrize("cause", ["flag", "no weights", "only a projector", "unknown tower"])
def test_without_its_tower_a_model_serves_text(cause, tmp_path, caplog):
    base, folder = save_model_and_adapter("mistral3", tmp_path)
    reference = open_vision_model(base, folder)
    if cause in ("no weights", "only a projector"):
        dropped = "vision_tower|projector" if cause == "no weights" else "vision_tower"
        tensors = load_file(base / "model.safetensors")
        kept = {key: each.clone() for key, each in tensors.items() if not re.search(dropped, key)}
        (base / "model.safetensors").unlink()
        save_file(kept, base / "model.safetensors")
    elif cause == "unknown tower":
        edit_config(base, file="config.json", vision_feature_layer=-2)
    with (
        caplog.at_level(logging.WARNING),
        Driver(base, device="cpu", language_model_only=cause == "flag") as driver,
    ):
        assert driver.engine.info.images is None
        adapter = driver.load(folder)
        prompts = [random_prompt(9, 1), ImagePrompt("mistral3", 3, (2, 3, 1), 4)]
        text, image = driver.generate([(prompt, adapter) for prompt in prompts], **SAMPLING)
    assert ("Only text is served" in caplog.text) == (cause != "flag")
    assert any("left out" in warning for warning in adapter.warnings)
    assert image_gaps(text, reference).max() < EXACT
    assert "without a vision tower" in str(image.last.error)


def start(base, monkeypatch, free_mib, **settings):
    """Each tower that is alive takes 800 MiB, a token of a step 1/2, and the logits 256."""
    patch = monkeypatch.setattr
    towers = weakref.WeakSet()
    choose_task = Runner._choose_task
    divide = memory.divide

    def watched(runner, *more):
        towers.update(filter(None, [runner._tower]))
        return choose_task(runner, *more)

    patch(Runner, "_choose_task", watched)
    patch(budgets, "_WIDEST_COPIES", 160)
    patch(QwenTower, "usual_features", 64)
    patch(memory, "spare", lambda *_: (free_mib - 800 * len(towers)) * 2**20)
    patch(memory, "divide", lambda c, _, *rest: divide(c, torch.device("cuda"), *rest))
    patch(torch.cuda, "mem_get_info", lambda _: (2**40, 2**40))
    patch(CpuBackend, "step_tokens", lambda *given: 2048 if given[-1] else 1024)
    patch(CpuBackend, "working_bytes", lambda *given: given[3].step_tokens * 2**20 // 2)
    return Driver(base, device="cpu", **settings)


def test_images_shrink_then_the_step_then_the_tower_goes(qwen, monkeypatch):
    sizes = []
    for free_mib in 3300, 3150, 2800, 2500:
        with monkeypatch.context() as patches, start(qwen[0], patches, free_mib) as driver:
            info = driver.engine.info
        sizes.append((info.step_tokens, info.images and info.images.max_tokens))
    assert sizes[0][1] > sizes[1][1]
    assert [step for step, _ in sizes] == [2048, 2048, 1024, 2048]
    assert sizes[2][1] and not sizes[3][1]


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("ranks", [1, 2])
def test_without_room_text_has_all_the_memory(ranks, qwen, monkeypatch, caplog):
    settings = {"tensor_parallel_size": ranks, "max_num_batched_tokens": 2048}
    with start(qwen[0], monkeypatch, 1500, **settings) as driver:
        assert driver.engine.info.adapter_memory == (1500 - 1024 - 256) * 2**20 // 5
        assert len(driver.generate([([1, 2], None)], max_tokens=2)[0].tokens) == 2
        assert "only text is served" in str(driver.load(qwen[1]).warnings)
    assert "no room for the vision tower" in caplog.text


def test_a_flag_for_images_keeps_the_tower(qwen, monkeypatch):
    assert EngineArgs("m", limit_mm_per_prompt={"image": 2}).engine_config("m").wants_images
    with monkeypatch.context() as patches, pytest.raises(ConfigError, match="language-model-only"):
        start(qwen[0], patches, 1000, wants_images=True)
    with start(qwen[0], monkeypatch, 1700, wants_images=True) as driver:
        assert driver.engine.info.images


def test_a_step_of_whole_inputs_holds_only_so_many_features(qwen, monkeypatch):
    monkeypatch.setattr(budgets, "_POOLED_FEATURES", 1)
    prompts = [ImagePrompt("qwen3.5", 1, *[(2, 3, 1)] * count) for count in (1, 1, 2, 3)]
    with Driver(qwen[0], device="cpu", convert="embed", max_image_tokens=6) as driver:
        *served, refused = driver.pool([(each, None, Pooling()) for each in prompts])
        assert driver.stats.steps == 2
    assert all(each.last.error is None for each in served)
    assert "12 tokens in all" in str(refused.last.error)
