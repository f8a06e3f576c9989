"""The CUDA streams on which parts of a step run beside the rest. The interpreter has none."""

import torch

_URGENT = -1


def _new_stream(device: torch.device, priority: int) -> torch.cuda.Stream | None:
    return torch.cuda.Stream(device, priority) if device.type == "cuda" else None


class SideStreams:
    """Short kernels are urgent, or they would wait until a long one had started every program."""

    def __init__(self, device: torch.device) -> None:
        self.base = _new_stream(device, 0)
        self.lora = _new_stream(device, _URGENT)
        self.expert_lora = _new_stream(device, _URGENT)
        self.shared_expert = _new_stream(device, _URGENT)


def fork(stream: torch.cuda.Stream | None) -> torch.cuda.StreamContext:
    """Return a context whose launches follow the current stream's so far, until `join`."""
    if stream:
        stream.wait_stream(torch.cuda.current_stream())
    return torch.cuda.stream(stream)


def join(stream: torch.cuda.Stream | None) -> None:
    if stream:
        torch.cuda.current_stream().wait_stream(stream)
