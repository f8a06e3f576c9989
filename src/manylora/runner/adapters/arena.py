"""One buffer for all adapters, filled off the step's thread and stream.

It does what `Residency` decides.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from manylora.errors import ManyloraError
from manylora.kernels.table import BLOCK, Resident, table_blocks
from manylora.protocol import Adapter, AdapterRef
from manylora.runner.adapters.host import HostTier
from manylora.runner.adapters.reader import PackedAdapter, Reader
from manylora.runner.adapters.reader_process import ReaderProcess
from manylora.runner.memory import Buffer, MemoryBudgets
from manylora.scheduler.plan import ArenaUpload, Evict, Move, Transfer
from manylora.weights.context import LoadContext

_UPLOADERS = 4
_MAX_ORIGINS = 1024
"""Bounds the folders remembered for one digest, since the same files may be pushed without end."""
_STAGING_BYTES = 8 * 2**20
_MOVE_BYTES = 64 * 2**20
"""A move goes through a temporary copy of at most this size."""


class _CopyStream:
    """A CUDA stream with two pinned staging buffers, so that one fills while the other drains.

    Pinning whole adapters would stall the steps' launches.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._buffers = [
            torch.empty(_STAGING_BYTES, dtype=torch.uint8, pin_memory=True) for _ in range(2)
        ]
        self._drained = [torch.cuda.Event(blocking=True) for _ in range(2)]

    def copy(self, source: Tensor, destination: Tensor, after: torch.cuda.Event) -> None:
        """Copy to the device once it has reached `after`, and wait until that is done."""
        source_bytes = source.view(torch.uint8).numpy()
        destination = destination.view(torch.uint8)
        with torch.cuda.stream(self._stream):
            self._stream.wait_event(after)
            for index, start in enumerate(range(0, len(source_bytes), _STAGING_BYTES)):
                piece = source_bytes[start : start + _STAGING_BYTES]
                staging = self._buffers[index % 2][: len(piece)]
                drained = self._drained[index % 2]
                drained.synchronize()
                staging.numpy()[:] = piece
                destination[start : start + len(piece)].copy_(staging, non_blocking=True)
                drained.record()
        for drained in self._drained:
            drained.synchronize()


def _work_alone(default_threads: int) -> None:
    """Give this thread no OpenMP team.

    With more team threads than cores, all of them sleep between operations.
    """
    torch.get_num_threads()  # a thread's first call would otherwise overwrite what is set next
    torch.set_num_threads(1)
    # That also became the default for new threads, which only another thread can put back.
    restore = threading.Thread(target=torch.set_num_threads, args=(default_threads,))
    restore.start()
    restore.join()


