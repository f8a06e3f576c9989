"""Times one layer of Qwen3-30B-A3B's experts on a GPU: with the tiles in use, and with each of
several others.

    python benchmarks/expert_tiles.py [--fp8] [TOKENS...]

Times are microseconds for the whole layer, from the list of pairs to the weighted sum, as a CUDA
graph. Each line changes one kernel's tile. The adapters are of rank 16: one for a single token, and
otherwise eight.
"""

import argparse
import contextlib
import itertools
import multiprocessing
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import torch
from triton import TritonError

from manylora.kernels import table
from manylora.kernels.cuda import experts
from manylora.kernels.cuda.experts.tilings import ExpertTile, Fp8Tile
from manylora.kernels.cuda.quantized.fp8 import pack
from manylora.kernels.cuda.side_streams import SideStreams
from manylora.kernels.cuda.workspace import read_device_info
from manylora.kernels.formats import Dense
from manylora.kernels.formats.rounding import to_groups
from manylora.kernels.interface import ExpertWeights, LinearOutput, RoutingRule, launch
from manylora.kernels.table import BLOCK, Field

COUNT, TOP, HIDDEN, WIDTH, RANK, ADAPTERS = 128, 8, 2048, 768, 16, 8
PROCESSES = 10


PRODUCTS = (
    [ExpertTile(16, 64, 512, 4, 4), ExpertTile(16, 128, 256, 4, 5)],
    [ExpertTile(16, 64, 256, 4, 3), ExpertTile(16, 128, 256, 4, 4)],
    [ExpertTile(64, 256, 128, 4, 3), ExpertTile(32, 128, 128, 4, 4)],
    [
        ExpertTile(128, 128, 128, 4, 3),
        ExpertTile(128, 128, 128, 8, 3),
        ExpertTile(128, 256, 128, 8, 3),
    ],
)
UPDATES = (
    [ExpertTile(16, 128, 256, 4, 7, lanes=4)],
    [
        ExpertTile(16, 64, 128, 1, 5, lanes=4),
        ExpertTile(16, 64, 128, 2, 6, lanes=4),
        ExpertTile(16, 64, 128, 1, 8, lanes=8),
    ],
    [ExpertTile(16, 64, 128, 1, 5, lanes=2)],
    [],
)
FP8_PRODUCTS = (
    [Fp8Tile(16, 64, 6), Fp8Tile(16, 128, 4)],
    [Fp8Tile(16, 64, 4), Fp8Tile(16, 128, 4)],
    [Fp8Tile(32, 128, 3), Fp8Tile(64, 128, 4, in_halves=True)],
    [Fp8Tile(64, 128, 4), Fp8Tile(128, 128, 3, in_halves=True, repeats=2)],
)
SHRINKS = [
    ExpertTile(128, 32, 128, 4, 4),
    ExpertTile(64, 32, 128, 4, 4),
    ExpertTile(32, 32, 256, 2, 3),
]


def random(*shape, device="cuda"):
    return torch.empty(shape, device=device, dtype=torch.bfloat16).normal_(0, 0.02)


def stack(outputs, inputs, fp8):
    matrix = random(COUNT * outputs, inputs)
    if not fp8:
        return [Dense(matrix)]
    codes = replace(to_groups(matrix, "e4m3", 128), rounds_inputs=True)
    return [pack(codes, matrix.dtype, read_device_info(matrix.device))]


@cache
def layer(timed, fp8):
    """The weights, a workspace, and where each adapter starts. Only compiling needs no adapters."""
    starts = torch.arange(COUNT) * RANK
    slices = torch.stack([torch.full((COUNT,), RANK), starts, starts], 1)
    sides = {0: (HIDDEN, WIDTH), 1: (HIDDEN, WIDTH), 2: (WIDTH, HIDDEN)} if timed else {}
    entries = {
        site: {
            Field.A: random(COUNT * RANK, a).cpu(),
            Field.B: random(COUNT * RANK, b).cpu(),
            Field.INDEX: slices,
        }
        for site, (a, b) in sides.items()
    }
    adapter = table.pack(entries, {}, 3, torch.bfloat16)[0].cuda()
    workspace = SimpleNamespace(
        arena=adapter.repeat(ADAPTERS + 1),
        streams=SideStreams(adapter.device),
        device_info=read_device_info(adapter.device),
    )
    matrices = {"gate_up": stack(2 * WIDTH, HIDDEN, fp8), "down": stack(HIDDEN, WIDTH, fp8)}
    weights = ExpertWeights(
        count=COUNT, top=TOP, hidden=HIDDEN, width=WIDTH, site=0, activation="silu", **matrices
    )
    return weights, workspace, len(adapter) // BLOCK


