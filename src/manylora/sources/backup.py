"""Keeps an adapter's files within reach after their owner deletes or replaces them.

On a local disk an open file outlives its name. Only a copy outlives being written over in place.
"""

import functools
import os
import resource
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import psutil

from manylora.sources.tree import unreadable

_SMALL_BYTES = 2**16
"""Configs are written over in place, which an open file does not survive, so they are read."""
_PIECE_BYTES = 4 * 2**20
_LOCAL_FILE_SYSTEMS = frozenset(
    {"apfs", "bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
)
"""Those known to keep a deleted file while it is open. Across a network, another host decides."""


class Backup:
    """Every call blocks. Check what `restore` writes, since a file may have been written over."""

    def __init__(self, folder: Path, sizes: Mapping[str, int]) -> None:
        self._folder = folder
        self._contents: dict[str, bytes] = {}
        self._descriptors: dict[str, int] = {}
        self._large: list[str] = []
        self._copies: Path | None = None
        try:
            for name, size in sizes.items():
                self._take(name, size)
        except OSError as error:
            self.close()
            raise unreadable(error) from error

    @property
    def has_copies(self) -> bool:
        return self._copies is not None and self._copies.is_dir()

    @property
    def needs_copies(self) -> bool:
        """Whether it would not even outlive a deletion, since a file could not be kept open."""
        return len(self._descriptors) < len(self._large) and not self.has_copies

    def make_copies(self, new_folder: Callable[[], Path]) -> None:
        """Copy the files that are not in memory."""
        if not self._large or self.has_copies:
            return
        copies = new_folder()
        try:
            self._copy_large(copies)
        except OSError:
            shutil.rmtree(copies, ignore_errors=True)
            raise
        self._copies = copies

    def restore(self, target: Path) -> None:
        if self._copies and self.has_copies:
            copy_files(self._copies, self._large, target)
        else:
            self._copy_large(target)
        for name, content in self._contents.items():
            _new_file(target, name).write_bytes(content)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        if self._copies:
            shutil.rmtree(self._copies, ignore_errors=True)

    def _copy_large(self, target: Path) -> None:
        for name in self._large:
            descriptor = self._descriptors.get(name)
            if descriptor is None:
                copy_files(self._folder, [name], target)
                continue
            with open(_new_file(target, name), "wb") as file:
                while piece := os.pread(descriptor, _PIECE_BYTES, file.tell()):
                    file.write(piece)

    def _take(self, name: str, size: int) -> None:
        path = self._folder / name
        if size <= _SMALL_BYTES:
            self._contents[name] = path.read_bytes()
            return
        self._large.append(name)
        descriptor = os.open(path, os.O_RDONLY)
        # Numbers are given out from the lowest, so this leaves half of them to the connections.
        is_spare = descriptor < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        if is_spare and _is_on_local_disk(path):
            self._descriptors[name] = descriptor
        else:
            os.close(descriptor)


def copy_files(folder: Path, names: Iterable[str], target: Path) -> None:
    for name in names:
        shutil.copyfile(folder / name, _new_file(target, name))


def _new_file(folder: Path, name: str) -> Path:
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _is_on_local_disk(path: Path) -> bool:
    real = Path(os.path.realpath(path))
    kinds = _file_systems()
    for place in map(str, (real, *real.parents)):
        if place in kinds:
            return kinds[place] in _LOCAL_FILE_SYSTEMS
    return False


@functools.cache
def _file_systems() -> dict[str, str]:
    """Return the kind of file system at each mount point."""
    return {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
