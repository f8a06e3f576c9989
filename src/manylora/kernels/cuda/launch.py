"""Launching a kernel, or only compiling it, many at once: one by one they would take half of a first start."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from manylora.kernels.interface import Launch, launch

__all__ = ["Compiler", "Launch", "launch"]


class Compiler:
    """Stands in for `launch`. A variant that it takes for one it has seen is still compiled at its first launch."""

    def __init__(self, device: torch.device) -> None:
        triton.runtime.driver.active.get_current_target()  # sets the driver up before threads can race to
        threads = min(8, os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(threads, "compile", torch.cuda.set_device, (device,))
        self._variants: dict[tuple, Future] = {}

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        variant = kernel.__name__, *map(_specialisation, kernel.params, args), *options.values()
        if variant not in self._variants:  # reading `run` also builds the launcher, with the C compiler
            self._variants[variant] = self._pool.submit(lambda: kernel.warmup(*args, grid=grid, **options).run)

    def wait(self) -> None:
        self._pool.shutdown()
        for future in self._variants.values():
            future.result()


def _specialisation(parameter: Any, argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.dtype
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype
    if parameter.is_constexpr or argument is None:
        return argument
    return None if parameter.do_not_specialize else (argument == 1, argument % 16 == 0)
