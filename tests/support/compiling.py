"""Compiles every kernel that a model's steps launch, for a GPU that is not here.

Run it as `python -m tests.support.compiling CARD FOLDER...`, without TRITON_INTERPRET. It prints
each kernel's shared memory, and fails if the card has less. Weights are random, so a folder needs
only its config.json. With --variants it compiles nothing, and fails if a step launches a variant
that start-up does not.
"""

import argparse
import itertools
import json
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from manylora.config.engine import EngineConfig
from manylora.config.speculation import read_speculation
from manylora.kernels.cuda import workspace
from manylora.kernels.cuda.launch import variant_of
from manylora.kernels.cuda.work import LoraMode, StepKind
from manylora.kernels.interface import COMPILER_OPTIONS
from manylora.models import FastPath
from manylora.protocol import PromptImage
from manylora.runner.backends.cuda.norms import GpuNormMeter
from manylora.runner.backends.cuda.towers import TowerSteps
from manylora.runner.images.call import DeviceCall
from manylora.runner.runner import Runner
from manylora.weights.sharding import Ranks

CARDS = {
    "sm_80": workspace.DeviceInfo(80, 108, 166_912),
    "sm_86": workspace.DeviceInfo(86, 72, 101_376),
    "sm_89": workspace.DeviceInfo(89, 58, 101_376),
    "sm_90": workspace.DeviceInfo(90, 132, 232_448),
    "sm_100": workspace.DeviceInfo(100, 148, 232_448),
    "sm_120": workspace.DeviceInfo(120, 170, 101_376),
}
TENSOR_MEMORY_COLUMNS = 512
"""Of a data-centre Blackwell, which keeps its products' sums there."""
LARGER = (700, 1500, 1800)


class OfflineCompiler:
    """Stands in for `launch`."""

    def __init__(self, card):
        self.card, self.seen = card, set()
        driver = mock.Mock(get_current_device=lambda: 0, get_current_stream=lambda _: 0)
        driver.get_current_target = lambda: GPUTarget("cuda", card.capability, 32)
        triton.runtime.driver.set_active(driver)

    def __call__(self, kernel, grid, **arguments):
        compiled = kernel.warmup(grid=grid, **arguments, **COMPILER_OPTIONS)
        if compiled.hash not in self.seen:
            self.seen.add(compiled.hash)
            print(kernel.__name__, compiled.metadata.shared, flush=True)
            assert compiled.metadata.shared <= self.card.shared_memory, (
                f"{kernel.__name__} needs too much"
            )
            columns = compiled.metadata.tmem_size or 0
            assert columns <= TENSOR_MEMORY_COLUMNS, f"{kernel.__name__} needs {columns} columns"


class Variants:
    """Stands in for `launch`."""

    def __init__(self, card):
        self.card, self.seen = card, set()

    def __call__(self, kernel, grid, **arguments):
        partials = [each for value in arguments.values() if type(value) is tuple for each in value]
        aligned = [each.data_ptr() % 16 == 0 for each in partials if isinstance(each, torch.Tensor)]
        self.seen.add((kernel.__name__, *variant_of(kernel, arguments), *aligned))

    def check(self, steps, run_tower=None):
        warmed = set(self.seen)
        if run_tower:
            for num_images in 6, 12, 24, 48, 300:
                run_tower(num_images)
        for mode, kind in itertools.product(LoraMode, StepKind):
            for capacity in steps.capacities(
                mode,
                (1, 3, 4, 18, 33, 66, 130, 300, *(LARGER if kind == StepKind.PREFILL else ())),
                kind,
            ):
                steps.run_idle(capacity, self)
                if kind != StepKind.PREFILL and steps.model.allows(FastPath.LAST_TOKENS):
                    steps.run_idle(
                        replace(steps.capacity(mode, 600, StepKind.PREFILL), narrowed=capacity),
                        self,
                    )
        for mode in LoraMode:
            for capacity in steps.capacities_by_rank(mode):
                steps.run_idle(replace(capacity, tokens=2000), self)
        assert self.seen == warmed, self.seen - warmed
        print(*sorted({name for name, *_ in warmed}))


def encode_blanks(runner, batches, count):
    tower = runner._tower
    arrays = tower.blank_image()
    image = PromptImage(identity=b"", ranges=((0, tower.count_features(arrays)),), arrays=arrays)
    list(tower.encode(DeviceCall([image] * count, [None] * count, batches, runner._context)))


@torch.inference_mode()
def compile_model(folder, compiler, **settings):
    sizes = {
        "max_num_seqs": 16,
        "max_model_len": 128,
        "kv_cache_memory_bytes": 2**26,
        "adapter_memory": 2**20,
    }
    config = EngineConfig(
        model=str(folder),
        load_format="dummy",
        speculation=read_speculation({"method": "mtp"}).speculation,
        **{"dtype": "bfloat16", "device": "cpu"} | sizes | settings,
    )
    with (
        mock.patch.dict("os.environ", MANYLORA_KERNELS="triton"),
        mock.patch.object(workspace, "read_device_info", lambda _: compiler.card),
        mock.patch(
            "torch.nn.functional.linear",
            lambda x, weight, bias=None: x.new_empty(len(x), len(weight)),
        ),
        mock.patch(
            "torch._scaled_mm",
            lambda x, w, *_, out_dtype, **__: torch.empty(len(x), w.shape[1], dtype=out_dtype),
        ),
    ):
        runner = Runner(config, Ranks(), lambda _: None)
        runner.backend._launch_every_kernel(compiler)
        for backend in runner.backend._beside:
            backend._launch_every_step(compiler)
        if isinstance(compiler, OfflineCompiler):
            matrices = runner.arena._reader._sites.held_matrices()
            meter = GpuNormMeter(matrices, runner.device, compiler)
            meter.warm_up(runner.arena.tensor.dtype)
        run_tower = None
        if runner.images:
            steps = TowerSteps(runner._tower, runner.arena.tensor)
            batches = partial(steps.batch, launch=compiler)
            runner.images.encoder.run_every_kernel(runner.arena.tensor, batches)
            run_tower = partial(encode_blanks, runner, batches)
        if isinstance(compiler, Variants):
            compiler.check(runner.backend._steps, run_tower)
        runner.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON for EngineConfig")
    parser.add_argument("--variants", action="store_true")
    args = parser.parse_args()
    compiler = (Variants if args.variants else OfflineCompiler)(CARDS[args.card])
    for folder in args.folders:
        compile_model(folder, compiler, **args.settings)
