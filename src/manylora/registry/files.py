"""Adapters' files under their digests, in a folder or in S3. Every call blocks.

Files are put in two steps. `place` is quick and makes them readable, so that the engine can load
them while `sync` makes them durable. Only then may a row name them.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from manylora.errors import (
    AdapterError,
    Detail,
    ErrorText,
    NotFoundError,
    SourceError,
    UnavailableError,
)
from manylora.sources.cache import DiskCache
from manylora.sources.layout import adapter_files
from manylora.sources.s3 import MissingBucketError, S3Client, S3Tree

_DIGEST = re.compile(r"[0-9a-f]{64}")


class FileStore(Protocol):
    """`size` is always the size of all of an adapter's files."""

    is_remote: bool
    is_durable: bool
    drafts: DiskCache
    """Gives the private folders in which files are written before they are placed."""

    def place(self, digest: str, size: int, draft: Path) -> Path:
        """Move a draft's files in. Return their folder, which must be released."""

    def sync(self, digest: str, folder: Path) -> None:
        """Make the files that were placed durable."""

    def fetch(self, digest: str, size: int) -> Path:
        """Return the files' local folder, which must be released. Raises NotFoundError."""

    def release(self, folder: Path) -> None: ...

    def has(self, digest: str, size: int) -> bool: ...

    def delete(self, digest: str) -> None: ...

    def digests(self) -> list[str]: ...


@contextlib.contextmanager
def storage_errors() -> Iterator[None]:
    """Turn a failure to write files into a 503."""
    try:
        yield
    except OSError as error:
        cure = Detail(f" Free space for {error.filename or 'the registry'}, or change --registry.")
        raise UnavailableError(
            ErrorText(f"The adapter's files cannot be stored just now: {error.strerror}.", cure)
        ) from error


class FolderStore:
    is_remote = False

    def __init__(self, root: Path, drafts: DiskCache, is_durable: bool = True) -> None:
        """The drafts must be on the root's file system."""
        self.drafts = drafts
        self._root = root
        self.is_durable = is_durable

    def place(self, digest: str, size: int, draft: Path) -> Path:
        folder = self._root / digest
        with storage_errors():
            self._root.mkdir(parents=True, exist_ok=True)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():
                    raise
                self._renew(folder, draft)
        return folder

    def sync(self, digest: str, folder: Path) -> None:
        with storage_errors():
            for path in (*folder.rglob("*"), folder, self._root, self._root.parent):
                self._fsync(path)

    def fetch(self, digest: str, size: int) -> Path:
        if not (self._root / digest).is_dir():
            raise NotFoundError("The registry has no copy of its files.")
        return self._root / digest

    def release(self, folder: Path) -> None:
        pass

    def has(self, digest: str, size: int) -> bool:
        return sum(file.stat().st_size for file in _files_in(self._root / digest)) >= size

    def delete(self, digest: str) -> None:
        shutil.rmtree(self._root / digest, ignore_errors=True)

    def digests(self) -> list[str]:
        if not self._root.is_dir():
            return []
        return list(filter(_DIGEST.fullmatch, os.listdir(self._root)))

    def _renew(self, folder: Path, draft: Path) -> None:
        """Replace files that a crash may have damaged, though a row may also rely on them."""
        for file in _files_in(draft):
            target = folder / file.relative_to(draft)
            target.parent.mkdir(parents=True, exist_ok=True)
            self._fsync(file)
            file.replace(target)

    def _fsync(self, path: Path) -> None:
        if not self.is_durable:
            return
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class S3Store:
    """Objects under a prefix, which are read through the disk cache."""

    is_remote = True
    is_durable = True

    def __init__(self, url: str, cache: DiskCache) -> None:
        self.drafts = cache
        self._url = url.rstrip("/")
        self._bucket, _, self._prefix = f"{self._url}/".removeprefix("s3://").partition("/")
        self._cache = cache
        self._client = S3Client()

    def place(self, digest: str, size: int, draft: Path) -> Path:
        return self._cache.acquire(_cache_key(digest), size, lambda empty: os.rename(draft, empty))

    def sync(self, digest: str, folder: Path) -> None:
        with self._reaching() as client, storage_errors():
            for file in _files_in(folder):
                key = f"{self._prefix}{digest}/{file.relative_to(folder).as_posix()}"
                with open(file, "rb") as content:
                    client.upload_fileobj(content, self._bucket, key)

    def fetch(self, digest: str, size: int) -> Path:
        def download(target: Path) -> None:
            try:
                tree = S3Tree(f"{self._url}/{digest}", self._client, self._cache)
                tree.download("", adapter_files(tree, ""), target)
            except (MissingBucketError, SourceError) as error:
                raise _unavailable(error) from error
            except AdapterError as error:
                raise NotFoundError("The registry has only some of its files.") from error

        return self._cache.acquire(_cache_key(digest), size, download)

    def release(self, folder: Path) -> None:
        self._cache.release(folder)

    def has(self, digest: str, size: int) -> bool:
        return sum(item["Size"] for item in self._list(f"{digest}/", "Contents")) >= size

    def delete(self, digest: str) -> None:
        for item in self._list(f"{digest}/", "Contents"):
            with self._reaching() as client:
                client.delete_object(Bucket=self._bucket, Key=item["Key"])

    def digests(self) -> list[str]:
        folders = self._list("", "CommonPrefixes", Delimiter="/")
        names = [item["Prefix"].removeprefix(self._prefix).rstrip("/") for item in folders]
        return list(filter(_DIGEST.fullmatch, names))

    def _list(self, below: str, field: str, **options: str) -> list[dict[str, Any]]:
        with self._reaching() as client:
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix + below, **options
            )
            return [item for page in pages for item in page.get(field, ())]

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[Any]:
        """Lend the client. Whatever goes wrong with the registry's bucket is no caller's fault."""
        try:
            with self._client.reaching(self._url) as client:
                yield client
        except (MissingBucketError, SourceError) as error:
            raise _unavailable(error) from error


def _unavailable(error: Exception) -> UnavailableError:
    needs = "--registry-files needs s3:ListBucket, GetObject, PutObject and DeleteObject."
    return UnavailableError(
        ErrorText("The registry's files are out of reach. Retry.", Detail(f" {needs} {error}"))
    )


def _cache_key(digest: str) -> str:
    return f"registry: {digest}"


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]
