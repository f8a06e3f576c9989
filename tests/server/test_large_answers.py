"""A large answer is written in parts, between which the event loop runs."""

import asyncio

import msgspec
import pytest

from manylora.concurrency import lockstep
from manylora.concurrency.lockstep import Lockstep
from manylora.server.routes.large import encode_in_parts

LOGPROBS = [{"a\n": -0.5, "é": None}] * 1000


@pytest.mark.parametrize(
    "value",
    [
        {},
        {"choices": [], "usage": {"total": 3}},
        {"choices": [{"logprobs": {"top": LOGPROBS}}], 'odd "key"': [{7: LOGPROBS[:65]}]},
        {"data": [msgspec.Raw(b"[1,2]")] * 9},
    ],
)
async def test_the_parts_make_the_same_json(value):
    assert encode_in_parts(value, Lockstep()) == msgspec.json.encode(value)


async def test_the_loop_runs_between_the_parts(monkeypatch):
    monkeypatch.setattr(lockstep, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(lockstep, "_LONGEST_WAIT_SECONDS", 60)
    work = asyncio.create_task(asyncio.to_thread(encode_in_parts, [LOGPROBS * 4], Lockstep()))
    loop = asyncio.get_running_loop()
    turns = []
    call_soon = loop.call_soon_threadsafe
    monkeypatch.setattr(loop, "call_soon_threadsafe", lambda *a: turns.append(1) or call_soon(*a))
    assert await work == msgspec.json.encode([LOGPROBS * 4])
    assert len(turns) > 4000 / 64
