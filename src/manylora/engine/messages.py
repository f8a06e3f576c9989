"""Commands on a connection. Large arrays go outside the pickle, whose copies hold the GIL."""

import mmap
import os
import pickle
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

_LARGE_BYTES = 2**16
"""Copying less is as quick as a system call."""


class Packed(NamedTuple):
    pickled: bytes
    buffers: list[memoryview]
    """Views of the large arrays, which must not change until they are written."""


def pack(message: object) -> Packed:
    buffers = []

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes < _LARGE_BYTES:
            return True
        buffers.append(view)
        return False

    return Packed(pickle.dumps(message, protocol=5, buffer_callback=stays_in_band), buffers)


def write(connection: Connection, packed: Packed) -> None:
    if packed.buffers:
        connection.send([view.nbytes for view in packed.buffers])
    for view in packed.buffers:
        while view:
            view = view[os.write(connection.fileno(), view) :]
    connection.send_bytes(packed.pickled)


def read(connection: Connection) -> Any:
    message = connection.recv()
    if not isinstance(message, list):  # no command is a list
        return message
    buffers = [memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE)) for size in message]
    for view in buffers:
        while view:
            count = os.readv(connection.fileno(), [view])
            if not count:
                raise EOFError
            view = view[count:]
    return pickle.loads(connection.recv_bytes(), buffers=buffers)
