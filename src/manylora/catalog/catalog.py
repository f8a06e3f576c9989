"""Names are for people, and point to versions.

A request resolves its name once and holds that version to the end.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from manylora.catalog import text_budget
from manylora.catalog.failures import Failures
from manylora.catalog.modules import Modules, apply_modules
from manylora.catalog.paths import PathCatalog
from manylora.catalog.served import ServedNames
from manylora.catalog.versions import AdapterEngine, HashInEngine, VersionStore
from manylora.catalog.view import CatalogView
from manylora.errors import ManyloraError
from manylora.protocol import AdapterRef, TierChanged
from manylora.registry.registry import Registry
from manylora.sources import DiskCache
from manylora.sources.fetch import Fetcher, Spec
from manylora.sources.identity import MAX_BYTES
from manylora.sources.roots import AdapterRoots
from manylora.tenancy.caller import Caller

T = TypeVar("T")


class Catalog(Generic[T]):
    """The adapters that are served by name, in `view`, and those that Python gives, in `paths`.

    Use it from one event loop. `prepare` makes a version's text settings from its small files, on
    a thread. Until `start`, it has a registry that keeps nothing.
    """

    def __init__(
        self,
        engine: AdapterEngine,
        prepare: Callable[[AdapterRef, Mapping[str, bytes]], T],
        *,
        base_names: Sequence[str],
        sources: Iterable[Spec] = (),
        max_adapter_bytes: int = MAX_BYTES,
        cache: DiskCache | None = None,
        token: str | bool | None = None,
        keep_files: bool = False,
        same_text: Callable[[T, T], bool] = operator.eq,
    ) -> None:
        self.failures = Failures()
        roots = AdapterRoots(sources)
        fetcher = Fetcher(cache, token)
        self._store = VersionStore(engine, prepare, same_text, fetcher, max_adapter_bytes)
        self._names = ServedNames(self._store, roots, self.failures, tuple(base_names), keep_files)
        self.paths = PathCatalog(self._store, keep_files)

    @property
    def registry(self) -> Registry:
        return self._names.registry

    def view(self, caller: Caller) -> CatalogView[T]:
        return CatalogView(self._names, caller)

    async def start(self, registry: Registry, modules: Modules, max_text_bytes: int = 0) -> None:
        """Follow a registry, before any name is used: apply --lora-modules, and load its pins."""
        self._names.follow(registry)
        self._names.follower.texts.max_bytes = max(max_text_bytes, text_budget.MIN_BYTES)
        await registry.start()
        await apply_modules(self._names, modules)
        await self._names.restore_pins()

    async def stop(self) -> None:
        """Save the versions whose folders have gone, since only this process still has them."""
        await self._store.keeper.save_changed(self._store.versions())

    def hash_in_engine(self, read_ahead: HashInEngine, max_bytes: int) -> None:
        """Leave hashing the weights to the engine's own read.

        The engine can keep `max_bytes` of what it has read until the load.
        """
        self._store.read_ahead = read_ahead
        self._store.read_ahead_bytes = max_bytes

    def on_tier(self, event: TierChanged) -> None:
        self._store.set_tier(event.digest, event.tier)

    def fail_downloads(self, error: ManyloraError) -> None:
        """End the wait of every load from S3 or the Hub."""
        self._store.threads.fail_downloads(error)

    def close(self) -> None:
        self._store.close()
