"""The adapters that the benchmark writes, and each system that runs them, in this process."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from manylora import LLM
from manylora.bench.limits import Rates
from manylora.bench.measure import time_batch, time_gaps, time_image_gaps
from manylora.bench.plan import plan_sessions
from manylora.bench.subject import open_subject, write_adapters
from manylora.bench.suites.offline import WORKLOADS as ALL_WORKLOADS
from manylora.bench.systems import start_system
from manylora.bench.systems.engines import lora_request
from manylora.bench.workloads import AdapterId
from tests.support.encoders import save_bert
from tests.support.tiny import reference_model

WORKLOADS = {workload.name: workload for workload in ALL_WORKLOADS}
RATES = Rates(1e10, 1e11)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("reranker"), "classify", num_labels=1)


@contextlib.contextmanager
def running(name, model, scratch, peers=(), limits=(4, 24, 3)):
    """The last system that the workload needs, and a stand-in for its worker."""
    workload = replace(WORKLOADS[name].limited(*limits), model=str(model))
    if workload.image:
        workload = replace(workload, image=(256, 256))
    subject = open_subject(workload.model, scratch, "cpu", "auto", images=bool(workload.image))
    write_adapters(subject, workload.batch.loaded)
    plan = plan_sessions(
        [workload], {workload.model: subject}, peers, baseline=True, peer_baseline=True, settings={}
    )
    with contextlib.closing(start_system(plan[-1])) as system:
        yield (
            system,
            SimpleNamespace(
                session=plan[-1], call=lambda method, *values: getattr(system, method)(*values)
            ),
        )


def test_adapters_are_distinct_and_kept_between_runs(tmp_path):
    subject = open_subject("tiny", tmp_path, "cpu", "bfloat16")
    adapters = [AdapterId(8, 0), AdapterId(8, 1)]
    assert write_adapters(subject, adapters) == 2
    first, second = (
        load_file(subject.adapter_folder(each) / "adapter_model.safetensors") for each in adapters
    )
    assert len(first) == 2 * 7 * 2
    assert all(
        tensor.dtype == torch.bfloat16 and not tensor.equal(second[name])
        for name, tensor in first.items()
    )
    assert sum(tensor.nbytes for tensor in first.values()) == subject.adapter_bytes(adapters[:1])
    assert write_adapters(open_subject("tiny", tmp_path, "cpu", "bfloat16"), adapters) == 0
    assert write_adapters(open_subject("tiny", tmp_path, "cpu", "float32"), adapters) == 2


@pytest.mark.parametrize("task", ["generate", "classify"])
def test_peft_holds_exactly_the_tensors_that_were_written(task, tiny_llama, reranker, tmp_path):
    from peft import get_peft_model_state_dict

    base = tiny_llama if task == "generate" else reranker
    subject = open_subject(str(base), tmp_path, "cpu", "auto")
    write_adapters(subject, [adapter := AdapterId(4, 0)])
    auto = AutoModelForCausalLM if task == "generate" else AutoModelForSequenceClassification
    held = get_peft_model_state_dict(reference_model(base, subject.adapter_folder(adapter), auto))
    torch.testing.assert_close(
        held, load_file(subject.adapter_folder(adapter) / "adapter_model.safetensors")
    )


@pytest.mark.parametrize(
    ("name", "model", "peers"),
    [("rerank", "tiny-bert", ()), ("rerank", "tiny-bert", ["peft"]), ("ranks", "tiny", ["peft"])],
)
def test_a_system_runs_every_case(name, model, peers, tmp_path):
    with running(name, model, tmp_path, peers) as (_, worker):
        for case in worker.session.cases:
            figures = time_batch(worker, case.batch, RATES, 1, short_warmup=True)
            rate = (
                figures["pairs_per_second"]
                if name == "rerank"
                else figures["tokens_per_second"] / 3
            )
            assert rate == pytest.approx(4 / figures["pass_seconds"][0])


def test_peft_is_plain_transformers_again_without_adapters(tmp_path):
    with running("mixed", "tiny", tmp_path, ["peft"]) as (system, worker):
        plain, adapted = (case.batch for case in worker.session.cases)
        for batch, count in ((adapted, 4), (plain, 0)):
            system.prepare(batch)
            names = {
                name.split(".")[-2]
                for name, _ in system._model.named_parameters()
                if "lora_A" in name
            }
            assert len(names) == count


def test_sentence_transformers_scores_the_same_pairs_with_the_same_adapter(reranker, tmp_path):
    with running("cpu-rerank", reranker, tmp_path, ["peft"], (2, 24, None)) as (system, worker):
        plain, _, mixed = (case.batch for case in worker.session.cases)
        pairs = system.pairs(mixed)
        base_scores = system._encoder.predict(pairs)
        assert time_batch(worker, mixed, RATES, 1, False)["batch_size"] in (1, 2, 4, 8, 16, 32)
        scores = system._encoder.predict(pairs)
    tokenizer = AutoTokenizer.from_pretrained(reranker)
    assert tuple(len(tokenizer(*pair).input_ids) for pair in pairs) == plain.lengths
    with LLM(reranker, device="cpu") as llm:
        request = lora_request(system.subject, mixed.adapters[-1])
        outputs = llm.score(
            *map(list, zip(*pairs, strict=True)), lora_request=request, use_tqdm=False
        )
    ours = np.array([output.outputs.score for output in outputs])
    assert np.abs(ours - scores).max() < 1e-4 < np.abs(ours - base_scores).max() / 10


def test_churn_has_room_for_its_share_of_adapters_and_no_more(tmp_path):
    with running("churn", "tiny", tmp_path, limits=(32, 4, 2)) as (system, worker):
        batch = worker.session.cases[-1].batch
        held = time_batch(worker, batch, RATES, 1, True)["adapter_bytes"]
    assert len(batch.loaded) > 10
    assert held == pytest.approx(system.subject.adapter_bytes(batch.loaded[:2]), rel=0.01)


@pytest.mark.slow
def test_gaps_are_taken_with_and_without_loads(tmp_path):
    with running("loading", "tiny", tmp_path, limits=(2, 8, 100)) as (system, worker):
        figures = time_gaps(worker, worker.session.cases[-1].batch, 1)
        assert len(system._runner.run(system._engine.list_loras())) == 2
    assert figures["loads"] > 0
    for gaps in figures["gap_ms"], figures["loading_gap_ms"]:
        assert 0 < gaps["p50"] <= gaps["p99"] <= gaps["max"]
        assert 0 < gaps["count"] <= 2 * 99


def test_every_request_has_a_new_image_and_its_adapter_is_on_the_tower(tmp_path):
    with running("images", "tiny-vision", tmp_path, limits=(2, 70, 2)) as (system, worker):
        batch = worker.session.cases[-1].batch
        prompts = system.engine_prompts(batch) + system.engine_prompts(batch)
        outputs = system._llm.generate(prompts[:1], use_tqdm=False)
        assert time_batch(worker, batch, RATES, 1, True)["tokens_per_second"] > 0
    assert len(outputs[0].prompt_token_ids) == 70
    assert len({prompt["multi_modal_data"]["image"].tobytes() for prompt in prompts}) == 4
    assert sum("visual" in name for name in system.subject.targets) == 4 + 2


@pytest.mark.slow
def test_gaps_are_taken_from_each_streams_first_token_when_images_arrive(tmp_path):
    with running("image-gaps", "tiny-vision", tmp_path, limits=(2, 70, 20)) as (_, worker):
        gaps = time_image_gaps(worker, worker.session.cases[-1].batch, 1)["gap_ms"]
    assert 0 < gaps["p50"] <= gaps["max"]
    assert 0 < gaps["count"] <= 2 * 19
