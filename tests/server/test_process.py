"""The command line, and a replica's life: start, disconnects, SIGTERM and the engine's death."""

import json
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import yaml

from manylora.cli import main
from manylora.cli.serve import lora_modules
from tests.support.server import serve, wait_until
from tests.support.tiny import byte_tokenizer, save_adapter

LONG = {"prompt": "x", "max_tokens": 500, "ignore_eos": True}


def assert_gone(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    wait_until(lambda: all(map(ended, processes)))


def test_a_vllm_command_starts_as_typed_and_sigterm_drains_it(
    tiny_llama, tiny_adapters, source, tmp_path
):
    (tmp_path / "template.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    large = save_adapter(tiny_llama, tmp_path / "large", r=128)
    typed = (
        f"{tiny_llama} --chat-template ./template.jinja --no-enable-prefix-caching --enable-lora "
        "--max-cpu-loras 8 --max-num-seqs 16 --max-loras 2 --max_lora_rank 128 --lora-modules "
        f"rank-8={tiny_adapters['a']} rank-128={large}"
    )
    with serve(
        *typed.split(), cwd=tmp_path, env={"VLLM_LORA_RESOLVER_CACHE_DIR": str(source)}
    ) as server:
        [notice] = [line for line in server.log().splitlines() if "Not needed" in line]
        assert all(name in notice for name in ("max_cpu_loras", "max_loras", "max_lora_rank"))
        messages = [{"role": "user", "content": "a prompt that is longer than one page"}]
        for name in ("rank-8", "rank-128", "rank-128", "stock/b"):
            answer = server.post(
                "/v1/chat/completions",
                model=name,
                messages=messages,
                max_tokens=2,
                return_token_ids=True,
            ).json()
            assert (
                byte_tokenizer().decode(answer["prompt_token_ids"]) == f"[{messages[0]['content']}]"
            )
            assert (answer["model"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]) == (
                name,
                0,
            )
        off = server.post("/v1/unload_lora_adapter", lora_name="rank-8")
        assert (off.status_code, "--allow-runtime-lora" in off.text) == (403, True)

        children = server.descendants()
        with server.http.stream(
            "POST",
            "/v1/completions",
            json=LONG | {"stream": True, "stream_options": {"include_usage": True}},
        ) as stream:
            for process in (server.process, *children):  # As a supervisor signals the whole group.
                process.terminate()
            *_, usage, done = filter(None, stream.iter_lines())
        assert (json.loads(usage[6:])["usage"]["completion_tokens"], done) == (500, "data: [DONE]")
        assert server.process.wait(120) == 0
        assert_gone(children)
        assert "Traceback" not in server.log()


@pytest.mark.slow
def test_a_config_file_with_tls_and_then_the_engines_death(tiny_llama, tiny_adapters, tmp_path):
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out "
        "cert.pem -subj /CN=test"
    )
    subprocess.run(
        ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"],
        cwd=tmp_path,
        check=True,
    )
    config = {
        "model": str(tiny_llama),
        "served_model_name": "overridden",
        "ssl-certfile": "cert.pem",
        "ssl-keyfile": "key.pem",
        "max-num-seqs": 1,
        "lora-modules": [
            {"name": "a", "path": str(tiny_adapters["a"]), "pinned": True},
            f"b={tiny_adapters['b']}",
        ],
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    flags = ("--config", "config.yaml", "--served-model-name", "base")
    with (
        serve(*flags, cwd=tmp_path, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}) as server,
        ThreadPoolExecutor() as pool,
    ):
        trusted = ssl.create_default_context(cafile=tmp_path / "cert.pem")
        server.http = httpx.Client(
            base_url=server.url, verify=trusted, timeout=300, trust_env=False
        )
        listing = server.http.get("/v1/adapters").json()
        assert (server.url[:6], listing["base_models"], listing["runtime_loading"]) == (
            "https:",
            ["base"],
            True,
        )
        assert {entry["id"]: entry["pinned"] for entry in listing["data"]} == {
            "a": True,
            "b": False,
        }

        children = server.descendants()
        with server.http.stream(
            "POST", "/v1/completions", json=LONG | {"stream": True, "n": 100}
        ) as stream:
            waiting = pool.submit(server.post, "/v1/completions", **LONG, n=128)
            wait_until(lambda: server.metric("vllm:num_requests_waiting") > 100)
            for child in children:
                child.kill()
            *_, error, _ = filter(None, stream.iter_lines())
        for answer in (waiting.result(), server.http.get("/health")):
            assert (answer.status_code, "SIGKILL" in answer.text) == (503, True)
        assert "SIGKILL" in json.loads(error[6:])["error"]["message"]
        assert server.process.wait(120) == 1
        assert "SIGKILL" in server.log().splitlines()[-1]
        assert "timeout graceful shutdown" not in server.log(), (
            "an idle TLS connection held up the exit"
        )
        assert_gone(children)


def test_max_new_tokens_caps_every_request_and_those_that_outlast_the_drain_get_a_503(
    tiny_llama, tmp_path
):
    (tmp_path / "config.yaml").write_text(
        "override-generation-config: {max_new_tokens: 200}\ndisable-uvicorn-access-log: "
        "false\napi-key: 0123\n"
    )
    flags = ("--config", tmp_path / "config.yaml", "--shutdown-timeout", "0", "--max-num-seqs", "1")
    with serve(tiny_llama, *flags) as server, ThreadPoolExecutor() as pool:
        server.api_key, hello = "0123", [{"role": "user", "content": "Hello"}]
        for asked, given in ((2, 2), (500, 200), (None, 200)):
            answer = server.post(
                "/v1/chat/completions", messages=hello, max_tokens=asked, ignore_eos=True
            )
            assert answer.json()["usage"]["completion_tokens"] == given

        with server.http.stream(
            "POST", "/v1/completions", json=LONG | {"stream": True, "n": 100}
        ) as stream:
            waiting = pool.submit(server.post, "/v1/completions", **LONG, n=128)
            wait_until(lambda: server.metric("vllm:num_requests_waiting") > 100)
            server.process.terminate()
            *_, last, done = filter(None, stream.iter_lines())
        assert (waiting.result().status_code, done) == (503, "data: [DONE]")
        for body in (waiting.result().json(), json.loads(last[6:])):
            assert "--shutdown-timeout" in body["error"]["message"]
        assert server.process.wait(120) == 0
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_request(server, stream):
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    body = json.dumps(LONG | {"model": "a", "n": 100, "stream": stream})
    head = (
        f"authorization: Bearer {server.api_key}\r\ncontent-type: "
        f"application/json\r\ncontent-length: {len(body)}"
    )
    with socket.create_connection(
        (server.http.base_url.host, server.http.base_url.port)
    ) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n{head}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: server.metric("vllm:num_requests_running"))
    wait_until(
        lambda: (
            not server.metric("vllm:num_requests_running")
            and not server.metric("vllm:kv_cache_usage_perc")
        )
    )
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 100


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--quantization", "gguf"], "quantization"),
        (["--reasoning-parser", "seed_oss"], "reasoning parser 'seed_oss'"),
        (["--tool-call-parser", "jamba"], "jamba"),
        (["--lora-modules", "./nameless"], "NAME=PATH"),
        (["--lora-modules", "a=x", "a=y"], "two paths"),
        (["--lora-modules", '{"name": "a"'], "not valid JSON"),
        (["--lora-modules", '{"name": "a", "path": "x", "pinned": "true"}'], "true or false"),
        ([], "absent"),
    ],
)
def test_a_failed_start_prints_its_cause_in_a_line(tmp_path, capsys, flags, cause):
    assert main(["serve", str(tmp_path / "absent"), "--port", "0", *flags]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_forms_of_lora_modules():
    items = [
        "a=./x=1,2",
        '{"name": "b", "path": "y", "base_model_name": "m"}',
        '[{"name": "c", "path": "z", "pinned": true}]',
    ]
    assert lora_modules(items) == {"a": ("./x=1,2", False), "b": ("y", False), "c": ("z", True)}
