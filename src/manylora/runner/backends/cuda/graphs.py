"""CUDA graphs, for every step that is small enough to gain by them."""

import gc
import itertools
from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor

from manylora.kernels.cuda.work import CROWD, SHARED_CROWD, Capacity, LoraMode, StepKind
from manylora.runner.backends.cuda import graph_images
from manylora.runner.backends.cuda.steps import Steps
from manylora.runner.backends.interface import GRAPH_FEATURES, StepImages
from manylora.scheduler.plan import Limits
from manylora.signals.progress import ProgressLog

# A step is padded to the next of these numbers of tokens.
_DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, *range(128, 256, 32), *range(256, 513, 64))
VERIFY_SIZES = (4, 8, 16, 32, 64, 96)
_PREFILL_SIZES = (16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 1024)
_LARGE_SIZES = tuple(quarters << power for power in range(8, 13) for quarters in (5, 6, 7, 8))
_IMAGE_SIZES = range(512, GRAPH_FEATURES + 1, 512)
"""These can be far apart, since the host takes longer to launch the tower than padding takes."""
_LAUNCH_BOUND = 2**38
"""Up to this many multiplications, a GPU can finish a layer sooner than the host launches it."""
_SLOW_LAUNCH_BOUND = 7 * 2**36
"""The same for a virtual machine's slow cores, which take 1.5 to 3 ms to launch a layer."""


class GraphKey(NamedTuple):
    mode: LoraMode
    kind: StepKind
    has_images: bool = False


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    capacity: Capacity
    buffer: Tensor
    """The graph's input: a step's listed work is copied here before a replay."""
    hidden: Tensor
    """The graph's output. All graphs share this tensor."""
    images: StepImages | None = None
    """Its other input, if it is for steps with images."""


def prefill_sizes(steps: Steps, step_tokens: int) -> tuple[int, ...]:
    """Return the sizes of the graphs for steps that have a prefill."""
    num_layers = sum(len(mixer.layers) for mixer in steps.mixers.values())
    layer_weights = max(steps.weights_per_token, 1) / max(num_layers, 1)
    # Graphs keep their memory, so a card that must take small steps gets few for slow hosts.
    for_slow_hosts = min(_SLOW_LAUNCH_BOUND / layer_weights, step_tokens // 2)
    most = max(_LAUNCH_BOUND / layer_weights, for_slow_hosts)
    return (*_PREFILL_SIZES, *(size for size in _LARGE_SIZES if size <= most))


def capture(
    steps: Steps, limits: Limits, example_images: StepImages | None = None
) -> dict[GraphKey, list[Graph]]:
    """Capture graphs for each LoRA mode and kind of step. Each list has the smallest first."""
    prefills = _up_to(prefill_sizes(steps, limits.step_tokens), limits.step_tokens)
    decodes = _up_to(_DECODE_SIZES, limits.rows)
    sizes = {
        StepKind.PREFILL: prefills,
        StepKind.DECODE: decodes,
        StepKind.CROWDED: tuple(n for n in decodes if n >= CROWD),
        StepKind.VERIFY: VERIFY_SIZES,
        StepKind.SHARED: tuple(n for n in decodes if n >= SHARED_CROWD),
    }
    plan = {GraphKey(mode, kind): sizes[kind] for kind, mode in itertools.product(sizes, LoraMode)}
    images = None
    if example_images:
        with_images = tuple(n for n in prefills if n in _IMAGE_SIZES) or prefills[-1:]
        plan |= {GraphKey(mode, StepKind.PREFILL, True): with_images for mode in LoraMode}
        images = graph_images.allocate(example_images, with_images[-1])

    graphs = {}
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with ProgressLog("Capturing CUDA graphs", len(plan)) as progress, torch.cuda.stream(stream):
        # cuBLAS sets itself up once a stream.
        row = steps.run_idle(steps.capacity(LoraMode.NONE, 1, StepKind.PREFILL))
        hidden = row.new_empty(max(prefills + decodes + VERIFY_SIZES), row.shape[1])
        for key, own_sizes in plan.items():
            own_images = images if key.has_images else None
            # The largest goes first, so that the others fit in its memory.
            capacities = steps.capacities(key.mode, own_sizes[::-1], key.kind)
            captured = [_capture(steps, each, pool, hidden, own_images) for each in capacities]
            graphs[key] = captured[::-1]
            progress.advance()
    torch.cuda.synchronize()
    return graphs


def _capture(
    steps: Steps,
    capacity: Capacity,
    pool: tuple[int, int],
    hidden: Tensor,
    images: StepImages | None,
) -> Graph:
    graph = torch.cuda.CUDAGraph()
    buffer = steps.idle_buffer(capacity)
    if images:
        images = graph_images.first(images, capacity.tokens)
    gc_was_enabled = gc.isenabled()
    gc.disable()  # freeing an earlier engine's graphs would spoil the capture
    graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
    try:
        states = steps.run(capacity, buffer, images=images)
        hidden[: len(states)] = states
    finally:
        graph.capture_end()
        if gc_was_enabled:
            gc.enable()
    return Graph(graph, capacity, buffer, hidden, images)


def _up_to(sizes: tuple[int, ...], most: int) -> tuple[int, ...]:
    """Return the sizes as far as the first that holds `most`."""
    return sizes[: bisect_left(sizes, most) + 1]
