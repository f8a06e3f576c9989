"""The scripts that tune kernels need a GPU, so here they run on meta tensors and launch nothing."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

pytest.importorskip("triton")

from benchmarks import expert_tiles
from manylora.kernels.cuda.workspace import DeviceInfo

H100 = DeviceInfo(capability=90, processors=132, shared_memory=232_448)


class MetaForCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0].to("meta")
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "meta"
        return function(*args, **kwargs)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("tokens", [1, 64, 512, 16384])
def test_each_trial_of_the_experts_tiles_launches_a_layer(tokens, fp8, monkeypatch):
    launches = []
    monkeypatch.setattr(expert_tiles, "launch", lambda kernel, grid, **_: launches.append(kernel))
    monkeypatch.setattr(expert_tiles, "read_device_info", lambda device: H100)
    with MetaForCuda():
        for _, tiling, adapted in expert_tiles.trials(tokens, fp8):
            run_layer, *_ = expert_tiles.prepare(tokens, tiling, adapted, fp8, timed=False)
            launches.clear()
            assert run_layer().shape == (tokens, expert_tiles.HIDDEN)
            assert launches
