"""An immutable version of an adapter, with the counts that keep it alive."""

import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from manylora.catalog.origins import Origin
from manylora.protocol import Adapter, Tier

T = TypeVar("T")


@dataclass(slots=True)
class SharedWeights:
    """One digest in the engine, which several names may share."""

    versions: set["Version"] = field(default_factory=set)
    loading: int = 0
    """How many loads of this digest are under way."""
    pins: int = 0
    tier: Tier = "host"
    placed_at: float = 0.0
    """When they last arrived on the device."""


@dataclass(eq=False, slots=True, kw_only=True)
class Version(Generic[T]):
    """An adapter as it was when loaded.

    It lives for as long as a name points to it, or a request, a mix or a pin holds it.
    """

    adapter: Adapter
    text: T
    """What the catalog's `prepare` made for it."""
    text_sizes: Mapping[Hashable, int] | None
    """The sizes of the files behind `text`, if the registry has them. Shared files share a key."""
    weights: SharedWeights
    origin: Origin
    load_seconds: float
    loaded_at: float = field(default_factory=time.time)
    last_error: str | None = None
    """Why the engine could not bring it back to the device, until it can."""
    requests: int = 0
    """How many requests hold it now."""
    mixes: int = 0
    """How many mixes have it as a part."""
    pins: int = 0
    named: bool = True
    """Whether a name or a path still points to it."""
    was_lent: bool = False
    """Whether it has its alias's name, since a caller may not see the alias's target."""
    on_idle: Callable[["Version[T]"], None] = field(repr=False)

    @property
    def name(self) -> str:
        return self.adapter.ref.name

    @property
    def digest(self) -> str:
        return self.adapter.ref.digest

    @property
    def tier(self) -> Tier:
        return self.weights.tier

    @property
    def pinned(self) -> bool:
        return self.pins > 0

    @property
    def is_held(self) -> bool:
        return bool(self.requests or self.mixes or self.pins)

    def retain(self) -> "Version[T]":
        self.requests += 1
        return self

    def release(self) -> None:
        if not self.requests:
            raise RuntimeError(f"Adapter {self.name!r} was released more often than it was held.")
        self.requests -= 1
        if not self.requests:
            self.on_idle(self)
