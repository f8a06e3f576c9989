"""A copy of the reader in a process of its own, as `python -m manylora.runner.adapters.reader_process FD`.

Reading an adapter takes tens of milliseconds of Python. On a thread, that delays a GPU's steps by as much.
"""

import contextlib
import gc
import io
import logging
import math
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch

from manylora.config import EngineConfig
from manylora.errors import UnavailableError
from manylora.ipc import describe_exit, killed_if_stalled, portable, start_module
from manylora.kernels.table import blank_memory, in_shares
from manylora.layers import Rotary
from manylora.protocol import AdapterRef
from manylora.runner.adapters.reader import Packed, Reader

logger = logging.getLogger(__name__)

_START_SECONDS = 60
_THREADS = 8
_LANES = 4


class _WithoutWeights(cloudpickle.Pickler):
    """Packing needs only the vectors that layers keep on the host. A Rotary would bring in transformers."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Rotary) or (isinstance(value, torch.Tensor) and (value.ndim > 1 or not value.is_cpu)):
            return type(None), ()
        return super().reducer_override(value)


class ReaderProcess:
    """Start it early, so that it imports PyTorch while the model loads.

    It is started again if it dies or hangs. If it cannot start at all, `read`'s caller reads.
    """

    def __init__(self, hang_timeout: float = EngineConfig.hang_timeout) -> None:
        self._hang_timeout = hang_timeout
        self._setup = b""
        self._changing = threading.Lock()
        self._child: _Child | None = _Child()

    def adopt(self, reader: Reader) -> None:
        self._reader, setup = reader, io.BytesIO()
        try:
            _WithoutWeights(setup).dump(reader)
        except Exception as error:  # a registered architecture may hold anything
            return self._give_up(error)
        self._setup = setup.getvalue()
        assert self._child
        self._child.set_up(self._setup)

    def wait_ready(self) -> bool:
        return self._ready_child() is not None

    def read(self, ref: AdapterRef) -> Packed:
        """Any thread may call it. A read that is cut short is tried once more, as another may have been the cause."""
        ending = ""
        for _ in range(2):
            if (child := self._ready_child()) is None:
                return self._reader.read(ref)
            with contextlib.suppress(EOFError, OSError), killed_if_stalled(child.process, self._hang_timeout):
                return child.ask(ref)
            self._restart(child)
            ending = describe_exit(child.process.wait())
        raise UnavailableError(
            f"The process that read adapter {ref.name!r} {ending}, twice. Try it in `manylora check`."
        )

    def close(self) -> None:
        with self._changing:
            child, self._child = self._child, None
        if child:
            child.close()

    def _ready_child(self) -> "_Child | None":
        if (child := self._child) and (problem := child.problem()):
            self._give_up(problem)
            return None
        return child

    def _restart(self, child: "_Child") -> None:
        with self._changing:
            if child is self._child:
                child.close()
                logger.warning(
                    "The process that reads adapters %s. Starting another.", describe_exit(child.process.wait())
                )
                self._child = _Child()
                self._child.set_up(self._setup)

    def _give_up(self, cause: object) -> None:
        if self._child:
            logger.warning("The process that reads adapters failed (%s), so loading one may delay streams.", cause)
        self.close()


class _Child:
    def __init__(self) -> None:
        self.process, self._connection = start_module(__name__)
        self._doorbell = socket.socket(fileno=os.dup(self._connection.fileno()))
        self._problem: str | None = "it did not start"
        self._starting: threading.Thread | None = None

    def set_up(self, setup: bytes) -> None:
        def start() -> None:
            with contextlib.suppress(EOFError, OSError):
                self._connection.send_bytes(setup)
                self._problem = self._connection.recv()

        self._starting = threading.Thread(target=start, daemon=True)
        self._starting.start()

    def problem(self) -> str | None:
        """Waits for it to start."""
        if self._starting:
            self._starting.join(_START_SECONDS)
        return self._problem

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.problem()
        self._doorbell.close()
        self._connection.close()

    def ask(self, ref: AdapterRef) -> Packed:
        """Each read has sockets of its own, so that they run side by side."""
        with contextlib.ExitStack() as opened:
            with contextlib.ExitStack() as sent:
                pairs = [socket.socketpair() for _ in range(_LANES)]
                lanes = [opened.enter_context(ours) for ours, _ in pairs]
                socket.send_fds(self._doorbell, [b"."], [sent.enter_context(theirs).fileno() for _, theirs in pairs])
            connection = opened.enter_context(Connection(os.dup(lanes[0].fileno())))
            connection.send(ref)
            if isinstance(answer := connection.recv(), BaseException):
                raise answer
            adapter, dtype, layout = answer
            _transfer(_receive, lanes, memoryview(memory := blank_memory(adapter.nbytes)))
        return Packed(adapter, torch.frombuffer(memory, dtype=dtype), layout)


def _transfer(move: Callable[[socket.socket, memoryview], None], lanes: list[socket.socket], data: memoryview) -> None:
    """Each socket carries one part. A large adapter's go at once, since one socket is slower than memory."""
    size = math.ceil(len(data) / len(lanes))
    parts = [(lane, data[index * size : (index + 1) * size]) for index, lane in enumerate(lanes)]

    def move_parts(share: slice) -> None:
        for lane, part in parts[share]:
            move(lane, part)

    in_shares(move_parts, len(parts), len(data), len(parts))


def _receive(lane: socket.socket, rest: memoryview) -> None:
    while rest:
        if not (count := lane.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]


def _answer(reader: Reader, descriptors: list[int]) -> None:
    with contextlib.ExitStack() as opened, contextlib.suppress(Exception):
        lanes = [opened.enter_context(socket.socket(fileno=each)) for each in descriptors]
        connection = opened.enter_context(Connection(os.dup(descriptors[0])))
        try:
            adapter, buffer, layout = reader.read(connection.recv())
        except BaseException as error:
            return connection.send(portable(error))
        connection.send((adapter, buffer.dtype, layout))
        _transfer(socket.socket.sendall, lanes, buffer.view(torch.uint8).numpy().data)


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
    while callers := socket.recv_fds(doorbell, 1, _LANES)[1]:
        threading.Thread(target=_answer, args=[reader, callers], daemon=True).start()


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # the engine has gone
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)
