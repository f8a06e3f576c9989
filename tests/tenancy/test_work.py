"""Requests that are small to send and large to serve: each is bounded, or done off the event loop
and only once.
"""

import asyncio
import json
import logging
import threading
import time
from itertools import accumulate

import httpx
import pytest
from starlette.responses import Response

from manylora import AsyncEngineArgs, AsyncLLM
from manylora.concurrency.fair_executor import FairExecutor
from manylora.engine.thread import ThreadChannel
from manylora.errors import OverloadedError
from manylora.frontend.output_state import GenerationState
from manylora.frontend.outputs import RequestMetrics
from manylora.http import bodies
from manylora.http.guard import Guard
from manylora.http.settings import HttpSettings
from manylora.server.app import create_app
from manylora.server.metrics.adapters import OTHERS, AdapterMetrics
from manylora.server.metrics.engine import Metrics
from manylora.server.routes import generation
from manylora.server.service import RESERVED_SEQUENCES, Service
from manylora.signals.logs import OneLine
from manylora.tenancy.caller import OPERATOR, Caller
from manylora.text.parser_process import ParserProcess
from manylora.text.tokenizer import Tokenizer
from tests.support.replicas import eventually


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with AsyncLLM(
        AsyncEngineArgs(tiny_llama), observer=Metrics(), channel=ThreadChannel
    ) as started:
        yield started


@pytest.fixture
async def post(engine):
    app = Guard(create_app(Service(engine=engine, metrics=Metrics())), HttpSettings())
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://test"
    ) as client:

        async def post(path="/v1/completions", raw=None, **body):
            return await client.post(
                path, content=raw or json.dumps(body), headers={"content-type": "application/json"}
            )

        yield post


def calls_of(monkeypatch, owner, name):
    """The thread and the arguments of each call."""
    calls, original = [], getattr(owner, name)

    def recorded(*arguments, **options):
        calls.append((threading.current_thread(), arguments))
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, recorded)
    return calls


@pytest.mark.parametrize(
    ("path", "field", "item", "count", "cause"),
    [
        ("/v1/completions", "ignored", b"[]", 11_000_000, "strings, lists and objects"),
        ("/v1/completions", "ignored", b'"a"', 600_000, "strings, lists and objects"),
        ("/v1/completions", "prompt", b"1", 16_000_000, "values"),
        ("/detokenize", "tokens", b"1", 10_000_000, "values"),
    ],
)
async def test_a_body_of_millions_of_parts_is_never_parsed(
    post, monkeypatch, path, field, item, count, cause
):
    parsed = calls_of(monkeypatch, generation.msgspec.json, "decode")
    answer = await post(path, b'{"%b":[%b]}' % (field.encode(), ((item + b",") * count)[:-1]))
    assert (answer.status_code, cause in answer.text, parsed) == (400, True, [])


async def test_brackets_in_a_long_text_are_not_parts_and_detokenize_has_a_limit(post):
    assert (await post(prompt="Hi", max_tokens=1, ignored='[]\\",{' * 700_000)).status_code == 200
    assert "524,288" in (await post("/detokenize", tokens=[1] * 600_000)).text


@pytest.mark.parametrize("piece_bytes", [1, 2, 3, 7])
def test_escapes_are_followed_from_one_piece_of_a_body_to_the_next(monkeypatch, piece_bytes):
    monkeypatch.setattr(bodies, "PIECE_BYTES", piece_bytes)
    text = '\\"[\\\\"{' * 80 + "\\"
    for depth in bodies.MAX_NESTING, bodies.MAX_NESTING + 1:
        body = f"[{json.dumps(text)}," + "[" * (depth - 1) + "]" * depth
        assert bool(bodies.shape_problem(body.encode())) == (depth > bodies.MAX_NESTING)


async def test_a_body_is_inspected_as_it_arrives_and_only_up_to_its_problem(post, monkeypatch):
    async def arriving(item):
        yield b'{"prompt":"Hi","max_tokens":1,"ignored":['
        for _ in range(40):
            yield item * (2**18 // len(item))
        yield b"0]}"

    inspected = calls_of(monkeypatch, bodies.ShapeScanner, "feed")
    assert "strings, lists and objects" in (await post(raw=arriving(b"[],"))).text
    assert sum(len(piece) for _, (_, piece) in inspected) < 3 * 2**20
    assert (await post(raw=arriving(b'"%b",' % (b"[" * 1000)))).status_code == 200
    assert max(len(piece) for _, (_, piece) in inspected) < 2 * 2**20
    assert threading.current_thread() not in {thread for thread, _ in inspected}


async def test_the_wait_for_an_inspection_is_not_the_clients_delay(monkeypatch):
    async def arriving():
        for _ in range(2):
            yield b" " * bodies.PIECE_BYTES

    monkeypatch.setattr(bodies.ShapeScanner, "feed", lambda *_: time.sleep(0.05))
    app = Guard(Response(), HttpSettings(client_timeout=0.01))
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://test"
    ) as client:
        assert (await client.post("/", content=arriving())).status_code == 200


async def test_too_long_is_known_from_the_start_of_the_first_of_many_long_texts(post, monkeypatch):
    encoded = calls_of(monkeypatch, Tokenizer, "encode")
    answer = await post(prompt=[f"{number} " + "a" * 600_000 for number in range(31)])
    assert "maximum context length" in answer.text
    assert sum(len(text) for _, (_, texts) in encoded for text in texts) < 20_000


