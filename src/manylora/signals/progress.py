"""Progress as lines of the log, which reach a terminal and a pod's log from any process."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Self

from manylora.signals.logs import log_fields

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 5


class ProgressLog:
    """Logs the start of a `with` block, and then every few seconds how far it has come.

    A thread writes those lines, so they go on while the work is stuck.
    """

    def __init__(
        self,
        task: str,
        total: int = 0,
        *,
        in_bytes: bool = False,
        measure: Callable[[], int] | None = None,
    ) -> None:
        """A `total` of 0 means that it is not known.

        `measure` says how much is done, for work that cannot call `advance`.
        """
        self._measure = measure
        self._task = task
        self._total = total
        self._in_bytes = in_bytes
        self._done = 0
        self._lock = threading.Lock()
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        size = ""
        if self._in_bytes and self._total:
            size = f" ({_megabytes(self._total)})"
        logger.info("%s%s", self._task, size, extra=self._fields())
        if logger.isEnabledFor(logging.INFO):
            threading.Thread(target=self._report, name="manylora-progress", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def advance(self, amount: int = 1) -> None:
        """Any thread may call this."""
        with self._lock:
            self._done += amount

    def _report(self) -> None:
        start = time.monotonic()
        while not self._ended.wait(_INTERVAL_SECONDS):
            if self._measure:
                self.advance(self._measure() - self._done)
            seconds = time.monotonic() - start
            logger.info(
                "%s: %s after %.0f s", self._task, self._state(), seconds, extra=self._fields()
            )

    def _state(self) -> str:
        if self._in_bytes and not self._total:
            return _megabytes(self._done)
        if not self._total:
            return "not done"
        share = f"{min(100 * self._done // self._total, 100)}%"
        if self._in_bytes:
            return f"{share} of {_megabytes(self._total)}"
        return share

    def _fields(self) -> dict[str, object]:
        return log_fields("progress", task=self._task, done=self._done, total=self._total)


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"
