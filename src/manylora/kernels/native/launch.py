"""Running a kernel, on the threads that PyTorch's own operations use.

Threads of our own would compete with those, which spin between operations.
"""

import ctypes
import functools
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from manylora.kernels.native.record import COUNTERS, Signature, append_words

_THREADED_WORK = 2**15
"""With fewer elements or multiplications than this, sharing a call costs more than it saves."""
_NO_TASKS_TAKEN = (0,) * COUNTERS


class _Loaded(NamedTuple):
    address: int
    call: Callable[[int], None]
    call_on_threads: Callable[[int, int, int, int], None] | None
    owner: Any
    """What keeps the code in memory."""


def launch(kernel: Callable[..., None], work: int, /, **arguments: Any) -> None:
    """Run a kernel, which is compiled at its first use. `record` says how arguments reach it.

    Nothing checks a tensor's shape or strides: that is the caller's duty.
    """
    threads = torch.get_num_threads() if work >= _THREADED_WORK else 1
    words = array("q", _NO_TASKS_TAKEN)
    words.append(threads)
    loaded = load(kernel, tuple(arguments), append_words(words, arguments))
    address = words.buffer_info()[0]
    if threads > 1 and loaded.call_on_threads:
        loaded.call_on_threads(loaded.address, address, threads, 0)
    else:
        words[COUNTERS] = 1
        loaded.call(address)


@functools.cache
def load(kernel: Callable[..., None], names: tuple[str, ...], kinds: tuple[Any, ...]) -> _Loaded:
    from manylora.kernels.native import compiler

    pointer = ctypes.c_void_p
    # The symbols are found in whichever OpenMP PyTorch was linked with, if it was.
    openmp = ctypes.CDLL(torch._C.__file__)
    call_on_threads = None
    barrier = 1  # never called, but it must resolve
    if hasattr(openmp, "GOMP_parallel"):
        prototype = ctypes.CFUNCTYPE(None, pointer, pointer, ctypes.c_uint, ctypes.c_uint)
        call_on_threads = prototype(("GOMP_parallel", openmp))
        barrier = ctypes.cast(openmp.GOMP_barrier, pointer).value or barrier
    address, owner = compiler.load(kernel, Signature(names, kinds), barrier)
    return _Loaded(address, ctypes.CFUNCTYPE(None, pointer)(address), call_on_threads, owner)
