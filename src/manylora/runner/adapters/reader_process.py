"""Runs copies of the reader in processes of their own. The module is started with an FD.

Reading an adapter takes tens of milliseconds of Python. On a thread, that delays a GPU's steps by
as much. The process imports PyTorch and then forks its workers, so they share that memory. Each
reads one adapter at a time, and sends it over while it packs it: memory that is touched for the
first time costs more than the copying does.
"""

import contextlib
import ctypes
import gc
import io
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle
import torch
from torch import Tensor

from manylora.concurrency.processes import describe_exit, killed_if_stalled, portable, start_module
from manylora.config.engine import EngineConfig
from manylora.errors import ErrorText, ManyloraError, Name, UnavailableError
from manylora.kernels.table import Packing, blank_memory
from manylora.layers import Rotary
from manylora.protocol import AdapterRef
from manylora.runner.adapters.norms import NormBatch, NormsWanted
from manylora.runner.adapters.reader import BYTES_PER_THREAD, PackedAdapter, Reader, side_by_side
from manylora.runner.memory import host_memory
from manylora.sources.identity import file_sizes

logger = logging.getLogger(__name__)

_START_SECONDS = 60
_EXIT_SECONDS = 1
_MAX_WORKERS = 16
_MAX_THREADS = 8
"""The most threads for one read. It gets that many only while few others are under way."""
_PR_SET_PDEATHSIG = 1
_CGROUP = Path("/sys/fs/cgroup")


class _WithoutWeights(cloudpickle.Pickler):
    """Pickles a reader without the model's matrices: packing needs only the host's vectors.

    A Rotary is left out too, since it would bring in transformers.
    """

    def reducer_override(self, value: Any) -> Any:
        is_weight = isinstance(value, Tensor) and (value.ndim > 1 or not value.is_cpu)
        if is_weight or isinstance(value, Rotary):
            return type(None), ()
        return super().reducer_override(value)


