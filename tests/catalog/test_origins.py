"""Adapters that are pushed, mixed or duplicated, through the real engine."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict

from manylora import AdapterError, LoRARequest, NotFoundError, RequestError
from manylora.sources import identify
from manylora.tenancy.caller import OPERATOR
from tests.support.catalogs import names
from tests.support.engine import random_prompt
from tests.support.rollouts import SCORED, output_gap
from tests.support.server import wait_until
from tests.support.tiny import reference_model, save_adapter
from tests.support.training import base, device, llm, policy  # noqa: F401

PROMPT = random_prompt(20, 0)


def answer(llm, request):
    return llm.generate(PROMPT, SCORED, lora_request=request, use_tqdm=False)[0]


def state_of(model):
    return get_peft_model_state_dict(model), model.peft_config["default"]


@pytest.fixture
def evict(llm, policy):
    """Fills the arena with other adapters, until this one is in no memory."""
    tensors, config = state_of(policy)

    def evict(request):
        for number in range(4):
            scaled = {name: tensor * (2 + number) for name, tensor in tensors.items()}
            answer(
                llm,
                llm.llm_engine.add_lora_from_tensors(
                    f"filler-{number}", 900 + number, scaled, config
                ),
            )
        wait_until(
            lambda: llm._engine.catalog.paths.find(request.name, request.path).tier == "disk"
        )

    return evict


def test_pushed_tensors_match_peft_and_survive_eviction(llm, policy, base, evict):
    tensors, config = state_of(policy)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    request = llm.llm_engine.add_lora_from_tensors("policy", 1, tensors, config)
    for tensor in tensors.values():
        tensor.zero_()
    evict(request)
    output = answer(llm, request)
    assert output_gap(output, policy) < 1e-4 and output_gap(output, base) > 0.1
    llm.llm_engine.add_lora_from_tensors("policy", 1, tensors, config.to_dict())
    assert output_gap(answer(llm, request), base) < 1e-4
    assert llm.llm_engine.remove_lora(1)
    with pytest.raises(NotFoundError, match="Add it again"):
        answer(llm, request)


def test_pushed_tensors_get_a_folders_checks_and_a_refusal_changes_nothing(llm, policy):
    tensors, config = state_of(policy)
    request = llm.llm_engine.add_lora_from_tensors("checked", 2, tensors, config)
    first = next(iter(tensors))
    for bad_tensors, bad_config, error, cause in [
        (tensors | {first: tensors[first] * torch.nan}, config, AdapterError, "non-finite"),
        (tensors, LoraConfig(r=4, target_modules="all-linear"), AdapterError, "rank disagrees"),
        ({first: [1.0]}, config, RequestError, "torch tensors"),
        (tensors, "config.json", RequestError, "LoraConfig or a dict"),
    ]:
        with pytest.raises(error, match=cause):
            llm.llm_engine.add_lora_from_tensors("checked", 2, bad_tensors, bad_config)
    assert output_gap(answer(llm, request), policy) < 1e-4


def test_updates_leave_one_version_behind(llm, policy, cache_folder):
    def kept():
        return len(list(cache_folder.glob("v1/users/*/scratch/*")))

    tensors, config = state_of(policy)
    before, digests = kept(), set()
    for step in range(20):
        scaled = {name: tensor * (1 + step / 100) for name, tensor in tensors.items()}
        digests.add(
            answer(
                llm, llm.llm_engine.add_lora_from_tensors("steps", 3, scaled, config)
            ).adapter_digest
        )
    assert len(digests) == 20
    wait_until(lambda: kept() <= before + 1)


def test_deleting_one_of_two_identical_folders_does_not_fail_the_other(
    llm, tiny_llama, tmp_path, evict
):
    kept = save_adapter(tiny_llama, tmp_path / "kept", seed=7)
    lost = shutil.copytree(kept, tmp_path / "lost")
    frontend = llm._engine
    for folder in kept, lost:
        llm._loop.call(names(frontend.catalog).load(folder.name, folder))
    llm.llm_engine.add_lora(request := LoRARequest("kept", 4, kept))
    evict(request)
    shutil.rmtree(lost)

    async def both():
        with (
            await frontend.resolve("lost", OPERATOR) as first,
            await frontend.resolve("kept", OPERATOR) as second,
        ):
            jobs = [
                await frontend.submit(each, await each.tokenize([PROMPT]), SCORED)
                for each in (first, second)
            ]
            return [(await job.results())[0] for job in jobs]

    reference = reference_model(tiny_llama, kept)
    assert max(output_gap(output, reference) for output in llm._loop.call(both())) < 1e-4


def cat_mix(base_folder, folders, weights):
    model = reference_model(base_folder, folders[0])
    for number, folder in enumerate(folders[1:]):
        model.load_adapter(folder, f"part{number}")
    model.add_weighted_adapter(list(model.peft_config), list(weights), "mixed", "cat")
    model.set_adapter("mixed")
    return model.eval()


def test_mixes_match_peft_in_a_batch_with_other_adapters(
    llm, tiny_llama, tiny_adapters, tmp_path, policy, evict
):
    scaled = save_adapter(
        tiny_llama, tmp_path, 5, r=2, lora_alpha=5, target_modules=["embed_tokens", "q_proj"]
    )
    a, b, c = (
        LoRARequest(name, 10 + n, folder) for n, (name, folder) in enumerate(tiny_adapters.items())
    )
    d = LoRARequest("d", 13, scaled)
    blend = llm.llm_engine.add_lora_mix("blend", 20, {b: 0.7, c: -0.3, d: 0.5})
    half = llm.llm_engine.add_lora_mix("half", 21, {a: 0.5})
    evict(blend)
    outputs = llm.generate([PROMPT] * 3, SCORED, lora_request=[blend, a, half], use_tqdm=False)
    references = [
        cat_mix(tiny_llama, [b.path, c.path, d.path], [0.7, -0.3, 0.5]),
        policy,
        reference_model(tiny_llama, a.path),
    ]
    for module in references[2].modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(0.5)
    for index, output in enumerate(outputs):
        assert output_gap(output, references[index]) < 1e-4
        assert output_gap(output, references[index - 1]) > 0.05


def test_a_mixs_digest_is_of_its_parts_and_weights(llm, tiny_adapters):
    a, b = (LoRARequest(name, 10 + n, tiny_adapters[name]) for n, name in enumerate("ab"))

    def digest(parts):
        return answer(llm, llm.llm_engine.add_lora_mix("m", 22, parts)).adapter_digest

    inner = llm.llm_engine.add_lora_mix("inner", 23, {a: 0.25, b: 0.5})
    same = digest({a: 0.5, b: 1})
    assert same == digest({LoRARequest("renamed", 14, b.path): 1.0, a: 0.5}) == digest({inner: 2})
    assert len({same, digest({a: 1, b: 0.5}), digest({a: 1}), identify("a", a.path).digest}) == 4


def test_a_mix_outlives_a_pushed_part(llm, policy, evict):
    tensors, config = state_of(policy)
    part = llm.llm_engine.add_lora_from_tensors(
        "part", 30, {n: t * 0.5 for n, t in tensors.items()}, config
    )
    whole = llm.llm_engine.add_lora_mix("whole", 31, {part: 4})
    llm.llm_engine.remove_lora(30)
    evict(whole)
    assert output_gap(answer(llm, whole), policy) < 1e-4


def test_a_mix_outlives_a_parts_folder(llm, policy, evict, tmp_path):
    policy.save_pretrained(tmp_path / "part")
    mix = llm.llm_engine.add_lora_mix("lasting", 33, {LoRARequest("p", 32, tmp_path / "part"): 1})
    shutil.rmtree(tmp_path / "part")
    evict(mix)
    assert output_gap(answer(llm, mix), policy) < 1e-4


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({}, "chat template"),
    ],
)
def test_a_part_that_cannot_be_summed_is_refused_by_name(
    llm, tiny_llama, tiny_adapters, tmp_path, config, cause
):
    odd = save_adapter(tiny_llama, tmp_path, r=2, target_modules=["q_proj"], **config)
    if not config:
        (odd / "chat_template.jinja").write_text("{{ messages[0].content }}")
    parts = {LoRARequest("b", 11, tiny_adapters["b"]): 1, LoRARequest("odd", 40, odd): 1}
    with pytest.raises(AdapterError, match=f"'odd'.*{cause}"):
        llm.llm_engine.add_lora_mix("refused", 41, parts)


@pytest.mark.parametrize("weight", [float("nan"), float("inf"), 2e6, "1", True, None])
def test_a_weight_must_be_a_number(llm, tiny_adapters, weight):
    with pytest.raises(RequestError, match="weight of 'a'"):
        llm.llm_engine.add_lora_mix("bad", 42, {LoRARequest("a", 10, tiny_adapters["a"]): weight})
