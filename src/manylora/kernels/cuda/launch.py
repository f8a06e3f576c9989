"""Launching a kernel, or only compiling it, many at once: one by one they would take half of a
first start.
"""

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
    """Stands in for `launch`.

    A variant that it takes for one it has seen is still compiled at its first launch.
    """

    def __init__(self, device: torch.device) -> None:
        # Sets the driver up before threads can race to.
        triton.runtime.driver.active.get_current_target()
        threads = min(8, os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(threads, "compile", torch.cuda.set_device, (device,))
        self._variants: dict[tuple, Future] = {}

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        variant = kernel.__name__, *map(_specialisation, kernel.params, args), *options.values()
        if variant not in self._variants:
            self._variants[variant] = self._pool.submit(_compile, kernel, grid, args, options)

    def wait(self) -> None:
        self._pool.shutdown()
        for future in self._variants.values():
            future.result()


def _compile(kernel: Any, grid: tuple[int, ...], args: tuple, options: dict[str, Any]) -> None:
    """The launcher is built, which takes the C compiler, and then left in Triton's cache for the
    first launch to load.

    All launchers are extension modules of one name. Loading one for the second time overwrites the
    last that was loaded, so a thread that kept its launcher could get another kernel's.
    """
    compiled = kernel.warmup(*args, grid=grid, **options)
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def _specialisation(parameter: Any, argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.dtype
    if isinstance(argument, tuple) and not parameter.is_constexpr:
        return tuple(_specialisation(parameter, each) for each in argument)
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype
    if parameter.is_constexpr or argument is None:
        return argument
    return None if parameter.do_not_specialize else (argument == 1, argument % 16 == 0)
