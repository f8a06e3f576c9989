"""The Triton backend returns the same rows whether it replays a graph, narrows, or does neither."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from manylora.config.engine import EngineConfig
from manylora.kernels.cuda.work import LoraMode, StepKind
from manylora.kernels.interface import Group, Spans
from manylora.runner.backends.cuda.graphs import Graph, GraphKey
from manylora.runner.runner import Runner
from manylora.weights.sharding import Ranks

TOKEN_IDS = np.arange(10, 19, dtype=np.int32)
SPANS = Spans(np.arange(3), np.zeros(3, int), np.array([3, 1, 5]), [Group(None, 0, 3)])


def echo(batch):
    """Stand in for a model: each hidden state is its token's id."""
    if batch.kernels.narrowed:
        batch, _ = batch.narrow()
    return batch.token_ids[:, None]


@pytest.fixture(scope="module")
def backend(tiny_llama):
    config = EngineConfig(model=str(tiny_llama), device="cpu", kv_cache_memory_bytes=2**20)
    with mock.patch.dict("os.environ", MANYLORA_KERNELS="triton"):
        runner = Runner(config, Ranks(), lambda _: None)
    runner.backend._steps.model.forward = echo
    yield runner.backend
    runner.close()


def fake_graphs(steps):
    capacity = steps.capacity(LoraMode.NONE, 16, StepKind.PREFILL)
    buffer = steps.idle_buffer(capacity)
    hidden = torch.zeros(32, 1, dtype=torch.int32)
    replayer = SimpleNamespace(replay=lambda: hidden[:16].copy_(steps.run(capacity, buffer)))
    return {GraphKey(LoraMode.NONE, StepKind.PREFILL): [Graph(replayer, capacity, buffer, hidden)]}


@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize("wanted", [None, [2, 3, 8], [2, 8], [], [8, 0, 1], [8, 3, 2]])
@torch.inference_mode()
def test_exactly_the_wanted_rows_come_back(backend, monkeypatch, wanted, graphed):
    if graphed:
        monkeypatch.setattr(backend, "_graphs", fake_graphs(backend._steps))
    replays = backend.replays
    indices = None if wanted is None else np.array(wanted, np.int64)
    hidden = backend.run(SPANS, TOKEN_IDS, None, indices)
    expected = TOKEN_IDS if indices is None else TOKEN_IDS[indices]
    assert hidden[:, 0].tolist() == expected.tolist()
    assert backend.replays - replays == graphed


@torch.inference_mode()
def test_a_step_that_overflows_a_graphs_lists_takes_a_larger_graph(backend, monkeypatch):
    [(key, [roomy])] = fake_graphs(backend._steps).items()
    cramped = replace(roomy.capacity, tokens=12, mixer_items=((1, 1, 0),))
    graphs = [Graph(None, cramped, None, None), roomy]
    monkeypatch.setattr(backend, "_graphs", {key: graphs})
    replays = backend.replays
    assert backend.run(SPANS, TOKEN_IDS, None, None)[:, 0].tolist() == TOKEN_IDS.tolist()
    assert backend.replays == replays + 1


@torch.inference_mode()
def test_a_model_that_stops_narrowing_is_named(backend, monkeypatch):
    monkeypatch.setattr(backend._steps.model, "forward", lambda batch: batch.token_ids[:, None])
    with pytest.raises(RuntimeError, match=r"Llama calls .* in only some steps"):
        backend.run(SPANS, TOKEN_IDS, None, np.array([2, 3, 8]))