async def test_a_text_that_is_too_long_to_run_can_still_be_counted_or_cut(post):
    text = "a" * 40_000
    assert (await post("/tokenize", prompt=text)).json()["count"] == len(text)
    counted = await post("/v1/messages/count_tokens", messages=[{"role": "user", "content": text}])
    assert counted.json()["input_tokens"] > len(text)
    assert (await post(prompt=text, max_tokens=1, truncate_prompt_tokens=9)).json()["usage"][
        "prompt_tokens"
    ] == 9


@pytest.mark.parametrize("stream", [False, True])
async def test_a_large_answer_is_written_off_the_loop_and_a_huge_one_refused(
    post, engine, monkeypatch, stream
):
    ask = {"prompt": [5] * 400, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": stream}
    steps = engine.stats.steps
    answer = await post(**ask | {"prompt": [[5] * 400] * 5, "n": 128})
    assert (answer.status_code, "4,194,304 logprobs" in answer.text, engine.stats.steps) == (
        400,
        True,
        steps,
    )
    written = calls_of(monkeypatch, generation.ChoicesWriter, "token_name")
    named = calls_of(monkeypatch, GenerationState, "decode_prompt_logprobs")
    lines = [
        line.removeprefix("data: ")
        for line in (await post(**ask, n=3)).text.splitlines()
        if "{" in line
    ]
    tables = [choice["logprobs"] for line in lines for choice in json.loads(line)["choices"]]
    assert [len(table["top_logprobs"]) for table in tables] == [401] * 3
    assert all(
        table["text_offset"] == [0, *accumulate(map(len, table["tokens"][:-1]))] for table in tables
    )
    assert named and 399 * 20 < len(written) < 2 * 399 * 20, (
        "the choices share their prompt's table"
    )
    assert threading.current_thread() not in {thread for thread, _ in written + named}


async def test_generated_logprobs_have_a_limit_too(post, monkeypatch):
    monkeypatch.setattr(generation, "MAX_ANSWER_LOGPROBS", 100)
    ask = {"prompt": "Hi", "n": 2, "logprobs": 4, "ignore_eos": True}
    assert (await post(**ask, max_tokens=10)).status_code == 200
    assert "passed 100 logprobs" in (await post(**ask, max_tokens=11)).text


async def test_a_grammar_is_compiled_once_and_not_at_all_for_a_client_that_left(
    post, engine, monkeypatch
):
    compiled = set()
    go_on = threading.Event()
    prepare = ParserProcess.prepare

    def counted(process, template, source, *rest):
        compiled.add(template)
        if "slow" in source:
            go_on.wait(120)
        return prepare(process, template, source, *rest)

    monkeypatch.setattr(ParserProcess, "prepare", counted)
    values = [f"v{number}" for number in range(2000)]
    answer = await post(prompt="Hi", n=64, guided_json={"enum": values})
    assert {json.loads(choice["text"]) for choice in answer.json()["choices"]} <= set(values)
    assert len(compiled) == 1
    left = [
        asyncio.create_task(post(prompt="Hi", n=8, guided_choice=[f"slow {n}"])) for n in range(4)
    ]
    await eventually(lambda: engine.unfinished == 32 and len(compiled) == 2)
    for task in left:
        task.cancel()
    await engine.drain()
    go_on.set()
    assert (await post(prompt="Hi", guided_choice=["yes", "no"])).json()["choices"][0]["text"] in (
        "yes",
        "no",
    )
    assert len(compiled) == 3


def test_owners_take_turns_on_threads():
    turns, order, go_on = FairExecutor("test", threads=1, each=1), [], threading.Event()
    turns.submit("hog", go_on.wait)
    backlog = [turns.submit("hog", order.append, "hog") for _ in range(50)]
    turns.submit("quiet", order.append, "quiet")
    go_on.set()
    backlog[-1].result()
    assert order.index("quiet") <= 1


def test_a_barred_owner_leaves_the_thread_idle_until_the_bar_ends():
    turns = FairExecutor("test", threads=1, each=1)
    turns.bar("hog", 1000)
    barred = turns.submit("hog", int)
    for _ in range(3):
        turns.submit("quiet", int).result()
    assert not barred.done()
    turns.bar("hog", 0.01)
    assert barred.result(60) == 0


def test_a_tenant_keeps_some_of_the_queue_when_another_fills_it(engine, monkeypatch):
    monkeypatch.setattr(engine, "unfinished_of", {"hog": RESERVED_SEQUENCES, "quiet": 0}.get)
    service = Service(engine=engine, metrics=Metrics(), max_pending_sequences=0)
    service.check_room(Caller(tenant="quiet", rights=None), 8)
    with pytest.raises(OverloadedError):
        service.check_room(Caller(tenant="hog", rights=None), 8)


def test_an_adapter_named_like_the_rest_adds_no_second_series():
    metrics = AdapterMetrics()
    metrics.on_finish(RequestMetrics(adapter_name=OTHERS, prompt_tokens=3, arrival_time=0))
    assert [(each.labels, each.value) for each in next(metrics._traffic({}, OPERATOR)).samples] == [
        ({"adapter_name": OTHERS, "digest": ""}, 1)
    ]


def test_only_a_record_starts_a_line_of_the_log(site):
    path = f"{site.root}/x\nforged line"
    site.server.post("/v1/load_lora_adapter", lora_name="newline", lora_path=path)
    (site.root / "acme/x\nforged too").mkdir()
    site.server.post(
        "/v1/load_lora_adapter", lora_name="newline", lora_path=f"{site.root}/acme/x\nforged too"
    )
    assert "\\nforged too" in site.server.log() and "\nforged" not in site.server.log()
    error = OSError(path)
    record = logging.makeLogRecord({"msg": path, "exc_info": (OSError, error, None)})
    assert "\nforged" not in OneLine().format(record)
