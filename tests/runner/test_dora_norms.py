"""DoRA's norms from the weights on the device are those from the base's files."""

import pytest
import torch

from manylora.config.engine import EngineConfig
from manylora.models.loading.spec import read_model_spec
from manylora.runner.adapters import norms
from manylora.runner.adapters.reader import Reader
from manylora.runner.backends.cuda.backend import InterpretedBackend
from manylora.runner.backends.cuda.norms import GpuNormMeter
from manylora.sources import identify
from manylora.weights.checkpoint import FileCheckpoint
from manylora.weights.context import LoadContext
from manylora.weights.sharding import Ranks
from tests.models.rescaling.test_folding import recovered, save_rescaled
from tests.runner.test_reader_process import ask
from tests.support.engine import Driver, random_prompt
from tests.support.marks import WITHOUT_GPU
from tests.support.tiny import reference_model, save_adapter

DEVICE = torch.device("cpu")
ALL = {"target_modules": "all-linear", "use_dora": True}


def readers(folder, ranks, **settings):
    """One that reads the base's files, and one with a meter."""
    spec = read_model_spec(EngineConfig(model=str(folder), **settings))
    sites, base = spec.survey(FileCheckpoint(folder, spec.rename))
    sites.load(LoadContext(DEVICE, torch.float32, ranks, 64, InterpretedBackend.matmul))
    meter = GpuNormMeter(sites.held_matrices(), DEVICE)
    return [Reader(base, sites, torch.float32, 2**30, None, each) for each in (None, meter)]


def assert_close(ours, expected):
    assert ours.adapter == expected.adapter
    assert torch.allclose(ours.buffer, expected.buffer, rtol=1e-4, atol=0)


@pytest.fixture(scope="module")
def dora(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dora") / "dora"
    save_adapter(tiny_llama, folder, **ALL)
    return identify("dora", folder)


@WITHOUT_GPU
@pytest.mark.parametrize("case", ["plain", "quantized", "rescaled"])
def test_an_adapter_loads_without_the_bases_files(tiny_llama, dora, case, tmp_path, monkeypatch):
    base, settings = tiny_llama, {}
    if case == "quantized":
        settings = {"quantization": "int4"}
    if case == "rescaled":
        base = save_rescaled(tiny_llama, tmp_path / "smooth")
        settings = {"rescaling": recovered(base, tiny_llama)}
    from_files, measured = readers(base, Ranks(), **settings)
    expected = from_files.read(dora)
    monkeypatch.setattr(norms, "_BATCH_ELEMENTS", 3000)
    monkeypatch.setattr("manylora.adapters.tensors.matrices.base_weight", None)
    assert_close(measured.read(dora), expected)
    if case == "plain":
        assert_close(ask(measured, dora, 2), expected)


@WITHOUT_GPU
def test_what_the_device_cannot_measure_is_read_from_the_files(tiny_llama, dora):
    from_files, divided = readers(tiny_llama, Ranks(1, 2))
    assert_close(divided.read(dora), from_files.read(dora))
    from_files, full = readers(tiny_llama, Ranks())
    full.measure = lambda batch: torch.full((1,), torch.nan)
    assert_close(full.read(dora), from_files.read(dora))


@pytest.mark.gpu
def test_a_served_adapter_matches_peft(tiny_llama, tmp_path, monkeypatch):
    save_adapter(tiny_llama, tmp_path / "dora", **ALL)
    sizes = {"max_num_seqs": 2, "kv_cache_memory_bytes": 2**24, "adapter_memory": 2**24}
    with Driver(tiny_llama, dtype="float32", enforce_eager=True, **sizes) as driver:
        monkeypatch.setattr("manylora.adapters.tensors.matrices.base_weight", None)
        [answer] = driver.generate([(random_prompt(20, 0), driver.load(tmp_path / "dora"))])
    assert answer.gap(reference_model(tiny_llama, tmp_path / "dora")) < 1e-3
    assert answer.gap(reference_model(tiny_llama)) > 0.05
