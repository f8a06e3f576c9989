"""What a benchmark sends: a workload is a list of conversations."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

MAX_RUNNING = 256

# The cases that a workload is measured in. Result files hold these names.
BASE = "no adapter"
ONE = "one adapter"
MIXED = "adapters"
BESIDE_IDLE = "adapters, others loaded"

COLD = "cold"
"""The workload that makes the first use of every adapter."""


class AdapterId(NamedTuple):
    rank: int
    number: int
    on_head: bool = False
    """Whether it has LoRA on the language model's head too."""
    dora: bool = False

    @property
    def name(self) -> str:
        suffix = "-head" if self.on_head else ""
        if self.dora:
            suffix += "-dora"
        return f"r{self.rank}-{self.number}{suffix}"


@dataclass(frozen=True)
class Dialogue:
    """A made-up conversation: requests that are each sent when the last has been answered."""

    adapter: AdapterId
    turns: tuple[int, ...]
    """The tokens that each request adds to the earlier prompts and answers."""
    output_tokens: int
    """Of each answer. It is 0 for a reranker."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """More fields of each request, such as its sampling."""
    delay: float = 0.0
    """The seconds from the start of the workload to the first request."""

    @property
    def length(self) -> int:
        return sum(self.turns) + len(self.turns) * self.output_tokens


@dataclass(frozen=True)
class RequestBatch:
    """Greedy requests that are submitted in one call, as an offline run times them."""

    lengths: tuple[int, ...]
    adapters: tuple[AdapterId, ...]
    """One for each request, or none at all."""
    output_tokens: int
    others: tuple[AdapterId, ...] = ()
    """Loaded, but used by no request."""
    text: bool = False
    image: tuple[int, int] | None = None

    @property
    def loaded(self) -> tuple[AdapterId, ...]:
        return tuple(sorted({*self.adapters, *self.others}))


@dataclass(frozen=True)
class Workload:
    name: str
    summary: str
    model: str
    conversations: tuple[Dialogue, ...]
    repeats: int = 3
    """How many passes an offline run times."""
    others: tuple[AdapterId, ...] = ()
    """Adapters that are loaded, but used by no request."""
    resident: int | None = None
    """How many of its adapters the device may hold."""
    text: bool = False
    """Prompts are pairs of texts, whose tokenizing is timed too."""
    streamed: bool = False
    """The gaps between tokens are timed, with and without `others` being loaded over and over."""
    image: tuple[int, int] | None = None
    """The width and height of a new image in each prompt, whose length includes its tokens."""

    @cached_property
    def batch(self) -> RequestBatch:
        """The workload as one call. Its conversations must be single requests of equal output."""
        [output_tokens] = {each.output_tokens for each in self.conversations}
        return RequestBatch(
            lengths=tuple(length for [length] in (each.turns for each in self.conversations)),
            adapters=tuple(each.adapter for each in self.conversations),
            output_tokens=output_tokens,
            others=self.others,
            text=self.text,
            image=self.image,
        )

    def cases(self, baseline: bool) -> dict[str, RequestBatch]:
        """Return the batch of each case that an offline run measures, by the case's name."""
        batch = self.batch
        plain = batch if self.streamed else replace(batch, others=())
        cases = {}
        if baseline:
            cases[BASE] = replace(plain, adapters=())
        if not batch.output_tokens:
            cases[ONE] = replace(plain, adapters=batch.adapters[:1] * len(batch.lengths))
        cases[MIXED] = plain
        if batch != plain:
            cases[BESIDE_IDLE] = batch
        return cases

    def limited(
        self, requests: int | None, prompt_tokens: int | None, output_tokens: int | None
    ) -> Self:
        """Return the same workload with at most so many requests and tokens."""
        conversations = tuple(
            replace(
                each,
                turns=tuple(_at_most(tokens, prompt_tokens) for tokens in each.turns),
                output_tokens=_at_most(each.output_tokens, output_tokens),
            )
            for each in self.conversations[:requests]
        )
        resident = self.resident
        if resident:
            resident = max(1, resident * len(conversations) // len(self.conversations))
        return replace(self, conversations=conversations, resident=resident)

    def shrunk(self, factor: int) -> Self:
        """Return it with so many times fewer conversations and tokens."""
        stride = 1 if self.name == COLD else factor  # which must still use every adapter
        conversations = tuple(
            replace(
                each,
                turns=tuple(max(2, tokens // factor) for tokens in each.turns),
                output_tokens=max(min(2, each.output_tokens), each.output_tokens // factor),
                delay=each.delay / factor,
            )
            for each in self.conversations[::stride]
        )
        return replace(self, conversations=conversations)


def zipf(rng: np.random.Generator, choices: int, draws: int, exponent: float = 1.0) -> list[int]:
    weights = np.arange(1.0, choices + 1) ** -exponent
    return rng.choice(choices, draws, p=weights / weights.sum()).tolist()


def _at_most(value: int, limit: int | None) -> int:
    return value if limit is None else min(value, limit)
