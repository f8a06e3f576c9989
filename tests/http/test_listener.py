"""The guard and the listener, around a small app on a real socket."""

import argparse
import asyncio
import contextlib
import json
import random
import socket

import httpx
import pytest
import uvloop
from starlette.responses import Response, StreamingResponse

from manylora.errors import ConfigError
from manylora.http.access import caller_in
from manylora.http.bodies import MAX_NESTING, shape_problem
from manylora.http.identity import format_identity, parse_identity
from manylora.http.listener import MAX_HEAD_BYTES, HttpListener
from manylora.http.settings import HttpSettings
from tests.support.replicas import eventually


async def echo(scope, receive, send):
    await Response((await receive())["body"])(scope, receive, send)


@contextlib.asynccontextmanager
async def listening(app=echo, **settings):
    listener = HttpListener(HttpSettings(port=0, **settings))
    serving = asyncio.create_task(listener.serve(app))
    await asyncio.sleep(0)
    try:
        async with httpx.AsyncClient(base_url=listener.url, timeout=60, trust_env=False) as client:
            yield client
    finally:
        listener.stop()
        await serving


@contextlib.asynccontextmanager
async def raw(client, data):
    reader, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
    writer.write(data)
    try:
        yield reader
    finally:
        writer.transport.abort()


def test_a_burst_of_connections_is_taken_in_a_few_turns_of_the_loop():
    async def count_turns():
        served, turns = [], 0

        async def app(*call):
            served.append(await echo(*call))

        async with listening(app) as client:
            await client.get("/")
            with contextlib.ExitStack() as opened:
                for _ in range(100):
                    connection = socket.create_connection(
                        (client.base_url.host, client.base_url.port)
                    )
                    opened.enter_context(connection).sendall(
                        b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n"
                    )
                while len(served) <= 100 and turns < 1000:
                    turns += 1
                    await asyncio.sleep(0)
        return turns

    assert uvloop.run(count_turns()) < 20


@pytest.mark.parametrize(("size", "status"), [(60_000, b"200"), (70_000, b"400")])
async def test_a_head_that_comes_in_one_piece_is_measured_too(size, status):
    head = b"GET /health HTTP/1.1\r\nhost: localhost\r\nx-pad: %b\r\n\r\n" % (b"a" * size)
    async with listening() as client, raw(client, head) as reader:
        assert (await reader.readexactly(12)).endswith(status)


async def test_the_key_guards_all_but_the_open_pages():
    async with listening(api_keys=("one", "two")) as client:
        for path in ("/health", "/metrics", "/", "/console/main.js"):
            assert (await client.get(path)).status_code == 200
        for path in ("/v1/models", "/version", "/openapi.json", "/health/", "/metrics/x"):
            assert (await client.get(path)).status_code == 401
        for value, status in {
            "Bearer two": 200,
            "bearer one": 200,
            "Bearer on": 401,
            "one": 401,
        }.items():
            assert (
                await client.post("/score", headers={"authorization": value})
            ).status_code == status


async def test_the_root_path_may_be_stripped_or_left_on():
    async def paths(scope, receive, send):
        await Response(f"{scope['path']} {scope['raw_path'].decode()}")(scope, receive, send)

    async with listening(paths, root_path="/llm/", api_keys=("k",)) as client:
        for path in ("/health", "/llm/health"):
            assert (await client.get(path)).text == "/llm/health /llm/health"
        for path in ("/v1/models", "/llm/v1/models", "/llm/llm/health", "/llmhealth"):
            assert (await client.get(path)).status_code == 401


async def test_key_and_size_are_checked_before_the_body_arrives():
    head = b"POST /x HTTP/1.1\r\nhost: localhost\r\ncontent-length: 5000\r\n"
    async with listening(api_keys=("k",), max_body_bytes=1000) as client:
        async with raw(client, head + b"\r\n") as reader:
            assert b" 401 " in await reader.readline()
        async with raw(client, head + b"authorization: Bearer k\r\n\r\n") as reader:
            assert b" 413 " in await reader.readline()


