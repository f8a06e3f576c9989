"""Running a kernel."""

import ctypes
import functools
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from manylora.kernels.native.openmp import find_openmp
from manylora.kernels.native.record import COUNTERS, Signature, append_words

_THREADED_WORK = 2**15
"""With fewer elements or multiplications than this, sharing a call costs more than it saves."""
_NO_TASKS_TAKEN = (0,) * COUNTERS


class _Loaded(NamedTuple):
    address: int
    call: Callable[[int], None]
    owner: Any
    """What keeps the code in memory."""


def launch(kernel: Callable[..., None], work: int, /, **arguments: Any) -> None:
    """Run a kernel, which is compiled at its first use. `record` says how arguments reach it.

    Nothing checks a tensor's shape or strides: that is the caller's duty.
    """
    openmp = find_openmp() if work >= _THREADED_WORK else None
    threads = torch.get_num_threads() if openmp else 1
    words = array("q", _NO_TASKS_TAKEN)
    words.append(threads)
    loaded = load(kernel, tuple(arguments), append_words(words, arguments))
    address = words.buffer_info()[0]
    if openmp and threads > 1:
        openmp.run(loaded.address, address, threads, 0)
    else:
        loaded.call(address)


@functools.cache
def load(kernel: Callable[..., None], names: tuple[str, ...], kinds: tuple[Any, ...]) -> _Loaded:
    from manylora.kernels.native import compiler

    openmp = find_openmp()
    barrier = openmp.barrier if openmp else 1  # then it is never called, but must be defined
    address, owner = compiler.load(kernel, Signature(names, kinds), barrier)
    return _Loaded(address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), owner)