class _Traffic:
    """The reads under way. Each holds a copy of its files, so together they have a byte budget."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._sizes: list[int] = []
        self._door = threading.Lock()  # held by the next in line, so that none passes it
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def entered(self, size: int) -> Iterator[int]:
        """Wait until `size` more bytes fit. Yield the number of reads, with this one."""
        with self._door, self._changed:
            self._changed.wait_for(
                lambda: not self._sizes or sum(self._sizes) + size <= self._budget
            )
            self._sizes.append(size)
            count = len(self._sizes)
        try:
            yield count
        finally:
            with self._changed:
                self._sizes.remove(size)
                self._changed.notify()


class ReaderProcess:
    """A `Reader` whose work is done in other processes. `ranks` of them share the machine.

    Start it early, so that it imports PyTorch while the model loads. It is started again if it or
    a worker dies or hangs. If it cannot start at all, the thread that calls `read` does the work.
    """

    def __init__(self, hang_timeout: float = EngineConfig.hang_timeout, ranks: int = 1) -> None:
        self._hang_timeout = hang_timeout
        self._cores = max(1, _usable_cores() * 3 // 4 // ranks)  # the rest are for steps and HTTP
        self.at_once = min(max(self._cores, Reader.at_once), _MAX_WORKERS)
        self._traffic = _Traffic(host_memory() // (8 * ranks))
        self._setup = b""
        self._child_lock = threading.Lock()
        self._thread_slots = threading.Semaphore(Reader.at_once)
        # Starting a thread holds the GIL for a while, so these last from one read to the next.
        self._threads = ThreadPoolExecutor(self.at_once * 2 * _MAX_THREADS, "adapter-receive")
        self._child: _Child | None = _Child()

    def adopt(self, reader: Reader) -> None:
        """Send the reader to the process, which then forks its workers."""
        self._reader = reader
        setup = io.BytesIO()
        try:
            _WithoutWeights(setup).dump((reader.without_device(), self.at_once))
        except Exception as error:  # a registered architecture may hold anything
            self._give_up(error)
            return
        self._setup = setup.getvalue()
        assert self._child
        self._child.set_up(self._setup)

    def wait_ready(self) -> bool:
        return self._ready_child() is not None

    def read(self, ref: AdapterRef) -> PackedAdapter:
        """Read an adapter. Any thread may call this.

        A read that is cut short is tried again alone, as another may have been the cause.
        """
        size = _file_bytes(ref)
        ending = ""
        for claim in size, sys.maxsize:  # the second shuts out all other reads
            with self._traffic.entered(claim) as reads:
                child = self._ready_child()
                if child is None:
                    with self._thread_slots:
                        return self._reader.read(ref)
                # Each lane keeps two cores busy. With none to spare, steps are held up.
                lanes = min(self._cores // (2 * reads), size // BYTES_PER_THREAD, _MAX_THREADS)
                watched = killed_if_stalled(
                    child.process, self._hang_timeout, child.workers, self._threads
                )
                with contextlib.suppress(EOFError, OSError), watched:
                    return child.ask(ref, max(lanes, 1), self._reader, self._threads)
                self._restart(child)
                ending = describe_exit(child.process.wait())
        raise UnavailableError(
            ErrorText(
                "The process that read adapter ",
                Name(ref.name),
                f" {ending}, twice. Try it in `manylora check`.",
            )
        )

    def close(self) -> None:
        with self._child_lock:
            child = self._child
            self._child = None
        if child:
            child.close()

    def _ready_child(self) -> "_Child | None":
        child = self._child
        if child is None:
            return None
        problem = child.problem()
        if problem:
            self._give_up(problem)
            return None
        return child

    def _restart(self, child: "_Child") -> None:
        with self._child_lock:
            if child is self._child:
                # It is about to end as its worker did.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.process.wait(_EXIT_SECONDS)
                child.close()
                logger.warning(
                    "The process that reads adapters %s. Starting another.",
                    describe_exit(child.process.wait()),
                )
                self._child = _Child()
                self._child.set_up(self._setup)

    def _give_up(self, cause: object) -> None:
        if self._child:
            logger.warning(
                "The process that reads adapters failed (%s), so loading one may delay streams.",
                cause,
            )
        self.close()


class _Child:
    """The engine's handle on the process. Its workers all listen on the doorbell socket."""

    def __init__(self) -> None:
        self.process, self._connection = start_module(__name__)
        self._doorbell = socket.socket(fileno=os.dup(self._connection.fileno()))
        self._problem: str | None = "it did not start"
        self.workers: list[int] = []
        self._starting: threading.Thread | None = None

    def set_up(self, setup: bytes) -> None:
        def start() -> None:
            with contextlib.suppress(EOFError, OSError):
                self._connection.send_bytes(setup)
                self._problem, self.workers = self._connection.recv()

        self._starting = threading.Thread(target=start, daemon=True)
        self._starting.start()

    def problem(self) -> str | None:
        """Wait for the process to start. Return why it did not, or None."""
        if self._starting:
            self._starting.join(_START_SECONDS)
        return self._problem

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.problem()
        self._doorbell.close()
        self._connection.close()

    def ask(
        self, ref: AdapterRef, num_lanes: int, reader: Reader, threads: Executor
    ) -> PackedAdapter:
        """Have a worker read an adapter.

        Any idle one takes the read's sockets: one for messages, and a lane for each thread's bytes.
        """
        with contextlib.ExitStack() as opened:
            with contextlib.ExitStack() as sent:
                pairs = [socket.socketpair() for _ in range(1 + num_lanes)]
                first, *lanes = [opened.enter_context(ours) for ours, _ in pairs]
                descriptors = [sent.enter_context(theirs).fileno() for _, theirs in pairs]
                socket.send_fds(self._doorbell, [b"."], descriptors)
            connection = opened.enter_context(Connection(first.detach()))
            connection.send(ref)
            message = _answer(connection)
            while isinstance(message, NormsWanted):
                connection.send_bytes(_measured_norms(message, lanes[0], reader))
                message = _answer(connection)
            memory = _receive(lanes, message, threads)
            adapter, layout, hashes = _answer(connection)
        if memory is None:
            raise EOFError
        return PackedAdapter(adapter, torch.frombuffer(memory, dtype=reader.dtype), layout, hashes)


