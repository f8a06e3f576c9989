"""The traffic workloads, as lists of conversations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from manylora.bench.workloads import AdapterId, zipf

ADAPTERS = tuple(AdapterId(rank, number) for number in range(12) for rank in (16, 8, 32, 64))
"""The most popular first."""
COLD = "cold"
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


@dataclass(frozen=True)
class Conversation:
    adapter: int
    """Its place in ADAPTERS."""
    turns: tuple[int, ...]
    """The tokens that each request adds to the earlier prompts and answers."""
    output_tokens: int
    fields: Mapping[str, Any] = field(default_factory=dict)
    delay: float = 0.0

    @property
    def length(self) -> int:
        return sum(self.turns) + len(self.turns) * self.output_tokens


@dataclass(frozen=True)
class Workload:
    name: str
    summary: str
    conversations: Sequence[Conversation]
    default: bool = True

    def shrunk(self, factor: int) -> "Workload":
        """With so many times fewer conversations and tokens. `cold` still uses every adapter."""
        conversations = [
            replace(
                each,
                turns=tuple(max(2, tokens // factor) for tokens in each.turns),
                output_tokens=max(min(2, each.output_tokens), each.output_tokens // factor),
                delay=each.delay / factor,
            )
            for each in self.conversations[:: 1 if self.name == COLD else factor]
        ]
        return replace(self, conversations=conversations)


def _chats(
    rng: np.random.Generator, count: int, rate: float, fields: Mapping[str, Any]
) -> list[Conversation]:
    chats = []
    for delay in rng.exponential(1 / rate, count).cumsum().tolist():
        prompt_tokens = min(max(int(rng.lognormal(6, 0.8)), 16), 4000)
        [adapter] = zipf(rng, len(ADAPTERS), 1)
        output_tokens = min(max(int(rng.lognormal(4.8, 0.6)), 8), 500)
        chats.append(Conversation(adapter, (prompt_tokens,), output_tokens, fields, delay))
    return chats


def _batch(fields: Mapping[str, Any]) -> list[Conversation]:
    return [Conversation(index % 8, (200,), 96, fields) for index in range(128)]


def _define() -> tuple[Workload, ...]:
    rng = np.random.default_rng(0)  # the order of its draws is part of the definition
    rare = [Conversation(0, (9000,), 4, {"logprobs": 0}), Conversation(0, (50,), 4, _JSON)]
    warm_up = rare + _chats(rng, 64, 200, _PENALISED)
    chat, burst = _chats(rng, 250, 25, _SAMPLED), _chats(rng, 512, _AT_ONCE, _SAMPLED)
    cold = [Conversation(index, (100,), 4, _SAMPLED) for index in range(len(ADAPTERS))]
    agents = [Conversation(index, (4000, 500, 500, 500), 48, _GREEDY) for index in range(24)]
    rollouts = [
        Conversation(2 + index % 4 * 4, (300,), 256, {"n": 8, "logprobs": 0}) for index in range(32)
    ]
    streams = [Conversation(index, (200,), 300, _SAMPLED) for index in range(16)]
    documents = [Conversation(0, (30_000,), 1, _GREEDY, delay) for delay in (0.3, 0.6)]
    return (
        Workload("warm-up", "every kind of request", warm_up),
        Workload(COLD, "the first use of all 48 adapters", cold),
        Workload("chat", "250 chats, 25 a second", chat),
        Workload("burst", "512 chats at once", burst),
        Workload("agents", "24 conversations of four turns, from 4,000 tokens", agents),
        Workload("30k", "a prompt of 30,000 tokens", [Conversation(0, (30_000,), 64, _GREEDY)]),
        Workload("rollouts", "32 prompts, n = 8, with logprobs", rollouts),
        Workload("plain", "128 requests", _batch(_SAMPLED)),
        Workload("json", "as plain, under a schema", _batch(_SAMPLED | _JSON)),
        Workload(
            "penalties", "as plain, with top-k and penalties", _batch(_PENALISED), default=False
        ),
        Workload(
            "stalls",
            "16 streams while two prompts of 30,000 tokens arrive",
            streams + documents,
            default=False,
        ),
    )


WARM_UP, *WORKLOADS = _define()
