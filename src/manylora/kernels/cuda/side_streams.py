"""The CUDA streams on which parts of a step run beside the rest. The interpreter has none."""

import torch

_URGENT = -1


def _new_stream(device: torch.device, priority: int) -> torch.cuda.Stream | None:
    return torch.cuda.Stream(device, priority) if device.type == "cuda" else None


class SideStreams:
    """One stream for each kind of side work.

    An urgent stream's short kernels do not wait until a long one has started all its programs.
    """

    def __init__(self, device: torch.device) -> None:
        self.base = _new_stream(device, 0)
        self.lora = _new_stream(device, _URGENT)
        self.expert_lora = _new_stream(device, _URGENT)
        self.shared_expert = _new_stream(device, _URGENT)


def fork(stream: torch.cuda.Stream | None) -> None:
    """Have the stream wait for what the current one has been given so far."""
    if stream:
        stream.wait_stream(torch.cuda.current_stream())


def join(stream: torch.cuda.Stream | None) -> None:
    """Have the current stream wait for this one."""
    if stream:
        torch.cuda.current_stream().wait_stream(stream)
