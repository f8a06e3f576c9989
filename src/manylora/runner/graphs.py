"""Running the model with the Triton kernels, from CUDA graphs wherever a step is small enough to gain by them."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.cuda import TritonKernels, dense, heads, matmul
from manylora.kernels.cuda.launch import Compiler, Launch, launch
from manylora.kernels.cuda.sampling import sample
from manylora.kernels.cuda.work import FUSED_TOKENS, NARROW_TOKENS, PARTS, Adapters, Capacity, Work, needed_adapters
from manylora.kernels.cuda.workspace import SCRATCH, Workspace
from manylora.kernels.interface import Group, Mix, Spans
from manylora.kernels.table import BLOCK, table_blocks
from manylora.layers import Attention, Batch, Linear
from manylora.layers.layer import Placement
from manylora.models.families import is_built_in
from manylora.models.model import Model
from manylora.runner.backbone import Rows
from manylora.runner.transfer import upload
from manylora.scheduler.scheduler import Limits

_DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
_MIXED_SIZES = (16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 1024)
_LARGE_SIZES = tuple(quarters << power for power in range(8, 13) for quarters in (5, 6, 7, 8))
_LAUNCH_BOUND = 2**38
"""Multiplications in a layer, up to which a GPU can finish it sooner than the host launches its kernels."""
_SPARE_UNITS = 1024
_ROOMY_RANK = 128
_GRAPH_BYTES = 2**30


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    room: Capacity
    buffer: Tensor
    hidden: Tensor
    """Shared by all graphs."""


class TritonBackbone:
    def __init__(self, model: Model, rows: Rows, arena: Tensor) -> None:
        self._model, self._rows, self._device = model, rows, arena.device
        self._attentions = [layer.weights for layer in model.modules() if isinstance(layer, Attention)]
        self._space = Workspace(arena, rows.page_table, self._attentions, len(rows.last_sampled))
        self._graphs: dict[tuple[Adapters, bool], list[_Graph]] = {}
        self.replays = 0
        linears = [layer.weights for layer in model.modules() if isinstance(layer, Linear)]
        # A fused product reads its input only when its output is used, and other models may write to it meanwhile.
        fuses = is_built_in(type(model)) and matmul.suits(linears, arena)
        self._space.geometry = self._space.geometry._replace(fuses=fuses, firsts=len(rows.last_sampled) * model.narrows)
        weights = sum(linear.weight.numel() for linear in linears)
        large = [size for size in _LARGE_SIZES if size * weights <= _LAUNCH_BOUND * len(self._attentions)]
        self.mixed_sizes = (*_MIXED_SIZES, *large)

    def warm_up(self, limits: Limits, max_positions: int) -> None:
        """Compile every kernel that a step can need, by running steps that have no work."""
        rooms = [room for kind in Adapters for room in self._rooms(kind, (NARROW_TOKENS, NARROW_TOKENS + 1), True)]
        rooms += [room for kind in Adapters for room in self._rooms(kind, (1,), False) if self._space.geometry.paged]
        rooms += self._rooms(Adapters.FUSED, (FUSED_TOKENS,), True)
        logits, knobs = torch.zeros(1, 16, device=self._device), torch.zeros(1, 5, device=self._device)
        compiler = Compiler(self._device)
        sample(logits, knobs, compiler)
        for room in rooms:
            row = self.idle_step(room, compiler)[:1].float()
        self._classify(row, compiler)
        longest = dense.prepare(self._attentions, min(limits.step_tokens, max_positions), self._space.arena)
        self._space.geometry = self._space.geometry._replace(longest_dense=longest)
        compiler.wait()
        sample(logits, knobs)
        for room in rooms:
            self.idle_step(room)
        self._classify(row, launch)

    def _classify(self, row: Tensor, launch: Launch) -> None:
        if mix := self.mix([Group(None, 0, 1)], launch):
            self._model.classify(row, mix)

    def capture(self, limits: Limits) -> None:
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            row = self.idle_step(self.capacity(Adapters.NONE, 1, mixed=True))  # cuBLAS sets itself up once a stream
            sizes = {True: _up_to(self.mixed_sizes, limits.step_tokens), False: _up_to(_DECODE_SIZES, limits.rows)}
            hidden = row.new_empty(max(sizes[True] + sizes[False]), row.shape[1])
            for mixed, adapters in itertools.product((True, False) if limits.pages else (True,), Adapters):
                rooms = self._rooms(adapters, sizes[mixed][::-1], mixed)
                self._graphs[adapters, mixed] = [self._capture(room, pool, hidden) for room in rooms][::-1]
        torch.cuda.synchronize()

    def _rooms(self, adapters: Adapters, sizes: Sequence[int], mixed: bool) -> list[Capacity]:
        """For those of the sizes that a step of this kind can have."""
        if adapters == Adapters.FUSED:
            sizes = [tokens for tokens in sizes if tokens >= FUSED_TOKENS and self._space.geometry.fuses]
        return [self.capacity(adapters, tokens, mixed) for tokens in sizes]

    def capacity(self, adapters: Adapters, tokens: int, mixed: bool) -> Capacity:
        """Room for any step of that many tokens, but for the very highest ranks."""
        room = self._own_capacity(adapters, tokens, mixed)
        if spans := min(tokens, self._space.geometry.firsts):
            kind = Adapters.LORA if adapters == Adapters.FUSED else adapters
            return replace(room, firsts=self._own_capacity(kind, spans, mixed))
        return room

    def _own_capacity(self, adapters: Adapters, tokens: int, mixed: bool) -> Capacity:
        spans, geometry = min(tokens, len(self._rows.last_sampled)), self._space.geometry
        decodes = self._space.most_decodes(spans)
        prompts = min(spans, 32) if geometry.paged and tokens <= _MIXED_SIZES[-1] else spans
        prefills = prompts + tokens // geometry.queries if mixed else 0
        units = min(tokens, spans + tokens // 4) * bool(adapters)
        scratch = max(SCRATCH, tokens * PARTS * _ROOMY_RANK)
        return Capacity(adapters, tokens, decodes, prefills, units + min(32 * units, _SPARE_UNITS), scratch)

    def idle_step(self, room: Capacity, launch: Launch = launch) -> Tensor:
        return self._launch(room, self._idle_buffer(room), (), launch)

    def _idle_buffer(self, room: Capacity) -> Tensor:
        buffer = torch.zeros(room.size, dtype=torch.int32, device=self._device)
        buffer[room.sections[0]][1:2].fill_(1)
        buffer[room.sections[4]].fill_(-1)
        if room.firsts:
            buffer[room.sections[-1]] = self._idle_buffer(room.firsts)
        return buffer

    def _capture(self, room: Capacity, pool: tuple[int, int], hidden: Tensor) -> _Graph:
        graph, buffer = torch.cuda.CUDAGraph(), self._idle_buffer(room)
        graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
        try:
            states = self._launch(room, buffer)
            hidden[: len(states)] = states
        finally:
            graph.capture_end()
        return _Graph(graph, room, buffer, hidden)

    def _launch(
        self, room: Capacity, buffer: Tensor, dense: Sequence[tuple[int, int]] = (), launch: Launch = launch
    ) -> Tensor:
        kernels = TritonKernels(self._space, room, buffer, dense, launch)
        token_ids = self._rows.resolve(kernels.token_ids, kernels.rows)
        return self._model(Batch(token_ids, kernels.positions, kernels.token_types, kernels))

    def run(self, spans: Spans, token_ids: np.ndarray, token_types: np.ndarray | None) -> Tensor:
        tokens, geometry = len(token_ids), self._space.geometry
        mixed = tokens > len(spans.counts) or not geometry.paged
        graphs = self._graphs.get((needed_adapters(spans, geometry), mixed), ())
        graph = next((graph for graph in graphs if graph.room.tokens >= tokens), None)
        work = Work(spans, geometry, graph.room.tokens if graph else tokens)
        if graph and (work.dense or not graph.room.holds(work.needs)):
            graph, work = None, Work(spans, geometry, tokens)
        room = graph.room if graph else work.needs
        staged = torch.empty(room.size, dtype=torch.int32, pin_memory=self._device.type == "cuda")
        work.write(staged.numpy(), room, token_ids, token_types)
        if not graph:
            return self._launch(room, staged.to(self._device, non_blocking=True), work.dense)[:tokens]
        graph.buffer.copy_(staged, non_blocking=True)
        graph.graph.replay()
        self.replays += 1
        return graph.hidden[:tokens]

    def pick(self, logits: Tensor, knobs: Tensor) -> Tensor:
        return sample(logits, knobs)

    def mix(self, groups: Sequence[Group], launch: Launch = launch) -> Mix | None:
        if self._model.task != "classify" or not is_built_in(type(self._model)):
            return None
        starts = np.array([adapter.start if adapter else 0 for adapter, _, _ in groups], np.int32)
        adapters = upload(np.repeat(starts, [stop - first for _, first, stop in groups]), self._device)
        return Mix(groups, partial(heads.project, self._space.arena, adapters, launch=launch))


def _up_to(sizes: tuple[int, ...], most: int) -> tuple[int, ...]:
    return sizes[: bisect_left(sizes, most) + 1]


def measure_step(model: Model, rows: Rows, limits: Limits, sites: int, placement: Placement, eager: bool) -> int:
    """The bytes that the largest step and the graphs need beyond the weights."""
    device = placement.device
    before = torch.cuda.memory_allocated(device)
    arena = torch.zeros(table_blocks(sites, placement.dtype) * BLOCK, dtype=placement.dtype, device=device)
    backbone = TritonBackbone(model, rows, arena)
    backbone.warm_up(limits, placement.max_positions)
    torch.cuda.reset_peak_memory_stats(device)
    backbone.idle_step(backbone.capacity(Adapters.LORA, limits.step_tokens, mixed=True))
    peak = torch.cuda.max_memory_allocated(device) - before
    graphed = 0 if eager else min(backbone.mixed_sizes[-1] / limits.step_tokens, 1.25)
    del backbone
    torch.cuda.empty_cache()
    return math.ceil((1.5 + graphed) * peak) + _GRAPH_BYTES  # steps of many sizes fragment the allocator's blocks
