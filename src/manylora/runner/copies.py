"""Copies between host and device that never make the host wait for the steps in flight."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_PIECE_BYTES = 2**21
"""Pixels go through pinned blocks of this one size, so that any image can reuse them."""
_PIECES = 64


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Queue a copy to the device, through pinned memory. On a CPU, share the array's memory."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cpu":
        return tensor
    pinned = torch.empty_like(tensor, pin_memory=True)
    pinned.numpy()[...] = array
    return pinned.to(device, non_blocking=True)


def pin_pieces(device: torch.device) -> None:
    """Leave blocks in PyTorch's cache of pinned memory, since pinning one stalls a step."""
    pieces = [_piece(device) for _ in range(_PIECES)]
    pieces.clear()


def upload_in_pieces(array: np.ndarray, device: torch.device) -> Tensor:
    """Queue a copy of a large array, through the blocks of `pin_pieces`."""
    source = np.ravel(array).view(np.uint8)
    target = torch.empty(len(source), dtype=torch.uint8, device=device)
    for start in range(0, len(source), _PIECE_BYTES):
        piece = source[start : start + _PIECE_BYTES]
        pinned = _piece(device)[: len(piece)]
        pinned.numpy()[:] = piece
        target[start : start + len(piece)].copy_(pinned, non_blocking=True)
    return target.view(getattr(torch, array.dtype.name)).view(array.shape)


def _piece(device: torch.device) -> Tensor:
    return torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=device.type != "cpu")


def download(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Queue a copy to the host, and return a function that waits for it."""
    if not tensor.is_cuda:
        return tensor.numpy
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.copy_(tensor, non_blocking=True)
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> np.ndarray:
        copied.synchronize()
        return pinned.numpy().copy()

    return wait
