"""Why served names' loads failed, for as long as that may still be so."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from manylora.catalog.version import Version
from manylora.errors import ManyloraError, UnavailableError
from manylora.signals.logs import log_fields
from manylora.tenancy.caller import Caller

logger = logging.getLogger(__name__)

_MAX_NAMES = 256
"""Callers choose the names, so only the latest failures are kept."""
_OUTAGE_SECONDS = 60
"""Nothing says when an outage has ended, so it is forgotten unless it is met again."""
_REFUSAL_SECONDS = 3600


@dataclass(frozen=True, kw_only=True)
class Failure:
    message: str
    may_pass: bool
    """Whether it was an outage, and not the adapter, that kept the name from loading."""
    is_change: bool
    """Whether it refused a change, which has left the name as it was."""
    reader: str | None
    """The only tenant that may know of it. None: whoever sees the name."""
    has_gone: Callable[[], bool] | None
    """Looks whether the files that were refused have changed since. It blocks."""
    expires_at: float


class Failures:
    def __init__(self) -> None:
        self.on_load: Callable[[str, float, ManyloraError | None], None] | None = None
        """Gets the name, the seconds and any error of each load that found something to read."""
        self._by_name: dict[str, Failure] = {}

    def loaded(self, version: Version, *, is_change: bool = False) -> None:
        """Note a load that worked. Only a change makes up for a change that was refused."""
        failure = self._by_name.get(version.name)
        if failure and (is_change or not failure.is_change):
            self.forget(version.name)
        if self.on_load:
            self.on_load(version.name, version.load_seconds, None)

    def note(
        self,
        name: str,
        error: ManyloraError,
        *,
        is_change: bool = False,
        reader: str | None = None,
        has_gone: Callable[[], bool] | None = None,
    ) -> None:
        """Record a failed load. One that each request tries again is logged only when it is new."""
        last = self._by_name.pop(name, None)
        if is_change or last is None or last.message != error.message:
            fields = log_fields("not_loaded", adapter=name, error=type(error).__name__)
            logger.warning("Adapter %r was not loaded: %s", name, error, extra=fields)
        may_pass = isinstance(error, UnavailableError)
        self._by_name[name] = Failure(
            message=error.message,
            may_pass=may_pass,
            is_change=is_change,
            reader=reader,
            has_gone=has_gone,
            expires_at=time.monotonic() + (_OUTAGE_SECONDS if may_pass else _REFUSAL_SECONDS),
        )
        if len(self._by_name) > _MAX_NAMES:
            self.forget(next(iter(self._by_name)))
        if self.on_load:
            self.on_load(name, 0.0, error)

    def forget(self, name: str) -> None:
        self._by_name.pop(name, None)

    def visible_to(self, caller: Caller) -> dict[str, Failure]:
        return {
            name: failure
            for name, failure in self._by_name.items()
            if caller.sees(name) and (not caller.rights or failure.reader in (None, caller.tenant))
        }

    def forget_all(self, failures: Mapping[str, Failure]) -> None:
        """Forget these failures, but not any that have replaced them."""
        for name, failure in failures.items():
            if self._by_name.get(name) is failure:
                self.forget(name)


def outdated(failures: Mapping[str, Failure]) -> dict[str, Failure]:
    """Pick the failures whose cause has gone. This blocks."""
    now = time.monotonic()
    return {
        name: failure
        for name, failure in failures.items()
        if now >= failure.expires_at or (failure.has_gone and failure.has_gone())
    }
