"""lm-eval's scores for an adapter, sample by sample, along every way there is to get them."""

import json
import lzma
import shutil
from pathlib import Path

import pytest
import yaml
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.tasks import TaskManager

from manylora.cli import main
from manylora.errors import ConfigError, RequestError
from manylora.integrations.lm_eval import ManyloraLM
from manylora.sources import identify
from tests.support.adapter_kinds import edit_tensors
from tests.support.server import lora_modules, serve
from tests.support.tiny import save_llama

DOCS = [
    {
        "question": f"What is {n} and {n + 3}? " * (1 + n),
        "choices": [str(2 * n + 3), "none", "a lot more"],
        "label": 0,
    }
    for n in range(8)
]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["e", "7"], "max_gen_toks": 12, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "docs.jsonl").write_text("".join(json.dumps(doc) + "\n" for doc in DOCS))
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "docs.jsonl")}},
    }
    for name, task in TASKS.items():
        whole = (
            {"task": name, "test_split": "test", "doc_to_text": "{{question}}Answer:"} | data | task
        )
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(whole))
    return folder


@pytest.fixture(scope="module", autouse=True)
def quick_start():
    """Each run would list every installed package, and index lm-eval's 14,000 tasks."""
    with pytest.MonkeyPatch.context() as patch:
        start = TaskManager.__init__
        patch.setattr(
            TaskManager,
            "__init__",
            lambda self, **given: start(self, **given, include_defaults=False),
        )
        patch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
        yield


@pytest.fixture(scope="module")
def run(tasks):
    def run(model, arguments=None, **flags):
        manager = TaskManager(include_path=str(tasks))
        return simple_evaluate(
            model, arguments, list(TASKS), task_manager=manager, bootstrap_iters=0, **flags
        )

    return run


@pytest.fixture(scope="module")
def base(tiny_llama):
    backend = ManyloraLM(tiny_llama)
    yield backend
    backend.shutdown()


@pytest.fixture(scope="module")
def with_peft(run, tiny_llama, tiny_adapters):
    def with_peft(flags=None, **arguments):
        arguments |= {
            "pretrained": str(tiny_llama),
            "peft": str(tiny_adapters["a"]),
            "dtype": "float32",
        }
        return run("hf", arguments, device="cpu", **flags or {})

    return with_peft


@pytest.fixture(scope="module")
def wanted(with_peft):
    return with_peft()


def outputs(results):
    """The loglikelihoods, whether each choice was greedy, and the generated texts."""
    choice, rolling, writing = (
        [each["resps"] for each in results["samples"][task]] for task in TASKS
    )
    pairs = [pair for doc in choice for [pair] in doc]
    return (
        [score for score, _ in pairs] + [score for [[score]] in rolling],
        [greedy for _, greedy in pairs],
        writing,
    )


def check_agreement(results, wanted):
    (scores, *exact), (wanted_scores, *wanted_exact) = outputs(results), outputs(wanted)
    print(
        "largest gap:",
        max(abs(ours - theirs) for ours, theirs in zip(scores, wanted_scores, strict=True)),
    )
    assert len(scores) == 32 and scores == pytest.approx(wanted_scores, abs=1e-3)
    assert exact == wanted_exact


def test_one_replica_agrees_with_peft_and_the_base_does_not(run, base, wanted, tiny_adapters):
    results = run(base.with_adapter(tiny_adapters["a"]))
    check_agreement(results, wanted)
    assert results["config"]["adapter_digest"] == identify("a", tiny_adapters["a"]).digest
    (scores, _, texts), (wanted_scores, _, wanted_texts) = outputs(run(base)), outputs(wanted)
    print(
        "smallest gap to the base:",
        gap := min(abs(a - b) for a, b in zip(scores, wanted_scores, strict=True)),
    )
    assert gap > 0.01 and texts != wanted_texts


@pytest.mark.slow
def test_two_replicas_agree_with_peft(run, wanted, tiny_llama, tiny_adapters):
    arguments = f"pretrained={tiny_llama},enable_lora=True,lora_local_path={tiny_adapters['a']},"
    arguments += "max_lora_rank=16,"
    backend = ManyloraLM.create_from_arg_string(
        arguments + "data_parallel_size=2,dtype=float32", {"device": "cuda:0"}
    )
    try:
        check_agreement(run(backend), wanted)
    finally:
        backend.shutdown()


