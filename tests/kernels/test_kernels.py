"""Each kernel against its definition: the CPU's, and the Triton ones under the interpreter or on a
GPU.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from manylora.kernels import table
from manylora.kernels.cpu import CpuKernels
from manylora.kernels.cpu.sampling import sample as cpu_sample
from manylora.kernels.cuda import TritonKernels
from manylora.kernels.cuda.mixer import start_mixers
from manylora.kernels.cuda.sampling.sample import sample
from manylora.kernels.cuda.work import Geometry, LoraMode, Work
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.formats import Dense
from manylora.kernels.interface import (
    EmbeddingWeights,
    Group,
    LinearOutput,
    LinearWeights,
    NormWeights,
    Spans,
)
from manylora.kernels.mixers.attention import ATTENTION, AttentionWeights, cudnn
from manylora.kernels.mixers.delta import DELTA, DeltaWeights
from manylora.kernels.table import BLOCK, Field, Layout, Resident
from tests.support.marks import WITHOUT_GPU
from tests.support.reference_kernels import ReferenceKernels

SITES = 4
ON_GPU = torch.cuda.is_available()
BENCHES = [
    pytest.param(("cpu", torch.float32, False), marks=WITHOUT_GPU, id="cpu"),
    pytest.param(("cpu", torch.float32), marks=WITHOUT_GPU, id="interpreted"),
    pytest.param(("cuda", torch.bfloat16), marks=pytest.mark.gpu, id="cuda"),
]


@pytest.fixture(params=BENCHES)
def bench(request):
    torch.manual_seed(0)
    return Bench(*request.param)


@pytest.fixture
def low_threshold(monkeypatch):
    """LoRA adds in place from a size that the interpreter can manage."""
    monkeypatch.setattr("manylora.kernels.cuda.workspace._SIDE_BY_SIDE", 512)


class Bench:
    """The kernels under test beside the naive ones, which work in float32 on the same rounded
    inputs.
    """

    def __init__(self, device, dtype, triton=True):
        self.device, self.dtype, self.triton, self.longest_cudnn = device, dtype, triton, (0, 0)

    def random(self, *shape, std=1.0):
        return (torch.randn(*shape, device=self.device) * std).to(self.dtype)

    def lay_out(self, adapters):
        """Spans' adapters in an arena, from {site: entry} each, for either dtype."""
        arenas = []
        for dtype in self.dtype, torch.float32:
            buffers = [torch.zeros(table.table_blocks(SITES, dtype) * BLOCK, dtype=dtype)]
            placed = []
            for entries in adapters:
                buffer, rows, _ = table.pack(entries or {}, {}, SITES, dtype)
                extras = any(
                    entry.keys() - {Field.RANK, Field.A, Field.B}
                    for entry in (entries or {}).values()
                )
                rank = int(rows[:, Field.RANK].max())
                layout = Layout(table=rows, rank=rank, extras=extras, attachments={}, settings=None)
                if any(
                    Field.INDEX in entry and Field.ROWS not in entry
                    for entry in (entries or {}).values()
                ):
                    layout = replace(layout, rank=0, extras=False, expert_rank=rank)
                placed.append(entries and (sum(map(len, buffers)) // BLOCK, layout))
                buffers.append(buffer)
            arena = torch.cat(buffers).to(self.device)
            arenas.append((arena, [place and Resident(arena, *place) for place in placed]))
        return arenas

    def kernels(self, counts, adapters=None, starts=None, mixers=None, paged=False, fuses=False):
        """`mixers` has one layer's weights for each kind."""
        mixers = mixers or {}
        attention = mixers.get(ATTENTION)
        (arena, ours), (_, theirs) = self.lay_out(adapters or [None] * len(counts))
        spans = [
            Spans(
                np.arange(len(counts))[::-1].copy(),
                np.array(starts or [0] * len(counts)),
                np.array(counts),
                [Group(adapter, index, index + 1) for index, adapter in enumerate(residents)],
            )
            for residents in (ours, theirs)
        ]
        if attention and attention.two_way_images:
            spans = [with_images(each) for each in spans]
        naive = ReferenceKernels(spans[1])
        if not self.triton:
            return CpuKernels(spans[0], torch.from_numpy(spans[0].positions)), naive
        space = Workspace(arena, len(counts), paged or max(counts) == 1)
        mixers = start_mixers({kind: [weights] for kind, weights in mixers.items()}, space)
        if attention:
            mixers[ATTENTION].longest_cudnn = self.longest_cudnn
        geometry = Geometry(space.paged, tuple(mixers.values()), fuses, space.has_wide_tiles)
        work = Work(spans[0], geometry, sum(counts))
        assert (work.needs.mode == LoraMode.FUSED) == fuses
        buffer = np.empty(work.needs.size, np.int32)
        work.write(buffer, work.needs, np.zeros(sum(counts)), None)
        space.scratch.fill_(torch.nan)
        return TritonKernels(
            space, mixers, work.needs, torch.from_numpy(buffer).to(self.device), work.host_plans
        ), naive

    def check(self, ours, reference, roundings=1):
        errors = (ours.float() - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-3)
        assert errors.max() < roundings * (1e-5 if self.dtype == torch.float32 else 1.5e-2)


def with_images(spans):
    """Make all but the first 3 of every 290 tokens an image, and shift the rotary positions."""
    positions = spans.positions
    span_ends = np.repeat(spans.starts + spans.counts - 1, spans.counts)
    image_ends = np.minimum(positions // 290 * 290 + 289, span_ends)
    last_keys = np.where(positions % 290 < 3, positions, image_ends)
    return replace(spans, last_keys=last_keys, rotary_shifts=-(spans.starts // 2))


def attention_weights(**changes):
    plain = AttentionWeights(
        heads=4,
        kv_heads=2,
        head_size=16,
        scale=0.25,
        causal=True,
        window=None,
        soft_cap=None,
        rotary=None,
    )
    return replace(plain, **changes)


def floats(*tensors):
    return [None if tensor is None else tensor.float().clone() for tensor in tensors]


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(
    "counts",
    [
        (1, 1, 1, 1, 1, 1),
        (3, 1, 2, 2, 1, 18),
        (70, 1, 2, 2, 440, 65),
        *[(9, 1, 2, 2, 3, 4100)] * ON_GPU,
    ],
    ids=sum,
)
def test_linear(bench, counts, extras, request):
    if not ON_GPU:
        request.getfixturevalue("low_threshold")
    inputs, widths = (4096, (1024, 528, 256 + 4 * extras)) if ON_GPU else (280, (40, 24, 20))

    def adapter(*ranks):
        entries = {site: {} for site in (1, 2, 3)}
        for entry, rank, width in zip(entries.values(), ranks, widths, strict=True):
            if rank:
                a, b = (
                    bench.random(rank, inputs, std=inputs**-0.5),
                    bench.random(rank, width, std=rank**-0.5),
                )
                entry |= {Field.RANK: rank, Field.A: a, Field.B: b}
            if extras and rank != 12:
                entry |= {Field.SCALE: torch.rand(width) + 0.5, Field.BIAS: torch.randn(width)}
        return entries

    large = 256 if ON_GPU else 36
    adapters = [
        None,
        adapter(12, 12, 12),
        adapter(12, 12, 12),
        adapter(12, 12, 12),
        adapter(1, 0, 17),
        adapter(0, large, 8),
    ]
    kernels, naive = bench.kernels(counts, adapters)
    x, weight = (
        bench.random(sum(counts), inputs),
        bench.random(sum(widths), inputs, std=inputs**-0.5),
    )
    bias = bench.random(sum(widths))
    reference = naive.linear(
        x.float(), LinearWeights(Dense(weight.float()), *floats(bias), 1, widths)
    ).total()
    bench.check(kernels.linear(x, LinearWeights(Dense(weight), bias, 1, widths)).total(), reference)
    base = torch.nn.functional.linear(*floats(x, weight, bias))
    assert ((reference - base).norm(dim=1) > 0.1).tolist() == [False] * counts[0] + [True] * sum(
        counts[1:]
    )


@pytest.mark.parametrize(("first", "adds_adapter"), [(0, True), (20, False)])
def test_embed(bench, first, adds_adapter):
    width = 1040
    index = torch.full((44,), -1).index_copy(0, torch.tensor([3, 22, 43]), torch.arange(3))
    rows = {Field.SIZE: 44, Field.COUNT: 3, Field.INDEX: index, Field.ROWS: bench.random(3, width)}
    lora = {
        Field.RANK: 3,
        Field.A: bench.random(44, 3),
        Field.B: bench.random(3, width),
        Field.SCALE: torch.rand(width),
    }
    kernels, naive = bench.kernels([2, 4, 4], [None, {2: rows}, {2: rows | lora}])
    ids = torch.tensor([3, 22, *[3, 22, 43, 25] * 2], dtype=torch.int32, device=bench.device)
    weights = EmbeddingWeights(bench.random(20, width), 2, first, adds_adapter, 1.5)
    bench.check(
        kernels.embed(ids, weights),
        naive.embed(ids, weights._replace(weight=weights.weight.float())),
    )


@pytest.mark.parametrize(("centered", "summed"), [(False, True), (True, True), (False, False)])
def test_norm(bench, centered, summed):
    width = 200
    own = {Field.SCALE: torch.randn(width)} | ({Field.BIAS: torch.randn(width)} if centered else {})
    kernels, naive = bench.kernels([2, 3, 1], [None, {1: own}, {2: own}])
    weight, bias = floats(bench.random(width), bench.random(width) if centered else None)
    weights = NormWeights(weight, bias, 1, 1e-5, centered)
    x, delta, residual = (
        bench.random(6, width) if summed or not index else None for index in range(3)
    )
    reference = naive.norm(LinearOutput(*floats(x, delta)), *floats(residual), weights, True)
    for ours, theirs in zip(
        kernels.norm(LinearOutput(x, delta), residual, weights, True), reference, strict=True
    ):
        bench.check(ours, theirs)


@pytest.mark.parametrize("scaled", [False, True])
def test_norm_onto_a_residual(bench, scaled):
    width = 200
    kernels, naive = bench.kernels([2, 3], [None, {1: {Field.SCALE: torch.randn(width)}}])
    weights = NormWeights(bench.random(width).float(), None, 1, 1e-5, False)
    x, delta, residual = (bench.random(5, width) for _ in range(3))
    scale = torch.tensor([0.7], device=bench.device) if scaled else None
    reference = naive.norm_onto(LinearOutput(*floats(x, delta)), residual.float(), weights, scale)
    bench.check(kernels.norm_onto(LinearOutput(x, delta), residual, weights, scale), reference)


def test_activate_times_some_columns_of_a_wider_tensor(bench):
    kernels, naive = bench.kernels([3])
    x, times = bench.random(3, 48, std=3), bench.random(3, 144)[:, 48:96]
    reference = naive.activate(LinearOutput(x.float()), "gelu_tanh", False, times.float())
    bench.check(kernels.activate(LinearOutput(x), "gelu_tanh", False, times), reference)


@pytest.mark.parametrize(
    ("activation", "gated"),
    [("silu", True), ("gelu", False), ("gelu_tanh", True), ("relu", False), ("relu2", False)],
)
def test_activate(bench, activation, gated):
    kernels, naive = bench.kernels([3])
    x = LinearOutput(bench.random(3, 2200, std=3), bench.random(3, 2200))
    bench.check(
        kernels.activate(x, activation, gated),
        naive.activate(LinearOutput(*floats(x.base, x.delta)), activation, gated),
    )


@pytest.mark.parametrize(
    ("widths", "gated"),
    [((80, 80), True), ((160,), True), ((72,), False), ((48, 112), True)],
    ids=str,
)
def test_expansion_inside_the_activation(bench, low_threshold, widths, gated):
    def adapter(*ranks):
        return {
            site: {
                Field.RANK: rank,
                Field.A: bench.random(rank, 64, std=0.1),
                Field.B: bench.random(rank, width, std=0.3),
            }
            for site, (rank, width) in enumerate(zip(ranks, widths, strict=False), 1)
            if rank
        }

    counts = [70, 380, 1, 65, 2]
    kernels, naive = bench.kernels(
        counts, [None, adapter(8, 16), adapter(0, 3), adapter(40, 5), adapter(2, 0)]
    )
    x, weight = bench.random(sum(counts), 64), bench.random(sum(widths), 64, std=0.1)
    reference = naive.activate(
        naive.linear(x.float(), LinearWeights(Dense(weight.float()), None, 1, widths)),
        "silu",
        gated,
    )
    bench.check(
        kernels.activate(
            kernels.linear(x, LinearWeights(Dense(weight), None, 1, widths)), "silu", gated
        ),
        reference,
    )


@pytest.mark.parametrize(
    ("widths", "activation", "gated"),
    [((256, 128, 128), None, False), ((128,), "gelu", False), ((128, 128), "silu", True)],
    ids=str,
)
def test_fused_product(bench, low_threshold, monkeypatch, widths, activation, gated):
    if ON_GPU and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    monkeypatch.setattr("manylora.kernels.cuda.work.FUSED_TOKENS", 513)
    inputs, counts = (768, [127, 20_000, 250, 1, 1000]) if ON_GPU else (128, [127, 250, 126, 127])

    def adapter(*ranks):
        return {
            site: {
                Field.RANK: rank,
                Field.A: bench.random(rank, inputs, std=inputs**-0.5),
                Field.B: bench.random(rank, width, std=rank**-0.5),
            }
            for site, (rank, width) in enumerate(zip(ranks, widths, strict=False), 1)
            if rank
        }

    adapters = [None, adapter(8, 16, 12), adapter(40, 0, 1), adapter(1, 17, 0), adapter(256, 3, 3)][
        : len(counts)
    ]
    x, weight = (
        bench.random(sum(counts), inputs),
        bench.random(sum(widths), inputs, std=inputs**-0.5),
    )
    bias = None if gated else bench.random(sum(widths))

    def run(kernels, x, weight, bias):
        product = kernels.linear(x, LinearWeights(Dense(weight), bias, 1, widths))
        return kernels.activate(product, activation, gated) if activation else product.total()

    kernels, naive = bench.kernels(counts, adapters, fuses=True)
    reference = run(naive, *floats(x, weight, bias))
    bench.check(run(kernels, x, weight, bias), reference)
    base = run(bench.kernels(counts)[1], *floats(x, weight, bias))
    assert ((reference - base).norm(dim=1) > 0.01).tolist() == [False] * counts[0] + [True] * sum(
        counts[1:]
    )


ATTENTIONS = {
    "grouped": {"heads": 6, "kv_heads": 2, "head_size": 128 if ON_GPU else 16},
    "window": {"head_size": 256 if ON_GPU else 16, "window": 70, "soft_cap": 5.0, "normed": True},
    "partial rotary": {"heads": 2, "head_size": 96 if ON_GPU else 24, "turned": 9},
    "no rotary": {"heads": 2, "head_size": 64 if ON_GPU else 16, "turned": 0},
    "gated, with sinks": {
        "head_size": 256 if ON_GPU else 16,
        "gated": True,
        "normed": True,
        "sinks": True,
        "turned": 4,
    },
    "shared": {"head_size": 512 if ON_GPU else 16, "stores": False, "normed": True, "window": 20},
    "values normed": {
        "heads": 8,
        "kv_heads": 1,
        "head_size": 512 if ON_GPU else 16,
        "normed": True,
        "norms_values": True,
    },
    "images": {
        "heads": 4 if ON_GPU else 2,
        "head_size": 128 if ON_GPU else 16,
        "two_way_images": True,
    },
    "images in a window": {
        "heads": 4 if ON_GPU else 2,
        "head_size": 256 if ON_GPU else 16,
        "two_way_images": True,
        "window": 20,
    },
    "tower": {"heads": 2, "head_size": 72 if ON_GPU else 24, "causal": False, "paged": False},
    "encoder": {"heads": 2, "head_size": 32, "causal": False, "turned": 0, "paged": False},
    "local encoder": {
        "heads": 2,
        "head_size": 64 if ON_GPU else 16,
        "causal": False,
        "window": 8,
        "paged": False,
    },
}


def check_attention(
    bench, counts, starts, pages, paged=True, turned=None, normed=False, sinks=False, **shape
):
    weights = attention_weights(**shape)
    size, longest = weights.head_size, max(map(sum, zip(counts, starts, strict=True)))
    angles = torch.rand(longest, size // 2 if turned is None else turned, device=bench.device) * 6
    weights = replace(
        weights,
        scale=size**-0.5,
        rotary=None if turned == 0 else torch.stack([angles.cos(), angles.sin()], 1),
    )
    if sinks:
        weights = replace(
            weights, sinks=bench.random(weights.heads).float() + 2, query_gain=angles[:, 0] / 4
        )
    adapters = None
    if normed:
        query, key = (
            NormWeights(bench.random(size).float(), None, site, 1e-6, False) for site in (0, 1)
        )
        weights = replace(weights, query_norm=query, key_norm=key)
        adapters = [{index % 3: {Field.SCALE: torch.randn(size)}} for index in range(len(counts))]
    reference = weights
    if paged:  # in use are the last pages, shuffled; whatever else the kernels read is NaN
        used = len(counts) * (longest // 16 + 1)
        page_table = torch.randperm(used, device=bench.device).int().view(len(counts), -1)
        small = torch.full((2, used * 16, weights.kv_heads, size), torch.nan, device=bench.device)
        for row, (start, count) in enumerate(zip(starts[::-1], counts[::-1], strict=True)):
            slots = (
                page_table[row, :, None] * 16 + torch.arange(16, device=bench.device)
            ).flatten()
            slots = slots[
                max(start - (weights.window or start), 0) : start + (0 if weights.stores else count)
            ]
            small[:, slots] = bench.random(2, len(slots), weights.kv_heads, size).float()
        cache = torch.empty(
            2, max(pages, used) * 16, *small.shape[2:], dtype=bench.dtype, device=bench.device
        )
        cache[:, -used * 16 :] = small
        reference = replace(weights, cache=small, page_table=page_table)
        weights = replace(weights, cache=cache, page_table=page_table + max(pages - used, 0))
    kernels, naive = bench.kernels(counts, adapters, starts, {ATTENTION: weights}, paged)
    kernels = kernels.mixer(ATTENTION)
    width = (weights.heads * (1 + weights.gated) + 2 * weights.kv_heads * weights.stores) * size
    qkv = LinearOutput(bench.random(sum(counts), width), bench.random(sum(counts), width))
    expected = naive.attend(
        naive.store(LinearOutput(*floats(qkv.base, qkv.delta)), reference), reference
    )
    for _ in range(2 if ON_GPU else 1):
        bench.check(
            kernels.attend(
                kernels.store(LinearOutput(qkv.base.clone(), qkv.delta), weights), weights
            ),
            expected,
        )
    if paged:
        bench.check(cache[:, -used * 16 :].nan_to_num(), small.nan_to_num())


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attend(bench, name):
    counts, starts = [1, 5, 1, 70, 1, 3], [0, 140, 400, 0, 16, 15]
    if ON_GPU:
        counts, starts = [*counts, 700, 1, 300], [*starts, 0, 9000, 1003]
    check_attention(
        bench,
        counts,
        starts if ATTENTIONS[name].get("paged", True) else [0] * len(counts),
        0,
        **ATTENTIONS[name],
    )


@pytest.mark.parametrize("name", [name for name in ATTENTIONS if "paged" not in ATTENTIONS[name]])
def test_few_sequences_attend_with_their_splits_merged_apart(bench, monkeypatch, name):
    if not ON_GPU:  # so that the interpreter's few splits take several turns too
        monkeypatch.setattr("manylora.kernels.mixers.attention.cuda._MERGED_APART", 4)
    starts = [0, 140, 9000 if ON_GPU else 1200, 16]
    check_attention(bench, [1, 3, 1, 1], starts, 0, **ATTENTIONS[name])


@pytest.mark.parametrize("name", ["images", "images in a window"])
def test_an_image_is_seen_across_the_cpus_blocks_of_queries(name):
    bench = Bench("cpu", torch.float32, triton=False)
    check_attention(bench, [600, 300], [0, 100], 0, **ATTENTIONS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [{}, {"window": 150, "sinks": True}], ids=["full", "window"])
def test_few_sequences_decode_over_long_contexts(shape):
    starts = [0, 127, 128, 1000, 20_000]
    check_attention(
        Bench("cuda", torch.bfloat16), [1] * 5, starts, 0, heads=8, head_size=128, **shape
    )


@pytest.mark.parametrize("paged", [True, False])
def test_attention_goes_on_from_cudnn(bench, monkeypatch, paged):
    if not bench.triton or (ON_GPU and torch.cuda.get_device_capability() < (9, 0)):
        pytest.skip("only from Hopper on")
    grain, attend, seen = 1024 if ON_GPU else 64, cudnn._attend, []

    def stand_in(queries, keys, values, scale, causal):
        seen.append((len(keys) // grain, causal))
        if ON_GPU:
            return attend(queries, keys, values, scale, causal)
        keys, values = (each.repeat_interleave(2, 1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
        scores += torch.full_like(scores, -torch.inf).triu(1 if causal else len(keys))
        return torch.einsum("hqk,khd->qhd", scores.softmax(2), values), scores.logsumexp(2).T

    monkeypatch.setattr(cudnn, "_attend", stand_in)
    monkeypatch.setattr(cudnn, "suits", cudnn.suits if ON_GPU else lambda *_: True)
    lengths = range(grain, 9 * grain, grain)
    for name, value in {
        "lists.GRAIN": grain,
        "cudnn.GRAIN": grain,
        "lists.OPENINGS": lengths,
        "lists.PREFIXES": lengths,
    }.items():
        monkeypatch.setattr(f"manylora.kernels.mixers.attention.{name}", value)
    bench.longest_cudnn = grain, 2 * grain
    counts, starts = (
        [3, 2 * grain + 5, *[2 * grain] * paged],
        [7 * paged, 0, *[2 * grain + 20] * paged],
    )
    check_attention(bench, counts, starts, 0, paged, head_size=128 if ON_GPU else 16)
    assert seen == [(1, True), (1, False), *[(2, False)] * 2 * paged] * (1 + ON_GPU)


@pytest.mark.gpu
def test_attend_past_two_billion_cache_elements():
    bench = Bench("cuda", torch.bfloat16)
    check_attention(bench, [1, 200, 1], [3000, 77, 5], 140_000, heads=32, kv_heads=8, head_size=128)


@pytest.mark.parametrize("kept", [True, False], ids=["in steps", "whole"])
def test_recur(bench, kept):
    heads, key_heads, key, value = (8, 4, 128, 128) if ON_GPU else (2, 1, 16, 64)
    steps = [[1, 2, 37], [19, 1, 1], [1, 1, 2]] if kept else [[1, 20, 3]]
    if ON_GPU:
        steps = [[*counts, more] for counts, more in zip(steps, (200, 129, 1), strict=False)]
    channels, lengths = (
        2 * key_heads * key + heads * value,
        [sum(counts) for counts in zip(*steps, strict=True)],
    )
    shape = {"heads": heads, "key_heads": key_heads, "key_size": key, "value_size": value}
    convolution, time_bias, gain = floats(
        bench.random(4, channels), bench.random(heads), bench.random(value)
    )
    rates, norm = (
        -torch.logspace(-3, 1, heads, device=bench.device),
        NormWeights(gain, None, 1, 1e-6, False),
    )
    weights = DeltaWeights(
        **shape, convolution=convolution, rates=rates, time_bias=time_bias, norm=norm
    )
    adapters = [{index % 2: {Field.SCALE: torch.randn(value)}} for index in range(len(lengths))]
    base, delta = (bench.random(sum(lengths), channels + heads * (value + 2)) for _ in range(2))
    base[:, :channels] += 2  # alike keys are the hard case for the triangular system
    expected = bench.kernels(lengths, adapters)[1].recur(
        LinearOutput(*floats(base, delta)), weights
    )
    if kept:
        pages = torch.full((5, heads * value * key + 4 * channels), torch.nan, device=bench.device)
        state, history = (
            pages[:, 4 * channels :].view(5, heads, value, key),
            pages[:, : 4 * channels].view(5, 4, -1),
        )
        table = torch.tensor(
            [[3, 0], [1, 0], [4, 0], [2, 0]], dtype=torch.int32, device=bench.device
        )
        weights = replace(weights, state=state, history=history, page_table=table)
    starts, firsts = np.zeros(len(lengths), int), np.cumsum(lengths) - lengths
    for counts in steps:
        tokens = np.concatenate(
            [np.arange(first, first + n) for first, n in zip(firsts + starts, counts, strict=True)]
        )
        kernels, _ = bench.kernels(counts, adapters, starts.tolist(), {DELTA: weights}, paged=kept)
        kernels = kernels.mixer(DELTA)
        bench.check(
            kernels.recur(LinearOutput(base[tokens], delta[tokens]), weights), expected[tokens], 3
        )
        starts += counts


def test_sample(bench):
    if not bench.triton:
        pytest.skip("the CPU's sampler is the reference here")
    width = 128_257 if ON_GPU else 9000
    cuts = [
        (0, 1, 0),
        (5, 1, 0),
        (0, 0.7, 0),
        (0, 1, 0.2),
        (40, 0.5, 0.01),
        (1, 1, 0),
        (10**6, 0.9, 0),
    ]
    knobs = [
        (temperature, *cut, draw)
        for cut in cuts
        for temperature, draw in [(0.7, 0.13), (1.0, 0.81)]
    ]
    knobs = torch.tensor(
        [*knobs, *[(0, 0, 1, 0, 0)] * 2, *[(1, 3, 0.5, 0, 0.5)] * 2], device=bench.device
    )
    knobs = torch.cat([knobs, torch.ones_like(knobs[:, :1])], 1)
    logits = torch.randn(len(knobs), width, device=bench.device) * 2
    logits[:, ::3] = -torch.inf
    logits[-3, 77], logits[-2, 5], logits[-1] = torch.nan, torch.inf, -torch.inf
    tokens = sample(logits, told := knobs.clone())
    knobs = knobs.cpu()
    assert tokens.tolist() == cpu_sample(logits.cpu(), knobs).tolist()
    assert told[:, -1].tolist() == knobs[:, -1].tolist() and (told[:2, -1] != 1).all()
    assert tokens[-4:].tolist() == [logits[-4].argmax().item(), -1, -1, -1]
    assert (tokens != logits.argmax(1))[:-4].sum() > 5
