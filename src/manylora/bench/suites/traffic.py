"""The workloads of `manylora bench traffic`: uneven lengths, sampling, streaming and grammars."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from manylora.bench.workloads import COLD, AdapterId, Dialogue, Workload, zipf

MODEL = "qwen3-4b"
ADAPTERS = tuple(AdapterId(rank, number) for number in range(12) for rank in (16, 8, 32, 64))
"""The most popular first."""
ONLY_WHEN_NAMED = ("penalties", "stalls")

_KEYS = list("abcdefghijklmnop")
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": "string"} for key in _KEYS},
    "required": _KEYS,
    "additionalProperties": False,
}
_GREEDY = {"temperature": 0}
_SAMPLED = {"temperature": 0.7, "top_p": 0.9}
_PENALISED = _SAMPLED | {"top_k": 20, "repetition_penalty": 1.05, "presence_penalty": 0.5}
_JSON = {"structured_outputs": {"json": _SCHEMA}, "ignore_eos": False}
_AT_ONCE = 1e6


def _workload(name: str, summary: str, conversations: Sequence[Dialogue]) -> Workload:
    return Workload(name, summary, MODEL, tuple(conversations))


def _chats(
    rng: np.random.Generator, count: int, rate: float, fields: Mapping[str, Any]
) -> list[Dialogue]:
    chats = []
    for delay in rng.exponential(1 / rate, count).cumsum().tolist():
        prompt_tokens = min(max(int(rng.lognormal(6, 0.8)), 16), 4000)
        [index] = zipf(rng, len(ADAPTERS), 1)
        output_tokens = min(max(int(rng.lognormal(4.8, 0.6)), 8), 500)
        chats.append(Dialogue(ADAPTERS[index], (prompt_tokens,), output_tokens, fields, delay))
    return chats


def _equal_requests(fields: Mapping[str, Any]) -> list[Dialogue]:
    return [Dialogue(adapter, (200,), 96, fields) for adapter in ADAPTERS[:8] * 16]


def _define() -> tuple[Workload, ...]:
    rng = np.random.default_rng(0)  # the order of its draws is part of the definition
    popular = ADAPTERS[0]
    warm_up = [
        Dialogue(popular, (9000,), 4, {"logprobs": 0}),
        Dialogue(popular, (50,), 4, _JSON),
        *_chats(rng, 64, 200, _PENALISED),
    ]
    chat = _chats(rng, 250, 25, _SAMPLED)
    burst = _chats(rng, 512, _AT_ONCE, _SAMPLED)
    cold = [Dialogue(adapter, (100,), 4, _SAMPLED) for adapter in ADAPTERS]
    agents = [Dialogue(each, (4000, 500, 500, 500), 48, _GREEDY) for each in ADAPTERS[:24]]
    policies = [AdapterId(32, number) for number in range(4)]
    rollouts = [Dialogue(each, (300,), 256, {"n": 8, "logprobs": 0}) for each in policies * 8]
    streams = [Dialogue(adapter, (200,), 300, _SAMPLED) for adapter in ADAPTERS[:16]]
    documents = [Dialogue(popular, (30_000,), 1, _GREEDY, delay) for delay in (0.3, 0.6)]
    long_prompt = [Dialogue(popular, (30_000,), 64, _GREEDY)]
    return (
        _workload("warm-up", "every kind of request", warm_up),
        _workload(COLD, "the first use of all 48 adapters", cold),
        _workload("chat", "250 chats, 25 a second", chat),
        _workload("burst", "512 chats at once", burst),
        _workload("agents", "24 conversations of four turns, from 4,000 tokens", agents),
        _workload("30k", "a prompt of 30,000 tokens", long_prompt),
        _workload("rollouts", "32 prompts, n = 8, with logprobs", rollouts),
        _workload("plain", "128 requests", _equal_requests(_SAMPLED)),
        _workload("json", "as plain, under a schema", _equal_requests(_SAMPLED | _JSON)),
        _workload("penalties", "as plain, with top-k and penalties", _equal_requests(_PENALISED)),
        _workload(
            "stalls", "16 streams while two prompts of 30,000 tokens arrive", streams + documents
        ),
    )


WARM_UP, *WORKLOADS = _define()
