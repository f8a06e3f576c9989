"""The disk tier: downloads, kept under a byte budget and shared safely between processes.

    ROOT/v1/entries/KEY-BYTES/          a whole download, never changed, dated by its last use
    ROOT/v1/users/ID/lock               locked for as long as one DiskCache is in use
    ROOT/v1/users/ID/holds/KEY-BYTES    that user needs this entry
    ROOT/v1/users/ID/scratch/           its uploads, and what it is downloading or deleting
    ROOT/v1/lock                        taken briefly, to hold or evict

The system drops a dead process's lock, and the next download clears its folder away.
"""

import fcntl
import hashlib
import logging
import os
import re
import shutil
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from manylora.errors import ConfigError, ErrorText, Place, UnavailableError

logger = logging.getLogger(__name__)

_FORMAT = "v1"
_ENTRY = re.compile(r"[0-9a-f]{32}-(\d+)")


class DiskCache:
    """Keeps downloads on disk, and evicts the least recently used that no process holds.

    `max_bytes` defaults to half of the room that the cache could take.
    Nothing is written until it is needed.
    """

    def __init__(
        self, root: str | os.PathLike[str] | None = None, max_bytes: int | None = None
    ) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "manylora")
        root = root or os.environ.get("MANYLORA_CACHE_DIR") or default
        self.root = Path(os.path.realpath(os.path.expanduser(root)))
        setting = os.environ.get("MANYLORA_CACHE_BYTES")
        if max_bytes is None and setting:
            if not setting.isdecimal():
                raise ConfigError(
                    f"MANYLORA_CACHE_BYTES is {setting!r}; use a whole number of bytes."
                )
            max_bytes = int(setting)
        if max_bytes is not None and max_bytes < 0:
            raise ConfigError(f"The disk cache's size is {max_bytes}; use 0 or more bytes.")
        self._max_bytes = max_bytes
        self._home = self.root / _FORMAT
        self._entries = self._home / "entries"
        self._user = self._home / "users" / uuid.uuid4().hex
        self._user_lock: int | None = None
        self._holds: Counter[str] = Counter()
        self._mutex = threading.Lock()

    def acquire(self, key: str, size: int, fill: Callable[[Path], None]) -> Path:
        """The folder for `key`, filled first if need be.

        It stays until `release`, `close` or the process's end.
        """
        entry = self._entries / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}-{size}"
        try:
            self._hold(entry)
            try:
                if not _is_whole(entry, size):
                    self._make_room()
                    self._fill(entry, size, fill)
            except BaseException:
                self.release(entry)
                raise
        except OSError as error:
            if _is_whole(entry, size):  # A cache mounted read-only still serves what it has.
                return entry
            raise UnavailableError(
                ErrorText(
                    "Cannot write to the cache in ",
                    Place(self.root),
                    f": {error.strerror}. Free some space, or choose another folder with "
                    "--download-dir or MANYLORA_CACHE_DIR.",
                )
            ) from error
        return entry

    def private_folder(self) -> Path:
        """An empty folder outside the budget, which is never evicted.

        It goes with `close`, or after a crash.
        """
        if self._user_lock is None:
            self.clear_dead()  # first, since what they left may have filled the disk
        with self._locked(), self._mutex:
            self._enrol()
        folder = self._scratch()
        folder.mkdir(mode=0o700)
        return folder

    def clear_dead(self) -> None:
        """Delete the private folders of processes that have died."""
        if not (self._home / "users").is_dir():
            return
        with self._locked():
            _, dead = self._survey_users()
        for user in dead:
            shutil.rmtree(user, ignore_errors=True)

    def private_path(self, name: str) -> Path:
        """Name a folder that goes as the private ones do. Make it only after one of those."""
        return self._user / "scratch" / name

    def reacquire(self, folder: Path) -> bool:
        """Hold a released folder again. False if it has been evicted meanwhile."""
        with suppress(OSError):
            self._hold(folder)
        if folder.is_dir():
            return True
        self.release(folder)
        return False

    def release(self, folder: Path) -> None:
        """Undo one `acquire`. Folders outside the cache are passed over."""
        with self._mutex, suppress(OSError):
            if not self.owns(folder) or folder.name not in self._holds:
                return
            self._holds[folder.name] -= 1
            if not self._holds[folder.name]:
                del self._holds[folder.name]
                (self._user / "holds" / folder.name).unlink()
                os.utime(folder)

    def free_bytes(self) -> int:
        """The free space of the disk that the cache is on, or will be."""
        existing = next(filter(os.path.isdir, (self.root, *self.root.parents)))
        return shutil.disk_usage(existing).free

    def owns(self, folder: Path) -> bool:
        return folder.parent == self._entries

    def close(self) -> None:
        """Release every folder that this cache holds."""
        with self._mutex:
            if self._user_lock is not None:
                shutil.rmtree(self._user, ignore_errors=True)
                os.close(self._user_lock)
                self._user_lock = None
                self._holds.clear()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._entries.mkdir(parents=True, exist_ok=True)
        with open(self._home / "lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _enrol(self) -> None:
        # Someone may have deleted the whole cache.
        if self._user_lock is None or not self._user.is_dir():
            for folder in ("holds", "scratch"):
                (self._user / folder).mkdir(parents=True, exist_ok=True)
            self._user_lock = os.open(self._user / "lock", os.O_CREAT | os.O_RDWR, 0o666)
            fcntl.flock(self._user_lock, fcntl.LOCK_EX)

    def _hold(self, entry: Path) -> None:
        with self._locked(), self._mutex:
            self._enrol()
            (self._user / "holds" / entry.name).touch()
            self._holds[entry.name] += 1

    def _fill(self, entry: Path, size: int, fill: Callable[[Path], None]) -> None:
        draft = self._scratch()
        draft.mkdir()
        try:
            fill(draft)
            for file in _files(draft):
                with open(file, "rb") as written:
                    os.fsync(written.fileno())
            with self._locked():
                if not _is_whole(entry, size):  # Another process may have finished first.
                    shutil.rmtree(entry, ignore_errors=True)
                    draft.rename(entry)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _make_room(self) -> None:
        """Evict the least recently used of the entries that nobody holds.

        Downloads under way count as held.
        """
        with self._locked():
            held, trash = self._survey_users()
            names = held.union(os.listdir(self._entries))
            matches = filter(None, map(_ENTRY.fullmatch, names))
            sizes = {match[0]: int(match[1]) for match in matches}
            total = sum(sizes.values())
            budget = self._max_bytes
            if budget is None:
                budget = (self.free_bytes() + total) // 2
            idle = sizes.keys() - held if total > budget else ()
            for name in sorted(
                idle, key=lambda name: os.stat(f"{self._entries}/{name}").st_mtime_ns
            ):
                if total <= budget:
                    break
                trash.append((self._entries / name).rename(self._scratch()))
                total -= sizes[name]
        for folder in trash:
            shutil.rmtree(folder, ignore_errors=True)
        if total > budget:
            logger.warning(
                "The disk cache is over its budget of %d bytes: %d are in use.", budget, total
            )

    def _survey_users(self) -> tuple[set[str], list[Path]]:
        """The entries that live users hold, and the folders that dead ones left."""
        held: set[str] = set()
        dead = []
        for user in (self._home / "users").iterdir():
            with suppress(FileNotFoundError, NotADirectoryError):  # It may be closing just now.
                if user == self._user or _is_locked(user / "lock"):
                    held.update(os.listdir(user / "holds"))
                else:
                    dead.append(user)
        return held, dead

    def _scratch(self) -> Path:
        return self._user / "scratch" / uuid.uuid4().hex


def _is_locked(path: Path) -> bool:
    with open(path) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _files(folder: Path) -> Iterator[str]:
    return (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _is_whole(entry: Path, size: int) -> bool:
    """An entry can lose files to a cleaner of old files, or to a person."""
    return os.path.isdir(entry) and sum(map(os.path.getsize, _files(entry))) >= size
