"""From the flags to an open registry."""

import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from manylora.errors import ConfigError, UnavailableError
from manylora.registry.database import Database, FolderDatabase, MemoryDatabase, PostgresDatabase
from manylora.registry.files import FileStore, FolderStore, S3Store
from manylora.registry.registry import Registry
from manylora.registry.rows import Rows
from manylora.registry.settings import RegistrySettings
from manylora.sources.cache import DiskCache
from manylora.sources.s3 import is_s3

logger = logging.getLogger(__name__)

_READABLE_LENGTH = 60
_NO_DIGEST = "0" * 64


def open_registry(
    settings: RegistrySettings,
    address: str | None,
    base: str,
    cache: DiskCache,
    base_names: Sequence[str] = (),
) -> Registry:
    """Open a registry and read its names. This blocks.

    `address` is where the process listens, or None if that differs at each start. With `base` it
    chooses the default folder. A registry that has only other `base_names` is refused.
    """
    if settings.is_none or (settings.place is None and address is None):
        logger.info("No --registry is kept, so adapters and usage end with the process.")
        return Registry.transient(cache, Rows(MemoryDatabase()))

    own_folder = default_folder(base, address or "any")
    with contextlib.ExitStack() as undo:
        try:
            if settings.place is None:
                registry = _open_default(own_folder, undo)
            else:
                registry = _open_given(settings, own_folder, cache, base_names, undo)
        except UnavailableError as error:
            raise ConfigError(
                f"{error} Without its registry a server might answer from older weights, so it "
                "does not start."
            ) from None
        undo.pop_all()
    logger.info("The registry is in %s; names: %d", registry.database, registry.index.num_served)
    return registry


def default_folder(base: str, address: str) -> Path:
    """Return the folder of one base at one address. Later releases must find the same."""
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.expanduser("~/.local/state")
    key = hashlib.sha256(os.fsencode(f"{base}\n{address}")).hexdigest()[:12]
    words = re.findall(r"[A-Za-z0-9.]+", f"{os.path.basename(base)} {address}")
    return Path(state, "manylora", f"{'-'.join(words)[-_READABLE_LENGTH:]}-{key}")


def _open_default(folder: Path, undo: contextlib.ExitStack) -> Registry:
    database = FolderDatabase(folder, is_shared=False)
    undo.callback(database.close)
    database.open_if_present()
    return Registry(_folder_store(folder), Rows(database), folder)


def _open_given(
    settings: RegistrySettings,
    local_folder: Path,
    cache: DiskCache,
    base_names: Sequence[str],
    undo: contextlib.ExitStack,
) -> Registry:
    assert settings.place
    database: Database
    if settings.is_postgres:
        database = PostgresDatabase(settings.place)
    else:
        local_folder = _absolute(settings.place)
        database = FolderDatabase(local_folder, is_shared=True)
    undo.callback(database.close)
    database.open()
    rows = Rows(database)
    if base_names:
        rows.claim(base_names)

    # Files that no row names are deleted, so two registries must never have the same place.
    files: FileStore
    if settings.files is None:
        files = _folder_store(local_folder)
    elif is_s3(settings.files):
        files = S3Store(f"{settings.files.rstrip('/')}/{rows.read_id()}", cache)
        _warn_if_unreachable(files)
    else:
        files = _folder_store(_absolute(settings.files) / rows.read_id())
    return Registry(files, rows, local_folder)


def _warn_if_unreachable(files: FileStore) -> None:
    try:
        files.has(_NO_DIGEST, 0)
    except UnavailableError as error:
        logger.warning("%s", error)


def _folder_store(folder: Path) -> FolderStore:
    return FolderStore(folder / "files", DiskCache(folder / "drafts"))


def _absolute(folder: str) -> Path:
    return Path(folder).expanduser().absolute()
