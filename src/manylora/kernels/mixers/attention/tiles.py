"""The tiles of attention's kernels, by the size of a head and the device."""

from typing import NamedTuple

from triton import next_power_of_2

from manylora.kernels.cuda.workspace import DeviceInfo


def padded(head_size: int) -> int:
    """The size of a head inside kernels: a power of two that the matrix units can take."""
    return max(16, next_power_of_2(head_size))


class Tile(NamedTuple):
    """The queries and keys that a program of attention takes at a time, and its launch options."""

    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    """A thread's most registers, where a limit lets two programs share a multiprocessor."""


class Tiles(NamedTuple):
    """Attention's tiles for one size of head. A few of them must fit in shared memory."""

    prefill: Tile
    short_prefill: Tile
    """The tile for small steps, which large tiles would not spread over the whole GPU."""
    decode: Tile
    long_decode: Tile
    """The tile for few sequences, whose steps take long only if their contexts are long."""


def choose_tiles(head_size: int, itemsize: int, device_info: DeviceInfo) -> Tiles:
    if head_size == 128 and itemsize == 2 and device_info.capability == 90:
        return Tiles(
            prefill=Tile(128, 64, 8, 2, registers=128),
            short_prefill=Tile(64, 64, 4, 3),
            decode=Tile(16, 64, 4, 2),
            long_decode=Tile(16, 128, 4, 2),
        )
    head_bytes = head_size * itemsize
    large = device_info.has_large_memory
    if head_bytes <= 256:
        prefill = Tile(64, 64, 4, 3) if large else Tile(64, 64, 4, 2)
        decode = Tile(16, 32, 2, 3) if large else Tile(16, 64, 4, 2)
        return Tiles(prefill, prefill, decode, decode)
    if head_bytes <= 512:
        prefill = Tile(64, 32, 4, 3) if large else Tile(32, 32, 4, 2)
    elif head_bytes <= 1024:
        prefill = Tile(32, 32, 4, 2) if large else Tile(16, 16, 4, 2)
    else:
        prefill = Tile(16, 16, 4, 1)
    decode = prefill._replace(queries=16)
    return Tiles(prefill, prefill, decode, decode)
