"""Compiles many kernels at once. One by one, they would take half of a first start."""

import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from manylora.kernels.interface import COMPILER_OPTIONS, Launch, launch
from manylora.signals.progress import ProgressLog

__all__ = ["Compiler", "Launch", "launch", "variant_of"]

_MOST_THREADS = 8


class Compiler:
    """Stands in for `launch`, and only compiles, on a pool of threads.

    A variant that it mistakes for one that it has seen is still compiled at its first launch.
    """

    def __init__(self, device: torch.device) -> None:
        # This sets the driver up before threads can race to do so.
        triton.runtime.driver.active.get_current_target()
        threads = min(_MOST_THREADS, os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(threads, "compile", torch.cuda.set_device, (device,))
        self._variants: dict[tuple, Future] = {}

    def __call__(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        variant = variant_of(kernel, arguments)
        if variant not in self._variants:
            # A kernel's key in Triton's disk cache depends on which kernels were hashed before it.
            # Racing threads would give the next start other keys.
            _ = kernel.cache_key
            self._variants[variant] = self._pool.submit(_compile, kernel, grid, arguments)

    def wait(self) -> None:
        with ProgressLog("Compiling kernels", len(self._variants)) as progress:
            for future in self._variants.values():
                future.add_done_callback(lambda _: progress.advance())
            self._pool.shutdown()
        for future in self._variants.values():
            future.result()


def variant_of(kernel: Any, arguments: Mapping[str, Any]) -> tuple:
    """What Triton compiles a kernel anew for: its types, its constants and its options."""
    options = dict(arguments)
    parameters = [_specialisation(each, options.pop(each.name)) for each in kernel.params]
    return kernel.__module__, kernel.__name__, *parameters, *sorted(options.items())


def _specialisation(parameter: Any, argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.dtype
    if isinstance(argument, tuple) and not parameter.is_constexpr:
        return tuple(_specialisation(parameter, each) for each in argument)
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype
    if parameter.is_constexpr or argument is None:
        return argument
    if parameter.do_not_specialize:
        return None
    return argument == 1, argument % 16 == 0


def _compile(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    """Compile the kernel and its launcher, and leave both in Triton's cache for the first launch.

    All launchers are extension modules of one name. Loading one for the second time overwrites the
    last that was loaded, so a thread that kept its launcher could get another kernel's.
    """
    compiled = kernel.warmup(grid=grid, **arguments, **COMPILER_OPTIONS)
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)
