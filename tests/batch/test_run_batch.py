"""`manylora run-batch`, on the real engine."""

import codecs
import collections
import contextlib
import gzip
import json
import random
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from manylora import LLM, ConfigError
from manylora.batch import lines
from manylora.batch.ledger import Ledger
from manylora.batch.run import BatchRunner
from manylora.catalog.view import CatalogView
from manylora.errors import OverloadedError
from manylora.frontend.identity import describe_engine
from manylora.server.app import create_app
from manylora.server.metrics.engine import Metrics
from manylora.server.service import Service
from manylora.sources import identify
from manylora.tenancy.caller import OPERATOR
from tests.support.server import wait_until
from tests.support.tiny import largest_gap, reference_logprobs, reference_model
from tests.support.training import base, device, llm  # noqa: F401

PROMPT = [40, 41, 42, 43]


def line(custom_id, model, url="/v1/completions", **body):
    body = body or {
        "prompt": PROMPT,
        "max_tokens": 2,
        "logprobs": 0,
        "return_token_ids": True,
        "ignore_eos": True,
    }
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": model, **body}}
    )


def results_in(path):
    # As text, it would split at U+0085 too.
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def gap(result, model):
    [choice] = result["response"]["body"]["choices"]
    return largest_gap(
        choice["logprobs"]["token_logprobs"],
        reference_logprobs(model, PROMPT + choice["token_ids"])[-2:],
    )


def variations(folder, root, count):
    tensors = load_file(folder / "adapter_model.safetensors")
    for number in range(count):
        (copy := root / f"v{number}").mkdir(parents=True)
        (copy / "adapter_config.json").write_bytes((folder / "adapter_config.json").read_bytes())
        noise = torch.Generator().manual_seed(number)
        moved = {
            name: each + 0.05 * torch.randn(each.shape, generator=noise)
            for name, each in tensors.items()
        }
        save_file(moved, copy / "adapter_model.safetensors")
    return {f"v{number}": str(root / f"v{number}") for number in range(count)}


def run(llm, folder, modules, on_result=lambda: None):
    """In this process, on the shared engine."""
    engine, output = llm._engine, folder / "out.jsonl"

    async def answer():
        with contextlib.closing(Ledger(folder / "in.jsonl", output, "model")) as ledger:
            batch = BatchRunner(
                engine, create_app(Service(engine=engine, metrics=Metrics())), ledger, modules, 8
            )
            batch.on_result = on_result
            await batch.run()
            return batch.postponed or ledger.publish()

    return llm._loop.call(answer()) or results_in(output)


@pytest.fixture
def loads(llm, monkeypatch):
    names = collections.Counter()
    monkeypatch.setattr(
        llm._engine.catalog.failures, "on_load", lambda name, *_: names.update([name])
    )
    return names


def test_each_adapter_is_loaded_once_and_results_keep_the_order(
    llm, tiny_llama, tiny_adapters, tmp_path, loads, base
):
    modules = variations(tiny_adapters["a"], tmp_path, 8)
    models = [*modules, "same"] * 3
    (tmp_path / "in.jsonl").write_text(
        "\n".join(line(f"r{at}", model) for at, model in enumerate(models))
    )
    loaded = []
    results = run(
        llm,
        tmp_path,
        modules | {"same": "mix:v7=1"},
        lambda: loaded.append(len(llm._engine.catalog.view(OPERATOR))),
    )
    assert [(each["custom_id"], each["adapter_name"]) for each in results] == [
        (f"r{n}", m) for n, m in enumerate(models)
    ]
    assert loads == dict.fromkeys(models, 1) and max(loaded) - min(loaded) <= 3
    assert all(
        each["adapter_digest"] == identify("v", modules[each["adapter_name"]]).digest
        for each in results[:8]
    )
    reference = reference_model(tiny_llama, modules["v7"])
    assert max(gap(each, reference) for each in results[7:9]) < 1e-4 < 0.01 < gap(results[7], base)
    llm._loop.call(llm._engine.catalog.view(OPERATOR).unload("v7"))


def test_a_bad_line_is_that_lines_error(llm, tiny_adapters, tmp_path):
    cases = [
        (
            line(
                "chat",
                "b",
                "/v1/chat/completions",
                messages=[{"role": "user", "content": "é"}],
                max_tokens=1,
            ),
            None,
        ),
        ("{not json", "Line 2: The line is not valid JSON"),
        ('{"custom_id": "bare"}', "missing required field"),
        (line("chat", "b"), "Line 1 has the same custom_id"),
        (line("unload", "", "/v1/unload_lora_adapter", lora_name="b"), "cannot POST /v1/unload"),
        (line("streams", "b", prompt="Hi", stream=True), "cannot stream"),
        (line("hot", "b", prompt="Hi", temperature=-1), "temperature"),
        (line("unknown", "nobody"), "does not exist"),
        (line("missing", "missing"), "no folder"),
        (line("loop", "loop"), "part of itself"),
        (line(7, ""), None),
    ]
    text = "\r\n".join(text for text, _ in cases) + "\r\n\r\n"
    (tmp_path / "in.jsonl").write_bytes(codecs.BOM_UTF8 + text.encode())
    results = run(
        llm,
        tmp_path,
        {"b": str(tiny_adapters["b"]), "missing": "/no/such/folder", "loop": "mix:loop=1"},
    )
    assert [each["custom_id"] for each in results[:4]] == ["chat", None, "bare", "chat"]
    for (_, cause), result in zip(cases, results, strict=True):
        assert (
            (result["response"]["status_code"] == 200)
            == (result["error"] is None)
            == (cause is None)
        )
        assert cause is None or cause in result["error"]["message"]


