"""`manylora bench traffic`. vLLM needs a GPU, so a stand-in records how it is called."""

import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest

from manylora.bench import traffic
from manylora.bench.client import Timing
from manylora.bench.served_files import Files
from manylora.bench.suites.traffic import ADAPTERS, WORKLOADS
from manylora.cli import main

NAMED = {workload.name: workload for workload in WORKLOADS}


def test_the_seeded_workloads_stay_those_that_figures_were_taken_with():
    def totals(name):
        rows = [
            (each.turns[0], each.output_tokens, ADAPTERS.index(each.adapter))
            for each in NAMED[name].conversations
        ]
        return np.sum(rows, 0).tolist()

    assert (totals("chat"), totals("burst")) == ([124758, 36625, 2481], [272411, 74076, 4633])


def test_latencies_are_the_last_turns_and_throughput_counts_all():
    turns = [
        Timing("a", 0, 0, first=1, last=2, tokens=5),
        Timing("a", 2, 2, first=2.1, last=2.5, tokens=10, choices=2),
    ]
    result = traffic.summarize(
        [turns, [Timing("b", 0, 0, error="HTTP 500")]], seconds=3, client_seconds=1
    )
    assert (result["ttft_ms"]["p50"], result["tpot_ms"]["p50"]) == pytest.approx((100, 100))
    assert (result["tokens_per_second"], result["failed"], result["errors"]) == (
        5,
        1,
        {"HTTP 500": 1},
    )


@pytest.fixture
def vllm(monkeypatch):
    calls = []

    async def generate(prompt, params, _, lora_request):
        calls.append((prompt["prompt_token_ids"], params, lora_request))
        if hasattr(params, "structured_outputs") and params.max_tokens > 2:
            raise RuntimeError("no grammars")
        for _ in range(params.max_tokens):
            yield SimpleNamespace(outputs=[SimpleNamespace(token_ids=[7])])

    package = mock.MagicMock(
        __spec__=True, calls=calls, SamplingParams=SimpleNamespace, LoRARequest=lambda *own: own
    )
    package.AsyncLLM.from_engine_args.return_value.generate = generate
    for name in ("vllm", "vllm.lora.request", "vllm.sampling_params", "vllm.v1.engine.async_llm"):
        monkeypatch.setitem(sys.modules, name, package)
    monkeypatch.setattr(
        traffic,
        "prepare",
        lambda *_: Files("model", "/a", 0, True, 512, 1000, "bfloat16", "cuda:0", "X"),
    )
    with mock.patch.dict(os.environ):
        yield package


def test_vllm_gets_the_same_traffic_and_a_failure_loses_only_its_own(vllm, tmp_path, capsys):
    flags = ["--system", "vllm", "--shrink", "24", "-o", str(tmp_path / "a.json")]
    assert main(["bench", "traffic", "json", "agents", *flags]) == 1
    assert (
        vllm.AsyncEngineArgs.call_args.kwargs.items()
        >= {"max_loras": 48, "max_lora_rank": 64}.items()
    )
    assert os.environ["VLLM_NO_USAGE_STATS"] == os.environ["VLLM_LORA_ENABLE_DUAL_STREAM"] == "1"
    assert len({lora[1] for *_, lora in vllm.calls[:48]}) == 48
    (before, _, _), (last, params, lora) = vllm.calls[-2:]
    assert last[: len(before) + 2] == [*before, 7, 7] and len(last) == len(before) + 2 + 500 // 24
    assert (params.temperature, params.ignore_eos, lora) == (0, True, ("r16-0", 1, "/a/r16-0"))
    failed, agents = json.loads((tmp_path / "a.json").read_text())["results"]
    assert (failed["failed"], agents["failed"], agents["output_tokens"]) == (6, 0, 4 * 2)
    assert "6 FAILED: RuntimeError('no grammars')" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("solo", "no workload 'solo'"),
        ("30k", "30,064 tokens"),
        ("""--engine-args {"dtype":"half"}""", "--dtype"),
    ],
)
def test_a_mistake_is_found_before_anything_starts(vllm, words, message, tmp_path, capsys):
    assert (
        main(
            [
                "bench",
                "traffic",
                *words.split(),
                "--system",
                "vllm-base",
                "-o",
                str(tmp_path / "a.json"),
            ]
        )
        == 1
    )
    assert message in capsys.readouterr().err and not vllm.AsyncEngineArgs.called


@pytest.mark.slow
def test_every_workload_runs_on_a_real_server(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MANYLORA_API_KEY", "for-another-server")
    children, output = set(psutil.Process().children()), tmp_path / "a.json"
    flags = [
        "--model",
        "tiny",
        "--device",
        "cpu",
        "--shrink",
        "32",
        "--scratch",
        str(tmp_path),
        "-o",
        str(output),
    ]
    assert main(["bench", "traffic", *NAMED, *flags]) == 0
    results = {
        (each["workload"], each["case"]): each for each in json.loads(output.read_text())["results"]
    }
    assert len(results) == 2 * len(NAMED) - 1
    assert results["rollouts", "adapters"]["output_tokens"] == 8 * 256 // 32
    assert results["agents", "no adapter"]["output_tokens"] == 4 * 2
    assert main(["bench", "traffic", "burst", "--tenants", *flags]) == 0
    assert json.loads(output.read_text())["tenants"]
    # A later run finds its files.
    monkeypatch.setattr("manylora.bench.served_files.open_subject", None)
    assert (
        main(["bench", "traffic", "cold", *flags, "--engine-args", '{"kv_cache_memory_bytes": 1}'])
        == 1
    )
    assert "The server ended with status 1" in capsys.readouterr().err
    assert set(psutil.Process().children()) <= children
