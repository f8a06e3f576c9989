"""Takes an adapter's files into the registry, up to the point where a row may name them."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from manylora.protocol import AdapterRef
from manylora.registry import edits
from manylora.registry.files import storage_errors
from manylora.registry.records import VersionRecord
from manylora.registry.registry import Registry
from manylora.sources.identity import file_sizes
from manylora.sources.upload import UPLOAD, Upload
from manylora.tenancy.caller import Caller

R = TypeVar("R")


@dataclass(frozen=True, kw_only=True)
class Received:
    ref: AdapterRef
    small_files: dict[str, bytes]
    """Every file but the weights."""
    version: VersionRecord
    synced: asyncio.Future[None]
    """Ends when the files are durable. They can be read meanwhile."""


@contextlib.asynccontextmanager
async def receiving(
    registry: Registry, caller: Caller, name: str, fill: Callable[[Upload], None], max_bytes: int
) -> AsyncIterator[Received]:
    """Store the files that `fill` writes, on a thread of its own since it may wait for a client.

    The files are deleted when the block ends, unless a version has their digest by then.
    """
    files = registry.files
    await registry.create()
    async with contextlib.AsyncExitStack() as cleanup:
        thread = ThreadPoolExecutor(1, "manylora-upload")
        cleanup.callback(thread.shutdown, wait=False)

        def start(work: Callable[..., R], *arguments: Any) -> asyncio.Future[R]:
            def explained() -> R:
                with storage_errors():
                    return work(*arguments)

            return asyncio.wrap_future(thread.submit(explained))

        draft = await start(files.drafts.private_folder)
        cleanup.callback(thread.submit, shutil.rmtree, draft, ignore_errors=True)
        stored = _stored_after_swap(registry, caller, name)
        take_room = cleanup.enter_context(registry.upload_quotas.upload(caller, stored, draft))
        upload = Upload(draft, max_bytes, take_room, will_sync=files.is_durable)

        def read() -> tuple[AdapterRef, dict[str, bytes], int]:
            fill(upload)
            ref, small_files = upload.finish(name)
            return ref, small_files, sum(file_sizes(Path(ref.path)).values())

        ref, small_files, size = await start(read)
        await registry.collector.hold(ref.digest)
        cleanup.callback(registry.collector.release, ref.digest)
        folder = await start(files.place, ref.digest, size, Path(ref.path))
        cleanup.callback(thread.submit, files.release, folder)
        synced = start(files.sync, ref.digest, folder)
        cleanup.push_async_callback(_wait_out, synced)
        yield Received(
            # A remote store's folder may be an older copy, from the cache.
            ref=replace(ref, path=str(folder), is_just_hashed=not files.is_remote),
            small_files=small_files,
            version=VersionRecord(ref.digest, UPLOAD, stored=True, size=size),
            synced=synced,
        )


async def _wait_out(work: asyncio.Future[None]) -> None:
    """Wait until work has ended, however it does."""
    await asyncio.gather(work, return_exceptions=True)


def _stored_after_swap(registry: Registry, caller: Caller, name: str) -> Callable[[], int]:
    """Check the quota of adapters early, and count the tenant's bytes without those that a new
    version of this name would push out.
    """
    index = registry.index
    edit = edits.point(index, name, VersionRecord("unknown", UPLOAD))
    changed = index.trimmed([edits.stamped(edit, caller).record])
    edits.check_quotas(index, caller, changed)
    _, more_bytes = edits.growth(index, caller.tenant, changed)
    return lambda: index.stored_bytes[caller.tenant] + more_bytes
