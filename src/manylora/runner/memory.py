"""Large buffers, and how a device's memory divides between the KV cache and adapters."""

import contextlib
import mmap
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError

GIB = 2**30
_ADAPTER_SHARE = 0.2
_DRIVER_BYTES = GIB
"""Kept free for CUDA graphs and kernels.

Like the context, they lie outside what --gpu-memory-utilization counts.
"""
_CPU_KV_BYTES = 4 * GIB


class Budgets(NamedTuple):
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
        """The bytes from start to stop are no longer needed."""
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if self._map is not None and start < stop:
            self._map.madvise(mmap.MADV_DONTNEED, start, stop - start)


def host_memory() -> int:
    """What this machine, or this container, may use."""
    limit = psutil.virtual_memory().total
    for file in (
        Path("/sys/fs/cgroup/memory.max"),
        Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
    ):
        if file.exists() and (text := file.read_text().strip()).isdigit():
            limit = min(limit, int(text))
    return limit


def spare(config: EngineConfig, device: torch.device) -> int:
    """The bytes that the engine may still take."""
    if device.type == "cpu":
        return max(
            host_memory() // config.tensor_parallel_size - psutil.Process().memory_info().rss, 0
        )
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(
        free - _DRIVER_BYTES,
        int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(device),
    )


def divide(config: EngineConfig, device: torch.device, working: int, cached: bool) -> Budgets:
    """Share out what the weights and `working` bytes for a step leave.

    `cached`: the task has a KV cache.
    """
    host, left = config.host_adapter_memory, spare(config, device)
    if device.type == "cpu":
        kv_cache = config.kv_cache_memory_bytes or min(_CPU_KV_BYTES, left // 4)
        return Budgets(
            kv_cache * cached,
            config.adapter_memory or left // 4,
            GIB // 4 if host is None else host,
        )
    left -= working
    adapters = config.adapter_memory or int(left * _ADAPTER_SHARE)
    kv_cache = (config.kv_cache_memory_bytes or left - adapters) * cached
    free = torch.cuda.mem_get_info(device)[0] - _DRIVER_BYTES
    if adapters <= 0 or kv_cache < 0 or adapters + kv_cache > free - working:
        raise ConfigError(
            f"The GPU has {max(left, 0) / GIB:.1f} GiB left after the weights and a step's work, "
            "too little for the KV cache and adapters. Free the GPU, use --quantization, raise "
            "--gpu-memory-utilization or --tensor-parallel-size, or lower --adapter-memory, "
            "--kv-cache-memory-bytes or --max-num-batched-tokens."
        )
    return Budgets(
        kv_cache,
        adapters,
        host_memory() // (4 * config.tensor_parallel_size) if host is None else host,
    )
