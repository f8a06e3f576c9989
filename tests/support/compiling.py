"""Compiles every kernel that a model's steps launch, for a GPU that is not here.

Run it as `python -m tests.support.compiling CARD FOLDER...`, without TRITON_INTERPRET. It prints each kernel's shared
memory, and fails if the card has less. Weights are random, so a folder needs only its config.json.
"""

import argparse
import json
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from manylora.config import EngineConfig
from manylora.kernels.cuda import workspace
from manylora.layers.parallel import Ranks
from manylora.runner.runner import Runner

CARDS = {
    "sm_80": workspace.Card(80, 108, 166_912),
    "sm_86": workspace.Card(86, 72, 101_376),
    "sm_89": workspace.Card(89, 58, 101_376),
    "sm_90": workspace.Card(90, 132, 232_448),
    "sm_100": workspace.Card(100, 148, 232_448),
    "sm_120": workspace.Card(120, 170, 101_376),
}


class OfflineCompiler:
    """Stands in for `launch`."""

    def __init__(self, card):
        self.card, self.seen = card, set()
        driver = mock.Mock(get_current_device=lambda: 0, get_current_stream=lambda _: 0)
        driver.get_current_target = lambda: GPUTarget("cuda", card.capability, 32)
        triton.runtime.driver.set_active(driver)

    def __call__(self, kernel, grid, *args, **options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        if compiled.hash not in self.seen:
            self.seen.add(compiled.hash)
            print(kernel.__name__, compiled.metadata.shared, flush=True)
            assert compiled.metadata.shared <= self.card.shared_memory, f"{kernel.__name__} needs too much"


@torch.inference_mode()
def compile_model(folder, compiler, **settings):
    sizes = {"max_num_seqs": 16, "max_model_len": 128, "kv_cache_memory_bytes": 2**26, "adapter_memory": 2**20}
    config = EngineConfig(
        model=str(folder), load_format="dummy", **{"dtype": "bfloat16", "device": "cpu"} | sizes | settings
    )
    with (
        mock.patch.dict("os.environ", MANYLORA_KERNELS="triton"),
        mock.patch.object(workspace, "read_card", lambda _: compiler.card),
        mock.patch("torch.nn.functional.linear", lambda x, weight, bias=None: x.new_empty(len(x), len(weight))),
        mock.patch(
            "torch._scaled_mm", lambda x, w, *_, out_dtype, **__: torch.empty(len(x), w.shape[1], dtype=out_dtype)
        ),
    ):
        runner = Runner(config, Ranks(), lambda _: None)
        runner.backend._launch_every_kernel(compiler)
        runner.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON for EngineConfig")
    args = parser.parse_args()
    compiler = OfflineCompiler(CARDS[args.card])
    for folder in args.folders:
        compile_model(folder, compiler, **args.settings)
