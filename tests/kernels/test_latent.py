"""Latent attention against its expanded form, in which each head has keys and values of its own."""

from dataclasses import replace

import pytest
import torch

from manylora.kernels.formats import Dense
from manylora.kernels.functional import from_cache, to_cache
from manylora.kernels.interface import LinearOutput, LinearWeights, NormWeights
from manylora.kernels.mixers.latent import LATENT, LatentWeights
from manylora.kernels.table import Field
from tests.kernels.test_kernels import ON_GPU, bench  # noqa: F401

# On a GPU they are GLM-4.7-Flash's.
HEADS, QUERY, SIZE, PLAIN, ROTATED, VALUE = (
    (20, 768, 512, 192, 64, 256) if ON_GPU else (3, 24, 40, 12, 8, 20)
)
OUTPUTS = HEADS * (PLAIN + VALUE)
CASES = {
    # The tokens of each span, and those before it.
    "decoding": ((1, 1, 1, 1), (0, 17, 5, 290)),
    "mixed": ((19, 1, 2, 3), (0, 30, 15, 33)),
    "whole": ((18, 1, 5, 2), None),
}
if ON_GPU:
    CASES |= {"long": ((700, 1, 130, 65), (3000, 9000, 0, 63))}
CASES["fp8"] = CASES["large"] = CASES["mixed"]


def make_adapters(bench):
    def lora(rank):
        a = bench.random(rank, SIZE, std=SIZE**-0.5)
        return {Field.RANK: rank, Field.A: a, Field.B: bench.random(rank, OUTPUTS, std=rank**-0.5)}

    def floats(size):
        return torch.rand(size) + 0.5

    extras = lora(3) | {Field.SCALE: floats(OUTPUTS), Field.BIAS: floats(OUTPUTS)}
    norms = {1: {Field.SCALE: floats(SIZE)}, 2: {Field.SCALE: floats(QUERY)}}
    return [{0: lora(20)}, None, {0: extras} | norms, {0: lora(16)}]


def rotated(x, angles, interleaved):
    pairs = x.unflatten(-1, (-1, 2)) if interleaved else x.unflatten(-1, (2, -1)).mT
    turned = torch.view_as_complex(pairs.contiguous()) * torch.complex(*angles.unbind(1))[:, None]
    return torch.view_as_real(turned).mT.flatten(-2)


def expanded_attention(naive, queries, contexts, weights):
    """`contexts` has each span's latents and rotated keys, from its sequence's start."""
    spans = naive.spans
    matrix = Dense(weights.expansion.flatten(0, 1).float())
    outputs = []
    for span, context in enumerate(contexts):
        adapter = spans.groups[span].adapter
        naive.adapted = [(adapter, slice(None))] if adapter else []
        latents, shared_keys = context.split([SIZE, ROTATED], 1)
        heads = naive.linear(latents, LinearWeights(matrix, None, 0, (OUTPUTS,))).base
        keys, values = heads.unflatten(1, (HEADS, -1)).split([PLAIN, VALUE], 2)
        keys = torch.cat([keys, shared_keys[:, None].expand(-1, HEADS, -1)], 2)
        positions = torch.arange(spans.starts[span], len(context), device=context.device)
        own = queries[spans.bounds[span] : spans.bounds[span + 1]].unflatten(1, (HEADS, -1))
        turned = rotated(own[..., PLAIN:], weights.rotary[positions], weights.interleaved)
        own = torch.cat([own[..., :PLAIN], turned], 2) * weights.query_gain[positions, None, None]
        scores = torch.einsum("qhd,khd->hqk", own, keys) * weights.scale
        scores[:, torch.arange(len(context), device=own.device) > positions[:, None]] = -torch.inf
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), values).flatten(1))
    return torch.cat(outputs)


@pytest.mark.parametrize("case", CASES)
def test_absorbed_equals_expanded(bench, case, monkeypatch):
    if case == "large":
        from manylora.kernels.mixers.latent import cuda

        monkeypatch.setattr(cuda.CudaLatent, "is_large", lambda *_: True)
        monkeypatch.setattr(cuda, "_LARGE_ROWS", 16)
        monkeypatch.setattr(cuda, "_FEWEST_FUSED", 3)
        monkeypatch.setattr(cuda, "_SPARE_TILES", 0)
    counts, starts = CASES[case]
    device = bench.device
    pages = (max(counts) + max(starts or [0])) // 16 + 1
    angles = torch.rand(16 * pages, ROTATED // 2, device=device) * 6
    weights = LatentWeights(
        heads=HEADS,
        latent_size=SIZE,
        plain_size=PLAIN,
        rotated_size=ROTATED,
        value_size=VALUE,
        scale=0.7 * (PLAIN + ROTATED) ** -0.5,
        expansion=bench.random(HEADS, PLAIN + VALUE, SIZE, std=SIZE**-0.5),
        site=0,
        latent_norm=NormWeights(torch.rand(SIZE, device=device) + 0.5, None, 1, 1e-6, False),
        query_norm=NormWeights(torch.rand(QUERY, device=device) + 0.5, None, 2, 1e-6, False),
        rotary=torch.stack([angles.cos(), angles.sin()], 1),
        interleaved=case != "mixed",
        query_gain=torch.rand(16 * pages, device=device) + 0.5,
        cache_dtype=torch.uint8 if case == "fp8" else bench.dtype,
    )
    slots = []
    if starts:
        table = torch.randperm(4 * pages, device=device).view(4, pages).int()
        cache = bench.random(64 * pages, SIZE + ROTATED)
        for row, start, count in zip(table.flip(0), starts, counts, strict=True):
            own = (row[:, None] * 16 + torch.arange(16, device=device)).flatten()
            cache[own[start:]] = torch.nan  # what other sequences left must not be read
            slots.append(own[: start + count])
        cache = to_cache(cache, cache.new_empty(0, dtype=weights.cache_dtype))
        weights = replace(weights, cache=cache, page_table=table)
    mixers = {LATENT: weights}
    kernels, naive = bench.kernels(counts, make_adapters(bench), starts, mixers, bool(starts))
    operations = kernels.mixer(LATENT)
    tokens = sum(counts)

    compressed = bench.random(2, tokens, QUERY + SIZE + ROTATED)
    normed, latents = operations.store(LinearOutput(*compressed), weights)
    query, latent, key = compressed.float().sum(0).split([QUERY, SIZE, ROTATED], 1)
    bench.check(normed, naive.norm(LinearOutput(query), None, weights.query_norm, False)[0])
    latent = naive.norm(LinearOutput(latent), None, weights.latent_norm, False)[0]
    key = rotated(key[:, None], weights.rotary[naive.spans.positions], weights.interleaved)
    stored = from_cache(latents, torch.float32)
    contexts = [stored[own] for own in slots] or stored.split(counts)
    written = torch.cat([own[-count:] for own, count in zip(contexts, counts, strict=True)])
    expected = torch.cat([latent, key[:, 0]], 1)
    if case == "fp8":
        assert torch.allclose(written, expected, rtol=0.07, atol=0.002)
    else:
        bench.check(written, expected)

    queries = bench.random(2, tokens, HEADS * (PLAIN + ROTATED))
    reference = expanded_attention(naive, queries.float().sum(0), contexts, weights)
    out = operations.attend(LinearOutput(*queries), latents, weights)
    bench.check(out, reference, roundings=3)
    plain = expanded_attention(
        bench.kernels(counts, None, starts)[1], queries.float().sum(0), contexts, weights
    )
    assert ((plain - reference).norm(dim=1) > 0.2 * reference.norm(dim=1)).sum() == tokens - 1
