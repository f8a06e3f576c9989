"""The OpenMP that PyTorch was linked with. Kernels run on its threads.

Threads of our own would compete with those, which spin between operations.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch


class OpenMp(NamedTuple):
    run: Callable[[int, int, int, int], None]
    """Given a function's address and argument, a number of threads and 0, calls it on each."""
    barrier: int
    """The address of the function at which those threads wait for each other."""
    set_threads: Callable[[int], None]
    """Sets what `torch.get_num_threads` gives, for the calling thread alone."""


@functools.cache
def find_openmp() -> OpenMp | None:
    torch_library = ctypes.CDLL(torch._C.__file__)  # a lookup searches its dependencies too
    if not hasattr(torch_library, "GOMP_parallel"):
        return None
    pointer = ctypes.c_void_p
    run = ctypes.CFUNCTYPE(None, pointer, pointer, ctypes.c_uint, ctypes.c_uint)
    return OpenMp(
        run=run(("GOMP_parallel", torch_library)),
        barrier=ctypes.cast(torch_library.GOMP_barrier, pointer).value or 0,
        set_threads=torch_library.omp_set_num_threads,
    )
