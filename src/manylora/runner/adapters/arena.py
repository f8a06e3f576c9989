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
from manylora.runner.adapters.reader import Packed, Reader
from manylora.runner.adapters.reader_process import ReaderProcess
from manylora.runner.memory import Budgets, Buffer
from manylora.scheduler.plan import Evict, Move, Transfer, Upload
from manylora.weights.context import LoadContext

_UPLOADERS = 4
_MAX_ORIGINS = 1024
_STAGE_BYTES = 8 * 2**20
_MOVE_BYTES = 64 * 2**20


class _Lane:
    """A copy stream with two pinned stages.

    Pinning whole adapters would stall the steps' launches.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._stages = [
            (
                torch.empty(_STAGE_BYTES, dtype=torch.uint8, pin_memory=True),
                torch.cuda.Event(blocking=True),
            )
            for _ in range(2)
        ]

    def copy(self, source: Tensor, target: Tensor, after: torch.cuda.Event) -> None:
        host, target = source.view(torch.uint8).numpy(), target.view(torch.uint8)
        with torch.cuda.stream(self._stream):
            self._stream.wait_event(after)
            for index, start in enumerate(range(0, len(host), _STAGE_BYTES)):
                (stage, drained), piece = (
                    self._stages[index % 2],
                    host[start : start + _STAGE_BYTES],
                )
                drained.synchronize()
                stage.numpy()[: len(piece)] = piece
                target[start : start + len(piece)].copy_(stage[: len(piece)], non_blocking=True)
                drained.record()
        for _, drained in self._stages:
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
    def __init__(
        self,
        reader: Reader | ReaderProcess,
        budgets: Budgets,
        sites: int,
        context: LoadContext,
        on_host_evict: Callable[[str], None],
    ) -> None:
        dtype, device = context.dtype, context.device
        self._reader, self._block_bytes = reader, BLOCK * dtype.itemsize
        self._reserved = table_blocks(sites, dtype)
        self._buffer = Buffer(
            self._reserved * self._block_bytes + budgets.adapters, dtype, device, huge_pages=True
        )
        self.tensor = self._buffer.tensor
        self.tensor[: self._reserved * BLOCK] = 0
        self._host = HostTier(budgets.host_adapters, on_host_evict)
        self._residents: dict[str, Resident] = {}
        self._origins: dict[str, dict[AdapterRef, None]] = {}
        """By digest, each place that it was loaded from."""
        # A thread that names no GPU opens a context on the first.
        setup = (
            partial(torch.cuda.set_device, device)
            if self.tensor.is_cuda
            else partial(_work_alone, torch.get_num_threads())
        )
        self._readers = ThreadPoolExecutor(reader.at_once, "adapter-read", setup)
        # An upload reads the files again if the host's copy has gone.
        self._uploaders = ThreadPoolExecutor(
            max(_UPLOADERS, reader.at_once), "adapter-upload", setup
        )
        self._lanes: queue.SimpleQueue[_Lane] = queue.SimpleQueue()
        for _ in range(_UPLOADERS * self.tensor.is_cuda):
            self._lanes.put(_Lane(device))

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._uploaders.shutdown(cancel_futures=True)

    def read(self, ref: AdapterRef) -> Future[Adapter]:
        if packed := self._host.get(ref.digest):  # so it need not wait behind others' reads
            done: Future[Adapter] = Future()
            done.set_result(self._accept(ref, packed))
            return done
        return self._readers.submit(lambda: self._accept(ref, self._packed(ref)))

    def read_ahead(self, name: str, folder: str) -> Future[Mapping[str, str]]:
        """Keep what lies in the folder on the host, under its own digest, and give the hashes of
        its files.
        """

        def read() -> Mapping[str, str]:
            self._host.put(packed := self._reader.read(AdapterRef(name, "", folder)))
            return packed.hashes

        return self._readers.submit(read)

    def has_host_copy(self, digest: str) -> bool:
        return digest in self._host

    def resident(self, digest: str) -> Resident:
        return self._residents[digest]

    def apply(self, transfer: Transfer) -> Future[None] | None:
        """Moves and evictions take effect in stream order.

        An upload's future says when steps may name it.
        """
        match transfer:
            case Upload(adapter, offset):
                # The space may have been another adapter's in a step that is still running.
                after = torch.cuda.current_stream().record_event() if self.tensor.is_cuda else None
                return self._uploaders.submit(self._upload, adapter, self._start(offset), after)
            case Move(digest, offset):
                self._move(digest, self._start(offset))
            case Evict(digest, forget):
                self._evict(digest, forget)
        return None

    def _start(self, offset: int) -> int:
        return self._reserved + offset // self._block_bytes

    def _accept(self, ref: AdapterRef, packed: Packed) -> Adapter:
        origins = self._origins.setdefault(ref.digest, {})
        origins[ref] = None
        if len(origins) > _MAX_ORIGINS:  # the same files, pushed again and again
            origins.pop(next(iter(tuple(origins))), None)
        return replace(packed.adapter, ref=ref)

    def _packed(self, ref: AdapterRef) -> Packed:
        if not (packed := self._host.get(ref.digest)):
            self._host.put(packed := self._reader.read(ref))
        return packed

    def _from_any_origin(self, ref: AdapterRef) -> Packed:
        """Identical folders share one upload, so the loss of one must not fail the others'
        requests.
        """
        try:
            return self._packed(ref)
        except ManyloraError:
            for twin in reversed(tuple(self._origins.get(ref.digest, ()))):
                if twin != ref:
                    with contextlib.suppress(ManyloraError):
                        return self._packed(twin)
            raise

    @torch.inference_mode()
    def _upload(self, adapter: Adapter, start: int, after: torch.cuda.Event | None) -> None:
        _, buffer, layout, _ = self._from_any_origin(adapter.ref)
        target = self.tensor[start * BLOCK : start * BLOCK + len(buffer)]
        if after is None:
            target.copy_(buffer)
            self._host.remove(adapter.ref.digest)  # on a CPU, the arena is host memory already
        else:
            lane = self._lanes.get()
            try:
                lane.copy(buffer, target, after)
            finally:
                self._lanes.put(lane)
        self._residents[adapter.ref.digest] = Resident(self.tensor, start, layout, adapter.nbytes)

    def _move(self, digest: str, start: int) -> None:
        resident, item = self.resident(digest), self.tensor.itemsize
        size = resident.nbytes // item
        source, target = (
            self.tensor[block * BLOCK : block * BLOCK + size] for block in (resident.start, start)
        )
        for piece, place in zip(
            source.split(_MOVE_BYTES // item), target.split(_MOVE_BYTES // item), strict=True
        ):
            place.copy_(piece.clone())  # the two may overlap
        self._residents[digest] = replace(resident, start=start)

    def _evict(self, digest: str, forget: bool) -> None:
        if (resident := self._residents.pop(digest, None)) and forget:
            start = resident.start * self._block_bytes
            self._buffer.discard(start, start + resident.nbytes)
        if forget:  # handing the memory back takes milliseconds, so another thread lets go of it
            self._uploaders.submit([self._host.remove(digest)].clear)
            self._origins.pop(digest, None)
