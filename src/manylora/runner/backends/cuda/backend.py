"""The GPU backend.

Each step's work is listed on the host and copied over in one buffer. It is replayed from a CUDA
graph if one is large enough, and launched eagerly otherwise.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.cuda import experts, tiling, workspace
from manylora.kernels.cuda.launch import Compiler, Launch, launch
from manylora.kernels.cuda.lora import heads, vocabulary
from manylora.kernels.cuda.lora.launcher import TUNED_SIZES
from manylora.kernels.cuda.quantized import fp8, packed
from manylora.kernels.cuda.sampling.logprob_stats import logprob_stats
from manylora.kernels.cuda.sampling.masks import mask
from manylora.kernels.cuda.sampling.sample import sample
from manylora.kernels.cuda.work import (
    FUSED_TOKENS,
    SHARED_CROWD,
    SMALL_STEP,
    LoraMode,
    StepKind,
    Work,
    lora_mode,
    step_kind,
)
from manylora.kernels.formats import Dense, QuantizedMatrix
from manylora.kernels.interface import AddLora, Group, Mix, SamplingColumn, Spans, Weight
from manylora.kernels.onednn import in_float32
from manylora.layers import Linear
from manylora.models.model import FastPath, Model
from manylora.models.towers.tower import Tower
from manylora.runner.backends.cuda import graph_images, graphs
from manylora.runner.backends.cuda.prefill_budget import measure_prefill_budget
from manylora.runner.backends.cuda.steps import Steps
from manylora.runner.backends.cuda.towers import TowerSteps
from manylora.runner.backends.interface import RowState, StepImages, TowerBatches, select_rows
from manylora.runner.copies import upload
from manylora.scheduler.plan import Limits, PrefillBudget, Readout
from manylora.weights.context import Matmul

_STEP_SHARE = 1 / 16
"""The largest step is halved until its tensors take this share of what the weights leave.

Twice that is then set aside.
"""
_MOST_GENERATION_TOKENS = 16384
_MOST_POOLING_TOKENS = 32768
_FEWEST_STEP_TOKENS = 1024
_EXPERT_RANK = 256
"""Memory is set aside for a largest step with this rank on experts."""
_FRAGMENTATION = 1.5
"""Steps of many sizes fragment the allocator's blocks, so they need this multiple of the peak."""


def _in_float32(x: Tensor, weight: Tensor) -> Tensor:
    if x.dtype == torch.float32:
        return x @ weight.T
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def _pack(matrix: QuantizedMatrix, dtype: torch.dtype) -> Weight | None:
    """Return the matrix in a format that a kernel multiplies directly, if there is one."""
    device_info = workspace.read_device_info(matrix.codes.device)
    return fp8.pack(matrix, dtype, device_info) or packed.pack(matrix, dtype, device_info)


