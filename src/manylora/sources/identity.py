"""An adapter's identity: a digest of the files that affect its output, wherever they lie."""

import contextlib
import hashlib
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from manylora.config.engine import EngineConfig
from manylora.errors import (
    AdapterError,
    Detail,
    ErrorText,
    FilesGoneError,
    Name,
    Place,
    SourceError,
)
from manylora.protocol import AdapterRef
from manylora.sources.layout import VOCABULARY_FILES, WEIGHT_SUFFIXES, adapter_files
from manylora.sources.tree import LocalTree, Tree, unreadable

MAX_BYTES = EngineConfig.max_adapter_bytes
_MAX_CONFIG_BYTES = 16 * 2**20
_MAX_VOCABULARY_BYTES = 64 * 2**20
"""Twice the largest published tokenizer.json, which is Gemma's."""
_SECOND = 10**9
_PIECE_BYTES = 4 * 2**20


def identify(name: str, folder: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> AdapterRef:
    """Digest the adapter in `folder`, which is what `fetch_adapter` returned."""
    return survey(name, Path(folder), max_bytes)[0]


def survey(
    name: str, folder: Path, max_bytes: int, known: Mapping[Path, str] | None = None
) -> tuple[AdapterRef, dict[str, bytes]]:
    """Identify an adapter, and return the very bytes hashed of every file but the weights.

    `known` holds the hashes of weights files that need not be read again.
    """
    folder = folder.absolute()
    hashes = {}
    kept = {}
    try:
        for path in _checked_files(folder, max_bytes):
            with open(folder / path, "rb") as file:
                if path.endswith(WEIGHT_SUFFIXES):
                    hashes[path] = (known or {}).get(folder / path) or hash_pieces(
                        iter(partial(file.read, _PIECE_BYTES), b"")
                    )
                else:
                    kept[path] = file.read()
                    hashes[path] = hashlib.sha256(kept[path]).hexdigest()
    except OSError as error:
        raise unreadable(error) from error
    return AdapterRef(name, digest_of(hashes), str(folder)), kept


def hash_pieces(pieces: Iterable[bytes | memoryview], write: Callable[[Any], object] = len) -> str:
    """Compute the SHA-256 of a file's pieces.

    Another thread hashes, while this one passes each piece to `write` and gets the next.
    """
    sha = hashlib.sha256()
    with ThreadPoolExecutor(1, "manylora-hash") as hasher:
        hashing = hasher.submit(sha.update, b"")
        for piece in pieces:
            hashing.result()
            hashing = hasher.submit(sha.update, piece)
            write(piece)
    return sha.hexdigest()


def read_adapter(ref: AdapterRef, max_bytes: int = MAX_BYTES) -> dict[str, bytes]:
    """The very bytes that `ref.digest` covers, by relative path.

    They are copied, so later writes cannot reach them.
    """
    with reading(ref, max_bytes, Path.read_bytes) as (files, _):
        return files


@contextlib.contextmanager
def reading(
    ref: AdapterRef, max_bytes: int, read: Callable[[Path], bytes]
) -> Iterator[tuple[dict[str, bytes], Future[dict[str, str]]]]:
    """Read an adapter's files, and hash them while the block works on them.

    Files that do not match the digest are refused when the block ends. A `ref` that was just
    hashed is trusted, and gets no hashes.

    A `ref` with no digest yet stands for whatever lies there. The hashes, by relative path, then
    say what that was.
    """
    folder = Path(ref.path)
    cure = (
        "Put the files back, or load the adapter again (load_inplace) to serve what is there now."
    )
    try:
        files = {path: read(folder / path) for path in _checked_files(folder, max_bytes)}
    except (OSError, AdapterError, SourceError) as error:
        if not ref.digest:
            raise unreadable(error) if isinstance(error, OSError) else error from None
        raise FilesGoneError(
            ErrorText(
                "The files of adapter ",
                Name(ref.name),
                f" have vanished or changed since it was loaded. {cure}",
            ),
            [ErrorText(Detail(str(error)))],
        ) from error
    to_hash = {} if ref.is_just_hashed else files
    with ThreadPoolExecutor(1, "adapter-hash") as hasher:
        hashes = hasher.submit(
            lambda: {path: hashlib.sha256(data).hexdigest() for path, data in to_hash.items()}
        )
        try:
            yield files, hashes
        finally:
            if ref.digest and to_hash and digest_of(hashes.result()) != ref.digest:
                raise FilesGoneError(
                    ErrorText(
                        "The files of adapter ",
                        Name(ref.name),
                        " in ",
                        Place(folder),
                        f" have changed since it was loaded. {cure}",
                    )
                )


def stamp(folder: Path) -> int:
    """A number that changes when the adapter's files do, at the cost of a stat each."""
    try:
        files = {path: (folder / path).stat() for path in adapter_files(LocalTree(folder), "")}
    except OSError as error:
        raise unreadable(error) from error
    # Two writes in one tick of the file system's clock get the same time, so let the newest write's
    # tick pass.
    newest = max(file.st_ctime_ns for file in files.values())
    tick = 2 * _SECOND if newest % _SECOND == 0 else _SECOND // 50
    age = time.time_ns() - newest
    if 0 <= age < tick:
        time.sleep((tick - age) / _SECOND)
    marks = [
        (path, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns)
        for path, file in files.items()
    ]
    return hash((folder, *marks))


def changed_while_read(folder: Path) -> FilesGoneError:
    return FilesGoneError(
        ErrorText(
            "The files in ",
            Place(folder),
            " changed while they were read. Try again once they are written.",
        )
    )


def file_sizes(folder: Path) -> dict[str, int]:
    """The size of each of the adapter's files, with the weights last."""
    try:
        return {
            path: (folder / path).stat().st_size for path in _checked_files(folder, sys.maxsize)
        }
    except OSError as error:
        raise unreadable(error) from error


def check_size(place: Tree | Path, sizes: Sequence[int], max_bytes: int) -> None:
    total = sum(sizes)
    if total > max_bytes:
        raise AdapterError(
            ErrorText(
                "The adapter in ",
                Place(place),
                f" has {total:,} bytes, over the limit of {max_bytes:,}. Raise "
                "--max-adapter-bytes if it is meant to be that large.",
            )
        )


def check_text_size(path: str, size: int) -> None:
    """Refuse a file that the front end would keep in memory, if no real one is so large."""
    limit = _MAX_VOCABULARY_BYTES if path in VOCABULARY_FILES else _MAX_CONFIG_BYTES
    if size > limit and not path.endswith(WEIGHT_SUFFIXES):
        raise AdapterError(
            f"The adapter's {path} has {size:,} bytes, and such a file may have {limit:,}. Save "
            "it again, or leave it out to use the base model's."
        )


def _checked_files(folder: Path, max_bytes: int) -> list[str]:
    paths = adapter_files(LocalTree(folder), "")
    files = [(folder / path).stat() for path in paths]
    for path, file in zip(paths, files, strict=True):
        if not stat.S_ISREG(file.st_mode):
            raise AdapterError(
                ErrorText(
                    Place(folder),
                    f"/{path}",
                    " is not a regular file. Copy the adapter's real files there.",
                )
            )
        check_text_size(path, file.st_size)
    check_size(folder, [file.st_size for file in files], max_bytes)
    return paths


def digest_of(hashes: Mapping[str, str]) -> str:
    """Clients keep digests, so this must not change: SHA-256 of what `sha256sum` prints for the
    sorted files.
    """
    return hashlib.sha256(
        os.fsencode("".join(f"{hashes[path]}  {path}\n" for path in sorted(hashes)))
    ).hexdigest()
