"""`manylora bench offline` from end to end. vLLM needs a GPU, so a stand-in records how it is
started and called.
"""

import json
import os
import sys

import psutil
import pytest

from manylora.cli import main

STAND_IN = """
import json, os, time
from types import SimpleNamespace as SamplingParams

def note(**event):
    with open(os.environ["STAND_IN_LOG"], "a") as log:
        log.write(json.dumps(event) + "\\n")

class LLM:
    def __init__(self, model, **settings):
        self.settings, self.llm_engine = settings, self
        self.dual = os.environ["VLLM_LORA_ENABLE_DUAL_STREAM"] == "1"
        env = [os.environ[name] for name in ("VLLM_NO_USAGE_STATS", "VLLM_HOST_IP")]
        note(start=settings, dual=self.dual, env=env)

    def add_lora(self, request):
        note(added=request.name)

    def generate(self, prompts, sampling_params, lora_request, use_tqdm):
        is_mixed = lora_request and len(prompts) > 1
        if is_mixed and self.settings["max_lora_rank"] == 128 and not self.dual:
            print("an illegal memory access", flush=True)
            os._exit(7)
        note(prompts=[prompt["prompt_token_ids"] for prompt in prompts], pid=os.getpid())
        answer = SamplingParams(token_ids=[0] * sampling_params.max_tokens)
        return [SamplingParams(outputs=[answer]) for _ in prompts]
"""
REQUEST = (
    "from collections import namedtuple\nLoRARequest = namedtuple('LoRARequest', 'name id path')\n"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("bench")
    (root / "site/vllm/lora").mkdir(parents=True)
    (root / "site/vllm/__init__.py").write_text(STAND_IN)
    (root / "site/vllm/lora/request.py").write_text(REQUEST)
    children = set(psutil.Process().children())
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root / "site")
        patch.setenv("STAND_IN_LOG", str(root / "vllm.log"))
        flags = "--model tiny --reranker tiny --device cpu --peer vllm --repeats 2 --max-requests 3"
        sizes = "--max-prompt-tokens 20 --max-output-tokens 4"
        places = ["--scratch", str(root / "scratch"), "-o", str(root / "out/results.json")]
        status = main(
            [
                "bench",
                "offline",
                "rerank",
                "mixed",
                "ranks",
                "long",
                *flags.split(),
                *sizes.split(),
                *places,
            ]
        )
    assert set(psutil.Process().children()) <= children
    return status, root, json.loads((root / "out/results.json").read_text())


def results_of(record, system):
    return {
        (result["workload"], result["case"]): result
        for result in record["results"]
        if result["system"] == system
    }


def test_every_case_has_figures_that_follow_from_its_passes(run):
    _, root, record = run
    ours = results_of(record, "manylora")
    assert len(ours) == 7
    mixed = ours["mixed", "adapters"]
    seconds = sum(mixed["pass_seconds"]) / 2
    assert mixed["tokens_per_second"] == pytest.approx(3 * 4 / seconds)
    assert mixed["prefill_ms"] + 3 * mixed["step_ms"] == pytest.approx(1000 * seconds)
    assert mixed["limit"].keys() == {"tokens_per_second", "prefill_ms", "step_ms"}
    assert ours["long", "adapters"]["limit"].keys() == {"prefill_ms"}
    assert record["command"].startswith("manylora bench offline rerank mixed")
    assert "torch" in record["versions"]
    assert (root / "out/results.png").stat().st_size < 60_000


def test_workloads_share_an_engine_and_a_baseline(run):
    _, _, record = run
    [start] = [start for start in record["starts"] if start["system"] == "manylora"]
    assert start["seconds"] > 0 and start["peak_host_bytes"] > 2**20
    ours = results_of(record, "manylora")
    assert (
        ours["ranks", "no adapter"]["pass_seconds"] == ours["mixed", "no adapter"]["pass_seconds"]
    )


def test_the_arena_holds_only_the_adapters_of_the_case(run):
    _, root, record = run
    size = {
        path.parent.name: path.stat().st_size
        for path in root.glob("scratch/*/*/adapter_model.safetensors")
    }
    ours = results_of(record, "manylora")
    for case, names in {
        ("ranks", "adapters"): ["r128-0", "r8-0", "r8-1"],
        ("long", "adapters"): ["r8-0"],
        ("long", "adapters, others loaded"): ["r8-0", "r128-0"],
    }.items():
        assert ours[case]["adapter_bytes"] == pytest.approx(
            sum(size[name] for name in names), rel=0.03
        )


def test_a_failure_loses_only_its_own_case(run):
    status, _, record = run
    assert status == 1
    wrong_model, crash = record["failures"]
    assert wrong_model["what"] == "rerank" and "--reranker" in wrong_model["error"]
    assert crash["what"] == "ranks, vllm, adapters"
    assert "status 7" in crash["error"] and "an illegal memory access" in crash["error"]
    assert results_of(record, "manylora").keys() - results_of(record, "vllm").keys() == {
        ("ranks", "adapters")
    }


def test_vllm_runs_with_and_without_its_second_stream_and_stays_local(run):
    _, root, _ = run
    events = [json.loads(line) for line in (root / "vllm.log").read_text().splitlines()]
    starts = [event for event in events if "start" in event]
    engines = {(event["start"].get("max_lora_rank"), event["dual"]) for event in starts}
    assert engines == {(None, False), (16, False), (16, True), (128, False), (128, True)}
    assert all(
        event["env"] == ["1", "127.0.0.1"] and not event["start"]["enable_prefix_caching"]
        for event in starts
    )
    assert {"added": "r128-0"} in events
    prompts = [(event["pid"], *prompt) for event in events for prompt in event.get("prompts", ())]
    assert len(set(prompts)) == len(prompts) > 50


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mixd", "no workload 'mixd'"),
        ("solo --engine-args {", "not valid JSON"),
        ('solo --engine-args {"max_num_seq":1}', "Did you mean max_num_seqs"),
        ('solo --engine-args {"dtype":"float16"}', "--dtype"),
        ("solo --device tpu", "use auto, cpu, cuda"),
        ("solo --chart a.jpg", ".png or .svg"),
        ("solo -o a.png", "must end in .json"),
        (f"solo -o {os.devnull}/a.json", "cannot be written"),
        ("solo --model llama", "built-in shape"),
        ("cpu-rerank --reranker tiny-bert", "no tokenizer.json"),
    ],
)
def test_bad_input_names_the_cause(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "offline", *arguments.split()]) == 1
    assert message in "".join(capsys.readouterr())


def test_a_missing_peer_is_refused_before_anything_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert main(["bench", "offline", "solo", "--model", "tiny", "--peer", "vllm"]) == 1
    assert "vllm is not installed" in capsys.readouterr().err
