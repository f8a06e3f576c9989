"""One view of a folder, a Hub repository and an S3 prefix, so that files are chosen by the same
rules in all three.
"""

import errno
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from manylora.errors import ErrorText, Place, SourceError, UnavailableError

_PASSING = (
    errno.EIO,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
)
"""Failures of a mount or of the machine, and not of the file."""


class Listing(NamedTuple):
    """The direct children of one folder."""

    files: frozenset[str]
    folders: Sequence[str]


class Tree(Protocol):
    """Paths are relative and posix; "" is the top.

    `str(tree)` is the place as its user wrote it.
    """

    def list(self, folder: str) -> Listing:
        """Empty if there is no such folder."""

    def read(self, path: str) -> bytes: ...

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        """Those bytes of a file, without fetching the rest. Fewer if the file ends sooner."""

    def size(self, path: str) -> int:
        """0 if the source does not say."""

    def fetch(self, folder: str, names: Sequence[str]) -> Path:
        """A local folder that holds these files of `folder`."""


class LocalTree:
    """A folder on this machine. Like the other trees, it lists each of its folders only once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listings: dict[str, Listing] = {}

    def __str__(self) -> str:
        return str(self._root)

    def list(self, folder: str) -> Listing:
        if folder not in self._listings:
            self._listings[folder] = self._scan(folder)
        return self._listings[folder]

    def _scan(self, folder: str) -> Listing:
        files = set()
        folders = []
        try:
            with os.scandir(os.path.join(self._root, folder)) as entries:
                for entry in entries:
                    # A link such as `latest -> checkpoint-500` is not one more adapter to choose
                    # from.
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.name)
                    elif not entry.is_dir():
                        files.add(entry.name)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise unreadable(error) from error
        return Listing(frozenset(files), folders)

    def read(self, path: str) -> bytes:
        file = self._root / path
        try:
            return file.read_bytes() if file.is_file() else b""
        except OSError as error:
            raise unreadable(error) from error

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        try:
            with open(self._root / path, "rb") as file:
                file.seek(start)
                return file.read(stop - start)
        except OSError as error:
            raise unreadable(error) from error

    def size(self, path: str) -> int:
        return 0

    def fetch(self, folder: str, names: Sequence[str]) -> Path:
        return self._root / folder

    def mark(self, path: str) -> tuple[Hashable, float]:
        """Return what changes when a file does, and when it was last written."""
        try:
            status = os.stat(self._root / path)
        except FileNotFoundError:  # it was renamed just now, or is a link to nothing
            return None, 0.0
        except OSError as error:
            raise unreadable(error) from error
        return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns), status.st_ctime

    def listed_at(self, folder: str) -> float:
        """Return when a folder last gained or lost a file."""
        try:
            return os.stat(self._root / folder).st_mtime
        except OSError:
            return 0.0


def unreadable(error: OSError) -> SourceError:
    if error.errno in _PASSING:
        return UnavailableError(
            ErrorText("Cannot read ", Place(error.filename), f" just now: {error.strerror}. Retry.")
        )
    return SourceError(
        ErrorText(
            "Cannot read ",
            Place(error.filename),
            f": {error.strerror}. Check the file and its permissions.",
        )
    )


def is_plain(path: str) -> bool:
    """Whether a relative path names one place, below the folder that it is joined to."""
    return (
        "\0" not in path
        and "\\" not in path
        and all(part not in ("", ".", "..") for part in path.split("/"))
    )
