"""The arithmetic: limits, engine sizes, ratios and charts. Nothing is timed."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from manylora.bench import report
from manylora.bench.limits import Rates, least_seconds
from manylora.bench.measure import time_batch
from manylora.bench.plan import plan_sessions, plan_waves
from manylora.bench.record import new_record
from manylora.bench.subject import open_subject
from manylora.bench.suites.offline import GPU_WORKLOADS
from manylora.cli import main

WORKLOADS = {workload.name: workload for workload in GPU_WORKLOADS}
RATES = Rates(4.22e12, 690e12)
GIB = 2**30


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("shapes")
    names = "llama-3.1-8b", "llama-3.2-1b", "bert-base"
    return {
        name: replace(open_subject(name, scratch, "cpu", "bfloat16"), device="cuda")
        for name in names
    }


def sessions_for(subjects, names, *peers):
    workloads = [WORKLOADS[name] for name in names.split()]
    return plan_sessions(workloads, subjects, peers, baseline=True, peer_baseline=True, settings={})


def test_an_engine_that_rounds_to_fp8_has_that_limit(subjects):
    on_gpu = {name: replace(subject, device="cuda") for name, subject in subjects.items()}
    options = {"baseline": False, "peer_baseline": False, "settings": {"quantization": "fp8"}}
    plan = plan_sessions([WORKLOADS["mixed"]], on_gpu, ["vllm"], **options)
    assert [session.subject.is_fp8 for session in plan] == [True, False, False]


def test_each_system_gets_only_its_own_settings(subjects):
    changes = {"settings": {"seed": 1}, "vllm_settings": {"seed": 2}}
    plan = plan_sessions(
        [WORKLOADS["mixed"]],
        subjects,
        ["vllm", "peft"],
        baseline=True,
        peer_baseline=True,
        **changes,
    )
    seeds = {session.system: session.settings.get("seed") for session in plan}
    assert seeds == {"manylora": 1, "vllm": 2, "vllm-dual": 2, "peft": None}


def test_the_shapes_have_the_sizes_of_the_real_models(subjects, tmp_path):
    large, small, bert = subjects.values()
    assert large.layer_parameters + 2 * large.head_parameters == pytest.approx(8.03e9, rel=1e-3)
    assert small.layer_parameters + small.head_parameters == pytest.approx(1.236e9, rel=1e-3)
    moe = open_subject("qwen3-30b-a3b", tmp_path, "cpu", "bfloat16")
    assert moe.layer_parameters + moe.routed.parameters + 2 * moe.head_parameters == pytest.approx(
        30.53e9, rel=1e-3
    )
    assert (2 * len(moe.targets), moe.adapter_parameters(16) * 2 / 2**30) == (
        37_248,
        pytest.approx(1.57, abs=0.01),
    )
    assert moe.routed.touched(1) == 8 / 128 and moe.routed.touched(64) == pytest.approx(
        0.984, abs=0.001
    )
    assert bert.layer_parameters == 12 * 12 * 768**2
    assert [mixers.kept_bytes for mixers in large.mixers.values()] == [128 * 1024]
    assert large.adapter_bytes(WORKLOADS["ranks"].batch.adapters) / GIB == pytest.approx(
        1.84, abs=0.005
    )


@pytest.mark.parametrize(
    ("shape", "in_layers", "in_experts"),
    [
        ("gemma-4-e4b", 3_972_792_320, 0),
        ("llama-3.1-70b-fp8", 68_451_041_280, 0),
        ("qwen3.5-35b-a3b-fp8", 1_430_077_440, 32_212_254_720),
    ],
)
def test_a_shape_has_its_published_configs_parameters(shape, in_layers, in_experts, tmp_path):
    subject = open_subject(shape, tmp_path, "cpu", "bfloat16")
    assert (subject.layer_parameters, subject.routed.parameters) == (in_layers, in_experts)


@pytest.mark.parametrize(
    ("name", "prefill_ms", "step_ms"), [("solo", 10.5, 3.6), ("mixed", 673, 5.34), ("long", 241, 0)]
)
def test_limits(subjects, name, prefill_ms, step_ms):
    workload = WORKLOADS[name]
    prefill, steps = least_seconds(subjects[workload.model], workload.batch, RATES)
    assert (1000 * prefill, 1000 * steps / 127) == pytest.approx((prefill_ms, step_ms), rel=0.02)


def test_fp8_halves_the_layers_bytes_and_arithmetic_but_not_the_heads(subjects):
    plain = subjects["llama-3.1-8b"]
    batch = replace(WORKLOADS["solo"].batch, adapters=())
    before = least_seconds(plain, batch, RATES)
    after = least_seconds(replace(plain, is_fp8=True), batch, RATES)
    layers = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    saved = 512 * layers / RATES.matrix_flops, 127 * layers / RATES.read_bytes_per_second
    assert (before[0] - after[0], before[1] - after[1]) == pytest.approx(saved)


def test_an_encoder_attends_both_ways_and_has_no_steps(subjects):
    batch = replace(WORKLOADS["rerank"].batch, lengths=(512,) * 1000, adapters=())
    flops = 1000 * 12 * (512 * 2 * 12 * 768**2 + 4 * 512**2 * 768)
    assert least_seconds(subjects["bert-base"], batch, RATES) == pytest.approx(
        (flops / 690e12, 0), rel=1e-3
    )


def test_engines_are_shared_and_sized_for_their_workloads(subjects):
    shared, churn, *_ = sessions = sessions_for(subjects, " ".join(WORKLOADS))
    labels = ["solo, mixed, ranks, long, many", "churn", "rerank", "loading"]
    assert [session.label for session in sessions] == [f"manylora ({label})" for label in labels]
    assert 256 * 384 * 128 * 1024 < shared.cache_bytes < 15 * GIB
    assert churn.adapter_bytes // (shared.subject.adapter_parameters(8) * 2) == 64


def test_vllm_engines_start_side_by_side_as_far_as_they_fit(subjects):
    sessions = sessions_for(subjects, "solo mixed", "vllm", "peft")

    def waves(gib, together):
        return [
            " ".join(each.system for each in wave)
            for wave in plan_waves(sessions, gib * GIB, together)
        ]

    assert waves(139, False) == ["manylora", "vllm vllm vllm-dual", "peft"]
    assert waves(139, True) == ["manylora vllm vllm vllm-dual", "peft"]
    assert waves(78, False) == ["manylora", "vllm vllm", "vllm-dual", "peft"]


def test_peft_on_a_gpu_is_extrapolated_from_a_few_steps(subjects):
    asked = []

    def call(method, batch=None):
        if method != "time":
            return {}
        asked.append(batch.output_tokens)
        return 2 + 0.5 * (batch.output_tokens - 1)

    worker = SimpleNamespace(session=sessions_for(subjects, "mixed", "peft")[-1], call=call)
    figures = time_batch(worker, WORKLOADS["mixed"].batch, RATES, 1, False)
    assert max(asked) < 10 and figures["extrapolated"]
    assert (figures["prefill_ms"], figures["step_ms"]) == pytest.approx((2000, 500))
    assert figures["tokens_per_second"] == pytest.approx(64 * 128 / (2 + 0.5 * 127))


def made_up_record(card="A card"):
    rates = [
        ("manylora", "no adapter", 500),
        ("manylora", "adapters", 400),
        ("vllm", "adapters", 100),
    ]
    results = [
        {"workload": "mixed", "system": system, "case": case, "tokens_per_second": rate}
        for system, case, rate in [*rates, ("vllm-dual", "adapters", 200)]
    ]
    size = {"model": "tiny", "dtype": "float32", "requests": 4, "prompt_tokens": 40, "adapters": 2}
    return new_record("offline", []) | {
        "card": card,
        "workloads": {"mixed": size},
        "results": results,
    }


def test_vllm_counts_with_its_better_result(tmp_path):
    record = made_up_record()
    [line] = report.comparisons(record)
    assert (
        line
        == "mixed, adapters: speed is 0.800 x ours with no adapter; 2.000 x vllm-dual with adapters"
    )
    (tmp_path / "a.json").write_text(json.dumps(record))
    assert main(["bench", "chart", str(tmp_path / "a.json"), "-o", str(tmp_path / "a.svg")]) == 0
    drawn = (tmp_path / "a.svg").read_text()
    assert ">200<" in drawn and ">100<" not in drawn and "A card" in drawn


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"card": "Another"}, [], "one machine at a time"),
        ({"kind": "online"}, [], "these files have both"),
        ({"kind": None}, [], "does not hold results"),
        ({"format": 2}, [], "has format 2"),
        ({"results": [{"workload": "mixed"}]}, [], "damaged"),
        ({}, ["--workloads", "solo"], "no results for 'solo'"),
        ({}, ["-o", "a.pdf"], ".png or .svg"),
    ],
)
def test_a_chart_refuses_what_it_cannot_show(
    changes, flags, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.json").write_text(json.dumps(made_up_record()))
    (tmp_path / "b.json").write_text(json.dumps(made_up_record() | changes))
    assert main(["bench", "chart", "a.json", "b.json", *flags]) == 1
    assert message in capsys.readouterr().err


def test_the_hybrid_shapes_have_their_published_sizes(tmp_path):
    gemma, qwen = (
        open_subject(name, tmp_path, "cpu", "bfloat16") for name in ("gemma-4-31b", "qwen3.5-9b")
    )
    assert {kind.window: own.kept_bytes // 1024 for kind, own in gemma.mixers.items()} == {
        1023: 800,
        None: 80,
    }
    assert {kind.recurrent: own.kept_bytes for kind, own in qwen.mixers.items()} == {
        True: 48 * 2**20,
        False: 32 * 1024,
    }
    assert round((gemma.layer_parameters + gemma.head_parameters) / 1e9) == 31
    assert round((qwen.layer_parameters + 2 * qwen.head_parameters) / 1e9) == 9