class Arena:
    """The buffer begins with a table of zeros, which stands for the base model."""

    def __init__(
        self,
        reader: Reader | ReaderProcess,
        budgets: MemoryBudgets,
        sites: int,
        context: LoadContext,
        on_host_evict: Callable[[str], None],
    ) -> None:
        dtype = context.dtype
        device = context.device
        self._reader = reader
        self._block_bytes = BLOCK * dtype.itemsize
        self._reserved_blocks = table_blocks(sites, dtype)
        nbytes = self._reserved_blocks * self._block_bytes + budgets.adapters
        self._buffer = Buffer(nbytes, dtype, device, huge_pages=True)
        self.tensor = self._buffer.tensor
        self.tensor[: self._reserved_blocks * BLOCK] = 0
        self._host = HostTier(budgets.host_adapters, on_host_evict)
        self._residents: dict[str, Resident] = {}
        self._origins: dict[str, dict[AdapterRef, None]] = {}
        """By digest, each place that it was loaded from."""

        set_up_thread: Callable[[], None]
        if self.tensor.is_cuda:
            # A thread that names no GPU opens a context on the first.
            set_up_thread = partial(torch.cuda.set_device, device)
        else:
            set_up_thread = partial(_work_alone, torch.get_num_threads())
        self._readers = ThreadPoolExecutor(reader.at_once, "adapter-read", set_up_thread)
        # An upload reads the files again if the host's copy has gone.
        self._uploaders = ThreadPoolExecutor(
            max(_UPLOADERS, reader.at_once), "adapter-upload", set_up_thread
        )
        self._copy_streams: queue.SimpleQueue[_CopyStream] = queue.SimpleQueue()
        if self.tensor.is_cuda:
            for _ in range(_UPLOADERS):
                self._copy_streams.put(_CopyStream(device))

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._uploaders.shutdown(cancel_futures=True)

    def read(self, ref: AdapterRef) -> Future[Adapter]:
        """Start to read an adapter into host memory."""
        packed = self._host.get(ref.digest)
        if packed:  # so it need not wait behind others' reads
            done: Future[Adapter] = Future()
            done.set_result(self._accept(ref, packed))
            return done
        return self._readers.submit(lambda: self._accept(ref, self._get_or_read(ref)))

    def read_ahead(self, name: str, folder: str) -> Future[Mapping[str, str]]:
        """Read a folder into host memory, under its own digest. The future has its hashes."""

        def read() -> Mapping[str, str]:
            packed = self._reader.read(AdapterRef(name, "", folder))
            self._host.put(packed)
            return packed.hashes

        return self._readers.submit(read)

    def has_host_copy(self, digest: str) -> bool:
        return digest in self._host

    def resident(self, digest: str) -> Resident:
        return self._residents[digest]

    def apply(self, transfer: Transfer) -> Future[None] | None:
        """Start a transfer. An upload returns a future that ends when steps may use the adapter.

        Moves and evictions take effect in stream order.
        """
        match transfer:
            case ArenaUpload(adapter, offset):
                # The space may have been another adapter's in a step that is still running.
                after = torch.cuda.current_stream().record_event() if self.tensor.is_cuda else None
                return self._uploaders.submit(
                    self._upload, adapter, self._first_block(offset), after
                )
            case Move(digest, offset):
                self._move(digest, self._first_block(offset))
            case Evict(digest, forget):
                self._evict(digest, forget)
        return None

    def _first_block(self, offset: int) -> int:
        return self._reserved_blocks + offset // self._block_bytes

    def _accept(self, ref: AdapterRef, packed: PackedAdapter) -> Adapter:
        """Remember where the adapter was loaded from, and describe it under that name."""
        ref = replace(ref, is_just_hashed=False)
        origins = self._origins.setdefault(ref.digest, {})
        origins[ref] = None
        if len(origins) > _MAX_ORIGINS:
            oldest = next(iter(tuple(origins)))  # of a copy, since other threads add to it
            origins.pop(oldest, None)
        return replace(packed.adapter, ref=ref)

    def _get_or_read(self, ref: AdapterRef) -> PackedAdapter:
        packed = self._host.get(ref.digest)
        if not packed:
            packed = self._reader.read(ref)
            self._host.put(packed)
        return packed

    def _from_any_origin(self, ref: AdapterRef) -> PackedAdapter:
        """Read the adapter, from another folder with the same digest if its own has gone.

        Identical folders share one upload, so the loss of one must not fail the others' requests.
        """
        try:
            return self._get_or_read(ref)
        except ManyloraError:
            for twin in reversed(tuple(self._origins.get(ref.digest, ()))):
                if twin != ref:
                    with contextlib.suppress(ManyloraError):
                        return self._get_or_read(twin)
            raise

    @torch.inference_mode()
    def _upload(self, adapter: Adapter, start: int, after: torch.cuda.Event | None) -> None:
        digest = adapter.ref.digest
        packed = self._from_any_origin(adapter.ref)
        destination = self._slice(start, len(packed.buffer))
        if after is None:
            destination.copy_(packed.buffer)
            self._host.remove(digest)  # on a CPU, the arena is host memory already
        else:
            stream = self._copy_streams.get()
            try:
                stream.copy(packed.buffer, destination, after)
            finally:
                self._copy_streams.put(stream)
        self._residents[digest] = Resident(self.tensor, start, packed.layout, adapter.nbytes)

    def _move(self, digest: str, start: int) -> None:
        resident = self.resident(digest)
        size = resident.nbytes // self.tensor.itemsize
        piece_size = _MOVE_BYTES // self.tensor.itemsize
        sources = self._slice(resident.start, size).split(piece_size)
        destinations = self._slice(start, size).split(piece_size)
        for source, destination in zip(sources, destinations, strict=True):
            destination.copy_(source.clone())  # the two may overlap
        self._residents[digest] = replace(resident, start=start)

    def _evict(self, digest: str, forget: bool) -> None:
        resident = self._residents.pop(digest, None)
        if not forget:
            return
        if resident:
            start = resident.start * self._block_bytes
            self._buffer.discard(start, start + resident.nbytes)
        # Handing the memory back takes milliseconds, so another thread drops the last reference.
        last_reference = [self._host.remove(digest)]
        self._uploaders.submit(last_reference.clear)
        self._origins.pop(digest, None)

    def _slice(self, first_block: int, size: int) -> Tensor:
        start = first_block * BLOCK
        return self.tensor[start : start + size]
