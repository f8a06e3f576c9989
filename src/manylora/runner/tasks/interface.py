"""What the runner needs from a task. One is chosen at start-up, and nothing else asks which."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from manylora.kernels.interface import Spans
from manylora.protocol import Request
from manylora.runner.adapters.reader import Prepare
from manylora.runner.backends.interface import StepImages
from manylora.scheduler.plan import Limits, Plan, Pool, Result
from manylora.scheduler.sampling import SamplingInputs

Forward = Callable[[SamplingInputs | None], Callable[[], Result]]
"""A launched model pass. Calling it launches the rest of the step, and returns a way to wait."""


class RunnerTask(Protocol):
    has_kv_cache: bool
    prepare_adapter: Prepare | None
    """Reads what the task needs from an adapter's files, beyond its changes to the model."""

    def limits(self, step_tokens: int) -> Limits:
        """Return the limits of a step, without the memory that is yet to be divided."""

    def start_profiling(self) -> int:
        """Get ready for a trial step, and return the bytes that the task's own work may take."""

    def allocate_cache(self, nbytes: int) -> tuple[Pool, ...]:
        """Allocate the KV cache within `nbytes`, and return its pools."""

    def start(self, limits: Limits, arena: Tensor) -> None:
        """Start what runs beside the model, once the backend has started."""

    def check(self, request: Request) -> None:
        """Raise RequestError if this task cannot serve the request."""

    def forward(self, plan: Plan, spans: Spans, images: StepImages | None) -> Forward:
        """Launch the model over a step, without waiting for the device."""
