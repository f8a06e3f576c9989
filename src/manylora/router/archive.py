"""The router's copy of an uploaded adapter, which it sends to every replica and to those that join
later.
"""

import asyncio
import os
import tempfile
import weakref
from collections.abc import AsyncIterator
from typing import Any, Self
from urllib.parse import parse_qs, quote

from manylora.errors import RequestError, SourceError
from manylora.http.routes import UPLOAD_PREFIX
from manylora.sources.upload import UPLOAD

_PIECE_BYTES = 2**20
_SWITCH = {"true": True, "1": True, "false": False, "0": False}


class Archive:
    """A temporary file, deleted with the last reference to it.

    It is open only while in use: there may be thousands.
    """

    def __init__(self) -> None:
        descriptor, self._path = tempfile.mkstemp(prefix="manylora-upload-")
        os.close(descriptor)
        weakref.finalize(self, os.unlink, self._path)

    @classmethod
    async def receive(cls, pieces: AsyncIterator[bytes], max_bytes: int) -> Self:
        try:
            archive = cls()
            with open(archive._path, "wb") as file:
                async for piece in pieces:
                    if file.tell() + len(piece) > max_bytes:
                        raise RequestError(
                            f"The upload is over {max_bytes:,} bytes, the router's "
                            "--max-adapter-bytes."
                        )
                    await asyncio.to_thread(file.write, piece)
        except OSError as error:
            raise SourceError(
                f"The router cannot keep the upload: {error.strerror}. Free space in TMPDIR."
            ) from None
        return archive

    async def pieces(self) -> AsyncIterator[bytes]:
        with open(self._path, "rb") as file:
            while piece := await asyncio.to_thread(file.read, _PIECE_BYTES):
                yield piece


def upload_fields(name: str, query: str) -> dict[str, Any]:
    """An upload as the load that it stands for."""
    fields: dict[str, Any] = {"lora_name": name, "lora_path": UPLOAD, "load_inplace": True}
    pinned = parse_qs(query).get("pinned")
    if pinned:
        if pinned[-1].lower() not in _SWITCH:
            raise RequestError("pinned must be true or false.", "pinned")
        fields["pinned"] = _SWITCH[pinned[-1].lower()]
    return fields


def upload_path(fields: dict[str, Any]) -> str:
    query = "" if fields.get("pinned") is None else f"?pinned={int(fields['pinned'])}"
    return UPLOAD_PREFIX + quote(fields["lora_name"], safe="") + query
