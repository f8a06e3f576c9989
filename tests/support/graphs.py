"""Stand-ins for CUDA graphs under Triton's interpreter."""

from types import SimpleNamespace

import torch

from manylora.kernels.cuda.work import Work, lora_mode, step_kind
from manylora.runner.backends.cuda import graph_images


def padded_step(backend, spans, num_tokens, has_images, example_images=None):
    """Stands in for a graph, which has more tokens and longer lists than the step needs."""
    steps = backend._steps
    geometry = steps.geometry
    size = num_tokens + 2
    capacity = steps.capacity(lora_mode(spans, geometry), size, step_kind(spans, geometry))
    work = Work(spans, geometry, size)
    assert capacity.holds(work.needs)
    graph = SimpleNamespace(capacity=capacity, buffer=steps.idle_buffer(capacity), images=None)
    if has_images:
        graph.images = graph_images.first(graph_images.allocate(example_images, 2 * size), size)
        graph.images.features.values.fill_(torch.nan)  # as an earlier step may have left it

    def replay():
        torch.use_deterministic_algorithms(True)  # fills every new tensor with NaN
        graph.hidden = steps.run(capacity, graph.buffer, images=graph.images)
        torch.use_deterministic_algorithms(False)

    graph.graph = SimpleNamespace(replay=replay)
    return graph, work
