"""Each step is listed on the host, copied over in one buffer, and replayed from a graph if one
holds it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.cpu.product import in_float32
from manylora.kernels.cuda import experts, tiling, workspace
from manylora.kernels.cuda.attention import cudnn
from manylora.kernels.cuda.launch import Compiler, Launch, launch
from manylora.kernels.cuda.lora import heads
from manylora.kernels.cuda.quantized import fp8, packed
from manylora.kernels.cuda.sampling.logprob_stats import logprob_stats
from manylora.kernels.cuda.sampling.masks import mask
from manylora.kernels.cuda.sampling.sample import sample
from manylora.kernels.cuda.work import (
    FUSED_TOKENS,
    SMALL_STEP,
    LoraMode,
    StepKind,
    Work,
    lora_mode,
    step_kind,
)
from manylora.kernels.formats import Dense, QuantizedMatrix
from manylora.kernels.interface import Group, Mix, SamplingColumn, Spans, Weight
from manylora.layers import Linear
from manylora.models.model import FastPath, Model
from manylora.runner.backends.cuda import graphs
from manylora.runner.backends.cuda.prefill_budget import measure_prefill_budget
from manylora.runner.backends.cuda.steps import Steps
from manylora.runner.backends.interface import Rows
from manylora.runner.copies import upload
from manylora.scheduler.plan import Limits, PrefillBudget
from manylora.weights.context import Matmul

_STEP_SHARE = 1 / 16
"""Of the memory that the weights leave, what one step's tensors may take.

