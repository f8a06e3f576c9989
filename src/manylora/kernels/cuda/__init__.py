"""A step in Triton. Launches depend only on the buffer's capacity; what differs between steps is data."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda import attention, dense, fused, lora
from manylora.kernels.cuda.work import NARROW_TOKENS, Adapters, Capacity, Geometry, tile_rows, MOST_SPLITS
from manylora.kernels.interface import (
    Activation,
    AttentionWeights,
    EmbeddingWeights,
    LinearWeights,
    NormWeights,
    Product,
)
from manylora.kernels.product import product

SCRATCH = 2**22
"""Elements of LoRA scratch that graphs share. A step that needs more runs outside them, with its own."""

TUNE = dict(step=256, shrink_warps=4, shrink_stages=3, shrink_lanes=8, columns=128, expand_warps=1, expand_lanes=16, stages=3,
            wide_step=128, wide_columns=64, wide_warps=4, wide_lanes=32, wide_stages=3, wide_shrink_stages=3, decode_keys=64, decode_warps=2, decode_stages=3,
            decode_items=4, queries=64, keys=64, prefill_warps=4, prefill_stages=3, priority=-1, side=True, regs=None)


class Workspace:
    """What outlives a step: graphs hold the addresses of these tensors."""

    def __init__(
        self, arena: Tensor, page_table: Tensor | None, attentions: Sequence[AttentionWeights], rows: int
    ) -> None:
        device = arena.device
        self.arena, self.page_table = arena, page_table
        self.side = torch.cuda.Stream(device, priority=TUNE["priority"]) if arena.is_cuda else None
        properties = torch.cuda.get_device_properties(device) if arena.is_cuda else None
        self.processors = properties.multi_processor_count if properties else 4
        head_bytes = max(_padded(layer.head_size) for layer in attentions) * arena.itemsize
        roomy = getattr(properties, "shared_memory_per_block_optin", 0) >= 160_000
        self.large_tiles = head_bytes <= 256 and roomy
        self.keys = 64 if head_bytes <= (512 if roomy else 256) else 32 if head_bytes <= 512 else 16
        enough = cdiv(TUNE["decode_items"] * self.processors, min(layer.kv_heads for layer in attentions))
        self.geometry = Geometry(page_table is not None, TUNE["queries"] if self.large_tiles else self.keys, enough)
        items = self.most_decodes(rows) if page_table is not None else 0
        record = max(layer.heads * (_padded(layer.head_size) + 16) for layer in attentions)
        self.partials = torch.empty(items * record, device=device)
        self.arrivals = torch.zeros(
            items * max(layer.kv_heads for layer in attentions), dtype=torch.int32, device=device
        )
        self.scratch = arena.new_empty(SCRATCH)
        self.shrink_partials = torch.empty(2048 * 3 * 128 * 16, device=device)
        self.shrink_arrivals = torch.zeros(2048 * 3, dtype=torch.int32, device=device)

    def most_decodes(self, rows: int) -> int:
        return rows + self.geometry.decode_items


class TritonKernels:
    def __init__(self, space: Workspace, room: Capacity, buffer: Tensor, dense: Sequence[tuple[int, int]] = ()) -> None:
        self._space, self._room, self._dense = space, room, dense
        sections = [buffer[section] for section in room.sections]
        self._counts, self.token_ids, self.positions, self.token_types, self.rows, adapters = sections[:6]
        self._decodes, self._prefills, self._units, _ = sections[6:]
        self._adapters = adapters if room.adapters == Adapters.EXTRAS else None
        self._scratch = space.scratch if room.scratch <= SCRATCH else space.scratch.new_empty(room.scratch)
        self._narrow = room.tokens <= NARROW_TOKENS

    def embed(self, ids: Tensor, weights: EmbeddingWeights) -> Tensor:
        table, site, first, adds_adapter, multiplier = weights
        count, width = table.shape
        out = table.new_empty(len(ids), width)
        fused.embed[len(ids), cdiv(width, 1024)](
            out, ids.int(), table, self._space.arena, self._adapters, site, first, count, int(adds_adapter),
            float(multiplier), width, 1024,
        )  # fmt: skip
        return out

    def linear(self, x: Tensor, weights: LinearWeights) -> Product:
        if not self._room.adapters:
            return Product(product(x, weights.weight, weights.bias))
        x, side = x.contiguous(), self._space.side if TUNE["side"] else None
        if not self._narrow:
            self._shrink(x, weights)
            return Product(self._expand(product(x, weights.weight, weights.bias), weights, add=True))
        # A scale needs the base product, so extras expand after it. Plain LoRA is left for the next kernel to add.
        delta = x.new_empty(len(x), sum(weights.widths)) if self._adapters is None else None
        if side:
            side.wait_stream(main := torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self._shrink(x, weights)
            if delta is not None:
                self._expand(delta, weights, add=False)
        y = product(x, weights.weight, weights.bias)
        if side:
            main.wait_stream(side)
        return Product(y, delta) if delta is not None else Product(self._expand(y, weights, add=True))

    def _shrink(self, x: Tensor, weights: LinearWeights) -> None:
        space, parts = self._space, len(weights.widths)
        rows = tile_rows(self._room.tokens)
        jobs = min(max(1, self._room.units) * parts * MOST_SPLITS, TUNE["shrink_lanes"] * space.processors)
        step = (TUNE["step"] if self._narrow else TUNE["wide_step"]) * 2 // x.itemsize
        lora.shrink[(jobs,)](
            x, space.arena, self._counts, self._units, self._scratch, space.shrink_partials, space.shrink_arrivals, weights.site, parts, x.shape[1], rows, step,
            num_warps=TUNE["shrink_warps"], num_stages=TUNE["shrink_stages" if self._narrow else "wide_shrink_stages"],
        )  # fmt: skip

    def _expand(self, y: Tensor, weights: LinearWeights, add: bool) -> Tensor:
        space = self._space
        rows = tile_rows(self._room.tokens)
        columns = TUNE["columns"] if self._narrow else TUNE["wide_columns"]
        jobs = self._room.units * sum(cdiv(width, columns) for width in weights.widths)
        lora.expand[(min(jobs, TUNE["expand_lanes" if self._narrow else "wide_lanes"] * space.processors),)](
            y, space.arena, self._counts, self._units, self._scratch, weights.site, *(*weights.widths, 0, 0)[:3],
            rows, columns, TUNE["stages" if self._narrow else "wide_stages"], add, self._adapters is not None,
            num_warps=TUNE["expand_warps"] if self._narrow else TUNE["wide_warps"], num_stages=1, maxnreg=TUNE["regs"] if self._narrow else None,
        )  # fmt: skip
        return y

    def norm(self, x: Product, residual: Tensor | None, weights: NormWeights, keep: bool) -> tuple[Tensor, Tensor]:
        base = x.base.contiguous()
        out, columns = torch.empty_like(base), next_power_of_2(base.shape[1])
        total = torch.empty_like(base) if keep and (residual is not None or x.delta is not None) else None
        fused.norm[(len(base),)](
            out, total, base, x.delta, None if residual is None else residual.contiguous(), weights.weight,
            weights.bias, self._space.arena, self._adapters, weights.site, weights.eps, base.shape[1],
            weights.centered, columns, num_warps=min(16, max(1, columns // 512)),
        )  # fmt: skip
        return out, base if total is None else total

    def activate(self, x: Product, activation: Activation, gated: bool) -> Tensor:
        width = x.base.shape[1] // (1 + gated)
        out = x.base.new_empty(len(x.base), width)
        fused.activate[(len(out) * cdiv(width, 1024),)](out, x.base, x.delta, width, activation, gated, 1024)
        return out

    def attend(self, qkv: Product, weights: AttentionWeights) -> Tensor:
        space, room = self._space, self._room
        heads, kv_heads, size = weights.heads, weights.kv_heads, weights.head_size
        keys, values = (None, None) if weights.cache is None else weights.cache.unbind()
        cache = keys, values, space.page_table, 0 if space.page_table is None else space.page_table.shape[1]
        self._prepare_heads(qkv, weights, cache)
        out = qkv.base.new_empty(room.tokens, heads * size)
        shape = heads, kv_heads, size, _padded(size)
        for token, count in self._dense:
            out[token : token + count] = dense.attend(qkv.base[token : token + count], weights)
        if room.prefills:
            attention.prefill[(room.prefills * heads,)](
                out, qkv.base, *cache, self._prefills, weights.scale, *shape, weights.causal, weights.reach,
                weights.soft_cap, space.geometry.queries, TUNE["keys"] if space.large_tiles else space.keys,
                num_warps=TUNE["prefill_warps"] if space.large_tiles and size > 64 else 4,
                num_stages=TUNE["prefill_stages"] if space.large_tiles else 2,
            )  # fmt: skip
        if room.decodes:
            group = next_power_of_2(heads // kv_heads)
            attention.decode[(room.decodes * kv_heads,)](
                out, qkv.base, *cache, self._decodes, space.partials, space.arrivals, weights.scale, *shape,
                weights.reach, weights.soft_cap, group, max(16, group), min(TUNE["decode_keys"], space.keys * 2 if space.large_tiles else space.keys),
                max(1, 4096 // (group * _padded(size))), num_warps=TUNE["decode_warps"], num_stages=TUNE["decode_stages"] if space.large_tiles else 2,
            )  # fmt: skip
        return out

    def _prepare_heads(self, qkv: Product, weights: AttentionWeights, cache: tuple) -> None:
        query, key = weights.query_norm, weights.key_norm
        if qkv.delta is None and weights.rotary is None and weights.cache is None and query is None:
            return
        pairs = _padded(weights.head_size) // 2
        block = 1024 // pairs
        norms = (query.weight, key.weight) if query and key else (None, None)
        sites = (query.site, key.site, query.eps) if query and key else (0, 0, 0.0)
        fused.prepare_heads[self._room.tokens, cdiv(weights.heads + 2 * weights.kv_heads, block)](
            qkv.base, qkv.delta, self.positions, self.rows, weights.rotary, *cache, *norms, self._space.arena,
            self._adapters if query else None, *sites, weights.heads, weights.kv_heads, weights.head_size,
            0 if weights.rotary is None else weights.rotary.shape[2], block, pairs,
        )  # fmt: skip


def _padded(head_size: int) -> int:
    return max(16, next_power_of_2(head_size))