def test_a_run_resumes_after_an_outage_and_a_torn_write(
    llm, tiny_adapters, tmp_path, loads, monkeypatch
):
    modules = {name: str(folder) for name, folder in tiny_adapters.items()}
    (tmp_path / "in.jsonl").write_text(
        requests := "\n".join(line(f"r{at}", "abc"[at % 3]) for at in range(9))
    )
    load = CatalogView.load

    async def busy(view, name, path):
        if name == "c":
            raise OverloadedError("Busy.")
        return await load(view, name, path)

    with monkeypatch.context() as patch:
        patch.setattr(CatalogView, "load", busy)
        assert run(llm, tmp_path, modules) == 3
    journal = tmp_path / "out.jsonl.partial"
    kept = [
        json.loads(entry.partition(b"\t")[2]) for entry in journal.read_bytes().splitlines()[1:-1]
    ]
    journal.write_bytes(journal.read_bytes()[:-20])
    (tmp_path / "in.jsonl").write_text(requests + "\n" + line("more", "a"))
    with pytest.raises(ConfigError, match="another input or model"):
        run(llm, tmp_path, modules)
    (tmp_path / "in.jsonl").write_text(requests)
    results = run(llm, tmp_path, modules)
    assert [each["custom_id"] for each in results] == [f"r{at}" for at in range(9)]
    assert (
        len(kept) == 5
        and all(each in results for each in kept)
        and loads.total() == 4
        and not journal.exists()
    )


def stop_after(count):
    results = []

    def on_result():
        results.append(None)
        if len(results) >= count:
            raise ConfigError("Stopped.")

    return on_result


def test_a_run_does_not_resume_with_another_version_of_an_adapter(llm, tiny_adapters, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(line(f"r{at}", "changing") for at in range(20)))

    def attempt(version, on_result=lambda: None):
        try:
            return run(llm, tmp_path, {"changing": str(tiny_adapters[version])}, on_result)
        finally:
            if "changing" in llm._engine.catalog.view(OPERATOR):
                llm._loop.call(llm._engine.catalog.view(OPERATOR).unload("changing"))

    with pytest.raises(ConfigError, match="Stopped"):
        attempt("a", stop_after(2))
    kept = (tmp_path / "out.jsonl.partial").read_bytes()
    with pytest.raises(
        ConfigError, match=r"results of 'changing' from the adapter with digest \w+, but"
    ):
        attempt("b")
    assert (tmp_path / "out.jsonl.partial").read_bytes() == kept
    assert {each["adapter_digest"] for each in attempt("a")} == {
        identify("a", tiny_adapters["a"]).digest
    }


def test_a_run_does_not_resume_with_other_weights_or_settings(tiny_llama, tmp_path):
    base = shutil.copytree(tiny_llama, tmp_path / "base")
    (tmp_path / "in.jsonl").write_text(line("one", "") + "\n" + line("two", ""))

    def bind(**settings):
        with LLM(base, device="cpu", kv_cache_memory_bytes=2**24, **settings) as engine:
            description = describe_engine(engine._engine)
        with contextlib.closing(
            Ledger(tmp_path / "in.jsonl", tmp_path / "out.jsonl", "base")
        ) as ledger:
            ledger.bind(description)
            if not ledger.done:
                ledger.record(1, lines.result("one", 200, b"{}"))

    bind()
    bind(max_num_seqs=3, enforce_eager=True)
    with pytest.raises(ConfigError, match='quantization was not set and is now "fp8"'):
        bind(quantization="fp8")
    tensors = load_file(base / "model.safetensors")
    tensors["model.layers.1.self_attn.v_proj.weight"] *= 1.01
    save_file(
        {name: each.clone() for name, each in tensors.items()},
        base / "model.safetensors",
        {"format": "pt"},
    )
    with pytest.raises(ConfigError, match="the base model's files have changed"):
        bind()


def test_a_partial_file_without_results_does_not_hold_up_another_input(tmp_path):
    for custom_id in "first", "second":
        (tmp_path / "in.jsonl").write_text(line(custom_id, ""))
        with contextlib.closing(Ledger(tmp_path / "in.jsonl", tmp_path / "out", "base")) as ledger:
            ledger.bind({"dtype": "float32"})
    assert len((tmp_path / "out.partial").read_bytes().splitlines()) == 2