@pytest.mark.slow
def test_local_completions_agrees_with_peft(run, wanted, tiny_llama, tiny_adapters):
    with serve(tiny_llama, *lora_modules({"a": tiny_adapters["a"]})) as server:
        arguments = {"model": "a", "base_url": f"{server.url}/v1/completions", "max_length": 512}
        for tokenizer in {"tokenizer": str(tiny_llama), "tokenizer_backend": "huggingface"}, {}:
            check_agreement(run("local-completions", arguments | tokenizer, batch_size=4), wanted)


def test_windows_and_chat_templates_agree_with_peft(run, with_peft, tiny_llama, tiny_adapters):
    flags = {"apply_chat_template": True, "system_instruction": "Be brief."}
    backend = ManyloraLM(tiny_llama, lora_local_path=tiny_adapters["a"], max_length=48)
    try:
        check_agreement(run(backend, **flags), with_peft(flags, max_length=48))
    finally:
        backend.shutdown()


def test_a_cache_never_answers_for_another_adapter(base, tiny_adapters, tmp_path):
    request = Instance("loglikelihood", {}, ("One and one is", " two"), 0)
    first = CachingLM(base.with_adapter(None), str(tmp_path / "cache")).loglikelihood([request])
    assert (
        CachingLM(base.with_adapter(None), str(tmp_path / "cache")).loglikelihood([request])
        == first
    )
    with pytest.raises(ConfigError, match="adapter was null and is now"):
        CachingLM(base.with_adapter(tiny_adapters["a"]), str(tmp_path / "cache"))


@pytest.mark.parametrize(
    "setting",
    [
        {"quantization": "bitsandbytes"},
        {"max_length": 8},
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (
                {"dtype": "bfloat16"},
                {"kv_cache_dtype": "fp8"},
                {"hf_overrides": {"rms_norm_eps": 0.1}},
                {"override_generation_config": {"repetition_penalty": 2.0}},
                {"add_bos_token": False},
                {"prefix_token_id": 9},
                {"max_gen_toks": 3},
                {"chat_template_args": {"style": "short"}},
            )
        ),
    ],
)
def test_a_cache_never_answers_for_other_settings(base, tiny_llama, tmp_path, setting):
    request = Instance("loglikelihood", {}, ("One and one is", " two"), 0)
    CachingLM(base.with_adapter(None), str(tmp_path / "cache")).loglikelihood([request])
    other = ManyloraLM(str(tiny_llama), **setting)
    try:
        with pytest.raises(ConfigError, match=f"{next(iter(setting))} was"):
            CachingLM(other, str(tmp_path / "cache"))
        assert other.tokenizer_name != base.with_adapter(None).tokenizer_name
    finally:
        other.shutdown()


def test_the_cache_of_0_1_0_opens_and_is_then_marked(tiny_llama, tmp_path, monkeypatch):
    """That release wrote the stored file, with one score, for a base named `base`."""
    monkeypatch.chdir(tmp_path)
    stored = Path(__file__).parents[2] / "released/stored/lm-eval-cache.db.xz"
    Path("cache").write_bytes(lzma.decompress(stored.read_bytes()))
    save_llama("base", seed=1)  # other weights, so that the score can only come from the file
    request = Instance("loglikelihood", {}, ("One and one is", " two"), 0)
    backend = ManyloraLM("base")
    try:
        assert CachingLM(backend, "cache").loglikelihood([request]) == [(-20.66328716278076, False)]
    finally:
        backend.shutdown()
    save_llama("base", seed=2)
    backend = ManyloraLM("base")
    try:
        with pytest.raises(ConfigError, match="the base model's files have changed"):
            CachingLM(backend, "cache")
    finally:
        backend.shutdown()


def test_a_chat_with_half_a_surrogate_pair_is_refused(base):
    with pytest.raises(RequestError, match="surrogate"):
        base.apply_chat_template([{"role": "user", "content": "a\ud83d"}])


def test_sampling_varies_by_request_and_repeats_by_run(base):
    requests = [
        Instance(
            "generate_until",
            {},
            ("Once", {"do_sample": True, "temperature": 1.0, "max_gen_toks": 9}),
            0,
        )
    ] * 4
    texts = base.with_adapter(None).generate_until(requests)
    assert len(set(texts)) == 4 and base.with_adapter(None).generate_until(requests) == texts
    with pytest.raises(RequestError, match="num_beams"):
        base.generate_until([Instance("generate_until", {}, ("Once", {"num_beams": 4}), 0)])


