"""Listing, loading, swapping and unloading over HTTP, and what the metrics say about it."""

import json
import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from manylora.frontend.outputs import RequestMetrics
from manylora.http.identity import ADAPTER_HEADER, parse_identity
from manylora.server.metrics.adapters import MAX_NAMED_SERIES, OTHERS, AdapterMetrics
from manylora.sources import identify
from manylora.tenancy.caller import OPERATOR
from tests.support.server import wait_until
from tests.support.tiny import largest_gap, reference_logprobs

PROMPT = list(range(10, 50))
ASK = {
    "prompt": PROMPT,
    "temperature": 0,
    "logprobs": 0,
    "ignore_eos": True,
    "return_token_ids": True,
}


def listed(server):
    return {entry["id"]: entry for entry in server.http.get("/v1/adapters").json()["data"]}


def load(server, name, folder, **fields):
    return server.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(folder), **fields)


def gap(choices, model):
    tokens = [token for choice in choices for token in choice["token_ids"]]
    values = [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]
    return largest_gap(values, reference_logprobs(model, PROMPT + tokens)[-len(tokens) :])


def test_models_and_adapters_are_listed(server, tiny_adapters):
    server.post("/v1/completions", model="b", **ASK)
    server.post("/v1/completions", model="stock/c", **ASK)
    cards = server.client.models.list().data
    assert [(card.id, card.parent, card.max_model_len) for card in cards[:2]] == [
        ("base", None, 512),
        ("alias", None, 512),
    ]
    assert {"a", "b", "c", "stock/c"} <= {card.id for card in cards if card.parent == "base"}
    assert server.client.models.retrieve("b").root == str(tiny_adapters["b"])
    entry = listed(server)["b"]
    assert entry["digest"] == identify("b", tiny_adapters["b"]).digest
    assert (entry["rank"], sorted(entry["targets"]), entry["tier"]) == (
        3,
        ["q_proj", "v_proj"],
        "device",
    )
    assert (entry["origin"], listed(server)["stock/c"]["origin"]) == ("startup", "source")
    assert entry["tokens"] >= len(PROMPT) + 16


def test_a_swap_at_the_same_path_leaves_running_requests_and_the_old_prefix_behind(
    server, source, references
):
    folder = shutil.copytree(source / "stock/a", source / "swapped")
    first = load(server, "live", folder, base_model_name="")
    assert first.text == "Success: LoRA adapter 'live' added successfully."
    assert "load_inplace" in load(server, "live", folder).json()["error"]["message"]
    with server.http.stream(
        "POST", "/v1/completions", json=ASK | {"model": "live", "stream": True, "max_tokens": 400}
    ) as old:
        shutil.copytree(source / "stock/c", folder, dirs_exist_ok=True)
        second = load(server, "live", folder, load_inplace=True)
        new = server.post("/v1/completions", model="live", **ASK)
        chunks = [json.loads(line[6:]) for line in old.iter_lines() if line.startswith("data: {")]
    assert old.headers[ADAPTER_HEADER] == first.headers[ADAPTER_HEADER]
    assert (
        new.headers[ADAPTER_HEADER]
        == second.headers[ADAPTER_HEADER]
        != first.headers[ADAPTER_HEADER]
    )
    assert gap([chunk["choices"][0] for chunk in chunks], references["a"]) < 1e-4
    assert gap(new.json()["choices"], references["c"]) < 1e-4
    assert listed(server)["live"]["origin"] == "runtime"

    assert "removed" in server.post("/v1/unload_lora_adapter", lora_name="live").text
    assert server.post("/v1/completions", model="live", **ASK).status_code == 404
    assert server.post("/v1/unload_lora_adapter", lora_name="live").status_code == 404


def scaled_copy(original, folder, factor):
    weights = shutil.copytree(original, folder) / "adapter_model.safetensors"
    save_file({key: tensor * factor for key, tensor in load_file(weights).items()}, weights)
    return folder


def test_unloading_frees_the_memory_even_of_a_pinned_adapter(server, source):
    answer = load(
        server, "held", scaled_copy(source / "stock/a", source / "held-files", 0.5), pinned=True
    )
    entry = listed(server)["held"]
    assert (entry["pinned"], entry["digest"]) == (
        True,
        parse_identity(answer.headers[ADAPTER_HEADER])[1],
    )
    server.post("/v1/completions", model="held", **ASK)
    assert (
        server.metric(
            "vllm:lora_adapter_loaded", adapter_name="held", level="gpu", pinned="true", rank="8"
        )
        == 1
    )
    before = server.metric("manylora:adapter_memory_bytes")
    server.post("/v1/unload_lora_adapter", lora_name="held")
    wait_until(lambda: server.metric("manylora:adapter_memory_bytes") <= before - entry["bytes"])


