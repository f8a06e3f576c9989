"""The experts' kernels against their definition: the CPU's, and the Triton ones interpreted or on a
GPU.
"""

from dataclasses import replace

import pytest
import torch

from manylora.kernels.cuda import experts
from manylora.kernels.cuda.quantized import fp8, packed
from manylora.kernels.cuda.workspace import read_device_info
from manylora.kernels.formats import Dense, Unrounded, e2m1_blocks
from manylora.kernels.formats.rounding import to_fp8, to_groups
from manylora.kernels.interface import (
    ExpertWeights,
    LinearOutput,
    LinearWeights,
    Routing,
    RoutingRule,
    SharedExpert,
)
from manylora.kernels.table import Field
from tests.kernels.test_kernels import ON_GPU, Bench, bench, floats  # noqa: F401

COUNT, TOP, HIDDEN, WIDTH = (24, 4, 1056, 352) if ON_GPU else (3, 2, 160, 32)

FP8_ERROR = 0.05 if ON_GPU else 0.5
"""Of a row in FP8. The interpreter halves a value that rounds up to a power of two."""


def make_weights(bench, **changes):
    parts = 2 if changes.get("gated", True) else 1
    gate_up = bench.random(COUNT, parts * WIDTH, HIDDEN, std=HIDDEN**-0.5)
    down = bench.random(COUNT, HIDDEN, WIDTH, std=WIDTH**-0.5)
    sizes = {
        "count": COUNT,
        "top": TOP,
        "hidden": HIDDEN,
        "width": WIDTH,
        "site": 1,
        "activation": "silu",
    }
    theirs = ExpertWeights(gate_up=gate_up.float(), down=down.float(), **sizes | changes)
    stacks = {"gate_up": gate_up, "down": down}
    return replace(
        theirs,
        **{
            k: list(map(Dense, [v.flatten(0, 1)] if bench.triton else v)) for k, v in stacks.items()
        },
    ), theirs


def make_adapter(bench, ranks, parts=(0, 1, 2), shared=False, down=2):
    """Experts take the ranks in turn. With `shared`, they have one factor on the hidden side."""
    ranks, entries = torch.tensor((ranks * COUNT)[:COUNT]), {}
    starts = ranks.cumsum(0) - ranks
    for part in parts:
        inputs, outputs = (WIDTH, HIDDEN) if part == down else (HIDDEN, WIDTH)
        slices = torch.stack(
            [ranks, starts * (not shared or part == down), starts * (not shared or part < down)], 1
        )
        rows = (slices[:, 1:] + ranks[:, None]).amax(0).tolist()
        a, b = (
            bench.random(rows[0], inputs, std=inputs**-0.5),
            bench.random(rows[1], outputs, std=ranks.max() ** -0.5),
        )
        sizes = {Field.RANK: int(ranks.max()), Field.COUNT: rows[0], Field.SIZE: rows[1]}
        entries[1 + part] = {Field.A: a, Field.B: b, Field.INDEX: slices, **sizes}
    return entries


def row_errors(ours, reference):
    return (ours - reference).norm(dim=1) / reference.norm(dim=1)


CASES = {
    "one": ((1,), 0),
    "decoding": ((1, 1, 2, 1, 1), 1),
    "skewed": ((30, 3, 1, 12, 2), 2),
    "prefill": ((70, 1, 2, 2, 60), 3),
}
if ON_GPU:
    CASES |= {
        "long-in-a-graph": ((900, 1, 300, 2000, 33), 3),
        "long": ((900, 1, 300, 2000, 33), 3),
        "skewed-decoding": ((9, 9, 9, 9, 9), 1),
    }


