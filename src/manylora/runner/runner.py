"""One rank's model and memory.

`forward` and `finish` only launch work; the function that `finish` returns waits.
"""

import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError, RequestError
from manylora.kernels.interface import Group, Spans
from manylora.kernels.table import BLOCK, table_blocks
from manylora.models import FastPath
from manylora.models.loading.sitemap import SiteMap
from manylora.models.loading.spec import ModelSpec, read_model_spec
from manylora.protocol import Adapter, AdapterRef, Logprobs, ModelInfo, Request, Sampling
from manylora.runner import memory
from manylora.runner.adapters.arena import Arena
from manylora.runner.adapters.reader import Reader
from manylora.runner.adapters.reader_process import ReaderProcess
from manylora.runner.backends.interface import Rows
from manylora.runner.copies import download, upload
from manylora.runner.device import choose_backend, choose_device, choose_dtype
from manylora.runner.state import StateMemory, longest_sequence
from manylora.runner.tasks.logprobs import describe
from manylora.runner.tasks.pooling import Pooler
from manylora.runner.tasks.sampler import sample
from manylora.scheduler.plan import Limits, Plan, Result, Scoring, Transfer
from manylora.scheduler.sequence import Sequence
from manylora.weights.checkpoint import FileCheckpoint, RandomCheckpoint
from manylora.weights.context import LoadContext
from manylora.weights.sharding import Ranks
from manylora.weights.sites import Base

logger = logging.getLogger(__name__)

_SCORED_LOGITS = 2**24
"""Prompt logprobs are computed this many logits at a time, however long the prompt."""


@dataclass(frozen=True)
class Forward:
    """A launched model pass, before its tokens are chosen."""

    rows: Tensor | None = None
    logits: Tensor | None = None
    prompt_logprobs: tuple[list[Callable[[], list[Logprobs]]], ...] = ()
    pooled: Callable[[], list[np.ndarray]] = list
    positions: np.ndarray | None = None
    """Of the tokens to choose."""


