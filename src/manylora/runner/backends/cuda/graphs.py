"""CUDA graphs, for every step that is small enough to gain by them."""

import gc
import itertools
from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor

from manylora.kernels.cuda.work import CROWD, SHARED_CROWD, Capacity, LoraMode, StepKind
from manylora.runner.backends.cuda.steps import Steps
from manylora.scheduler.plan import Limits
from manylora.signals.progress import ProgressLog

# A step is padded to the next of these numbers of tokens.
_DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, *range(128, 256, 32), *range(256, 513, 64))
VERIFY_SIZES = (4, 8, 16, 32, 64, 96)
_PREFILL_SIZES = (16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 1024)
_LARGE_SIZES = tuple(quarters << power for power in range(8, 13) for quarters in (5, 6, 7, 8))
_LAUNCH_BOUND = 2**38
"""Up to this many multiplications, a GPU can finish a layer sooner than the host launches it."""


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    capacity: Capacity
    buffer: Tensor
    """The graph's input: a step's listed work is copied here before a replay."""
    hidden: Tensor
    """The graph's output. All graphs share this tensor."""


def prefill_sizes(steps: Steps) -> tuple[int, ...]:
    """Return the sizes of the graphs for steps that have a prefill."""
    num_layers = sum(len(mixer.layers) for mixer in steps.mixers.values())
    layer_weights = steps.weights_per_token / max(num_layers, 1)
    return (
        *_PREFILL_SIZES,
        *(size for size in _LARGE_SIZES if size * layer_weights <= _LAUNCH_BOUND),
    )


def capture(steps: Steps, limits: Limits) -> dict[tuple[LoraMode, StepKind], list[Graph]]:
    """Capture graphs for each LoRA mode and kind of step. Each list has the smallest first."""
    prefills = _up_to(prefill_sizes(steps), limits.step_tokens)
    decodes = _up_to(_DECODE_SIZES, limits.rows)
    sizes = {
        StepKind.PREFILL: prefills,
        StepKind.DECODE: decodes,
        StepKind.CROWDED: tuple(n for n in decodes if n >= CROWD),
        StepKind.VERIFY: VERIFY_SIZES,
        StepKind.SHARED: tuple(n for n in decodes if n >= SHARED_CROWD),
    }
    graphs = {}
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    progress = ProgressLog("Capturing CUDA graphs", len(sizes) * len(LoraMode))
    with progress, torch.cuda.stream(stream):
        # cuBLAS sets itself up once a stream.
        row = steps.run_idle(steps.capacity(LoraMode.NONE, 1, StepKind.PREFILL))
        hidden = row.new_empty(max(prefills + decodes + VERIFY_SIZES), row.shape[1])
        for kind, mode in itertools.product(sizes, LoraMode):
            # The largest goes first, so that the others fit in its memory.
            capacities = steps.capacities(mode, sizes[kind][::-1], kind)
            captured = [_capture(steps, capacity, pool, hidden) for capacity in capacities]
            graphs[mode, kind] = captured[::-1]
            progress.advance()
    torch.cuda.synchronize()
    return graphs


def _capture(steps: Steps, capacity: Capacity, pool: tuple[int, int], hidden: Tensor) -> Graph:
    graph = torch.cuda.CUDAGraph()
    buffer = steps.idle_buffer(capacity)
    gc_was_enabled = gc.isenabled()
    gc.disable()  # freeing an earlier engine's graphs would spoil the capture
    graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
    try:
        states = steps.run(capacity, buffer)
        hidden[: len(states)] = states
    finally:
        graph.capture_end()
        if gc_was_enabled:
            gc.enable()
    return Graph(graph, capacity, buffer, hidden)


def _up_to(sizes: tuple[int, ...], most: int) -> tuple[int, ...]:
    """Return the sizes as far as the first that holds `most`."""
    return sizes[: bisect_left(sizes, most) + 1]
