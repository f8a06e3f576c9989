"""An adapter whose files are handed over, not fetched.

They are kept in a private folder, and read like any other.
"""

import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from posixpath import normpath
from typing import Any, cast

from manylora.errors import AdapterError, RequestError
from manylora.protocol import AdapterRef
from manylora.sources.identity import check_size, hash_pieces, survey
from manylora.sources.layout import adapter_files, find_adapter
from manylora.sources.tree import LocalTree, is_plain

UPLOAD = "upload:"
"""Stands where a fetched adapter has its path."""
MAX_FILES = 1024
_MAX_HEADER_BYTES = 2**16
_MAX_PATH_BYTES = 255
_HOW = "Send the adapter's folder as an uncompressed tar archive: tar -ch -C FOLDER ."

Piece = bytes | memoryview


class _Tree(LocalTree):
    def __str__(self) -> str:
        return "upload"


class Upload:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self._max_bytes = max_bytes
        self._hashes: dict[Path, str] = {}
        self._bytes = 0

    def add(self, name: str, size: int, pieces: Iterable[Piece]) -> None:
        """Write one file, and hash it meanwhile."""
        if not is_plain(name) or not name.isprintable() or len(name.encode()) > _MAX_PATH_BYTES:
            raise RequestError(f"{name[:200]!r} is not a short path inside the adapter's folder.")
        self._bytes += size
        check_size(_Tree(self.folder), [self._bytes], self._max_bytes)
        path = self.folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "xb") as file:
                self._hashes[path] = hash_pieces(pieces, file.write)
        except (FileExistsError, NotADirectoryError):
            raise RequestError(
                f"The upload holds {name!r} twice, or as both a file and a folder."
            ) from None

    def unpack(self, pieces: Iterable[bytes]) -> None:
        """Add the files of a tar archive, as it arrives."""
        stream = _Stream(pieces)
        try:
            archive = tarfile.TarFile(fileobj=cast(Any, stream))
            for count, member in enumerate(iter(archive.next, None)):
                if count == MAX_FILES:
                    raise RequestError(
                        f"The upload has over {MAX_FILES} files and folders. Send the adapter's "
                        "alone."
                    )
                if member.isfile() and not member.issparse() and member.size >= 0:
                    self.add(normpath(member.name), member.size, stream.take(member.size))
                elif not member.isdir():
                    raise RequestError(f"{member.name[:200]!r} is a link or a special file. {_HOW}")
        except (tarfile.TarError, RecursionError) as error:
            raise RequestError(
                f"The upload is cut off, or not a tar archive ({error}). {_HOW}"
            ) from None
        # tarfile takes a cut between two files for the end, and the missing file might be the chat
        # template.
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise RequestError(
                "The upload is cut off or damaged: its archive has no end. Send it again."
            )

    def finish(self, name: str) -> tuple[AdapterRef, dict[str, bytes]]:
        """Identify the upload as `survey` does, and delete the files that its digest leaves out."""
        tree = _Tree(self.folder)
        try:
            below = find_adapter(tree)
            needed = {self.folder / below / path for path in adapter_files(tree, below)}
        except AdapterError as error:
            raise AdapterError(f"The {error}") from None
        for path in self._hashes.keys() - needed:
            path.unlink()
        return survey(name, self.folder / below, self._max_bytes, self._hashes)


class _Stream:
    """As much of a file as tarfile needs to read headers. Contents pass through without a copy."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = iter(pieces)
        self._rest = memoryview(b"")
        self._position = 0

    def take(self, size: int, exact: bool = True) -> Iterator[memoryview]:
        while size:
            rest = self._rest or memoryview(next(self._pieces, b""))
            if not rest:
                if exact:
                    raise tarfile.ReadError("it ends inside a file")
                return
            piece = rest[:size]
            self._rest = rest[size:]
            self._position += len(piece)
            size -= len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise tarfile.ReadError("a header is too long")
        return b"".join(self.take(size, exact=False))

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self.read(position - self._position)
