"""Large buffers, and how a device's memory divides between the KV cache and adapters."""

import contextlib
import mmap
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from manylora.config.engine import EngineConfig
from manylora.errors import NoRoomError

GIB = 2**30
_ADAPTER_SHARE = 0.2
"""By default, adapters get this share of what a GPU has left, and the KV cache the rest."""
_DRIVER_BYTES = GIB
"""Kept free for CUDA graphs and kernels.

Like the context, they lie outside what --gpu-memory-utilization counts.
"""
_ENOUGH_BYTES = GIB
"""Images leave this much: about one long request and two adapters at 8B."""
_CPU_KV_BYTES = 4 * GIB
"""The largest default KV cache on a CPU."""
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class MemoryBudgets(NamedTuple):
    """The bytes for the KV cache, for the arena, and for adapters in host memory."""

    kv_cache: int
    adapters: int
    host_adapters: int


class Buffer:
    """Device memory. On a CPU, it is taken when first written, and can be given back."""

    def __init__(
        self, nbytes: int, dtype: torch.dtype, device: torch.device, huge_pages: bool = False
    ) -> None:
        self._map = None
        if device.type == "cpu":
            self._map = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0))
            if huge_pages and nbytes >= 2**26:
                with contextlib.suppress(AttributeError, OSError):  # not every system has them
                    self._map.madvise(mmap.MADV_HUGEPAGE)
            self.tensor: Tensor = torch.frombuffer(
                self._map, dtype=dtype, count=nbytes // dtype.itemsize
            )
        else:
            self.tensor = torch.empty(nbytes // dtype.itemsize, dtype=dtype, device=device)

    def discard(self, start: int, stop: int) -> None:
        """On a CPU, give the whole pages between these two offsets back to the system."""
        start += -start % mmap.PAGESIZE
        stop -= stop % mmap.PAGESIZE
        if self._map is not None and start < stop:
            self._map.madvise(mmap.MADV_DONTNEED, start, stop - start)


def host_memory() -> int:
    """Return the bytes that this machine, or this container, may use."""
    limit = psutil.virtual_memory().total
    for file in map(Path, _CGROUP_LIMITS):
        if not file.exists():
            continue
        text = file.read_text().strip()
        if text.isdigit():
            limit = min(limit, int(text))
    return limit


def spare(config: EngineConfig, device: torch.device) -> int:
    """Return the bytes that this rank may still take."""
    if device.type == "cpu":
        own_share = host_memory() // config.tensor_parallel_size
        return max(own_share - psutil.Process().memory_info().rss, 0)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * config.gpu_memory_utilization)
    return min(free - _DRIVER_BYTES, allowed - torch.cuda.memory_reserved(device))


def divide(
    config: EngineConfig, device: torch.device, working: int, has_kv_cache: bool
) -> MemoryBudgets:
    """Share out what is left after the weights, and after `working` bytes for a step."""
    left = spare(config, device)
    host = config.host_adapter_memory
    kv_cache = 0
    if device.type == "cpu":
        if has_kv_cache:
            kv_cache = config.kv_cache_memory_bytes or min(_CPU_KV_BYTES, left // 4)
        if host is None:
            host = GIB // 4  # the arena is host memory already
        return MemoryBudgets(kv_cache, config.adapter_memory or left // 4, host)

    left -= working
    adapters = config.adapter_memory or int(left * _ADAPTER_SHARE)
    if has_kv_cache:
        kv_cache = config.kv_cache_memory_bytes or left - adapters
    free = torch.cuda.mem_get_info(device)[0] - _DRIVER_BYTES
    if adapters <= 0 or kv_cache < 0 or adapters + kv_cache > free - working:
        # Without a KV cache each input runs whole, so the longest sets the size of a step.
        step_flag = "--max-num-batched-tokens" if has_kv_cache else "--max-model-len"
        raise NoRoomError(
            f"The GPU has {max(left, 0) / GIB:.1f} GiB left after the weights and a step's work, "
            "too little for the KV cache and adapters. Free the GPU, use --quantization, raise "
            "--gpu-memory-utilization or --tensor-parallel-size, or lower --adapter-memory, "
            f"--kv-cache-memory-bytes or {step_flag}. If the model has a vision tower, "
            "--language-model-only saves its memory."
        )
    if host is None:
        host = host_memory() // (4 * config.tensor_parallel_size)
    return MemoryBudgets(kv_cache, adapters, host)


def leaves_enough(
    config: EngineConfig, device: torch.device, working: int, has_kv_cache: bool
) -> bool:
    """Return whether `working` bytes for a step leave a useful KV cache and arena."""
    try:
        divide(config, device, working + _ENOUGH_BYTES, has_kv_cache)
    except NoRoomError:
        return False
    return True