class Runner:
    limits: Limits

    @torch.inference_mode()
    def __init__(
        self, config: EngineConfig, ranks: Ranks, on_host_evict: Callable[[str], None]
    ) -> None:
        self._config, self._ranks = config, ranks
        self.device = choose_device(config, ranks)
        self.backend = choose_backend(config, self.device)
        with contextlib.ExitStack() as self._opened:
            process = None
            # First, so that it starts while the model loads.
            if config.online and self.backend.asynchronous:
                process = self._opened.enter_context(
                    contextlib.closing(ReaderProcess(config.hang_timeout, ranks.size))
                )
            times = [time.monotonic()]
            model_spec, sites, base = self._survey()
            times.append(time.monotonic())
            sites.load(self._context)
            self._model.check(self._context)
            self._pooler = self._start_pooler()
            times.append(time.monotonic())
            budgets = self._divide_memory(len(sites.sites))
            times.append(time.monotonic())
            self.info = self._describe(model_spec, base, budgets)
            self.arena = Arena(
                self._start_reader(base, sites, process),
                budgets,
                len(sites.sites),
                self._context,
                on_host_evict,
            )
            self._opened.callback(self.arena.close)
            self.backend.start(self._model, self._rows, self.limits, self.arena.tensor)
            if config.online and not config.max_num_batched_tokens:
                self.limits = replace(self.limits, pace=self.backend.pace())
            if process:
                process.wait_ready()
            seconds = np.diff([*times, time.monotonic()])
            logger.info(
                "Seconds to start: config %.1f, weights %.1f, kernels %.1f, caches and graphs %.1f",
                *seconds,
            )
            self._opened = self._opened.pop_all()

    def _survey(self) -> tuple[ModelSpec, SiteMap, Base]:
        config, model_spec = self._config, read_model_spec(self._config)
        self._model = model_spec.model
        dtype = choose_dtype(config, self.device, self._model.config)
        cache_dtype = torch.uint8 if config.kv_cache_dtype == "fp8" else None
        self._context = LoadContext(
            self.device,
            dtype,
            self._ranks,
            model_spec.max_model_len,
            self.backend.matmul,
            cache_dtype,
        )
        if config.load_format == "dummy":
            return model_spec, *model_spec.survey(RandomCheckpoint(config.seed, self.device, dtype))
        return model_spec, *model_spec.survey(
            FileCheckpoint(Path(config.model), self._model.rename)
        )

    def _start_pooler(self) -> Pooler | None:
        if self._model.task == "generate":
            return None
        pooler = Pooler(self._model, self._config, self._context)
        self._model.narrows = pooler.reads_firsts and self._model.allows(FastPath.FIRST_TOKENS)
        return pooler

    def _divide_memory(self, sites: int) -> memory.Budgets:
        """Measure the largest step on a cache of one page, and share out what it leaves."""
        config, context, generates = self._config, self._context, not self._pooler
        rows, length = config.max_num_seqs, context.max_positions
        zeros = partial(torch.zeros, dtype=torch.int32, device=self.device)
        self._rows = Rows(zeros(rows))
        spare = self._ranks.least(memory.spare(config, self.device), self.device)
        tokens = config.max_num_batched_tokens or self.backend.step_tokens(
            self._model, context.dtype, spare
        )
        limits = Limits(
            rows=rows,
            step_tokens=tokens if generates else max(tokens, length),
            length=length,
            generates=generates,
        )
        working = 0
        if generates:
            self._state = StateMemory(self._model, rows, length, self.device)
            self._state.allocate(self._state.divide(0))
            # Four float32 copies of logits.
            working = 4 * 4 * max(rows * self._model.lm_head.outputs, _SCORED_LOGITS)
        empty_arena = zeros(table_blocks(sites, context.dtype) * BLOCK, dtype=context.dtype)
        working += self.backend.working_bytes(self._model, self._rows, limits, empty_arena)
        budgets = memory.divide(config, self.device, working, generates)
        budgets = memory.Budgets(*(self._ranks.least(budget, self.device) for budget in budgets))
        if generates:
            limits = replace(
                limits, pools=self._state.divide(budgets.kv_cache, bool(config.max_model_len))
            )
            self._state.allocate(limits.pools)
        self.limits = replace(
            limits,
            adapter_bytes=budgets.adapters,
            max_speculative_batch=self.backend.max_speculative_batch,
            prefix_caching=config.enable_prefix_caching,
        )
        return budgets

    def _start_reader(
        self, base: Base, sites: SiteMap, process: ReaderProcess | None
    ) -> Reader | ReaderProcess:
        prepare = self._pooler.prepare if self._pooler else None
        reader = Reader(base, sites, self._context.dtype, self._config.max_adapter_bytes, prepare)
        if process:
            process.adopt(reader)
        return process or reader

    def _describe(self, model_spec: ModelSpec, base: Base, budgets: memory.Budgets) -> ModelInfo:
        return ModelInfo(
            architecture=model_spec.architecture,
            task=self._model.task,
            device=self.device.type,
            dtype=str(self._context.dtype).removeprefix("torch."),
            max_model_len=_fitting_length(
                self._config, model_spec.max_model_len, longest_sequence(self.limits.pools)
            ),
            vocab_size=next(
                site.inputs for site in base.sites.values() if site.resizes == "vocabulary"
            ),
            eos_token_ids=model_spec.eos_token_ids,
            labels=model_spec.labels,
            kv_pages=self.limits.pools[0].pages if self.limits.pools else 0,
            adapter_memory=budgets.adapters,
            host_adapter_memory=budgets.host_adapters,
            step_tokens=self.limits.step_tokens,
            step_inputs=self.limits.rows,
        )

    def close(self) -> None:
        self._opened.close()

    def check(self, request: Request) -> None:
        """Raise RequestError if this model cannot serve the request."""
        params, length = request.params, len(request.token_ids)
        if isinstance(params, Sampling) == bool(self._pooler):
            raise RequestError(
                f"This model is served for the task {self.info.task!r}; see --runner and --convert."
            )
        longest = length + (
            params.max_tokens - request.generated if isinstance(params, Sampling) else 0
        )
        if not length or longest > self.info.max_model_len:
            raise RequestError(
                f"A request has from 1 to {self.info.max_model_len} tokens; this one may reach "
                f"{longest}."
            )
        if self._pooler:
            self._pooler.check(request)

    def read(self, ref: AdapterRef) -> Future[Adapter]:
        return self.arena.read(ref)

    @torch.inference_mode()
    def apply(self, transfer: Transfer) -> Future | None:
        return self.arena.apply(transfer)

    @torch.inference_mode()
    def forward(self, plan: Plan) -> Forward:
        groups, first = [], 0
        for digest, stop in plan.groups:
            groups.append(Group(self.arena.resident(digest) if digest else None, first, stop))
            first = stop
        spans = Spans(plan.rows, plan.starts, plan.counts, groups)
        if self._pooler:
            hidden = self.backend.run(spans, plan.token_ids, _token_types(plan))
            return Forward(
                pooled=self._pooler.pool(
                    hidden, spans, plan.token_ids, plan.pooling, self.backend.heads(groups)
                )
            )
        self._state.apply(plan.cache)
        hidden = self.backend.run(spans, plan.token_ids, None, lasts=not plan.scorings)
        prompt_logprobs = tuple(self._score(hidden, scoring) for scoring in plan.scorings)
        if not len(plan.ending):
            return Forward(prompt_logprobs=prompt_logprobs)
        places = plan.ending if len(hidden) == len(plan.rows) else spans.bounds[plan.ending + 1] - 1
        rows, last = upload(np.stack([plan.rows[plan.ending], places]), self.device)
        if len(plan.ending) < len(plan.rows):
            kept = np.searchsorted(plan.ending, [0, *(group.stop for group in groups)]).tolist()
            groups = [
                Group(g.adapter, a, b)
                for g, a, b in zip(groups, kept, kept[1:], strict=False)
                if a < b
            ]
        logits = self._model.lm_head.mixed(
            hidden if len(hidden) == len(last) else hidden[last], groups
        )
        return Forward(
            rows,
            logits.contiguous(),
            prompt_logprobs,
            positions=(plan.starts + plan.counts)[plan.ending],
        )

    def _score(self, hidden: Tensor, scoring: Scoring) -> list[Callable[[], list[Logprobs]]]:
        head, adapter = (
            self._model.lm_head,
            self.arena.resident(scoring.digest) if scoring.digest else None,
        )
        size = max(1, _SCORED_LOGITS // max(head.outputs, head.size(adapter)))
        states = hidden[scoring.first : scoring.first + len(scoring.targets)].split(size)
        targets = upload(scoring.targets, self.device).split(size)
        return [
            describe(
                head(rows, adapter).contiguous(), tokens, [scoring.top] * len(rows), self.backend
            )
            for rows, tokens in zip(states, targets, strict=True)
        ]

    @torch.inference_mode()
    def finish(self, forward: Forward, sequences: list[Sequence]) -> Callable[[], Result]:
        """Choose the tokens. Only the first rank has the sequences; the others pass none, and get
        its tokens.
        """
        tokens: Callable[[], np.ndarray] = lambda: np.empty(0)  # noqa: E731
        logprobs: Callable[[], dict[int, list[Logprobs]]] = dict
        if (
            forward.logits is not None
            and forward.rows is not None
            and forward.positions is not None
        ):
            if sequences:
                chosen, logprobs = sample(
                    forward.logits, sequences, forward.positions, self.backend
                )
            else:
                chosen = torch.empty_like(forward.rows, dtype=torch.int32)
            tokens = download(self._ranks.broadcast(chosen))
            self._rows.last_sampled[forward.rows] = chosen.clamp(min=0)
        prompt_logprobs, pooled = forward.prompt_logprobs, forward.pooled
        return lambda: Result(
            tokens=tokens()[:, None].tolist(),
            logprobs=logprobs(),
            prompt_logprobs=[
                [entry for wait in chunks for entry in wait()] for chunks in prompt_logprobs
            ],
            pooled=pooled(),
        )


def _token_types(plan: Plan) -> np.ndarray | None:
    seconds = [params.second_segment for params in plan.pooling]
    if all(at is None for at in seconds):
        return None
    firsts = np.minimum(
        [count if at is None else at for at, count in zip(seconds, plan.counts, strict=True)],
        plan.counts,
    )
    return np.repeat(
        np.tile([False, True], len(firsts)), np.column_stack([firsts, plan.counts - firsts]).ravel()
    )


def _fitting_length(config: EngineConfig, wanted: int, room: float) -> int:
    if wanted <= room:
        return wanted
    advice = "Raise --kv-cache-memory-bytes or --gpu-memory-utilization"
    if config.max_model_len:
        raise ConfigError(
            f"The KV cache holds {room:,} tokens, under --max-model-len {wanted:,}. {advice}, or "
            "lower it."
        )
    logger.warning(
        "The KV cache holds %d tokens, so requests are limited to that, not %d. %s.",
        room,
        wanted,
        advice,
    )
    return int(room)
