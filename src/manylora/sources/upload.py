"""An adapter whose files are handed over, not fetched.

They are kept in a private folder, and read like any other.
"""

import contextlib
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from posixpath import basename, normpath
from typing import Any, BinaryIO, cast

from manylora.errors import AdapterError, RequestError
from manylora.protocol import AdapterRef
from manylora.sources.identity import check_size, check_text_size, digest_of, hash_pieces, survey
from manylora.sources.layout import adapter_files, find_adapter, search
from manylora.sources.tree import LocalTree, is_plain

UPLOAD = "upload:"
"""Stands where a fetched adapter has its path."""
MAX_FILES = 1024
_MAX_HEADER_BYTES = 2**16
_MAX_PATH_BYTES = 255
_PARSED_FIRST = ("config.json", "modules.json")
"""These are read whole to find out which files make up the adapter."""
_HOW = "Send the adapter's folder as an uncompressed tar archive: tar -ch -C FOLDER ."

Piece = bytes | memoryview


class _Tree(LocalTree):
    def __str__(self) -> str:
        return "upload"


class Upload:
    def __init__(
        self,
        folder: Path,
        max_bytes: int,
        take_room: Callable[[int], None] | None = None,
        will_sync: bool = False,
    ) -> None:
        """`take_room` gets each file's size before it is written, and may refuse it."""
        self.folder = folder
        self._max_bytes = max_bytes
        self._take_room = take_room
        self._will_sync = will_sync
        self._hashes: dict[Path, str] = {}
        self._bytes = 0

    def add(self, name: str, size: int, pieces: Iterable[Piece]) -> None:
        """Write one file, and hash it meanwhile."""
        if basename(name) in _PARSED_FIRST:
            check_text_size(basename(name), size)
        self._bytes += size
        check_size(_Tree(self.folder), [self._bytes], self._max_bytes)
        if self._take_room:
            self._take_room(size)
        with self._new_path(name) as path, open(path, "xb") as file:
            self._hashes[path] = hash_pieces(pieces, partial(self._write, file))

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
                elif member.islnk() and self.folder / normpath(member.linkname) in self._hashes:
                    self._add_again(normpath(member.name), self.folder / normpath(member.linkname))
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
            below = self._find_adapter(tree)
            needed = {self.folder / below / path for path in adapter_files(tree, below)}
        except AdapterError as error:
            raise AdapterError(f"The {error}") from None
        for path in self._hashes.keys() - needed:
            path.unlink()
        return survey(name, self.folder / below, self._max_bytes, self._hashes)

    def _write(self, file: BinaryIO, piece: Piece) -> None:
        start = file.tell()
        file.write(piece)
        if self._will_sync and hasattr(os, "posix_fadvise"):
            # This starts the disk's work now, and drops no page that has yet to be written.
            os.posix_fadvise(file.fileno(), start, len(piece), os.POSIX_FADV_DONTNEED)

    def _add_again(self, name: str, first: Path) -> None:
        """Add a hard link, which is how `tar -h` writes a file that it reaches a second time."""
        with self._new_path(name) as path:
            path.hardlink_to(first)
        self._hashes[path] = self._hashes[first]

    def _find_adapter(self, tree: _Tree) -> str:
        """Find the only adapter. A link such as `latest` has become a copy, which is no other."""
        folders, _ = search(tree)
        digests = set()
        for folder in folders:
            names = adapter_files(tree, folder)
            digests.add(digest_of({n: self._hashes[self.folder / folder / n] for n in names}))
        if len(folders) > 1 and len(digests) == 1:
            return folders[0]
        return find_adapter(tree)

    @contextlib.contextmanager
    def _new_path(self, name: str) -> Iterator[Path]:
        if not is_plain(name) or len(os.fsencode(name)) > _MAX_PATH_BYTES:
            raise RequestError(f"{name[:200]!r} is not a short path inside the adapter's folder.")
        path = self.folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path
        except (FileExistsError, NotADirectoryError):
            raise RequestError(
                f"The upload holds {name!r} twice, or as both a file and a folder."
            ) from None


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
