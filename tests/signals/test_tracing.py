"""Traces from the Python API, and where they go."""

import socket
import subprocess
import sys

import pytest

from manylora import LLM, AsyncEngineArgs, AsyncLLM, LoRARequest, SamplingParams
from manylora.engine.thread import ThreadChannel
from manylora.errors import ConfigError
from manylora.signals.endpoint import open_tracer, read_endpoint
from tests.support.otlp import receiving
from tests.support.tiny import save_adapter

PARAMS = SamplingParams(max_tokens=2, ignore_eos=True)


async def test_trace_headers_are_followed_and_an_evicted_adapter_shows(
    tiny_llama, tiny_adapters, tmp_path
):
    folders = [tiny_adapters["a"], save_adapter(tiny_llama, tmp_path, seed=9, r=8)]
    size = (folders[0] / "adapter_model.safetensors").stat().st_size
    with receiving() as receiver:
        args = AsyncEngineArgs(
            tiny_llama, adapter_memory=size * 3 // 2, otlp_traces_endpoint=receiver.http_url
        )
        with AsyncLLM.from_engine_args(args, channel=ThreadChannel) as engine:
            for digit, index, sampled in ("1", 0, 1), ("2", 1, 0), ("3", 0, 1), ("4", 0, 1):
                headers = {"traceparent": f"00-{digit * 32}-{'b' * 16}-0{sampled}"}
                lora = LoRARequest(str(index), index + 1, str(folders[index]))
                async for _ in engine.generate("Hi", PARAMS, digit, lora, trace_headers=headers):
                    pass
        evicted, resident = (receiver.trace(digit * 32, "llm_request") for digit in "34")
    assert resident.keys() == {"llm_request", "queue", "prefill", "decode"}
    assert evicted.keys() - resident.keys() == {"place_adapter"}
    assert evicted["place_adapter"].end <= evicted["prefill"].start
    assert "2" * 32 not in {span.trace for span in receiver.spans}


@pytest.mark.slow
def test_a_batch_is_traced_under_the_service_that_the_environment_names(tiny_llama, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    with receiving() as receiver:
        with LLM(tiny_llama, otlp_traces_endpoint=receiver.grpc_url) as llm:
            llm.generate(["a", "b"], PARAMS, use_tqdm=False)
        decodes = [span for span in receiver.spans if span.name == "decode"]
    assert [span.service for span in decodes] == ["mine", "mine"]


@pytest.mark.slow
def test_a_collector_that_never_answers_does_not_keep_the_process():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1/traces"
        script = f"""
import os, sys
os.environ["OTEL_EXPORTER_OTLP_TIMEOUT"] = "9999"
import manylora.server.lifecycle, manylora.cli.route
from manylora.signals.endpoint import open_tracer
assert "opentelemetry.sdk" not in sys.modules
tracer = open_tracer({url!r}, "test")
tracer.start("span", {{}}, 1).end(2, {{}})
tracer.close()
"""
        subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


@pytest.mark.parametrize(
    ("text", "variables", "url", "is_grpc"),
    [
        ("grpc://localhost:4317", {}, "http://localhost:4317", True),
        (" localhost:4317\n", {}, "http://localhost:4317", True),
        ("grpc://localhost:1", {"TRACES_INSECURE": "False"}, "https://localhost:1", True),
        ("https://localhost:1", {}, "https://localhost:1", True),
        ("http://[::1]:1/v1/traces/", {}, "http://[::1]:1/v1/traces", False),
        ("localhost:1", {"PROTOCOL": "http/protobuf"}, "http://localhost:1/v1/traces", False),
    ],
)
def test_endpoints_as_people_write_them(monkeypatch, text, variables, url, is_grpc):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    assert read_endpoint(text) == (url, is_grpc)


def test_mistakes_name_their_cure(monkeypatch):
    for text in "", "udp://localhost:1", "localhost:port":
        with pytest.raises(ConfigError, match="write grpc://HOST:4317"):
            read_endpoint(text)
    monkeypatch.setitem(sys.modules, "manylora.signals.tracer", None)
    with pytest.raises(ConfigError, match=r"\[otel\]"):
        open_tracer("localhost:1", "test")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json")
    with pytest.raises(ConfigError, match="use grpc or http/protobuf"):
        read_endpoint("localhost:1")