async def test_a_body_of_unstated_length_is_limited_too():
    async def pieces(count):
        for _ in range(count):
            yield b"x" * 100

    async with listening(max_body_bytes=1000) as client:
        assert (await client.post("/", content=pieces(10))).content == b"x" * 1000
        refused = await client.post("/", content=pieces(11))
        assert refused.status_code == 413
        assert "--max-body-bytes" in refused.json()["error"]["message"]


def test_nesting_is_measured_outside_strings():
    rng = random.Random(0)
    for depth in [1, MAX_NESTING - 1, MAX_NESTING, MAX_NESTING + 1, 130, 256, 300] * 10:
        value = 0
        for _ in range(depth):
            noise = "".join(rng.choices('[]{}"\\x', k=rng.randrange(90)))
            value = rng.choice([[noise, value], {noise: value}])
        assert bool(shape_problem(json.dumps(value).encode())) == (depth > MAX_NESTING)
    assert not shape_problem(json.dumps([[1]] * 1000).encode())


async def test_a_full_queue_sheds_work_but_not_health_checks():
    arrived, release = asyncio.Semaphore(0), asyncio.Event()

    async def held(scope, receive, send):
        if scope["method"] == "POST":
            arrived.release()
            await release.wait()
        await echo(scope, receive, send)

    async with listening(held, max_pending_requests=2) as client:
        pending = asyncio.gather(client.post("/"), client.post("/"))
        await arrived.acquire()
        await arrived.acquire()
        shed = await client.post("/")
        assert (shed.status_code, shed.headers["retry-after"]) == (429, "1")
        assert (await client.get("/health")).status_code == 200
        release.set()
        assert [answer.status_code for answer in (*await pending, await client.post("/"))] == [
            200
        ] * 3


async def test_unfinished_requests_are_dropped():
    async with listening(client_timeout=1) as client:
        async with raw(
            client, b"POST / HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\nabc"
        ) as reader:
            assert b" 408 " in await reader.readline()
        async with raw(client, b"POST / HTTP/1.1\r\nhost") as reader:
            with contextlib.suppress(ConnectionResetError):
                assert await reader.read() == b""


async def test_an_endless_header_is_refused():
    async with (
        listening() as client,
        raw(client, b"GET / HTTP/1.1\r\nx: " + b"a" * MAX_HEAD_BYTES) as reader,
    ):
        assert b" 400 " in await reader.readline()


