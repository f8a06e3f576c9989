"""S3 and stores that speak its protocol, through boto3 and its standard chain of credentials and
endpoints.
"""

import functools
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from posixpath import join
from typing import Any, NamedTuple

from manylora.errors import Detail, ErrorText, NotFoundError, Place, SourceError, UnavailableError
from manylora.signals.progress import ProgressLog
from manylora.sources.cache import DiskCache
from manylora.sources.layout import ADAPTER_CONFIG
from manylora.sources.tree import Listing, is_plain, unreadable

_PART_BYTES = 32 * 2**20
_STREAMS = 8
_SILENT_SECONDS = 10
_ATTEMPTS = 3
_PAUSE_SECONDS = 5
"""After an outage is seen, calls fail at once for this long, so that a queue of loads does not wait
it out in turn.
"""
_THROTTLED = (
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "RequestLimitExceeded",
    "RequestTimeout",
)


class MissingBucketError(NotFoundError):
    pass


def is_s3(spec: str) -> bool:
    return spec.startswith("s3://")


class S3Client:
    """A boto3 client, made on first use and shared between threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._client: Any = None
        self._outage = ""
        self._paused_until = 0.0

    @contextmanager
    def reaching(self, url: str) -> Iterator[Any]:
        """Lend the client, and explain its failures."""
        try:
            import boto3
            from botocore import config, exceptions
        except ImportError as error:
            raise SourceError(
                ErrorText("Reading ", Place(url), " needs boto3: pip install boto3")
            ) from error
        if time.monotonic() < self._paused_until:
            raise _unavailable(url, self._outage)
        try:
            with self._lock:
                if self._client is None:
                    settings = config.Config(
                        max_pool_connections=8 * _STREAMS,
                        connect_timeout=_SILENT_SECONDS,
                        read_timeout=_SILENT_SECONDS,
                        retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
                    )
                    self._client = boto3.Session().client("s3", config=settings)
                client = self._client
            yield client
        except exceptions.NoCredentialsError as error:
            self._client = None  # A client never looks for credentials a second time.
            raise SourceError(
                ErrorText(
                    "Reading ",
                    Place(url),
                    " needs AWS credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                    "or AWS_PROFILE, or give the pod or instance a role.",
                )
            ) from error
        except (FileNotFoundError, PermissionError) as error:  # Such as a web identity's token.
            raise unreadable(error) from error
        except exceptions.ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            if code == "NoSuchBucket":
                raise MissingBucketError(
                    ErrorText(
                        "The bucket of ",
                        Place(url),
                        " does not exist. Check its name and the endpoint.",
                    )
                ) from error
            if code in ("PreconditionFailed", "NoSuchKey"):
                raise UnavailableError(
                    ErrorText(
                        Place(url),
                        " changed during the download. Try again once the upload is done.",
                    )
                ) from error
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if status == 429 or status >= 500 or code in _THROTTLED:
                raise _unavailable(url, f"it answers {status} {code}") from error
            raise SourceError(
                ErrorText(
                    "Cannot read ",
                    Place(url),
                    ", which needs s3:ListBucket and s3:GetObject",
                    Detail(f": {error}"),
                )
            ) from error
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
        ) as error:
            if isinstance(error, exceptions.ConnectTimeoutError | exceptions.ReadTimeoutError):
                self._outage = f"it has been silent for {_SILENT_SECONDS} s at a time"
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
                raise _unavailable(url, self._outage) from error
            raise _unavailable(url, f"the connection failed ({type(error).__name__})") from error
        except exceptions.BotoCoreError as error:
            raise SourceError(
                ErrorText(
                    "Cannot read ",
                    Place(url),
                    ". Check the address, the AWS settings and the network",
                    Detail(f": {error}"),
                )
            ) from (error)


def _unavailable(url: str, cause: str) -> UnavailableError:
    return UnavailableError(
        ErrorText(
            "S3 cannot serve ",
            Place(url),
            f" just now: {cause}. Retry, or check the endpoint and the network.",
        )
    )


def list_adapters(url: str, client: S3Client) -> list[str]:
    """List the folders below a prefix that hold an adapter's config."""
    bucket, _, prefix = f"{url.rstrip('/')}/".removeprefix("s3://").partition("/")
    folders = []
    with client.reaching(url) as s3:
        for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            for item in page.get("Contents", ()):
                folder, _, name = item["Key"].removeprefix(prefix).rpartition("/")
                if name == ADAPTER_CONFIG:
                    folders.append(folder)
    return folders


