"""Tells when the GPU nears the end of a step."""

from collections.abc import Sequence

import torch

from manylora.kernels.interface import LinearWeights

_LAST_SHARE = 0.1
"""This share of a long step's layers takes about as long as the host does to start the next."""


class StepProgress:
    """Records an event before a step's last layers. A graph has none, and is waited for whole."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event() if device.type == "cuda" else None
        self._marked_site: int | None = None

    def follow(self, linears: Sequence[LinearWeights]) -> None:
        """Call this after graphs have been captured, since they must not record the event."""
        if linears:
            self._marked_site = linears[int((1 - _LAST_SHARE) * len(linears))].site

    def before_linear(self, weights: LinearWeights) -> None:
        if weights.site == self._marked_site:
            self.record()

    def record(self) -> None:
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