def test_refused_loads(server, source, tiny_adapters):
    folder = shutil.copytree(source / "stock/a", source / "cut-files")
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    cut = load(server, "cut", folder)
    assert cut.status_code == 400
    assert listed(server)["cut"]["last_error"] == cut.json()["error"]["message"]
    assert server.metric("manylora:adapter_load_failures_total", adapter_name="cut") == 1
    assert "cut" not in [card.id for card in server.client.models.list()]
    assert load(server, "absent", source / "absent").status_code == 404
    assert load(server, "outside", tiny_adapters["a"]).status_code == 400
    for name in ("base", "", "a,b", " a"):
        assert load(server, name, source / "stock/a").status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_an_adapter_that_overflows_fails_alone(server, source, references, stream):
    name = scaled_copy(source / "stock/a", source / f"huge-{stream}", 1e30).name
    failed = server.post("/v1/completions", model=name, stream=stream, **ASK)
    assert (failed.status_code, "overflow" in failed.text) == (400, True)
    assert server.metric("manylora:adapter_errors_total", adapter_name=name) == 1
    assert (
        gap(server.post("/v1/completions", model="a", **ASK).json()["choices"], references["a"])
        < 1e-4
    )


def test_metrics_count_a_request(server):
    counted = {
        "vllm:generation_tokens_total": 32,
        "vllm:request_success_total": 2,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:e2e_request_latency_seconds_count": 2,
        "vllm:request_generation_tokens_sum": 32,
        "manylora:adapter_requests_total": 2,
        "manylora:adapter_prompt_tokens_total": len(PROMPT),
        "manylora:adapter_generation_tokens_total": 32,
    }
    before = {name: server.metric(name) for name in counted}
    server.post("/v1/completions", model="c", n=2, **ASK)
    assert {name: server.metric(name) - before[name] for name in counted} == counted
    assert server.metric("vllm:inter_token_latency_seconds_count") > 0
    assert server.metric("vllm:lora_adapter_load_seconds_count") >= 3


def test_the_gateway_sees_one_series_of_each_gauge_with_idle_adapters_running(server, source):
    name = 'quo"te\\é'
    assert load(server, name, source / "stock/b").status_code == 200
    server.post("/v1/completions", model=name, **ASK)
    families = {
        f.name: f.samples for f in text_string_to_metric_families(server.http.get("/metrics").text)
    }
    [running], [waiting], [usage], [cache], [info] = (
        families[f"vllm:{gauge}"]
        for gauge in (
            "num_requests_running",
            "num_requests_waiting",
            "kv_cache_usage_perc",
            "cache_config_info",
            "lora_requests_info",
        )
    )
    assert (running.value, waiting.value, usage.value, cache.labels["block_size"]) == (
        0,
        0,
        0,
        "16",
    )
    names = info.labels["running_lora_adapters"].split(",")
    assert {"a", "b", "c", name} <= set(names)
    assert (
        int(info.labels["max_lora"])
        >= len(names)
        == server.metric("vllm:num_gpu_loaded_lora_adapters")
    )
    assert info.value >= families["process_start_time_seconds"][0].value
    server.post("/v1/unload_lora_adapter", lora_name=name)


def test_each_version_has_its_series_and_a_trainer_does_not_use_up_the_others():
    metrics = AdapterMetrics()
    versions = [("canary", "d1"), ("canary", "d2"), *(("policy", str(n)) for n in range(500))]
    for name, digest in [*versions, ("canary", "d1"), ("late", "d3")]:
        metrics.on_finish(
            RequestMetrics(
                adapter_name=name, adapter_digest=digest, prompt_tokens=3, arrival_time=0
            )
        )
    requests = next(metrics._traffic({}, OPERATOR))
    counts = {sample.labels["digest"]: sample.value for sample in requests.samples}
    assert counts == {"d1": 2, "d2": 1, "d3": 1, "496": 1, "497": 1, "498": 1, "499": 1, "": 0}


def test_traffic_series_are_bounded_and_still_add_up():
    metrics = AdapterMetrics()
    for number in range(2000):
        metrics.on_finish(
            RequestMetrics(adapter_name=f"n{number}", prompt_tokens=3, arrival_time=0)
        )
    families = {family.name: family for family in metrics._traffic({}, OPERATOR)}
    counts = {
        s.labels["adapter_name"]: s.value for s in families["manylora:adapter_requests"].samples
    }
    assert (len(counts), counts[OTHERS]) == (MAX_NAMED_SERIES + 1, 2000 - MAX_NAMED_SERIES)