def _pack_apart(
    stream: torch.cuda.Stream, matrix: QuantizedMatrix, dtype: torch.dtype
) -> Weight | None:
    """Pack the matrix, and copy the result on another stream, which has blocks of its own.

    Weights left between the temporaries of packing would pin the allocator's blocks.
    """
    weight: Any = _pack(matrix, dtype)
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
    matmul = Matmul(_in_float32, _pack, grouped=True)
    sample = staticmethod(sample)
    mask = staticmethod(mask)
    logprob_stats = staticmethod(logprob_stats)

    def __init__(self, device: torch.device, eager: bool) -> None:
        self.device = device
        self._eager = eager
        self._graphs: dict[graphs.GraphKey, list[graphs.Graph]] = {}
        self.replays = 0
        self._beside: list[GpuBackend] = []
        if device.type == "cuda":
            self.matmul = self.matmul._replace(pack=partial(_pack_apart, torch.cuda.Stream(device)))

    def max_speculative_batch(self, model: Model) -> int:
        return 96

    def step_tokens(self, model: Model, dtype: torch.dtype, spare: int) -> int:
        # A token holds the most around the widest product: its input and output, their activation
        # and the residual.
        widest = max(
            sum(layer.weights.weight.shape)
            for layer in model.modules()
            if isinstance(layer, Linear)
        )
        bytes_per_token = 2 * widest * dtype.itemsize
        tokens = _MOST_GENERATION_TOKENS if model.task == "generate" else _MOST_POOLING_TOKENS
        while tokens > _FEWEST_STEP_TOKENS and tokens * bytes_per_token > _STEP_SHARE * spare:
            tokens //= 2
        return tokens

    def working_bytes(
        self, model: Model, rows: RowState, limits: Limits, empty_arena: Tensor
    ) -> int:
        allocated_before = torch.cuda.memory_allocated(self.device)
        self._steps = Steps(model, rows, empty_arena, limits)
        self._compile(limits, self._launch_every_kernel)
        torch.cuda.reset_peak_memory_stats(self.device)

        # The graphs' memory, as a multiple of the largest step's.
        graph_share = 0.0
        if not self._eager:
            largest_graph = graphs.prefill_sizes(self._steps, limits.step_tokens)[-1]
            graph_share = min(largest_graph / limits.step_tokens, 1.25)
        mode = LoraMode.EXPERTS if self._steps.experts else LoraMode.LORA
        largest = self._steps.capacity(mode, limits.step_tokens, StepKind.PREFILL)
        if graph_share < 0.5:
            largest = replace(largest, expert_rank=_EXPERT_RANK)
        self._steps.run_idle(largest)
        peak = torch.cuda.max_memory_allocated(self.device) - allocated_before

        extra_bytes = sum(mixer.extra_bytes() for mixer in self._steps.mixers.values())
        del self._steps
        torch.cuda.empty_cache()
        return extra_bytes + math.ceil((_FRAGMENTATION + graph_share) * peak)

    def start(
        self,
        model: Model,
        rows: RowState,
        limits: Limits,
        arena: Tensor,
        example_images: StepImages | None = None,
    ) -> None:
        self._steps = Steps(model, rows, arena, limits)
        self._warm_up(limits, self._launch_every_kernel)  # `working_bytes` has compiled them
        # PyTorch and cuBLAS load a kernel at its first use, and wait for the whole device to do so.
        if limits.readout is Readout.LAST_TOKEN:
            hidden = self._steps.run_idle(self._steps.capacity(LoraMode.NONE, 1, StepKind.PREFILL))
            for count in {1, 2, 4, *range(8, limits.rows + 1, 8)}:
                model.lm_head.mixed(select_rows(hidden, np.zeros(count, np.int64)), [])
        if not self._eager:
            self._graphs = graphs.capture(self._steps, limits, example_images)
        self._steps.workspace.progress.follow(self._steps.linears)

    def start_tower(
        self, tower: Tower, arena: Tensor, run_every_kernel: Callable[[TowerBatches], None]
    ) -> TowerBatches:
        steps = TowerSteps(tower, arena)
        if self.device.type == "cuda":
            compiler = Compiler(self.device)
            run_every_kernel(partial(steps.batch, launch=compiler))
            compiler.wait()
            run_every_kernel(steps.batch)
        return steps.batch

    def start_beside(self, model: Model, rows: RowState, limits: Limits, arena: Tensor) -> Self:
        backend = type(self)(self.device, self._eager)
        self._beside.append(backend)
        backend._steps = Steps(model, rows, arena, replace(limits, max_speculative_batch=0))
        if self.asynchronous:
            backend._compile(limits, backend._launch_every_step)
            backend._warm_up(limits, backend._launch_every_step)
        if self.asynchronous and not self._eager:
            small = min(limits.step_tokens, limits.max_speculative_batch)
            backend._graphs = graphs.capture(backend._steps, replace(limits, step_tokens=small))
        return backend

    def free_graphs(self) -> None:
        self._graphs = {}
        for backend in self._beside:
            backend.free_graphs()

    def prefill_budget(self) -> PrefillBudget | None:
        return measure_prefill_budget(self._steps) if self.asynchronous else None

    def _compile(self, limits: Limits, launch_all: Callable[[Launch], object]) -> None:
        """Warm up with a compiler in place of `launch`, which compiles many kernels at once."""
        compiler = Compiler(self.device)
        self._warm_up(limits, launch_all, compiler)
        compiler.wait()

    def _warm_up(
        self, limits: Limits, launch_all: Callable[[Launch], object], launch: Launch = launch
    ) -> None:
        """Launch every kernel that a step can need, the mixers' libraries' too."""
        self._steps.workspace.fit(limits.step_tokens)
        launch_all(launch)
        for mixer in self._steps.mixers.values():
            mixer.warm_up(limits.step_tokens, limits.length)

    def _launch_every_kernel(self, launch: Launch) -> None:
        steps = self._steps
        logits = torch.zeros(1, 16, device=self.device)
        words = torch.zeros(1, 1, dtype=torch.int32, device=self.device)
        sample(logits.clone(), torch.zeros(1, len(SamplingColumn), device=self.device), launch)
        mask(logits.clone(), words[0], words, launch)
        logprob_stats(logits, words[0], launch)

        hidden = self._launch_every_step(launch)
        if steps.geometry.paged:
            weights = steps.model.lm_head.linear_weights
            logits = logits.new_zeros(1, *weights.widths)
            inputs = hidden.new_zeros(1, weights.weight.shape[1])
            self.head_lora(launch)(logits, inputs, weights, [Group(None, 0, 1)])
        mix = self.heads([Group(None, 0, 1)], launch)
        if mix:
            steps.model.classify(hidden[:1].float(), mix)

    def _launch_every_step(self, launch: Launch) -> Tensor:
        """Return the hidden states of one of the idle steps."""
        steps = self._steps
        # Our own linear kernels have a tiling for each size of step.
        is_quantized = not all(isinstance(linear.weight, Dense) for linear in steps.linears)
        if steps.workspace.device_info.overlaps or is_quantized:
            for mode in LoraMode.NONE, LoraMode.LORA, LoraMode.EXPERTS:
                for capacity in steps.capacities(mode, tiling.SIZES, StepKind.PREFILL):
                    steps.run_idle(capacity, launch)
        if steps.keeps_last_tokens:
            one = steps.capacity(LoraMode.NONE, 1, StepKind.DECODE)
            steps.run_idle(replace(one, narrowed=one), launch)

        expert_sizes = {size for layer in steps.experts for size in experts.step_sizes(layer)}
        unfused_sizes = (16, SMALL_STEP, SMALL_STEP + 1, steps.workspace.side_by_side + 1)
        for mode in LoraMode:
            sizes = (FUSED_TOKENS,) if mode == LoraMode.FUSED else (*unfused_sizes, *expert_sizes)
            prefills = steps.capacities(mode, sizes, StepKind.PREFILL)
            decodes = steps.capacities(mode, (*TUNED_SIZES, SHARED_CROWD), StepKind.DECODE)
            decodes += steps.capacities(mode, (SHARED_CROWD,), StepKind.SHARED)
            decodes += steps.capacities(mode, graphs.VERIFY_SIZES, StepKind.VERIFY)
            for capacity in prefills + steps.capacities_by_rank(mode) + decodes:
                hidden = steps.run_idle(capacity, launch)
        for capacity in steps.capacities(LoraMode.EXPERTS, list(expert_sizes), StepKind.PREFILL):
            steps.run_idle(replace(capacity, expert_rank=1), launch)
        return hidden

    def run(
        self,
        spans: Spans,
        token_ids: np.ndarray,
        token_types: np.ndarray | None,
        logit_indices: np.ndarray | None,
        images: StepImages | None = None,
    ) -> Tensor:
        num_tokens = len(token_ids)
        geometry = self._steps.geometry
        graph, work = self._find_graph(spans, num_tokens, has_images=images is not None)
        if graph and work:
            capacity = graph.capacity
        else:
            if self._reads_only_last_tokens(spans, logit_indices):
                geometry = geometry._replace(max_narrowed=len(spans.counts))
            if geometry.has_wide_tiles and num_tokens > self._steps.workspace.side_by_side:
                geometry = geometry._replace(tiles_by_rank=True)
            work = Work(spans, geometry, num_tokens)
            capacity = work.needs

        staged = torch.empty(capacity.size, dtype=torch.int32, pin_memory=self.asynchronous)
        work.write(staged.numpy(), capacity, token_ids, token_types)
        if graph:
            graph.buffer.copy_(staged, non_blocking=True)
            if graph.images and images:
                graph_images.fill(graph.images, images)
            graph.graph.replay()
            self._steps.workspace.progress.record()
            self.replays += 1
            hidden = graph.hidden
        else:
            buffer = staged.to(self.device, non_blocking=True)
            hidden = self._steps.run(capacity, buffer, work.host_plans, images=images)

        if not capacity.narrowed:
            return select_rows(hidden[:num_tokens], logit_indices)
        # The model has kept one token of each span, and no other is wanted.
        num_spans = len(spans.counts)
        every_span = np.arange(num_spans)
        wanted = every_span if logit_indices is None else _spans_of(logit_indices, spans)
        if np.array_equal(wanted, every_span):
            return hidden[:num_spans]
        return select_rows(hidden, wanted)

    def _find_graph(
        self, spans: Spans, num_tokens: int, has_images: bool
    ) -> tuple[graphs.Graph, Work] | tuple[None, None]:
        """Return the smallest graph that holds the step, and the step's work in it.

        On a fast GPU, even the largest takes no longer than the host would to launch the step.
        """
        geometry = self._steps.geometry
        key = graphs.GraphKey(lora_mode(spans, geometry), step_kind(spans, geometry), has_images)
        work = None
        for graph in self._graphs.get(key, ()):
            capacity = graph.capacity
            if capacity.tokens < num_tokens:
                continue
            if work and not capacity.holds(work.needs):
                continue  # listing is slow, so the work for a smaller graph rules this one out
            work = Work(spans, geometry, capacity.tokens)
            if any(work.host_plans):
                break
            if capacity.holds(work.needs):
                return graph, work
        return None, None

    def _reads_only_last_tokens(self, spans: Spans, logit_indices: np.ndarray | None) -> bool:
        """Return whether the last layer can, and should, drop all but each span's last token."""
        if logit_indices is None or spans.tokens == len(spans.counts):
            return False
        if not self._steps.keeps_last_tokens:
            return False
        last_tokens = spans.bounds[_spans_of(logit_indices, spans) + 1] - 1
        return np.array_equal(last_tokens, logit_indices)

    def wait_until_nearly_done(self) -> None:
        self._steps.workspace.progress.wait()

    def head_lora(self, launch: Launch = launch) -> AddLora:
        return partial(vocabulary.add_lora, self._steps.workspace, launch=launch)

    def heads(self, groups: Sequence[Group], launch: Launch = launch) -> Mix | None:
        model = self._steps.model
        if model.task != "classify" or not model.allows(FastPath.MIXED_HEADS):
            return None
        starts = np.array([adapter.start if adapter else 0 for adapter, _, _ in groups], np.int32)
        sizes = [stop - first for _, first, stop in groups]
        row_adapters = upload(np.repeat(starts, sizes), self.device)
        project = partial(heads.project, self._steps.workspace.arena, row_adapters, launch=launch)
        return Mix(groups, project)


def _spans_of(indices: np.ndarray, spans: Spans) -> np.ndarray:
    """Return the span that each of these tokens of the flat batch belongs to."""
    return np.searchsorted(spans.bounds, indices, side="right") - 1


class InterpretedBackend(GpuBackend):
    """The GPU's kernels on a CPU under TRITON_INTERPRET=1, slowly, for tests."""

    asynchronous = False
    matmul = Matmul(in_float32, _pack, grouped=True)

    def working_bytes(
        self, model: Model, rows: RowState, limits: Limits, empty_arena: Tensor
    ) -> int:
        return 0

    def start(
        self,
        model: Model,
        rows: RowState,
        limits: Limits,
        arena: Tensor,
        example_images: StepImages | None = None,
    ) -> None:
        self._steps = Steps(model, rows, arena, limits)
