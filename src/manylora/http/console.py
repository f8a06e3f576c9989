"""What the server and the router tell the console. The router also reads these from replicas."""

from operator import itemgetter
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from manylora.errors import ForbiddenError
from manylora.tenancy.caller import Caller

T = TypeVar("T")


class TrafficCounts(msgspec.Struct, gc=False):
    """Sums over the sequences that have ended since a server's start."""

    requests: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    latency_count: int = 0
    latency_seconds: float = 0.0
    first_token_count: int = 0
    first_token_seconds: float = 0.0

    def add(self, other: "TrafficCounts") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class KeyRights(msgspec.Struct, kw_only=True):
    tenant: str | None = None
    """None for the operator."""
    changeable: tuple[str, ...] = ("*",)
    """Patterns for the names that the key may change."""
    max_requests: int | None = None


class ConsoleStatus(msgspec.Struct, kw_only=True):
    key: KeyRights
    base_model: str | None = None
    task: str | None = None
    """None if no replica says, as vLLM does not."""
    takes_images: bool = False
    takes_changes: bool = False
    is_paused: bool = False
    running: int = 0
    waiting: int = 0
    """These two count every tenant's requests."""
    stalled_seconds: float = 0.0
    traffic: TrafficCounts = msgspec.field(default_factory=TrafficCounts)
    """A tenant gets only its own."""
    epoch: str = ""
    """Two readings of `traffic` can be subtracted only if this is the same."""
    adapter_bytes: int = 0
    adapter_budget: int = 0
    fleet: dict[str, Any] | None = None
    """Only a router has one."""


class AdapterRow(msgspec.Struct, kw_only=True):
    id: str
    digest: str | None = None
    alias: dict[str, float] | None = None
    rank: int | None = None
    bytes: int | None = None
    tier: str | None = None
    pinned: bool = False
    requests: int | None = None
    """A tenant gets only its own. A router does not count them."""
    errors: list[str] = []
    warnings: list[str] = []
    is_down: bool = False
    """Whether a router has no replica that is ready to serve it."""
    replicas: list[str] = []
    """Those that have it on their device, for a router's operator."""


class AdapterDetail(AdapterRow, kw_only=True):
    source: str | None = None
    targets: list[str] = []
    versions: list[dict[str, Any]] = []
    traffic: dict[str, dict[str, TrafficCounts]] = {}
    """By name and digest, for this name and for an alias's targets."""
    may_change: bool = False


class NameQuery(msgspec.Struct):
    name: str = ""
    """A whole name, or in a search some words that names must contain."""
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 50


class Search(Generic[T]):
    """Keeps the best few of any number of names that match a query."""

    def __init__(self, query: NameQuery) -> None:
        self._text = query.name.strip().casefold()
        self._words = self._text.split()
        self._limit = query.limit
        self._ranked: list[tuple[tuple[Any, ...], T]] = []
        self.count = 0

    def matches(self, name: str) -> bool:
        return all(map(name.casefold().__contains__, self._words))

    def add(self, name: str, rank: tuple[int, ...], item: T) -> None:
        """The very name that was typed comes first, and then the lowest ranks."""
        self.count += 1
        self._ranked.append(((name.casefold() != self._text, *rank, name), item))
        if len(self._ranked) >= 2 * self._limit:
            self._trim()

    def best(self) -> list[T]:
        self._trim()
        return [item for _, item in self._ranked]

    def _trim(self) -> None:
        self._ranked.sort(key=itemgetter(0))
        del self._ranked[self._limit :]


def rights_of(caller: Caller) -> KeyRights:
    if caller.rights is None:
        return KeyRights()
    return KeyRights(
        tenant=caller.tenant,
        changeable=caller.rights.load.patterns,
        max_requests=caller.rights.max_requests,
    )


def may_change(caller: Caller, name: str) -> bool:
    try:
        caller.check_change(name)
    except ForbiddenError:
        return False
    return True
