"""An immutable version of an adapter, with the counts that keep it alive."""

import time
from collections.abc import Callable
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


@dataclass(eq=False, slots=True, kw_only=True)
class Version(Generic[T]):
    """An adapter as it was when loaded.

    It lives for as long as a name points to it or a request holds it.
    """

    adapter: Adapter
    text: T
    """What the catalog's `prepare` made for it."""
    weights: SharedWeights
    origin: Origin
    via: str = "source"
    """How its name was loaded: at "startup", at "runtime", or from a "source" on first use."""
    load_seconds: float
    loaded_at: float = field(default_factory=time.time)
    last_error: str | None = None
    requests: int = 0
    """How many requests hold it now."""
    mixes: int = 0
    """How many mixes have it as a part."""
    named: bool = True
    """Whether a name or a path still points to it."""
    pinned: bool = False
    on_idle: Callable[["Version[T]"], None] = field(repr=False)

    @property
    def name(self) -> str:
        return self.adapter.ref.name

    @property
    def source(self) -> str:
        return self.origin.source

    @property
    def tier(self) -> Tier:
        return self.weights.tier

    def retain(self) -> "Version[T]":
        self.requests += 1
        return self

    def release(self) -> None:
        if not self.requests:
            raise RuntimeError(f"Adapter {self.name!r} was released more often than it was held.")
        self.requests -= 1
        if not self.requests:
            self.on_idle(self)