@pytest.mark.parametrize("adapted", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_experts(bench, case, adapted):
    counts, tiling = CASES[case]
    if bench.triton and not ON_GPU and not adapted and case != "decoding":
        pytest.skip("the interpreter is slow")
    tokens, extras = sum(counts), {}
    if case in ("decoding", "prefill"):
        extras = {
            "gate_up_bias": bench.random(COUNT, 2 * WIDTH),
            "down_bias": bench.random(COUNT, HIDDEN),
        }
        extras["clamp"] = 1.5, 1.702
    adapters = [
        make_adapter(bench, [16]),
        None,
        make_adapter(bench, [5], shared=True),
        make_adapter(bench, [70, 0, 17], parts=(1, 2)),
        make_adapter(bench, [1], parts=(0,)),
    ]
    kernels, naive = bench.kernels(counts, adapters[: len(counts)] if adapted else None)
    ours, theirs = make_weights(bench, **extras)
    x, logits = bench.random(tokens, HIDDEN), torch.randn(tokens, COUNT, device=bench.device)
    logits[:, :TOP] += 9 * ("skewed" in case)
    routing = naive.route(LinearOutput(logits), RoutingRule(TOP), None)
    shared = (
        [bench.random(tokens, width) for width in (HIDDEN, HIDDEN, 1, 1)]
        if case == "skewed"
        else None
    )

    def share(tensors):
        if tensors:
            return lambda: SharedExpert(LinearOutput(*tensors[:2]), LinearOutput(*tensors[2:]))

    reference = naive.experts(x.float(), routing, theirs, share(shared and floats(*shared)))
    routing = Routing(routing.experts.int(), routing.shares)
    if "graph" in case and adapted:
        kernels._expert_adapters = kernels._expert_adapters._replace(rank=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(experts, "choose_tiling", lambda *_: experts.TILINGS[tiling])
        bench.check(out := kernels.experts(x, routing, ours, share(shared)), reference)
        if ON_GPU:
            assert all(
                torch.equal(kernels.experts(x, routing, ours, share(shared)), out) for _ in range(5)
            )
    if adapted:
        plain = bench.kernels(counts)[1].experts(
            x.float(), routing, theirs, share(shared and floats(*shared))
        )
        assert (reference - plain)[: counts[0]].norm(dim=1).min() > 0.3


@pytest.mark.parametrize(("counts", "tiling"), [((2, 1, 2), 1), ((20, 3, 9), 3)])
def test_ungated_experts_beside_a_plain_shared_one(bench, counts, tiling, monkeypatch):
    adapters = [
        make_adapter(bench, [16], parts=(0, 1), down=1),
        None,
        make_adapter(bench, [20], parts=(0, 1), shared=True, down=1),
    ]
    kernels, naive = bench.kernels(counts, adapters)
    ours, theirs = make_weights(bench, gated=False, activation="relu2")
    x, shared = bench.random(2, sum(counts), HIDDEN)
    logits = LinearOutput(torch.randn(len(x), COUNT, device=bench.device))
    routing = naive.route(logits, RoutingRule(TOP), None)
    monkeypatch.setattr(experts, "choose_tiling", lambda *_: experts.TILINGS[tiling])
    reference = naive.experts(
        x.float(), routing, theirs, lambda: SharedExpert(LinearOutput(shared.float()))
    )
    routing = Routing(routing.experts.int(), routing.shares)
    mixed = kernels.experts(x, routing, ours, lambda: SharedExpert(LinearOutput(shared)))
    bench.check(mixed, reference)


@pytest.mark.parametrize(("tokens", "tiling"), [(5, 1), *[(200, 2), (700, 3)] * ON_GPU])
def test_packed_experts(bench, tokens, tiling, monkeypatch):
    if not bench.triton:
        pytest.skip("a CPU expands quantized weights")

    def mxfp4(outputs, inputs):
        shapes = (
            (256, 0, (COUNT * outputs, inputs // 2)),
            (124, 120, (COUNT * outputs, inputs // 32)),
        )
        return e2m1_blocks(
            *(
                torch.randint(low, high, shape, device=bench.device).byte()
                for high, low, shape in shapes
            )
        )

    codes = {"gate_up": mxfp4(2 * WIDTH, HIDDEN), "down": mxfp4(HIDDEN, WIDTH)}
    _, theirs = make_weights(bench, down_bias=bench.random(COUNT, HIDDEN))
    theirs = replace(
        theirs, **{name: each.values().unflatten(0, (COUNT, -1)) for name, each in codes.items()}
    )
    card = read_device_info(torch.device(bench.device))
    ours = replace(
        theirs, **{name: [packed.pack(each, bench.dtype, card)] for name, each in codes.items()}
    )
    kernels, naive = bench.kernels((tokens, 1), [make_adapter(bench, [4]), None])
    x = bench.random(tokens + 1, HIDDEN)
    routing = naive.route(
        LinearOutput(torch.randn(len(x), COUNT, device=bench.device)), RoutingRule(TOP), None
    )
    monkeypatch.setattr(experts, "choose_tiling", lambda *_: experts.TILINGS[tiling])
    out = kernels.experts(x, Routing(routing.experts.int(), routing.shares), ours, None)
    bench.check(out, naive.experts(x.float(), routing, theirs, None))


@pytest.mark.parametrize(
    ("tokens", "tiling", "in_blocks"),
    [(1, 0, True), (4, 1, False), (9, 3, True), *[(150, 2, True), (1500, 3, False)] * ON_GPU],
)
def test_fp8_experts(bench, tokens, tiling, in_blocks, monkeypatch):
    """Each product's input is rounded row by row, and LoRA reads it unrounded."""
    card = read_device_info(torch.device(bench.device))
    if not bench.triton or (ON_GPU and not card.has_fp8):
        pytest.skip("needs the FP8 type")
    if not ON_GPU:
        bench.dtype = torch.float16
        card = card._replace(capability=90)
        monkeypatch.setattr("manylora.kernels.cuda.workspace.read_device_info", lambda _: card)
    biases = {
        "gate_up_bias": bench.random(COUNT, 2 * WIDTH),
        "down_bias": bench.random(COUNT, HIDDEN),
    }
    ours, _ = make_weights(bench, **biases)
    values, stacks = [], {}
    for name in "gate_up", "down":
        matrix = getattr(ours, name)[0].tensor
        matrix = matrix * (0.5 + torch.rand_like(matrix[:, :1]))
        codes = to_groups(matrix, "e4m3", 128) if in_blocks else to_fp8(matrix)
        stacks[name] = [fp8.pack(replace(codes, rounds_inputs=True), bench.dtype, card)]
        values.append(codes.values().unflatten(0, (COUNT, -1)))
    adapter = make_adapter(bench, [16])
    kernels, naive = bench.kernels((tokens, 2), [adapter, None])
    x = bench.random(tokens + 2, HIDDEN)
    logits = LinearOutput(torch.randn(len(x), COUNT, device=bench.device))
    chosen, shares = naive.route(logits, RoutingRule(TOP), None)
    monkeypatch.setattr(experts, "choose_tiling", lambda *_: experts.TILINGS[tiling])
    rounded = []
    empty_like = fp8.Fp8Activations.empty_like
    monkeypatch.setattr(
        fp8.Fp8Activations, "empty_like", lambda x: rounded.append(empty_like(x)) or rounded[-1]
    )
    out = kernels.experts(x, Routing(chosen.int(), shares), replace(ours, **stacks), None)

    # A value near a tie may round either way, so the reference takes the kernels' own codes.
    x_fp8, inner_fp8 = (codes.float() * scales for codes, scales in rounded)
    assert row_errors(x_fp8, x.float()).max() < FP8_ERROR
    inner_fp8 = inner_fp8.unflatten(0, (-1, TOP))
    reference = torch.zeros_like(x_fp8)
    for expert in range(COUNT):
        token, choice = (chosen == expert).nonzero().T

        def update(x, site, expert=expert, token=token):
            a, b = (adapter[site][f][16 * expert :][:16].float() for f in (Field.A, Field.B))
            return x.float() @ a.T @ b * (token < tokens)[:, None]

        gate, up = (x_fp8[token] @ values[0][expert].T + ours.gate_up_bias[expert]).chunk(2, 1)
        inner = torch.nn.functional.silu(gate + update(x[token], 1)) * (up + update(x[token], 2))
        assert (row_errors(inner_fp8[token, choice], inner) < FP8_ERROR).all()
        y = inner_fp8[token, choice] @ values[1][expert].T + ours.down_bias[expert]
        reference[token] += (y + update(inner, 3)) * shares[token, choice, None]
    assert row_errors(out, reference).max() < (0.015 if ON_GPU else 0.002)


def test_adapters_that_leave_experts_alone_launch_nothing_there():
    bench, launched = Bench("cpu", torch.float32), []
    elsewhere = {0: {Field.RANK: 2, Field.A: torch.ones(2, HIDDEN), Field.B: torch.ones(2, HIDDEN)}}
    for adapter in elsewhere, make_adapter(bench, [2]):
        kernels, _ = bench.kernels((2,), [adapter])
        kernels._launch = lambda kernel, *_, **__: launched[-1].append(kernel.__name__)
        launched.append([])
        kernels.experts(
            torch.ones(2, HIDDEN), Routing(*torch.zeros(2, 2, TOP)), make_weights(bench)[0], None
        )
    assert (
        launched[0] == ["list_pairs", "multiply", "multiply", "combine"]
        and launched[1].count("update") == 2
    )


RULES = {
    "softmax": RoutingRule(6),
    "unnormalised": RoutingRule(6, normalise=False),
    "softmax-groups": RoutingRule(6, normalise=False, groups=10, top_groups=3, scale=16.0),
    "sigmoid": RoutingRule(6, sigmoid=True, eps=0.01),
    "sigmoid-groups": RoutingRule(6, sigmoid=True, groups=5, top_groups=2, scale=2.5),
}


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_route(bench, rule):
    kernels, naive = bench.kernels((4,))
    logits = LinearOutput(*(torch.randn(4, 100, device=bench.device) for _ in range(2)))
    logits.base[3] = torch.nan
    bias = torch.randn(100, device=bench.device) / 4 - 2 if rule.sigmoid else None
    ours = kernels.route(logits, rule, bias)
    theirs = naive.route(logits, rule, bias)
    assert ours.experts[:3].tolist() == theirs.experts[:3].tolist()
    assert torch.allclose(ours.shares[:3], theirs.shares[:3], atol=1e-6)
    overflowed = set(ours.experts[3].tolist())
    assert len(overflowed) == 6 and overflowed < set(range(100)) and ours.shares[3].isnan().all()


def test_a_routers_logits_stay_in_float32(bench):
    if bench.dtype == torch.float32:
        bench.dtype = torch.float16
    factors = {Field.A: bench.random(2, HIDDEN, std=0.01), Field.B: bench.random(2, 16)}
    kernels, naive = bench.kernels((2, 3), [{0: {Field.RANK: 2, **factors}}, None])
    x = bench.random(5, HIDDEN)
    weight = bench.random(16, HIDDEN, std=HIDDEN**-0.5)
    logits = kernels.linear(x, LinearWeights(Unrounded(weight), None, 0, (16,))).total()
    reference = naive.linear(x.float(), LinearWeights(Dense(weight.float()), None, 0, (16,))).base
    assert (logits - reference)[2:].abs().max() < 2e-5
    assert (logits - reference)[:2].abs().max() < 0.02
