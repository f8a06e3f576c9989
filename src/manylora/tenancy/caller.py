"""On whose behalf the current task works.

The guard sets it for each HTTP request. The catalog, jobs and error answers read it, so no route
has to pass it on, and none can forget to.
"""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from manylora.errors import ForbiddenError

_TOP_FOLDERS = "|".join(map(re.escape, os.listdir("/")))
_PATH = re.compile(
    rf"(?<![\w.:/])(?:s3://|hf://|~/|\.\.?/|/(?:{_TOP_FOLDERS})/)[^\s'\"]*[^\s'\".,:;)]"
)
_FILE_NAME = re.compile(r"/\w+\.(?:json|jinja|safetensors|bin|pt|model|txt)$")
_NAMED_ADAPTER = re.compile(r"(?<=dapter ')[^']+(?=')")


class Names:
    """Adapter names, in which `*` stands for any text."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        globs = [re.sub(r"[?[]", r"[\g<0>]", pattern) for pattern in patterns]
        self._regex = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")

    def __contains__(self, name: str) -> bool:
        return bool(self._regex.match(name))


@dataclass(frozen=True, kw_only=True)
class Rights:
    """What a tenant may do."""

    adapters: Names = Names()  # noqa: RUF009 (it is immutable)
    load: Names = Names()  # noqa: RUF009
    load_from: tuple[str, ...] = ()
    pin: bool = False
    max_requests: int | None = None


@dataclass(frozen=True, kw_only=True)
class Caller:
    tenant: str = ""
    """Empty on a server without tenants."""
    weight: float = 1.0
    rights: Rights | None = None
    """None: it may do everything."""
    fairness_id: str = ""
    is_quiet: bool = False
    """A tenant with few requests unfinished, which is not turned away because others have filled a
    queue.
    """

    @property
    def flow(self) -> str:
        """The key of the fair queue that its work joins. If that is empty, it is the adapter's."""
        return self.tenant or self.fairness_id

    def sees(self, name: str) -> bool:
        return self.rights is None or name in self.rights.adapters

    def check_change(self, name: str, pinned: bool | None = None) -> None:
        """Refuse a load, an unload or a pin that this key may not make.

        The refusal does not tell whether the name exists.
        """
        if self.rights and not (name in self.rights.load and self.sees(name)):
            raise ForbiddenError(
                f"This key may not load or unload {name[:256]!r}. Ask the server's operator."
            )
        if self.rights and pinned and not self.rights.pin:
            raise ForbiddenError(
                "This key may not pin adapters. Leave `pinned` out, or ask the server's operator."
            )

    def redact(self, message: str) -> str:
        """For a tenant, leave out the server's paths, and the names of others' adapters with the
        same weights.
        """
        if self.rights is None:
            return message
        message = _NAMED_ADAPTER.sub(
            lambda name: name[0] if self.sees(name[0]) else "(hidden)", message
        )
        return _PATH.sub(lambda path: "(path)" + "".join(_FILE_NAME.findall(path[0])), message)


_current = ContextVar("caller", default=Caller())  # noqa: B039 (it is immutable)


def current_caller() -> Caller:
    return _current.get()


@contextlib.contextmanager
def acting_for(caller: Caller) -> Iterator[None]:
    token = _current.set(caller)
    try:
        yield
    finally:
        _current.reset(token)
