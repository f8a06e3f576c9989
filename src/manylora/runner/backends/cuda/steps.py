"""Launching the model over a step's buffer, and how large that buffer must be."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.cuda import TritonKernels
from manylora.kernels.cuda.launch import Launch, launch
from manylora.kernels.cuda.linear import fused_lora
from manylora.kernels.cuda.lora_items import LARGE_HIGH_RANK, LARGE_MID_RANK, PARTS
from manylora.kernels.cuda.mixer import StepSize, start_mixers
from manylora.kernels.cuda.quantized.fp8 import Fp8
from manylora.kernels.cuda.work import (
    FUSED_TOKENS,
    Capacity,
    Geometry,
    LoraMode,
    StepKind,
    lora_tile,
)
from manylora.kernels.cuda.workspace import SCRATCH, Workspace
from manylora.layers import Batch, Experts, Linear
from manylora.layers.mixer import mixer_weights
from manylora.models.model import FastPath, Model
from manylora.runner.backends.interface import RowState, StepImages
from manylora.scheduler.plan import Limits, Readout

_SPARE_LORA_ITEMS = 1024
"""A rank over 16 is several items of work a tile. A graph has room for this many extra."""
_SCRATCH_RANK = 128
"""A graph's scratch holds every token at this rank. A step that needs more runs eagerly."""
_SMALL_MIXED_STEP = 1024
_PROMPTS_IN_SMALL_STEP = 32
"""A small graph lists this many prefills at most, since most of its spans decode."""


def _skip_launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    """Stand in for `launch` where only shapes matter, so that no kernel is compiled."""


