"""One rank's model and memory. `forward` and `finish` only launch work; the function that `finish` returns waits."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from manylora import models
from manylora.config import PAGE_TOKENS, EngineConfig
from manylora.errors import ConfigError, RequestError
from manylora.kernels.interface import Group, Spans
from manylora.layers import Attention
from manylora.layers.checkpoint import Checkpoint, FileCheckpoint, RandomCheckpoint
from manylora.layers.layer import Placement
from manylora.layers.parallel import Ranks
from manylora.models.families import is_built_in
from manylora.protocol import Adapter, AdapterRef, Logprobs, ModelInfo, Request, Sampling, Tier
from manylora.runner import memory
from manylora.runner.arena import Arena
from manylora.runner.backbone import Backbone, PlainBackbone, Rows
from manylora.runner.device import choose_device, choose_dtype, uses_triton
from manylora.runner.logprobs import describe
from manylora.runner.pooling import Pooler
from manylora.runner.reader import Reader
from manylora.runner.reader_process import ReaderProcess
from manylora.runner.sampler import sample
from manylora.runner.transfer import download, upload
from manylora.scheduler.plan import Plan, Result, Scoring, Transfer
from manylora.scheduler.scheduler import Limits
from manylora.scheduler.sequence import Sequence

logger = logging.getLogger(__name__)

_SCORED_LOGITS = 2**24
"""Prompt logprobs are computed this many logits at a time, however long the prompt."""
_MAX_PAGES = 2**20


@dataclass(frozen=True)
class Forward:
    """A launched model pass, before its tokens are chosen."""

    rows: Tensor | None = None
    logits: Tensor | None = None
    prompt_logprobs: tuple[list[Callable[[], list[Logprobs]]], ...] = ()
    pooled: Callable[[], list[np.ndarray]] = list


class Runner:
    @torch.inference_mode()
    def __init__(self, config: EngineConfig, ranks: Ranks, on_host_evict: Callable[[str], None]) -> None:
        self._ranks = ranks
        self.device = choose_device(config, ranks)
        with contextlib.ExitStack() as self._opened:
            self._reader_process = ReaderProcess() if config.online and self.device.type == "cuda" else None
            if self._reader_process:
                self._opened.callback(self._reader_process.close)
            self._start(config, on_host_evict)
            self._opened = self._opened.pop_all()

    def _start(self, config: EngineConfig, on_host_evict: Callable[[str], None]) -> None:
        ranks, device, times = self._ranks, self.device, [time.monotonic()]
        blueprint = models.build(config)
        self._model = model = blueprint.model
        dtype = choose_dtype(config, device, model.config)
        checkpoint: Checkpoint = (
            RandomCheckpoint(config.seed, device, dtype)
            if config.load_format == "dummy"
            else FileCheckpoint(Path(config.model), model.rename)
        )
        sites, base = blueprint.survey(checkpoint)
        placement = Placement(device, dtype, ranks, blueprint.max_model_len)
        times.append(time.monotonic())
        sites.load(placement)
        times.append(time.monotonic())
        generates = model.task == "generate"
        self._pooler = None if generates else Pooler(model, config, placement)
        # A derived class may read any token.
        model.narrows &= bool(self._pooler and self._pooler.reads_firsts) and is_built_in(type(model))
        self._attentions = [layer for layer in model.modules() if isinstance(layer, Attention)]
        width = math.ceil(blueprint.max_model_len / PAGE_TOKENS)
        self._rows = Rows(
            torch.zeros(config.max_num_seqs, width, dtype=torch.int32, device=device) if generates else None,
            torch.zeros(config.max_num_seqs, dtype=torch.int32, device=device),
        )
        default_tokens = (16384 if generates else 32768) if device.type == "cuda" else 1024
        self.limits = Limits(
            rows=config.max_num_seqs,
            step_tokens=max(
                config.max_num_batched_tokens or default_tokens, 1 if generates else placement.max_positions
            ),
            pages=0,
            adapter_bytes=0,
            prefix_caching=config.enable_prefix_caching,
        )

        working = self._working_bytes(len(sites.sites), placement, config.enforce_eager)
        budgets = memory.divide(config, device, working, generates)
        times.append(time.monotonic())
        budgets = memory.Budgets(*(ranks.least(budget, device) for budget in budgets))
        pages = self._allocate_cache(budgets.kv_cache, dtype) if generates else 0
        self.limits = replace(self.limits, pages=pages, adapter_bytes=budgets.adapters)
        reader = Reader(base, sites, dtype, config.max_adapter_bytes, self._pooler.prepare if self._pooler else None)
        max_model_len = _fitting_length(config, blueprint.max_model_len, pages)
        if process := self._reader_process:
            process.adopt(reader)
        self._arena = Arena((process or reader).read, budgets, len(sites.sites), dtype, device, on_host_evict)
        self._opened.callback(self._arena.close)
        self._backbone = self._start_backbone(config, placement)
        if process:
            process.wait_ready()
        seconds = [later - earlier for earlier, later in itertools.pairwise([*times, time.monotonic()])]
        logger.info("Seconds to start: config %.1f, weights %.1f, kernels %.1f, caches and graphs %.1f", *seconds)
        self.info = ModelInfo(
            architecture=blueprint.architecture,
            task=model.task,
            device=device.type,
            dtype=str(dtype).removeprefix("torch."),
            max_model_len=max_model_len,
            vocab_size=next(site.inputs for site in base.sites.values() if site.resizes == "vocabulary"),
            eos_token_ids=blueprint.eos_token_ids,
            labels=blueprint.labels,
            kv_pages=pages,
            adapter_memory=budgets.adapters,
            host_adapter_memory=budgets.host_adapters,
        )

    def _working_bytes(self, sites: int, placement: Placement, eager: bool) -> int:
        """What the largest step needs on a GPU, measured on a cache of one page."""
        if self.device.type != "cuda":
            return 0
        from manylora.runner.graphs import measure_step

        logits = 0
        if not self._pooler:
            self._allocate_cache(0, placement.dtype)
            logits = 4 * 4 * max(self.limits.rows * self._model.lm_head.outputs, _SCORED_LOGITS)
        return logits + measure_step(self._model, self._rows, self.limits, sites, placement, eager)

    def _allocate_cache(self, nbytes: int, dtype: torch.dtype) -> int:
        shapes = [(layer.weights.kv_heads, layer.weights.head_size) for layer in self._attentions]
        token_bytes = [2 * math.prod(shape) * dtype.itemsize for shape in shapes]
        pages = min(max(1, nbytes // (sum(token_bytes) * PAGE_TOKENS)), _MAX_PAGES)
        for layer, shape, size in zip(self._attentions, shapes, token_bytes, strict=True):
            buffer = memory.Buffer(pages * PAGE_TOKENS * size, dtype, self.device)
            layer.use_cache(buffer.tensor.view(2, pages * PAGE_TOKENS, *shape))
        return pages

    def _start_backbone(self, config: EngineConfig, placement: Placement) -> Backbone:
        if not uses_triton(self.device):
            return PlainBackbone(self._model, self._rows)
        from manylora.runner.graphs import TritonBackbone

        backbone = TritonBackbone(self._model, self._rows, self._arena.tensor)
        if self.device.type == "cuda":
            backbone.warm_up(self.limits, placement.max_positions)
            if not config.enforce_eager:
                backbone.capture(self.limits)
        return backbone

    def close(self) -> None:
        self._opened.close()

    def check(self, request: Request) -> None:
        """Raise RequestError if this model cannot serve the request."""
        params, length = request.params, len(request.token_ids)
        if isinstance(params, Sampling) == bool(self._pooler):
            raise RequestError(f"This model is served for the task {self.info.task!r}; see --runner and --convert.")
        longest = length + (params.max_tokens - request.generated if isinstance(params, Sampling) else 0)
        if not length or longest > self.info.max_model_len:
            raise RequestError(
                f"A request has from 1 to {self.info.max_model_len} tokens; this one may reach {longest}."
            )
        if self._pooler:
            self._pooler.check(request)

    def read(self, ref: AdapterRef) -> Future[Adapter]:
        return self._arena.read(ref)

    def tier(self, digest: str) -> Tier:
        return self._arena.tier(digest)

    @torch.inference_mode()
    def apply(self, transfer: Transfer) -> Future | None:
        return self._arena.apply(transfer)

    @torch.inference_mode()
    def forward(self, plan: Plan) -> Forward:
        groups, first = [], 0
        for digest, stop in plan.groups:
            groups.append(Group(self._arena.resident(digest) if digest else None, first, stop))
            first = stop
        spans = Spans(plan.rows, plan.starts, plan.counts, groups)
        if self._pooler:
            seconds = [
                count if (at := p.second_segment) is None else at
                for p, count in zip(plan.pooling, plan.counts, strict=True)
            ]
            hidden = self._backbone.run(spans, plan.token_ids, spans.positions >= np.repeat(seconds, plan.counts))
            return Forward(pooled=self._pooler.pool(hidden, spans, plan.pooling, self._backbone.mix(groups)))
        if plan.new_pages and self._rows.page_table is not None:
            rows, indices, pages = upload(np.array(plan.new_pages, np.int32).T, self.device)
            self._rows.page_table[rows, indices] = pages
        hidden = self._backbone.run(spans, plan.token_ids, None)
        prompt_logprobs = tuple(self._score(hidden, scoring) for scoring in plan.scorings)
        if not len(plan.ending):
            return Forward(prompt_logprobs=prompt_logprobs)
        rows, last = upload(np.stack([plan.rows[plan.ending], spans.bounds[plan.ending + 1] - 1]), self.device)
        if len(plan.ending) < len(plan.rows):
            kept = np.searchsorted(plan.ending, [0, *(group.stop for group in groups)]).tolist()
            groups = [Group(g.adapter, a, b) for g, a, b in zip(groups, kept, kept[1:], strict=False) if a < b]
        logits = self._model.lm_head.mixed(hidden if len(hidden) == len(last) else hidden[last], groups)
        return Forward(rows, logits.contiguous(), prompt_logprobs)

    def _score(self, hidden: Tensor, scoring: Scoring) -> list[Callable[[], list[Logprobs]]]:
        head, adapter = self._model.lm_head, self._arena.resident(scoring.digest) if scoring.digest else None
        size = max(1, _SCORED_LOGITS // max(head.outputs, head.size(adapter)))
        states = hidden[scoring.first : scoring.first + len(scoring.targets)].split(size)
        targets = upload(scoring.targets, self.device).split(size)
        return [
            describe(head(rows, adapter).log_softmax(1), tokens, [scoring.top] * len(rows))
            for rows, tokens in zip(states, targets, strict=True)
        ]

    @torch.inference_mode()
    def finish(self, forward: Forward, sequences: list[Sequence]) -> Callable[[], Result]:
        """Choose the tokens. Only the first rank has the sequences; the others pass none, and get its tokens."""
        tokens: Callable[[], np.ndarray] = lambda: np.empty(0)  # noqa: E731
        logprobs: Callable[[], dict[int, list[Logprobs]]] = dict
        if forward.logits is not None and forward.rows is not None:
            if sequences:
                chosen, logprobs = sample(forward.logits, sequences, self._backbone.pick)
            else:
                chosen = torch.empty_like(forward.rows, dtype=torch.int32)
            tokens = download(self._ranks.share(chosen))
            self._rows.last_sampled[forward.rows] = chosen.clamp(min=0)
        prompt_logprobs, pooled = forward.prompt_logprobs, forward.pooled
        return lambda: Result(
            tokens=tokens()[:, None].tolist(),
            logprobs=logprobs(),
            prompt_logprobs=[[entry for wait in chunks for entry in wait()] for chunks in prompt_logprobs],
            pooled=pooled(),
        )


def _fitting_length(config: EngineConfig, wanted: int, pages: int) -> int:
    room = pages * PAGE_TOKENS
    if not pages or wanted <= room:
        return wanted
    advice = "Raise --kv-cache-memory-bytes or --gpu-memory-utilization"
    if config.max_model_len:
        raise ConfigError(
            f"The KV cache holds {room:,} tokens, under --max-model-len {wanted:,}. {advice}, or lower it."
        )
    logger.warning("The KV cache holds %d tokens, so requests are limited to that, not %d. %s.", room, wanted, advice)
    return room
