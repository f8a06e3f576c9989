"""A copy of the reader in a process of its own, as `python -m manylora.runner.adapters.reader_process FD`.

Reading an adapter takes tens of milliseconds of Python. On a thread, that delays a GPU's steps by as much.
"""

import contextlib
import gc
import io
import logging
import os
import pickle
import socket
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch

from manylora.errors import AdapterError
from manylora.ipc import start_module
from manylora.kernels.table import blank_memory
from manylora.layers import Rotary
from manylora.protocol import AdapterRef
from manylora.runner.adapters.reader import Packed, Reader

logger = logging.getLogger(__name__)

_START_SECONDS = 60
_THREADS = 8


class _WithoutWeights(cloudpickle.Pickler):
    """Packing needs only the vectors that layers keep on the host. A Rotary would bring in transformers."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Rotary) or (isinstance(value, torch.Tensor) and (value.ndim > 1 or not value.is_cpu)):
            return type(None), ()
        return super().reducer_override(value)


class ReaderProcess:
    """Start it early, so that it imports PyTorch while the model loads. Should it fail, `read`'s caller reads."""

    def __init__(self) -> None:
        self._ready = self._closed = False
        self._started = threading.Event()
        self._watcher: threading.Thread | None = None
        self._process, self._connection = start_module(__name__)
        self._doorbell = socket.socket(fileno=os.dup(self._connection.fileno()))

    def adopt(self, reader: Reader) -> None:
        self._reader, setup = reader, io.BytesIO()
        try:
            _WithoutWeights(setup).dump(reader)
        except Exception as error:  # a registered architecture may hold anything
            self._give_up(error)
        self._watcher = threading.Thread(target=self._watch, args=[setup.getvalue()], daemon=True)
        self._watcher.start()

    def wait_ready(self) -> bool:
        self._started.wait(_START_SECONDS)
        return self._ready

    def read(self, ref: AdapterRef) -> Packed:
        """Any thread may call it."""
        if self._ready:
            with contextlib.suppress(EOFError, OSError):
                return self._ask(ref)
        return self._reader.read(ref)

    def close(self) -> None:
        self._closed = True
        self._process.kill()
        self._process.wait()
        if self._watcher:
            self._watcher.join()
        self._doorbell.close()
        self._connection.close()

    def _watch(self, setup: bytes) -> None:
        cause = None
        with contextlib.suppress(EOFError, OSError):
            self._connection.send_bytes(setup)
            while (cause := self._connection.recv()) is None:
                self._ready = True
                self._started.set()
        self._give_up(cause or "it ended")
        self._process.wait()

    def _give_up(self, cause: object) -> None:
        if not self._closed:
            logger.warning("The process that reads adapters failed (%s), so loading one may delay streams.", cause)
        self._ready, self._closed = False, True
        self._started.set()
        self._process.kill()

    def _ask(self, ref: AdapterRef) -> Packed:
        """Each read has a socket of its own, so that they run side by side."""
        ours, theirs = socket.socketpair()
        with ours, Connection(os.dup(ours.fileno())) as connection:
            with theirs:
                socket.send_fds(self._doorbell, [b"."], [theirs.fileno()])
            connection.send(ref)
            if isinstance(answer := connection.recv(), AdapterError):
                raise answer
            adapter, dtype, layout = answer
            rest = memoryview(memory := blank_memory(adapter.nbytes))
            while rest:
                if not (count := ours.recv_into(rest, 0, socket.MSG_WAITALL)):
                    raise EOFError
                rest = rest[count:]
        return Packed(adapter, torch.frombuffer(memory, dtype=dtype), layout)


def _answer(reader: Reader, caller: socket.socket) -> None:
    # After any other error the caller reads for itself, and so raises it with its traceback.
    with caller, Connection(os.dup(caller.fileno())) as connection, contextlib.suppress(Exception):
        try:
            adapter, buffer, layout = reader.read(connection.recv())
        except AdapterError as error:
            return connection.send(error)
        connection.send((adapter, buffer.dtype, layout))
        caller.sendall(buffer.view(torch.uint8).numpy().data)


def _serve(connection: Connection) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    try:
        reader = pickle.loads(connection.recv_bytes())
    except Exception as error:
        return connection.send(repr(error))
    reader.threads = min(_THREADS, (os.cpu_count() or 1) // 2)
    gc.freeze()  # or an adapter of many tensors has the collector walk all of PyTorch, time after time
    connection.send(None)
    doorbell = socket.socket(fileno=os.dup(connection.fileno()))
    while callers := socket.recv_fds(doorbell, 1, 1)[1]:
        threading.Thread(target=_answer, args=[reader, socket.socket(fileno=callers[0])], daemon=True).start()


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # the engine has gone
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)