class Steps:
    """Runs the model over a buffer of listed work, and knows the capacity that each step needs."""

    def __init__(self, model: Model, rows: RowState, arena: Tensor, limits: Limits) -> None:
        readout = limits.readout
        self.model = model
        self._rows = rows
        self._most_spans = len(rows.last_sampled)
        self.linears = [layer.weights for layer in model.modules() if isinstance(layer, Linear)]
        self.experts = [layer.weights for layer in model.modules() if isinstance(layer, Experts)]
        routed = sum(
            (layer.up_parts + 1) * layer.top * layer.hidden * layer.width for layer in self.experts
        )
        dense = sum(linear.weight.shape.numel() for linear in self.linears)
        self.weights_per_token = routed + dense
        paged = readout is Readout.LAST_TOKEN
        self.workspace = Workspace(arena, self._most_spans, paged, limits.max_speculative_batch)
        self.mixers = start_mixers(mixer_weights(model), self.workspace)
        self.workspace.rounds_early = any(isinstance(linear.weight, Fp8) for linear in self.linears)
        may_fuse = model.allows(FastPath.FUSED_PRODUCT) and not self.experts
        fuses = may_fuse and fused_lora.suits(self.linears, self.workspace)
        self.geometry = Geometry(
            paged=paged,
            mixers=tuple(self.mixers.values()),
            fuses=fuses,
            has_wide_tiles=self.workspace.has_wide_tiles,
        )

        # A class may inherit a promise to narrow that its own modules do not keep. It then gives
        # every token, and the backend selects the rows.
        self._narrows = True
        if self.keeps_last_tokens:
            self._narrows = self._model_narrows(StepKind.DECODE)
        elif readout is Readout.FIRST_TOKEN and self._model_narrows(StepKind.PREFILL):
            self.geometry = self.geometry._replace(max_narrowed=self._most_spans)

    @property
    def keeps_last_tokens(self) -> bool:
        """Whether the model's last layer can drop all but each span's last token."""
        return self._narrows and self.geometry.paged and self.model.allows(FastPath.LAST_TOKENS)

    def run(
        self,
        capacity: Capacity,
        buffer: Tensor,
        host_plans: Sequence[Any] = (),
        launch: Launch = launch,
        images: StepImages | None = None,
    ) -> Tensor:
        """Launch the model. A narrowed step returns one hidden state for each span."""
        kernels = TritonKernels(self.workspace, self.mixers, capacity, buffer, host_plans, launch)
        hidden = self._forward(kernels, images)
        if capacity.narrowed and len(hidden) != capacity.narrowed.tokens:
            raise RuntimeError(
                f"{type(self.model).__name__} calls Batch.narrow in only some steps. Take "
                "FIRST_TOKENS and LAST_TOKENS out of its fast_paths."
            )
        return hidden

    def run_idle(self, capacity: Capacity, launch: Launch = launch) -> Tensor:
        """Launch every kernel of a step of this capacity, with no work listed."""
        return self.run(capacity, self.idle_buffer(capacity), launch=launch)

    def idle_buffer(self, capacity: Capacity) -> Tensor:
        buffer = np.empty(capacity.size, np.int32)
        capacity.clear(buffer)
        return torch.from_numpy(buffer).to(self.workspace.arena.device)

    def capacities(self, mode: LoraMode, sizes: Sequence[int], kind: StepKind) -> list[Capacity]:
        """Return a capacity for each of the sizes that a step of this mode and kind can have."""
        if kind != StepKind.PREFILL and not self.geometry.paged:
            return []
        if kind == StepKind.VERIFY:
            sizes = [tokens for tokens in sizes if tokens <= self.workspace.most_verified]
        if mode != LoraMode.NONE and not self.linears:
            return []
        if mode == LoraMode.EXPERTS and not self.experts:
            return []
        if kind in (StepKind.CROWDED, StepKind.SHARED) and mode != LoraMode.LORA:
            return []
        if kind == StepKind.SHARED and not self.geometry.has_wide_tiles:
            return []
        if mode == LoraMode.FUSED:
            sizes = [tokens for tokens in sizes if tokens >= FUSED_TOKENS and self.geometry.fuses]
        return [self.capacity(mode, tokens, kind) for tokens in sizes]

    def capacities_by_rank(self, mode: LoraMode) -> list[Capacity]:
        """Return a large step's capacity with each tile that high ranks can choose."""
        if not self.geometry.has_wide_tiles or mode in (LoraMode.NONE, LoraMode.FUSED):
            return []
        large = self.capacities(mode, [self.workspace.side_by_side + 1], StepKind.PREFILL)
        tiles = LARGE_MID_RANK, LARGE_HIGH_RANK
        return [replace(capacity, lora_tile=tile) for capacity in large for tile in tiles]

    def capacity(self, mode: LoraMode, tokens: int, kind: StepKind) -> Capacity:
        """Return enough for any step of that many tokens, but for the very highest ranks."""
        capacity = self._own_capacity(mode, tokens, kind)
        if not self.geometry.max_narrowed:
            return capacity
        unfused = LoraMode.LORA if mode == LoraMode.FUSED else mode
        num_kept = min(tokens, self.geometry.max_narrowed)
        return replace(capacity, narrowed=self._own_capacity(unfused, num_kept, kind))

    def _forward(self, kernels: TritonKernels, images: StepImages | None = None) -> Tensor:
        sections = kernels.sections
        token_ids = self._rows.resolve(sections.token_ids, sections.rows)
        batch = Batch(
            token_ids, sections.positions, sections.token_types, kernels, verifies=kernels.verifies
        )
        if images:
            batch = images.add_to(batch)
        return self.model(batch)

    def _model_narrows(self, narrowed_kind: StepKind) -> bool:
        """Offer to narrow an idle step from two tokens to one, and return whether the model did."""
        two_tokens = self._own_capacity(LoraMode.NONE, 2, StepKind.PREFILL)
        capacity = replace(two_tokens, narrowed=self._own_capacity(LoraMode.NONE, 1, narrowed_kind))
        buffer = self.idle_buffer(capacity)
        kernels = TritonKernels(self.workspace, self.mixers, capacity, buffer, launch=_skip_launch)
        return len(self._forward(kernels)) == 1

    def _own_capacity(self, mode: LoraMode, tokens: int, kind: StepKind) -> Capacity:
        spans = prompts = min(tokens, self._most_spans)
        verifies = kind == StepKind.VERIFY
        if kind != StepKind.PREFILL and not verifies:
            prompts = 0
        elif not verifies and self.geometry.paged and tokens <= _SMALL_MIXED_STEP:
            prompts = min(spans, _PROMPTS_IN_SMALL_STEP)
        size = StepSize(
            tokens, spans, prompts, has_adapters=mode != LoraMode.NONE, verifies=verifies
        )
        lora_tiles = min(tokens, spans + tokens // 4) if mode else 0
        return Capacity(
            mode,
            tokens,
            lora_tile(mode, tokens, kind),
            mixer_items=tuple(mixer.capacity(size) for mixer in self.mixers.values()),
            lora_items=lora_tiles + min(32 * lora_tiles, _SPARE_LORA_ITEMS),
            scratch=max(SCRATCH, tokens * PARTS * _SCRATCH_RANK),
            verifies=verifies,
        )
