"""Lists the adapters in --adapter-source, whether or not they have been used."""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import partial
from pathlib import PurePath

from manylora.catalog.file_threads import FileThreads
from manylora.catalog.rechecks import REMOTE_SECONDS
from manylora.errors import ManyloraError
from manylora.sources.fetch import Fetcher
from manylora.sources.roots import is_source_name
from manylora.sources.spec import Source, parse_source

logger = logging.getLogger(__name__)

_REST_PER_SEARCH = 50
"""A search is good for this many times as long as it took, so a large source costs 2% of a core."""
_WAIT_SECONDS = 1.0
"""A slower search goes on in the background, and the last one's result is used."""
_FLOW = "(listing)"


class SourceListing:
    def __init__(self, roots: Sequence[str], fetcher: Fetcher, threads: FileThreads) -> None:
        self._sources = [parse_source(root, may_be_hub=False) for root in roots]
        self._fetcher = fetcher
        self._threads = threads
        self._found: dict[Source, dict[str, str]] = {}
        self._good_until: dict[Source, float] = {}
        self._searches: dict[Source, asyncio.Task[None]] = {}

    @property
    def is_complete(self) -> bool:
        """Whether a first search of each source has ended."""
        return all(source in self._good_until for source in self._sources)

    def known(self) -> dict[str, str]:
        """Return each name's place, as the last searches found it."""
        places: dict[str, str] = {}
        for source in reversed(self._sources):
            places.update(self._found.get(source, {}))
        return places

    async def refresh(self, *, remote: bool = True) -> None:
        now = time.monotonic()
        sources = [source for source in self._sources if remote or not source.is_remote]
        for source in sources:
            if now >= self._good_until.get(source, 0.0) and source not in self._searches:
                self._searches[source] = asyncio.create_task(self._search(source))
        searches = [self._searches[source] for source in sources if source in self._searches]
        if searches:
            await asyncio.wait(searches, timeout=_WAIT_SECONDS)

    async def _search(self, source: Source) -> None:
        started = time.monotonic()
        search = partial(self._places_in, source)
        try:
            if source.is_remote:
                self._found[source] = await self._threads.remote(_FLOW, source, search)
            else:
                self._found[source] = await self._threads.local(_FLOW, search)
        except ManyloraError as error:
            logger.warning("The adapters in %s cannot be listed: %s", source.text, error)
            rest = REMOTE_SECONDS
        else:
            rest = (time.monotonic() - started) * _REST_PER_SEARCH
            if source.is_remote:  # each listing of a bucket is billed
                rest = max(rest, REMOTE_SECONDS)
        finally:
            del self._searches[source]
        self._good_until[source] = time.monotonic() + rest

    def _places_in(self, source: Source) -> dict[str, str]:
        """Leave out the checkpoints below an adapter, which can be asked for all the same."""
        names = set(filter(is_source_name, self._fetcher.list_adapters(source.text)))
        outermost = [name for name in names if names.isdisjoint(map(str, PurePath(name).parents))]
        return {name: source.text + name for name in sorted(outermost)}
