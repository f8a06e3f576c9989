"""Keeps an adapter's files within reach after their owner deletes or replaces them.

An open file outlives its name, so on a local disk that takes no copy.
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
        self._to_copy: list[str] = []
        self._copies: Path | None = None
        try:
            for name, size in sizes.items():
                self._take(name, size)
        except OSError as error:
            self.close()
            raise unreadable(error) from error

    @property
    def needs_copies(self) -> bool:
        return bool(self._to_copy) and self._copies is None

    def make_copies(self, new_folder: Callable[[], Path]) -> None:
        """Copy the files that cannot be kept open."""
        copies = new_folder()
        try:
            copy_files(self._folder, self._to_copy, copies)
        except OSError:
            shutil.rmtree(copies, ignore_errors=True)
            raise
        self._copies = copies

    def restore(self, target: Path) -> None:
        copy_files(self._copies or self._folder, self._to_copy, target)
        for name, content in self._contents.items():
            _new_file(target, name).write_bytes(content)
        for name, descriptor in self._descriptors.items():
            with open(_new_file(target, name), "wb") as file:
                while piece := os.pread(descriptor, _PIECE_BYTES, file.tell()):
                    file.write(piece)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        if self._copies:
            shutil.rmtree(self._copies, ignore_errors=True)

    def _take(self, name: str, size: int) -> None:
        path = self._folder / name
        if size <= _SMALL_BYTES:
            self._contents[name] = path.read_bytes()
            return
        descriptor = os.open(path, os.O_RDONLY)
        # Numbers are given out from the lowest, so this leaves half of them to the connections.
        is_spare = descriptor < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        if is_spare and _is_on_local_disk(path):
            self._descriptors[name] = descriptor
        else:
            os.close(descriptor)
            self._to_copy.append(name)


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
