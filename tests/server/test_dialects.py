"""Errors reach each API's own SDK in the form that it reads, wherever they arise."""

import asyncio
import contextlib
import json

import anthropic
import httpx
import openai
import pytest
from aiohttp import web
from starlette.responses import Response

from manylora.http.guard import Guard
from manylora.http.settings import HttpSettings
from manylora.router.events import EventRelay
from tests.support.replicas import FakeReplica, router_for, running

HELLO = [{"role": "user", "content": "Hi"}]
LONG = [{"role": "user", "content": "Hi " * 400}]
MESSAGE = {"id": "m", "type": "message", "role": "assistant", "content": [], "usage": {}}
FIRST_EVENTS = {
    "/v1/messages": {"type": "message_start", "message": MESSAGE},
    "/v1/responses": {"type": "response.created", "sequence_number": 0, "response": {}},
    "/v1/chat/completions": {"choices": []},
}


def anthropic_type(body):
    assert body["type"] == "error" and body["error"]["message"]
    return body["error"]["type"]


async def test_the_guard_answers_in_the_routes_dialect():
    arrived, proceed = asyncio.Event(), asyncio.Event()

    async def app(scope, receive, send):
        arrived.set()
        await proceed.wait()
        await Response()(scope, receive, send)

    settings = HttpSettings(api_keys=("key",), max_body_bytes=200, max_pending_requests=1)
    transport = httpx.ASGITransport(Guard(app, settings))
    async with httpx.AsyncClient(transport=transport, base_url="http://server") as http:

        async def refusals(key="key", content=b"{}"):
            options = {"content": content, "headers": {"x-api-key": key}}
            ours = await http.post("/v1/messages/count_tokens", **options)
            theirs = await http.post("/v1/chat/completions", **options)
            assert theirs.json().keys() == {"error"}
            assert theirs.json()["error"]["code"] == ours.status_code
            return ours.status_code, anthropic_type(ours.json())

        assert await refusals(key="wrong") == (401, "authentication_error")
        assert await refusals(content=b" " * 201) == (413, "request_too_large")
        assert await refusals(content=b"[" * 100) == (400, "invalid_request_error")
        first = asyncio.create_task(http.post("/", headers={"x-api-key": "key"}))
        await arrived.wait()
        assert await refusals() == (429, "rate_limit_error")
        proceed.set()
        await first


def claude(server, key="secret"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=300)


def test_anthropics_sdk_reads_refusals_from_every_layer(server):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        claude(server, "wrong").messages.create(model="base", max_tokens=1, messages=HELLO)
    assert anthropic_type(refusal.value.body) == "authentication_error"
    with pytest.raises(anthropic.NotFoundError) as refusal:
        claude(server).messages.batches.list()
    assert anthropic_type(refusal.value.body) == "not_found_error"
    broken = server.http.post(
        "/v1/messages", content="{", headers={"content-type": "application/json"}
    )
    assert anthropic_type(broken.json()) == "invalid_request_error"


def test_an_overflow_has_the_words_and_the_code_that_clients_look_for(server):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.chat.completions.create(model="base", messages=LONG)
    assert refusal.value.code == "context_length_exceeded"
    assert "This model's maximum context length is 512 tokens" in refusal.value.message
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        claude(server).messages.create(model="base", max_tokens=1, messages=LONG)
    assert anthropic_type(refusal.value.body) == "invalid_request_error"
    for characters in 2**16, 2**21:  # these are refused without being tokenized whole
        error = server.post("/v1/completions", prompt="x" * characters).json()["error"]
        assert error["code"] == "context_length_exceeded"
        assert error["message"].startswith("This model's maximum context length is")


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/v1/completions", "max_tokens"),
        ("/v1/chat/completions", "max_completion_tokens"),
        ("/v1/messages", "max_tokens"),
        ("/v1/responses", "max_output_tokens"),
        ("/inference/v1/generate", "max_tokens"),
    ],
)
def test_any_max_tokens_is_cut_to_the_room_left(server, path, field):
    text, sampling = "x" * 480, {field: 128_000, "ignore_eos": True}
    body = {
        "/v1/completions": sampling | {"prompt": text},
        "/v1/responses": sampling | {"input": text},
        "/inference/v1/generate": {"token_ids": [5] * 500, "sampling_params": sampling},
    }.get(path, sampling | {"messages": [{"role": "user", "content": text}]})
    usage = server.post(path, **body).json()["usage"]
    if path == "/v1/messages":
        assert sum(count for count in usage.values() if isinstance(count, int)) == 512
    else:
        assert usage["total_tokens"] == 512


class BreakingReplica(FakeReplica):
    """Each of its streams breaks off in the midst of its second event."""

    @web.middleware
    async def _gate(self, request, handler):
        if request.path not in FIRST_EVENTS:
            return await handler(request)
        event = FIRST_EVENTS[request.path]
        name = f"event: {event['type']}\n" if "type" in event else ""
        text = f"{name}data: {json.dumps(event)}\n\n"
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write((text + text[:-5]).encode())
        await self.proceed.wait()
        request.transport.close()
        return response


@contextlib.asynccontextmanager
async def routed():
    async with running(BreakingReplica("a")) as [replica], router_for([replica]) as router:
        options = {"api_key": "none", "max_retries": 0}
        async with (
            anthropic.AsyncAnthropic(base_url=router.url, **options) as claude,
            openai.AsyncOpenAI(base_url=f"{router.url}/v1", **options) as gpt,
        ):
            yield replica, claude, gpt


async def test_a_stream_that_breaks_off_behind_the_router_ends_in_an_error_event():
    async with routed() as (replica, claude, gpt):
        for create, fields, error in (
            (
                claude.messages.create,
                {"messages": HELLO, "max_tokens": 9},
                anthropic.APIStatusError,
            ),
            (gpt.responses.create, {"input": "Hi"}, openai.APIError),
            (gpt.chat.completions.create, {"messages": HELLO}, openai.APIError),
        ):
            replica.proceed.clear()
            stream = await create(model="a", stream=True, **fields)
            await anext(stream)
            replica.proceed.set()
            with pytest.raises(error, match=r"Replica .* failed"):
                await anext(stream)


async def test_the_routers_own_refusals_are_in_the_routes_dialect():
    async with routed() as (replica, claude, _):
        await replica.stop()
        with pytest.raises(anthropic.InternalServerError) as refusal:
            await claude.messages.create(model="a", max_tokens=1, messages=HELLO)
        assert anthropic_type(refusal.value.body) in ("api_error", "overloaded_error")


def test_an_error_event_of_responses_takes_the_next_number():
    relay = EventRelay("/v1/responses")
    assert relay.whole_events(b'data: {"sequence_number":7}\n') == b""
    assert relay.whole_events(b'\ndata: {"sequence_number":8') == b'data: {"sequence_number":7}\n\n'
    name, data = relay.error_event(502, "Gone.").decode().split("\n", 1)
    event = json.loads(data.removeprefix("data: "))
    assert (name, event["sequence_number"], event["message"]) == ("event: error", 8, "Gone.")