def test_the_command_scores_one_adapter(tasks, wanted, tiny_llama, tiny_adapters, tmp_path, capsys):
    flags = [
        "--model_args",
        f"pretrained={tiny_llama},lora_local_path={tiny_adapters['a']}",
        "--tasks",
        str(tasks),
    ]
    assert main(["eval", *flags, "--output_path", str(tmp_path)]) == 0
    [saved] = [json.loads(file.read_text()) for file in tmp_path.rglob("results_*.json")]
    assert saved["config"]["adapter_digest"] == identify("a", tiny_adapters["a"]).digest
    bits = [results["results"]["rolling"]["bits_per_byte,none"] for results in (saved, wanted)]
    assert (
        bits[0] == pytest.approx(bits[1], abs=1e-4) and f"{bits[0]:.4f}" in capsys.readouterr().out
    )


def test_typed_arguments_keep_the_adapter_of_a_config_file(
    tasks, tiny_llama, tiny_adapters, tmp_path
):
    (config := tmp_path / "run.yaml").write_text(
        f"model_args: {{lora_local_path: {tiny_adapters['a']}}}"
    )
    flags = [
        str(tiny_llama),
        "--config",
        str(config),
        "--model_args",
        "dtype=float32",
        "--limit",
        "1",
    ]
    assert main(["eval", *flags, "--tasks", str(tasks), "--output_path", str(tmp_path)]) == 0
    [saved] = [json.loads(file.read_text()) for file in tmp_path.rglob("results_*.json")]
    assert saved["config"]["adapter_digest"] == identify("a", tiny_adapters["a"]).digest


def test_the_command_compares_adapters(
    tasks, wanted, tiny_llama, tiny_adapters, tmp_path, capsys, caplog
):
    faint = shutil.copytree(tiny_adapters["b"], tmp_path / "faint")
    edit_tensors(faint, lambda tensors: {key: tensor * 1e-6 for key, tensor in tensors.items()})
    flags = [
        str(tiny_llama),
        "--include_path",
        str(tasks),
        "--tasks",
        ",".join(TASKS),
        "--use_cache",
        f"{tmp_path}/c",
    ]
    flags += ["--output_path", str(tmp_path / "out"), "--log_samples"]
    assert main(["eval", *flags, *lora_modules({"a": tiny_adapters["a"], "faint": faint})]) == 0
    rows = [
        [cell.strip() for cell in line.split("|")[3:-1]]
        for line in capsys.readouterr().out.splitlines()
    ]
    table = {row[0]: row[1:] for row in rows if row}
    assert table["Metric"] == ["base", "a", "faint"]
    assert table["digest"][:2] == ["none", identify("a", tiny_adapters["a"]).digest[:12]]
    plain, adapted, unchanged = map(float, table["bits_per_byte"])
    assert (
        plain
        == unchanged
        != adapted
        == pytest.approx(wanted["results"]["rolling"]["bits_per_byte,none"], abs=1e-4)
    )
    [warning] = [
        record.message for record in caplog.records if "same outputs as the base" in record.message
    ]
    assert "'faint'" in warning and all(task in warning for task in TASKS)
    for name in table["Metric"]:
        assert len(list((tmp_path / "out" / name).rglob("samples_*.jsonl"))) == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tasks choice", "No base model was given"),
        ("m", "No task was given"),
        ("m --tasks nothing", "Tasks not found: nothing"),
        (
            "m --tasks choice --model_args enable_lora=True",
            "unclear whether the base or an adapter",
        ),
        ("m --tasks choice --model_args lora_local_path=", "lora_local_path is ''"),
        ("m --tasks choice --model_args peft=x", "use lora_local_path"),
        ("m --tasks choice --model_args lora_path=x", "lora_path is not an engine setting"),
        ("m --tasks choice --lora-modules base=x", "must differ from 'base'"),
        ("m --tasks choice --model hf --lora-modules a=x", "needs the manylora backend"),
        ("m --tasks choice --model_args lora_local_path=x --lora-modules a=x", "not both"),
        ("m --tasks choice --model_args pretrained=other", "Give one"),
        ("m --config nowhere.yaml", "Config file not found"),
    ],
)
def test_the_command_explains_mistakes(tasks, flags, cause, capsys):
    assert main(["eval", *flags.split(), "--include_path", str(tasks)]) == 1
    assert cause in capsys.readouterr().err
