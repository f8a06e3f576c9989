"""An adapter's files as a tar archive, in the form that an upload takes."""

import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

from manylora.sources.layout import adapter_files
from manylora.sources.tree import LocalTree, unreadable

_PIECE_BYTES = 2**20
_END = bytes(2 * tarfile.BLOCKSIZE)


class Archive:
    """Opens the files at once, so that it outlives their deletion. Every call blocks."""

    def __init__(self, folder: Path) -> None:
        self._members: list[tuple[tarfile.TarInfo, BinaryIO]] = []
        try:
            for name in adapter_files(LocalTree(folder), ""):
                file = open(folder / name, "rb")  # noqa: SIM115 (see `close`)
                member = tarfile.TarInfo(name)
                self._members.append((member, file))
                member.size = os.fstat(file.fileno()).st_size
        except OSError as error:
            self.close()
            raise unreadable(error) from error
        self.size = len(_END)
        for member, _ in self._members:
            self.size += len(member.tobuf()) + member.size + len(_padding(member))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def pieces(self) -> Iterator[bytes]:
        """Yield the archive. Several readers may do so at once."""
        for member, file in self._members:
            yield member.tobuf()
            for start in range(0, member.size, _PIECE_BYTES):
                yield os.pread(file.fileno(), min(_PIECE_BYTES, member.size - start), start)
            padding = _padding(member)
            if padding:
                yield padding
        yield _END

    def close(self) -> None:
        for _, file in self._members:
            file.close()


def _padding(member: tarfile.TarInfo) -> bytes:
    return bytes(-member.size % tarfile.BLOCKSIZE)