async def test_a_client_that_stops_reading_is_dropped_after_bounded_output():
    sent, ended = [], asyncio.Event()

    async def endless():
        while True:
            sent.append(2**16)
            yield bytes(2**16)
            await asyncio.sleep(0)

    async def app(scope, receive, send):
        await StreamingResponse(endless())(scope, receive, send)
        ended.set()

    async with (
        listening(app, client_timeout=1) as client,
        raw(client, b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n"),
    ):
        await ended.wait()
    assert sum(sent) < 64 * 2**20


async def test_a_slow_answer_is_not_a_slow_client():
    async def slow(scope, receive, send):
        await asyncio.sleep(1.5)
        await echo(scope, receive, send)

    async with listening(slow, client_timeout=1) as client:
        assert (await client.post("/", content=b"still here")).content == b"still here"


async def test_only_listed_origins_pass_a_preflight():
    asking = {"access-control-request-method": "POST"}
    async with listening(api_keys=("k",), allowed_origins=("https://app.example",)) as client:
        for origin, status in {"https://app.example": 200, "https://other.example": 400}.items():
            assert (
                await client.options("/v1/completions", headers=asking | {"origin": origin})
            ).status_code == status


async def test_a_taken_port_and_a_missing_certificate_are_named(tmp_path):
    async with listening() as client:
        with pytest.raises(ConfigError, match=f"{client.base_url.port}.*in use"):
            HttpListener(HttpSettings(port=client.base_url.port))
    with pytest.raises(ConfigError, match=r"absent\.pem"):
        HttpListener(HttpSettings(port=0, ssl_certfile=str(tmp_path / "absent.pem")))


def settings_from(*words):
    parser = argparse.ArgumentParser()
    HttpSettings.add_flags(parser)
    return HttpSettings.from_flags(parser.parse_args(words))


def test_flags(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "from-env")
    assert settings_from() == HttpSettings(api_keys=("from-env",))
    assert settings_from("--api-key", "a", "b").api_keys == ("a", "b")
    assert settings_from("--allowed-origins", '["http://a", "http://b"]').allowed_origins == (
        "http://a",
        "http://b",
    )
    for words in (["--api-key", ""], ["--ssl-keyfile", "key.pem"], ["--port", "70000"]):
        with pytest.raises(ConfigError):
            settings_from(*words)


@pytest.mark.parametrize("name", ["sql", "none", "org/name@v2", "café 100%"])
def test_the_header_carries_any_name(name):
    value = format_identity(name, "ab12")
    assert value.isascii()
    assert parse_identity(value) == (name, "ab12")
    assert parse_identity(format_identity(None, None)) is None


@pytest.mark.parametrize(
    ("settings", "host", "status"),
    [
        ({}, "page.example:8000", 403),
        ({}, "localhost.page.example", 403),
        ({}, "127.0.0.1.page.example", 403),
        ({}, "[oops", 403),
        ({}, "LocalHost.:9000", 200),
        ({}, "[::1]:1", 200),
        ({}, "host.docker.internal:8000", 200),
        ({"allowed_hosts": ("https://Page.example/",)}, "page.example:8000", 200),
        ({"allowed_hosts": ("*",)}, "page.example", 200),
        ({"api_keys": ("key",)}, "page.example", 200),
    ],
)
async def test_a_keyless_server_on_loopback_answers_only_to_local_names(settings, host, status):
    headers = {"host": host, "authorization": "Bearer key"}
    async with listening(**settings) as client:
        assert (await client.get("/v1/models", headers=headers)).status_code == status
        assert (await client.get("/health", headers=headers)).status_code == 200


@pytest.mark.parametrize("open_metrics", [False, True])
@pytest.mark.parametrize("forwarded", [False, True])
async def test_metrics_name_adapters_without_a_key_only_if_they_are_opened(open_metrics, forwarded):
    async def app(scope, receive, send):
        caller = caller_in({"headers": scope["headers"]} if forwarded else scope)  # by Ray Serve
        await Response(str(caller.sees("layoffs")))(scope, receive, send)

    async with listening(app, api_keys=("key",), open_metrics=open_metrics) as client:
        assert (await client.get("/metrics")).text == str(open_metrics)
        assert (await client.get("/metrics", headers={"x-api-key": "key"})).text == "True"
        assert (await client.get("/")).text == "False"
        assert (await client.get("/v1/models")).status_code == 401


async def test_requests_that_a_pause_holds_leave_room_for_the_calls_that_end_it():
    """The server and the router have the same guard."""
    held = []
    resumed = asyncio.Event()

    async def app(scope, receive, send):
        if scope["path"] == "/v1/completions":
            held.append(scope)
            await resumed.wait()
        elif scope["path"] == "/resume":
            resumed.set()
        await Response()(scope, receive, send)

    async with listening(app, max_pending_requests=2) as client:
        waiting = asyncio.gather(client.post("/v1/completions"), client.post("/v1/completions"))
        await eventually(lambda: len(held) == 2)
        assert (await client.post("/v1/completions")).status_code == 429
        assert (await client.put("/v1/adapters/policy")).status_code == 200
        assert (await client.post("/load_lora_adapter")).status_code == 200
        assert (await client.post("/resume")).status_code == 200
        assert [answer.status_code for answer in await waiting] == [200, 200]


async def test_a_tenant_over_its_rate_is_told_how_long_to_wait(tmp_path):
    file = tmp_path / "tenants.yaml"
    file.write_text("a: {keys: a, requests_per_minute: 1}\nb: {keys: b, requests_per_minute: 1}")
    async with listening(tenants=str(file)) as client:
        answers = [await client.post("/v1/messages", headers={"x-api-key": key}) for key in "aab"]
        assert [answer.status_code for answer in answers] == [200, 429, 200]
        assert 1 < int(answers[1].headers["retry-after"]) <= 60
        assert answers[1].json()["error"]["type"] == "rate_limit_error"
        client.headers["x-api-key"] = "a"
        assert (await client.get("/v1/usage")).status_code != 429
        assert (await client.post("/v1/load_lora_adapter")).status_code == 200
