"""Why loads failed: kept on the version that still serves, or else under the name."""

import logging
from typing import NamedTuple

from manylora.catalog.version import Version
from manylora.errors import ErrorText, ManyloraError, UnavailableError
from manylora.tenancy.caller import current_caller

logger = logging.getLogger(__name__)

_REFUSED_SWAP = "This version still serves. Its replacement was not loaded: "
_MAX_NAMES = 256
"""Callers choose the names, so only the latest failures are kept."""


class _Failure(NamedTuple):
    message: str
    may_pass: bool


class Failures:
    def __init__(self) -> None:
        self._by_name: dict[str, _Failure] = {}

    def note(self, name: str, serving: Version | None, error: ManyloraError, asked: bool) -> None:
        """Record a failed load. `asked` says that someone gave its path.

        A load that each request tries again is logged only when its cause changes.
        """
        failure = _Failure(error.message, isinstance(error, UnavailableError))
        if serving:
            is_new = serving.last_error != failure.message
        else:
            is_new = self._by_name.get(name) != failure
        if asked or is_new:
            logger.warning("Adapter %r was not loaded: %s", name, error)
        if serving:
            serving.last_error = (
                ErrorText(_REFUSED_SWAP, failure.message) if asked else failure.message
            )
            return
        self.forget(name)
        self._by_name[name] = failure
        if len(self._by_name) > _MAX_NAMES:
            oldest = next(iter(self._by_name))
            self.forget(oldest)

    def forget(self, name: str) -> None:
        self._by_name.pop(name, None)

    def messages(self) -> dict[str, str]:
        return {
            name: failure.message
            for name, failure in self._by_name.items()
            if current_caller().sees(name)
        }

    def may_pass(self, name: str) -> bool:
        return self._by_name[name].may_pass
