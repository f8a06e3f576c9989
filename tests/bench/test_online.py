"""`manylora bench online` against a real server, and against one that misbehaves."""

import asyncio
import json
import math

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from manylora.bench.client import Timing
from manylora.bench.online import arrivals
from manylora.bench.summary import summarize_stage
from manylora.cli import main
from tests.support.server import lora_modules, serve

KEY = "not-for-the-results"
SMALL = ["--prompt-tokens", "8", "--output-tokens", "5"]


@pytest.fixture(scope="module")
def server(tiny_llama, tiny_adapters):
    with serve(
        tiny_llama, "--served-model-name", "base", *lora_modules(tiny_adapters), api_key=KEY
    ) as server:
        yield server


@pytest.mark.slow
def test_a_sweep_reports_each_rate_adapter_and_rank(server, tmp_path, capsys):
    before = server.metric("vllm:generation_tokens_total")
    flags = [
        "--api-key",
        KEY,
        "--rates",
        "50",
        "unlimited",
        "--requests",
        "12",
        "-o",
        str(tmp_path / "a.json"),
    ]
    assert main(["bench", "online", server.url, *SMALL, *flags]) == 0
    text = (tmp_path / "a.json").read_text()
    record = json.loads(text)
    assert KEY not in text
    assert record["models"] == {"no adapter": ["base"], "adapters": ["a", "b", "c"]}
    stages = [(result["rate"], result["case"]) for result in record["results"]]
    assert stages == [(rate, case) for rate in (50, None) for case in ("no adapter", "adapters")]
    assert [result["output_tokens"] for result in record["results"]] == [12 * 5] * 4
    assert server.metric("vllm:generation_tokens_total") - before == (4 + 4 * 12) * 5
    mixed = record["results"][1]
    assert {name: own["rank"] for name, own in mixed["adapters"].items()} == {
        "a": 8,
        "b": 3,
        "c": 20,
    }
    assert list(mixed["ranks"]) == ["3", "8", "20"]
    assert sum(own["requests"] for own in mixed["ranks"].values()) == 12
    assert 0 < mixed["ttft_ms"]["p50"] <= mixed["ttft_ms"]["p99"]
    assert "unlimited, adapters: 12 answered" in capsys.readouterr().out
    assert 5000 < (tmp_path / "a.png").stat().st_size < 60_000


def test_chat_with_named_adapters(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("manylora.bench.chart.can_draw", lambda: False)
    flags = ["--chat", "--adapters", "b=4", "--no-baseline", "--rates", "20", "--seconds", "0.1"]
    assert (
        main(
            ["bench", "online", f"{server.url}/v1/", *SMALL, *flags, "-o", str(tmp_path / "a.json")]
        )
        == 0
    )
    [result] = json.loads((tmp_path / "a.json").read_text())["results"]
    assert result["ranks"]["4"]["output_tokens"] == 2 * 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--api-key", "wrong"], "HTTP 401"),
        (["--api-key", KEY, *SMALL, "--adapters", "d"], "request for 'd' failed: HTTP 404"),
        (["--api-key", KEY], "HTTP 400"),
    ],
)
def test_a_mistake_is_found_before_any_timing(server, flags, message, tmp_path, capsys):
    (earlier := tmp_path / "a.json").write_text("earlier results")
    assert main(["bench", "online", server.url, *flags, "-o", str(earlier)]) == 1
    assert message in capsys.readouterr().err
    assert earlier.read_text() == "earlier results"


@pytest.mark.parametrize(
    "flags", ["--rates 0", "--rates nan", "--seconds inf", "--zipf -1", "--adapters a=x"]
)
def test_bad_numbers_are_refused(server, flags, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "online", server.url, *flags.split()])
    assert "is not a" in capsys.readouterr().err


async def test_failed_requests_are_counted_and_not_timed(tmp_path):
    token, end = (
        {"choices": [{"text": "a"}]},
        {"choices": [{"text": "b", "finish_reason": "length"}]},
    )
    answers = iter(
        [[token, end], [token, end], [token], [token, {"error": "out of memory"}], [[1]], None]
    )

    async def complete(_):
        if (events := next(answers)) is None:
            return web.Response(status=429, text="busy")
        return web.Response(text="".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events))

    async def models(_):
        return web.json_response({"data": [{"id": "base"}]})

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", complete)])
    async with TestServer(app) as other:
        flags = ["--rates", "unlimited", "--requests", "5", "-o", str(tmp_path / "a.json")]
        assert (
            await asyncio.to_thread(main, ["bench", "online", str(other.make_url("")), *flags]) == 1
        )
    [result] = json.loads((tmp_path / "a.json").read_text())["results"]
    assert (result["failed"], result["output_tokens"], len(result["errors"])) == (4, 2, 4)
    assert "HTTP 429: busy" in result["errors"]


def test_figures_follow_from_the_timings():
    timings = [
        Timing("a", arrival=0, sent=0, first=0.1, last=1.1, tokens=11),
        Timing("b", arrival=1, sent=1.1, first=1.3, last=4, tokens=10),
        Timing("b", arrival=2, sent=2, error="HTTP 500"),
    ]
    result = summarize_stage(timings, {"a": 8})
    assert result["tokens_per_second"] == 21 / 4
    assert result["ttft_ms"] == pytest.approx({"p50": 200, "p99": 298})
    assert result["ranks"]["8"]["tpot_ms"]["p50"] == pytest.approx(100)
    assert result["ranks"]["unknown"]["tpot_ms"]["p50"] == pytest.approx(300)
    assert result["request_tokens_per_second"]["p99"] == pytest.approx(3.4)
    assert result["adapters"]["b"]["failed"] == 1


def test_arrivals_are_poisson():
    gaps = np.diff(arrivals(np.random.default_rng(0), 20, 20_000))
    assert (gaps.mean(), gaps.std(), np.median(gaps)) == pytest.approx(
        (0.05, 0.05, 0.05 * math.log(2)), rel=0.03
    )
    assert arrivals(np.random.default_rng(0), math.inf, 3) == [0, 0, 0]