def prepare(tokens, tiling, adapted, fp8, skew=0.0, timed=True):
    """Calls of the layer, with enough routings between them that the cache holds none of their
    weights.
    """
    weights, workspace, blocks = layer(timed, fp8)
    torch.manual_seed(0)
    rows, x = torch.zeros(tokens, dtype=torch.int32, device="cuda"), random(tokens, HIDDEN) * 50
    adapters = ((torch.arange(tokens, device="cuda") * ADAPTERS // tokens + 1) * blocks).int()
    with mock.patch.object(experts, "choose_tiling", lambda *_: tiling):
        mixture = experts.ExpertsLauncher(
            workspace, weights, rows, experts.Adapters(adapters, RANK) if adapted else None, launch
        )
    logits = (
        torch.randn(16 if tokens < 16 else 2, tokens, COUNT, device="cuda")
        + skew * torch.randn(COUNT).cuda()
    )
    return [
        partial(
            mixture.run, x, experts.route(LinearOutput(each), RoutingRule(TOP), None, launch), None
        )
        for each in logits
    ]


def microseconds(calls):
    calls[0]()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = sorted(first.elapsed_time(second) for first, second in itertools.pairwise(events))
    return 1000 * times[len(times) // 2] / len(calls)


def kernel_times(calls):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            call()
        torch.cuda.synchronize()
    launches = sorted(
        (e for e in profile.events() if e.device_time), key=lambda event: event.time_range.start
    )
    return ", ".join(
        f"{event.name} {event.device_time:.0f}"
        for event in launches[-(len(launches) // len(calls)) :]
    )


def trials(tokens, fp8):
    """A label, the tiling, and whether it has adapters."""
    tiling = experts.choose_tiling(SimpleNamespace(count=COUNT, top=TOP), tokens, 2)
    index = experts.TILINGS.index(tiling)
    yield "in use", tiling, False
    yield "in use, adapters", tiling, True
    others = {"update": UPDATES[index]}
    if fp8:
        others |= {"fp8_gate_up": FP8_PRODUCTS[index], "fp8_down": FP8_PRODUCTS[index]}
    else:
        others |= {"gate_up": PRODUCTS[index], "down": PRODUCTS[index]}
    if tiling.shrink and not fp8:
        yield "adapters, as in a graph", tiling._replace(shrink=None), True
        others["shrink"] = SHRINKS
    for name, tiles in others.items():
        yield from (
            (f"adapters, {name} {tuple(tile)}", tiling._replace(**{name: tile}), True)
            for tile in tiles
        )


def compile_trial(trial):
    with contextlib.suppress(TritonError):
        prepare(*trial, timed=False)[0]()


def main(sizes, fp8):
    # Fills Triton's cache on disk.
    with multiprocessing.get_context("fork").Pool(PROCESSES) as pool:
        every = [(tokens, *trial[1:], fp8) for tokens in sizes for trial in trials(tokens, fp8)]
        pool.map(compile_trial, every, 1)
    for tokens in sizes:
        print(f"\n{tokens} tokens")
        for label, tiling, adapted in trials(tokens, fp8):
            try:
                calls = prepare(tokens, tiling, adapted, fp8)
                line = f"{microseconds(calls):8.1f}  {label}"
            except TritonError as error:
                print(f"{label}: {error!r:.100}")
                continue
            if label.startswith("in use"):
                skewed = microseconds(prepare(tokens, tiling, adapted, fp8, skew=1.0))
                line += f" ({kernel_times(calls)}); with skewed routing {skewed:.1f}"
            print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("tokens", type=int, nargs="*", default=[1, 64, 512, 16384])
    parser.add_argument("--fp8", action="store_true", help="weights in blocks of FP8")
    args = parser.parse_args()
    main(args.tokens, args.fp8)