def test_a_partial_file_from_a_later_release_is_left_alone(tmp_path):
    (tmp_path / "in.jsonl").write_text(line("a", "a"))
    (tmp_path / "out.partial").write_text(
        header := '{"input_sha256": "", "model": "", "format": 3}\n'
    )
    with pytest.raises(ConfigError, match="later release"):
        Ledger(tmp_path / "in.jsonl", tmp_path / "out", "model")
    assert (tmp_path / "out.partial").read_text() == header


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (line("a", "a").encode("utf-16"), "UTF-16"),
        (b"[\n{}]", "JSON list"),
        (b"[\n{},\n{}\n]", "Line 1: .*JSON list"),
        (gzip.compress(b"{}", mtime=0), "Line 1: .*not valid JSON.*uncompressed"),
        (b"\n", "empty"),
        (b"{}\r{}", "CR alone"),
    ],
)
def test_a_file_of_another_kind_is_refused_whole(tmp_path, data, cause):
    (tmp_path / "in.jsonl").write_bytes(data)
    with pytest.raises(ConfigError, match=cause):
        Ledger(tmp_path / "in.jsonl", tmp_path / "out.jsonl", "model")


def test_neither_the_input_nor_another_run_is_overwritten(tmp_path):
    (source := tmp_path / "in.jsonl").write_text(line("a", "a"))
    with pytest.raises(ConfigError, match="overwrite the input"):
        Ledger(source, source, "model")
    with (
        contextlib.closing(Ledger(source, tmp_path / "out", "model")),
        pytest.raises(ConfigError, match="Another run"),
    ):
        Ledger(source, tmp_path / "out", "model")


def command(base, folder, *flags):
    files = "-i", folder / "in.jsonl", "-o", folder / "out.jsonl"
    return [
        sys.executable,
        "-m",
        "manylora",
        "run-batch",
        *map(str, ["--model", base, "--device=cpu", *files, *flags]),
    ]


@pytest.mark.slow
def test_embeddings_and_scores(tiny_llama, tiny_adapters, tmp_path):
    requests = (
        line("embed", "a", "/v1/embeddings", input=["one", "two"]),
        line("score", "a", "/v1/score", text_1="one", text_2="two"),
    )
    (tmp_path / "in.jsonl").write_text("\n".join(requests))
    flags = "--runner", "pooling", "--convert", "embed", "--lora-modules", f"a={tiny_adapters['a']}"
    log = subprocess.check_output(command(tiny_llama, tmp_path, *flags), stderr=subprocess.STDOUT)
    assert b"Loading weights" in log
    embedded, scored = (
        each["response"]["body"]["data"] for each in results_in(tmp_path / "out.jsonl")
    )
    one, two = (torch.tensor(each["embedding"]) for each in embedded)
    assert scored[0]["score"] == pytest.approx(
        torch.cosine_similarity(one, two, 0).item(), abs=1e-5
    )


@pytest.mark.slow
def test_ten_thousand_lines_over_two_hundred_adapters_survive_a_kill(
    tiny_llama, tiny_adapters, tmp_path
):
    modules = variations(tiny_adapters["a"], tmp_path / "source", 200)
    models = random.Random(0).choices(list(modules), k=10_000)
    (tmp_path / "in.jsonl").write_text(
        "\n".join(line(f"r{at}", model) for at, model in enumerate(models))
    )
    room = 20 * (tiny_adapters["a"] / "adapter_model.safetensors").stat().st_size
    flags = (
        "--adapter-source",
        tmp_path / "source",
        "--adapter-memory",
        room,
        "--host-adapter-memory",
        0,
    )
    arguments = command(tiny_llama, tmp_path, *flags, "--kv-cache-memory-bytes", "8MiB")
    journal = tmp_path / "out.jsonl.partial"

    def memory_after(process, count):
        wait_until(lambda: journal.exists() and journal.read_bytes().count(b"\n") > count, 600)
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])

    with psutil.Popen(arguments) as first:
        early, middle = memory_after(first, 1500), memory_after(first, 5000)
        first.kill()
    entries = [entry.partition(b"\t") for entry in journal.read_bytes().splitlines()[1:-1]]
    kept = [json.loads(result) for number, _, result in entries if number.isdigit()]
    with psutil.Popen(arguments) as second:
        late = memory_after(second, 9000)
    print(
        f"MiB in use after 1,500, 5,000 and 9,000 lines: {early >> 20}, {middle >> 20}, "
        f"{late >> 20}"
    )
    assert second.returncode == 0 and max(middle, late) < early + 24 * 2**20
    results = results_in(tmp_path / "out.jsonl")
    digests = {name: identify(name, path).digest for name, path in modules.items()}
    wanted = [(f"r{at}", digests[model], None) for at, model in enumerate(models)]
    assert [
        (each["custom_id"], each["adapter_digest"], each["error"]) for each in results
    ] == wanted
    assert all(results[int(each["custom_id"][1:])] == each for each in kept)
    for result in results[::1000]:
        assert gap(result, reference_model(tiny_llama, modules[result["adapter_name"]])) < 1e-4


def test_a_line_with_a_byte_that_is_not_utf_8_keeps_its_custom_id():
    text = line("kept", "a", prompt="cafX").encode().replace(b"X", b"\xe9")
    assert lines.custom_id_of(text) == "kept"