Twice that is then set aside.
"""

_EXPERT_RANK = 256
"""Memory is set aside for a largest step with this rank on experts."""


def _in_float32(x: Tensor, weight: Tensor) -> Tensor:
    return (
        x @ weight.T if x.dtype == torch.float32 else torch.mm(x, weight.T, out_dtype=torch.float32)
    )


def _pack(codes: QuantizedMatrix, dtype: torch.dtype, stacked: bool) -> Weight | None:
    device_info = workspace.read_device_info(codes.codes.device)
    return (None if stacked else fp8.pack(codes, dtype, device_info)) or packed.pack(
        codes, dtype, device_info
    )


def _pack_apart(
    stream: torch.cuda.Stream, codes: QuantizedMatrix, dtype: torch.dtype, stacked: bool
) -> Weight | None:
    """Weights left between the temporaries of packing would pin their blocks.

    Another stream has blocks of its own.
    """
    weight: Any = _pack(codes, dtype, stacked)
    if weight is None:
        return None
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        copies = {
            name: value.clone() for name, value in vars(weight).items() if isinstance(value, Tensor)
        }
    stream.synchronize()
    return replace(weight, **copies)


class GpuBackend:
    asynchronous = True
    max_speculative_batch = 96
    matmul = Matmul(Tensor.contiguous, _in_float32, _pack, grouped=True)
    sample = staticmethod(sample)
    mask = staticmethod(mask)
    logprob_stats = staticmethod(logprob_stats)

    def __init__(self, device: torch.device, eager: bool) -> None:
        self.device, self._eager = device, eager
        self._graphs: dict[tuple[LoraMode, StepKind], list[graphs.Graph]] = {}
        self.replays = 0
        if device.type == "cuda":
            self.matmul = self.matmul._replace(pack=partial(_pack_apart, torch.cuda.Stream(device)))

    def step_tokens(self, model: Model, dtype: torch.dtype, spare: int) -> int:
        # A token holds the most around the widest product: its input and output, their activation
        # and the residual.
        widest = max(
            sum(layer.weights.weight.shape)
            for layer in model.modules()
            if isinstance(layer, Linear)
        )
        tokens = 16384 if model.task == "generate" else 32768
        while tokens > 1024 and tokens * 2 * widest * dtype.itemsize > _STEP_SHARE * spare:
            tokens //= 2
        return tokens

    def working_bytes(self, model: Model, rows: Rows, limits: Limits, empty_arena: Tensor) -> int:
        before = torch.cuda.memory_allocated(self.device)
        self._steps = Steps(model, rows, empty_arena)
        self._warm_up(limits)
        torch.cuda.reset_peak_memory_stats(self.device)
        mode = LoraMode.EXPERTS if self._steps.experts else LoraMode.LORA
        graphed = (
            0
            if self._eager
            else min(graphs.prefill_sizes(self._steps)[-1] / limits.step_tokens, 1.25)
        )
        largest = self._steps.capacity(mode, limits.step_tokens, StepKind.PREFILL)
        self._steps.run_idle(
            largest if graphed >= 0.5 else replace(largest, expert_rank=_EXPERT_RANK)
        )
        peak = torch.cuda.max_memory_allocated(self.device) - before
        _, keys = self._steps.geometry.longest_cudnn
        gathered = cudnn.gathered_bytes(
            self._steps.attentions, self._steps.workspace.device_info, keys, empty_arena
        )
        del self._steps
        torch.cuda.empty_cache()
        # Steps of many sizes fragment the allocator's blocks.
        return gathered + math.ceil((1.5 + graphed) * peak)

    def start(self, model: Model, rows: Rows, limits: Limits, arena: Tensor) -> None:
        self._steps = Steps(model, rows, arena)
        self._warm_up(limits)
        # cuBLAS loads a kernel at its first use, and waits for the whole device to do so.
        if limits.generates:
            hidden = self._steps.run_idle(self._steps.capacity(LoraMode.NONE, 1, StepKind.PREFILL))
            for count in {1, 2, 4, *range(8, limits.rows + 1, 8)}:
                model.lm_head.mixed(hidden.repeat(count, 1), [])
        if not self._eager:
            self._graphs = graphs.capture(self._steps, limits)

    def pace(self) -> PrefillBudget | None:
        return measure_prefill_budget(self._steps) if self.asynchronous else None

    def _warm_up(self, limits: Limits) -> None:
        """Compile every kernel that a step can need, many at once, and then launch each."""
        steps, compiler = self._steps, Compiler(self.device)
        steps.workspace.fit(limits.step_tokens)
        self._launch_every_kernel(compiler)
        device_info, arena = steps.workspace.device_info, steps.workspace.arena
        longest = cudnn.prepare(
            steps.attentions, device_info, limits.step_tokens, limits.length, arena
        )
        steps.geometry = steps.geometry._replace(longest_cudnn=longest)
        compiler.wait()
        self._launch_every_kernel(launch)

    def _launch_every_kernel(self, launch: Launch) -> None:
        steps = self._steps
        sample(
            torch.zeros(1, 16, device=self.device),
            torch.zeros(1, len(SamplingColumn), device=self.device),
            launch,
        )
        words = torch.zeros(1, 1, dtype=torch.int32, device=self.device)
        mask(torch.zeros(1, 16, device=self.device), words[0], words, launch)
        logprob_stats(torch.zeros(1, 16, device=self.device), words[0], launch)
        if steps.workspace.device_info.overlaps or not all(
            isinstance(linear.weight, Dense) for linear in steps.linears
        ):
            for mode in LoraMode.NONE, LoraMode.LORA, LoraMode.EXPERTS:
                for capacity in steps.capacities(mode, tiling.SIZES, StepKind.PREFILL):
                    steps.run_idle(capacity, launch)
        if steps.geometry.paged and steps.model.allows(FastPath.LAST_TOKENS):
            one = steps.capacity(LoraMode.NONE, 1, StepKind.DECODE)
            steps.run_idle(replace(one, narrowed=one), launch)
        tilings = {size for layer in steps.experts for size in experts.step_sizes(layer)}
        unfused = SMALL_STEP, SMALL_STEP + 1, steps.workspace.side_by_side + 1, *tilings
        for mode in LoraMode:
            sizes = (FUSED_TOKENS,) if mode == LoraMode.FUSED else unfused
            for capacity in steps.capacities(mode, sizes, StepKind.PREFILL) + steps.capacities(
                mode, (1,), StepKind.DECODE
            ):
                hidden = steps.run_idle(capacity, launch)
        for capacity in steps.capacities(LoraMode.EXPERTS, list(tilings), StepKind.PREFILL):
            steps.run_idle(replace(capacity, expert_rank=1), launch)
        if mix := self.heads([Group(None, 0, 1)], launch):
            steps.model.classify(hidden[:1].float(), mix)

    def run(
        self,
        spans: Spans,
        token_ids: np.ndarray,
        token_types: np.ndarray | None,
        lasts: bool = False,
    ) -> Tensor:
        tokens, geometry = len(token_ids), self._steps.geometry
        candidates = self._graphs.get((lora_mode(spans, geometry), step_kind(spans, geometry)), ())
        graph = next((graph for graph in candidates if graph.capacity.tokens >= tokens), None)
        work = Work(spans, geometry, graph.capacity.tokens) if graph else None
        if not graph or not work or work.cudnn or not graph.capacity.holds(work.needs):
            if (
                lasts
                and tokens > len(spans.counts)
                and self._steps.model.allows(FastPath.LAST_TOKENS)
            ):
                geometry = geometry._replace(max_narrowed=len(spans.counts))
            graph, work = None, Work(spans, geometry, tokens)
        capacity = graph.capacity if graph else work.needs
        staged = torch.empty(capacity.size, dtype=torch.int32, pin_memory=self.asynchronous)
        work.write(staged.numpy(), capacity, token_ids, token_types)
        if not graph:
            return self._steps.run(capacity, staged.to(self.device, non_blocking=True), work.cudnn)[
                :tokens
            ]
        graph.buffer.copy_(staged, non_blocking=True)
        graph.graph.replay()
        self.replays += 1
        return graph.hidden[:tokens]

    def heads(self, groups: Sequence[Group], launch: Launch = launch) -> Mix | None:
        model = self._steps.model
        if model.task != "classify" or not model.allows(FastPath.MIXED_HEADS):
            return None
        starts = np.array([adapter.start if adapter else 0 for adapter, _, _ in groups], np.int32)
        adapters = upload(
            np.repeat(starts, [stop - first for _, first, stop in groups]), self.device
        )
        return Mix(
            groups, partial(heads.project, self._steps.workspace.arena, adapters, launch=launch)
        )


class InterpretedBackend(GpuBackend):
    """The GPU's kernels on a CPU under TRITON_INTERPRET=1, slowly, for tests."""

    asynchronous = False
    matmul = Matmul(Tensor.contiguous, in_float32, _pack, grouped=True)

    def working_bytes(self, model: Model, rows: Rows, limits: Limits, empty_arena: Tensor) -> int:
        return 0

    def start(self, model: Model, rows: Rows, limits: Limits, arena: Tensor) -> None:
        self._steps = Steps(model, rows, arena)
