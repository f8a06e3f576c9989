"""From what a user wrote to a local folder."""

import logging
import os
from pathlib import Path
from posixpath import join
from typing import NamedTuple

from manylora.errors import ConfigError, ErrorText, NotFoundError, Place, SourceError
from manylora.sources.backup import copy_files
from manylora.sources.cache import DiskCache
from manylora.sources.hub import HubSpec, HubTree
from manylora.sources.identity import MAX_BYTES, changed_while_read, check_size, file_sizes, stamp
from manylora.sources.layout import (
    MODEL_CARD,
    adapter_files,
    check_model,
    find_adapter,
    model_files,
    processor_files,
    search,
)
from manylora.sources.s3 import MissingBucketError, S3Client, S3Tree, is_s3, list_adapters
from manylora.sources.saves import SaveState, save_state
from manylora.sources.tree import LocalTree, Tree

logger = logging.getLogger(__name__)

Spec = str | os.PathLike[str]


class Download(NamedTuple):
    folder: Path
    location: str
    """The spec of that very folder, with links and branches resolved."""
    state: SaveState | None
    """How its objects were, if it is from S3."""


def fetch_model(
    spec: Spec,
    revision: str | None = None,
    *,
    weights: bool = True,
    token: str | bool | None = None,
    cache: DiskCache | None = None,
) -> Path:
    """The local folder of a base model: a folder, `org/name[/subfolder][@revision]` or
    `s3://bucket/prefix`.
    """
    return download_model(Fetcher(cache, token).open(spec, revision), weights)


def read_processor_files(
    spec: Spec, folder: Path, cache: DiskCache | None = None
) -> dict[str, bytes]:
    """The processor files of a base, which `fetch_model` has put in `folder`.

    A download from S3 is cached without them, so they are read from the bucket.
    """
    tree = Fetcher(cache).open(spec) if is_s3(os.fspath(spec)) else LocalTree(folder)
    return {name: tree.read(name) for name in processor_files(tree)}


def fetch_adapter(
    spec: Spec,
    *,
    max_bytes: int = MAX_BYTES,
    token: str | bool | None = None,
    cache: DiskCache | None = None,
) -> Path:
    """The local folder that holds an adapter's adapter_config.json.

    `spec` is as for `fetch_model`.
    """
    return Fetcher(cache, token).adapter(spec, max_bytes)


def download_model(tree: Tree, weights: bool) -> Path:
    check_model(tree)
    if isinstance(tree, LocalTree):
        return tree.fetch("", ())
    names = model_files(tree, weights)
    # It is cached as a whole, so a new card would bring the weights again.
    if isinstance(tree, S3Tree):
        names = [name for name in names if name != MODEL_CARD]
    else:
        names = processor_files(tree) + names
    return tree.fetch("", names)


def download_adapter(tree: Tree, folder: str, max_bytes: int) -> Path:
    names = adapter_files(tree, folder)
    check_size(tree, [tree.size(join(folder, name)) for name in names], max_bytes)
    return tree.fetch(folder, names)


class Fetcher:
    """Fetches many times over the same connections. Thread-safe."""

    def __init__(self, cache: DiskCache | None = None, token: str | bool | None = None) -> None:
        self.cache = cache or DiskCache()
        self._token = token
        self._s3 = S3Client()

    def adapter(
        self, spec: Spec, max_bytes: int = MAX_BYTES, *, quiet: bool = False, fresh: bool = False
    ) -> Path:
        """A folder from S3 is safe from eviction until `cache.release(folder)`, or the end of the
        process.
        """
        return self.download(spec, max_bytes, quiet=quiet, fresh=fresh).folder

    def download(
        self, spec: Spec, max_bytes: int, *, quiet: bool = False, fresh: bool = False
    ) -> Download:
        """Like `adapter`, with what is needed to find the same files again."""
        tree = self.open(spec, fresh=fresh)
        folder = find_adapter(tree)
        if folder and not quiet:
            logger.info(
                "%s has no adapter at its top; using the only one below it, in %s.", tree, folder
            )
        local = download_adapter(tree, folder, max_bytes)
        if isinstance(tree, HubTree):
            return Download(local, tree.address(folder), None)
        state = save_state(tree) if isinstance(tree, S3Tree) else None
        return Download(local, join(str(tree), folder).rstrip("/"), state)

    def save_state(self, place: Spec) -> SaveState | None:
        """Look at a folder or an S3 prefix. None if there is no such place."""
        try:
            tree = self.open(place)
        except MissingBucketError:
            raise
        except NotFoundError:
            return None
        assert isinstance(tree, LocalTree | S3Tree)
        return save_state(tree)

    def list_adapters(self, root: str) -> list[str]:
        """List the adapters in a folder or below an S3 prefix, by their paths in it."""
        if is_s3(root):
            return list_adapters(root, self._s3)
        return search(LocalTree(Path(root)))[0]

    def copy(self, folder: Path, max_bytes: int) -> Path:
        """A copy of a local adapter in the cache, held as a download is."""
        mark = stamp(folder)
        sizes = file_sizes(folder)
        check_size(folder, list(sizes.values()), max_bytes)

        def fill(target: Path) -> None:
            copy_files(folder, sizes, target)
            if stamp(folder) != mark:
                raise changed_while_read(folder)

        return self.cache.acquire(f"copy of {folder}: {mark}", sum(sizes.values()), fill)

    def open(self, spec: Spec, revision: str | None = None, *, fresh: bool = False) -> Tree:
        text = os.fspath(spec)
        if is_s3(text):
            return S3Tree(text, self._s3, self.cache)
        path = os.path.expanduser(text)
        if os.path.isdir(path):
            # Links are followed now, so that repointing `current -> v2` leaves the version in use
            # readable.
            return LocalTree(Path(os.path.realpath(path)))
        if os.path.exists(path):
            raise SourceError(
                ErrorText(
                    Place(text),
                    " is a file. Give the folder that holds it, unpacked if it is an archive.",
                )
            )
        hub = HubSpec.parse(text) if isinstance(spec, str) else None
        if hub is None:
            raise NotFoundError(
                ErrorText(
                    "There is no folder ",
                    Place(repr(text)),
                    ". Give a folder, org/name[/subfolder][@revision] on the Hub, or "
                    "s3://bucket/prefix.",
                )
            )
        if revision and hub.revision and revision != hub.revision:
            raise ConfigError(
                f"{text} names one revision and --revision another, {revision!r}. Give only one."
            )
        return HubTree(hub._replace(revision=hub.revision or revision), self._token, fresh)