class _Object(NamedTuple):
    size: int
    etag: str
    written_at: float


class S3Tree:
    """A prefix, listed one folder at a time. Every read is tied to the version that was listed."""

    def __init__(self, url: str, client: S3Client, cache: DiskCache) -> None:
        self._url = url.rstrip("/")
        self._client = client
        self._cache = cache
        self._bucket, _, self._prefix = self._url.removeprefix("s3://").partition("/")
        self._objects: dict[str, _Object] = {}
        self._listings: dict[str, Listing] = {}
        if not any(self.list("")):
            raise NotFoundError(
                ErrorText(
                    "There is nothing under ",
                    Place(self._url),
                    "/. Give the prefix of a folder, not of one file.",
                )
            )

    def __str__(self) -> str:
        return self._url

    def list(self, folder: str) -> Listing:
        if folder not in self._listings:
            parent, _, name = folder.rpartition("/")
            exists = not folder or name in self.list(parent).folders
            self._listings[folder] = self._list(folder) if exists else Listing(frozenset(), ())
        return self._listings[folder]

    def read(self, path: str) -> bytes:
        with self._client.reaching(self._url) as client:
            return self._get(client, path).read()

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        with self._client.reaching(self._url) as client:
            return self._get(client, path, Range=f"bytes={start}-{stop - 1}").read()

    def size(self, path: str) -> int:
        return self._objects[path].size

    def mark(self, path: str) -> tuple[Hashable, float]:
        """Return what changes when an object does, and when it was last written."""
        return self._objects[path].etag, self._objects[path].written_at

    def fetch(self, folder: str, names: Sequence[str]) -> Path:
        objects = []
        for name in names:
            found = self._objects[join(folder, name)]
            objects.append((name, found.size, found.etag))
        key = repr((self._bucket, join(self._prefix, folder).rstrip("/"), objects))
        size = sum(size for _, size, _ in objects)
        return self._cache.acquire(key, size, functools.partial(self.download, folder, names))

    def _list(self, folder: str) -> Listing:
        # The closing slash keeps `a` from matching `ab/`.
        prefix = join(self._prefix, folder, "")
        files = set()
        folders = []
        with self._client.reaching(self._url) as client:
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=prefix, Delimiter="/"
            )
            for page in pages:
                folders += [
                    item["Prefix"][len(prefix) : -1] for item in page.get("CommonPrefixes", ())
                ]
                for item in page.get("Contents", ()):
                    name = item["Key"][len(prefix) :]
                    if is_plain(name):
                        files.add(name)
                        self._objects[join(folder, name)] = _Object(
                            item["Size"], item["ETag"], item["LastModified"].timestamp()
                        )
        return Listing(frozenset(files), [name for name in folders if is_plain(name)])

    def _get(self, client: Any, path: str, **options: str) -> Any:
        key = join(self._prefix, path)
        return client.get_object(
            Bucket=self._bucket, Key=key, IfMatch=self._objects[path].etag, **options
        )["Body"]

    def download(self, folder: str, names: Sequence[str], target: Path) -> None:
        """Write these files of `folder` into `target`."""
        parts = []
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).touch()
            path = join(folder, name)
            parts += [
                (path, start, target / name) for start in range(0, self.size(path), _PART_BYTES)
            ]
        task = f"Downloading {join(self._url, folder).rstrip('/')}"
        size = sum(self.size(join(folder, name)) for name in names)
        progress = ProgressLog(task, size, in_bytes=True)

        def download_part(part: tuple[str, int, Path]) -> None:
            path, start, file = part
            self._download_part(path, start, file)
            progress.advance(min(_PART_BYTES, self.size(path) - start))

        with progress, ThreadPoolExecutor(_STREAMS) as pool:
            tuple(pool.map(download_part, parts))

    def _download_part(self, path: str, start: int, target: Path, attempts: int = 3) -> None:
        from botocore import exceptions

        # boto3 retries a request, but not a body that breaks off.
        broken = (
            exceptions.ResponseStreamingError,
            exceptions.IncompleteReadError,
            exceptions.ReadTimeoutError,
        )
        end = min(start + _PART_BYTES, self.size(path))
        with self._client.reaching(self._url) as client, open(target, "r+b") as file:
            for attempt in range(1, attempts + 1):
                file.seek(start)
                try:
                    file.writelines(
                        self._get(client, path, Range=f"bytes={start}-{end - 1}").iter_chunks(2**20)
                    )
                    return
                except broken:
                    if attempt == attempts:
                        raise
