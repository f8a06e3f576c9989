"""Who a piece of work is for, and what they may do."""

import fnmatch
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from manylora.errors import ForbiddenError
from manylora.tenancy.allowance import Allowance


class Names:
    """Adapter names, in which `*` stands for any text."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = tuple(patterns)

    def __contains__(self, name: str) -> bool:
        return bool(self._regex.match(name))

    @functools.cached_property
    def _regex(self) -> re.Pattern[str]:
        """Compiled at its first use: for thousands of tenants at once, that would take a second."""
        globs = [re.sub(r"[?[]", r"[\g<0>]", pattern) for pattern in self.patterns]
        return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")


@dataclass(frozen=True, kw_only=True)
class Rights:
    """What a tenant may do."""

    adapters: Names = Names()  # noqa: RUF009 (it is immutable)
    load: Names = Names()  # noqa: RUF009
    load_from: tuple[str, ...] = ()
    pin: bool = False
    max_requests: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_adapters: int | None = None
    max_stored_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Caller:
    tenant: str = ""
    """Empty on a server without tenants."""
    weight: float = 1.0
    rights: Rights | None
    """None: it may do everything."""
    allowance: Allowance | None = None
    """Shared by all of a tenant's requests, if it has a limit for each minute."""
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


OPERATOR = Caller(rights=None)
"""Whoever started the process: a Python program, or the command line."""