def _usable_cores() -> int:
    """Return the cores within any quota. A container that passes it is paused, steps included."""
    cores = len(os.sched_getaffinity(0))
    for files in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with contextlib.suppress(OSError):
            quota, period = " ".join((_CGROUP / file).read_text() for file in files).split()
            if quota.isdigit():
                cores = min(cores, int(quota) // int(period))
    return cores


def _file_bytes(ref: AdapterRef) -> int:
    folders = [part.path for part, _ in ref.parts] or [ref.path]
    try:
        return sum(sum(file_sizes(Path(folder)).values()) for folder in folders)
    except (ManyloraError, OSError):  # reading it explains why
        return 0


def _answer(connection: Connection) -> Any:
    answer = connection.recv()
    if isinstance(answer, BaseException):
        raise answer
    return answer


def _fill(memory: memoryview, lane: socket.socket) -> None:
    while memory:
        count = lane.recv_into(memory, 0, socket.MSG_WAITALL)
        if not count:
            raise EOFError
        memory = memory[count:]


def _receive(
    lanes: list[socket.socket], runs: list[tuple[int, int]], threads: Executor
) -> memoryview | None:
    """Return the packed bytes, or None if the worker stopped short. Its next message says why."""
    memory = memoryview(blank_memory(runs[-1][1]))

    def receive(lane: int) -> None:
        with lanes[lane]:
            for start, stop in runs[lane :: len(lanes)]:
                _fill(memory[start:stop], lanes[lane])

    receiving = [threads.submit(receive, lane) for lane in range(len(lanes))]
    wait(receiving)
    with contextlib.suppress(EOFError):
        for lane in receiving:
            lane.result()
        return memory
    return None


def _send(connection: Connection, lanes: list[socket.socket], packing: Packing) -> Tensor:
    """Pack each run of bytes straight into a lane, the lanes in turn. Nothing is kept."""
    connection.send([(run.start, run.stop) for run in packing.runs])
    turn = threading.Lock()

    def send(lane: int) -> None:
        runs = packing.runs[lane :: len(lanes)]
        longest = max((run.stop - run.start for run in runs), default=0)
        scratch = memoryview(blank_memory(max(longest, 1)))
        with lanes[lane]:
            for run in runs:
                run.write(scratch, turn)
                lanes[lane].sendall(scratch[: run.stop - run.start])

    side_by_side(send, len(lanes))
    return torch.empty(0)


def _ask_norms(connection: Connection, lane: socket.socket, batch: NormBatch) -> Tensor:
    """Have the engine's process measure a batch, since the GPU is there."""
    connection.send(NormsWanted(batch.ranks, batch.factors.nbytes))
    lane.sendall(batch.factors.view(torch.uint8).numpy().data)
    return torch.frombuffer(bytearray(connection.recv_bytes()), dtype=torch.float32)


def _measured_norms(wanted: NormsWanted, lane: socket.socket, reader: Reader) -> memoryview:
    """Receive the factors that `_ask_norms` sends, and return the bytes of their norms."""
    assert reader.measure
    memory = memoryview(blank_memory(wanted.nbytes))
    _fill(memory, lane)
    factors = torch.frombuffer(memory, dtype=reader.dtype)
    return reader.measure(NormBatch(wanted.ranks, factors)).numpy().data


def _read(reader: Reader, descriptors: list[int]) -> None:
    """Serve one read in a worker. An OSError means that the engine has given up on it."""
    with contextlib.ExitStack() as opened, contextlib.suppress(OSError):
        connection = opened.enter_context(Connection(descriptors[0]))
        lanes = [opened.enter_context(socket.socket(fileno=each)) for each in descriptors[1:]]
        write = partial(_send, connection, lanes)
        measure = partial(_ask_norms, connection, lanes[0])
        try:
            adapter, _, layout, hashes = reader.read(connection.recv(), len(lanes), write, measure)
        except BaseException as error:
            connection.send(portable(error))
        else:
            connection.send((adapter, layout, hashes))


def _work(reader: Reader, doorbell: socket.socket) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        gc.disable()  # during a read, it would walk an adapter's many tensors time after time
        while True:
            _, descriptors, _, _ = socket.recv_fds(doorbell, 1, 1 + _MAX_THREADS)
            if not descriptors:
                break
            _read(reader, descriptors)
            gc.collect()
    finally:
        os._exit(1 if sys.exception() else 0)


def _serve(connection: Connection) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    try:
        reader, count = pickle.loads(connection.recv_bytes())
    except Exception as error:
        connection.send((repr(error), []))
        return
    gc.freeze()  # or each worker's collector would write to the pages that they share
    doorbell = socket.socket(fileno=os.dup(connection.fileno()))
    workers = []
    for _ in range(count):
        pid = os.fork()
        if pid == 0:
            _work(reader, doorbell)
        workers.append(pid)
    connection.send((None, workers))
    # End as the first worker to end did, which ends the others.
    _, status = os.wait()
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        signal.raise_signal(-code)
    os._exit(abs(code))


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # the engine has gone
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)
