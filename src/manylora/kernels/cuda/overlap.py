"""Programmatic dependent launch: on Hopper, a kernel starts while the one before it finishes.

Such a kernel must `wait` before it writes, or reads what an earlier kernel of the step wrote.
Weights, adapters and the host's lists can be read sooner. At least one of its programs must wait,
so that its end implies theirs.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import cuda
from triton.language.target_info import cuda_capability_geq

from manylora.kernels.interface import Launch

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


def waits(kernel: Any) -> Any:
    """Marks a kernel that keeps these rules."""
    kernel.waits = True
    return kernel


def early(launch: Launch) -> Launch:
    """The same function, but it starts the kernels that `waits` has marked early."""

    def launch_early(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        launch(kernel, grid, launch_pdl=hasattr(kernel, "waits"), **arguments)

    return launch_early


@triton.jit
def wait():
    """Until the kernels before this one have finished."""
    if _COMPILED and cuda_capability_geq(9):
        cuda.gdc_wait()


@triton.jit
def admit_next():
    """The next kernel may start once every program has said so, or ended."""
    if _COMPILED and cuda_capability_geq(9):
        cuda.gdc_launch_dependents()


@triton.jit
def follow():
    """For a kernel with nothing to do before its input is ready."""
    admit_next()
    wait()


@triton.jit
def wait_then_admit():
    """For a short kernel between products.

    Admitted sooner, the next one would pile up on the first free processors.
    """
    wait()
    admit_next()


@triton.jit
def leave():
    """For a program that ends without having waited."""
    if tl.program_id(0) == 0:
        wait()
