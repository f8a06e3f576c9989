"""Why loads failed: kept on the version that still serves, or else under the name."""

import logging
from typing import NamedTuple

from manylora.catalog.versions import Version
from manylora.errors import ManyloraError, UnavailableError
from manylora.tenancy.caller import current_caller

logger = logging.getLogger(__name__)

_REFUSED_SWAP = "This version still serves. Its replacement was not loaded:"
_MAX_NAMES = 256


class _Failure(NamedTuple):
    message: str
    may_pass: bool


class Failures:
    def __init__(self) -> None:
        self._by_name: dict[str, _Failure] = {}

    def note(self, name: str, serving: Version | None, error: ManyloraError, asked: bool) -> None:
        """`asked`: someone gave a path.

        A load that each request tries again is logged only when its cause changes.
        """
        failure = _Failure(str(error), isinstance(error, UnavailableError))
        if asked or (
            serving.last_error != failure.message if serving else self._by_name.get(name) != failure
        ):
            logger.warning("Adapter %r was not loaded: %s", name, error)
        if serving:
            serving.last_error = f"{_REFUSED_SWAP} {error}" if asked else failure.message
            return
        self.forget(name)
        self._by_name[name] = failure
        if len(self._by_name) > _MAX_NAMES:
            self.forget(next(iter(self._by_name)))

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
