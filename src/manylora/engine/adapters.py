"""Carries out the commands about adapters, and the transfers that the scheduler orders."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from manylora.engine.inbox import Inbox
from manylora.errors import AdapterError, Detail, ErrorText, ManyloraError, Name
from manylora.protocol import Adapter, AdapterRef, Event, Reply, Tier, TierChanged
from manylora.runner.runner import Runner
from manylora.scheduler.plan import ArenaUpload, Evict
from manylora.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)


class AdapterCommands:
    """Runs on the engine's thread. Reads and uploads run on others, and end through the inbox.

    A `call` is the number of a command, which its reply repeats.
    """

    def __init__(
        self, runner: Runner, scheduler: Scheduler, inbox: Inbox, emit: Callable[[Event], None]
    ) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._residency = scheduler.residency
        self._inbox = inbox
        self._emit = emit
        self._pin_calls: dict[str, list[int]] = {}
        """By digest, the calls to pin an adapter that wait for its upload."""

    def load(self, call: int, ref: AdapterRef) -> None:
        """Read and check an adapter, and upload it if there is room."""
        self._residency.keep(ref.digest)
        self._inbox.when_done(self._runner.read(ref), partial(self._on_read, call, ref))

    def read_ahead(self, call: int, name: str, folder: str) -> None:
        """Read a folder whose digest is not known yet, and reply with its files' hashes."""
        future = self._runner.arena.read_ahead(name, folder)
        self._inbox.when_done(future, partial(self._on_read_ahead, call, name))

    def pin(self, call: int, adapter: Adapter) -> None:
        """Keep an adapter on the device, and reply once it is there."""
        try:
            self._residency.pin(adapter)
        except AdapterError as error:
            self._emit(Reply(call, error=error))
            return
        if self._residency.is_ready(adapter.ref.digest):
            self._emit(Reply(call))
        else:
            self._pin_calls.setdefault(adapter.ref.digest, []).append(call)

    def unpin(self, call: int, adapter: Adapter) -> None:
        self._residency.unpin(adapter.ref.digest)
        self._emit(Reply(call))

    def drop(self, digest: str) -> None:
        self._residency.drop(digest)

    def start_transfers(self) -> None:
        """Start the uploads, moves and evictions that must come before the next launch."""
        for transfer in self._residency.take_transfers():
            future = self._runner.apply(transfer)
            if isinstance(transfer, ArenaUpload) and future:
                self._inbox.when_done(future, partial(self._on_uploaded, transfer.adapter.ref))
            elif isinstance(transfer, Evict):
                self.report_tier(transfer.digest)

    def report_tier(self, digest: str) -> None:
        """Tell the front end the nearest place that holds an adapter."""
        self._emit(TierChanged(digest, self._tier(digest)))

    def _tier(self, digest: str) -> Tier:
        if self._residency.is_ready(digest):
            return "device"
        return "host" if self._runner.arena.has_host_copy(digest) else "disk"

    def _on_read(self, call: int, ref: AdapterRef, read: Future[Adapter]) -> None:
        try:
            adapter = read.result()
            self._residency.check_fits(adapter)
        except BaseException as error:
            # Whatever a file does to the loader, even a Rust panic, only that adapter is refused.
            if self._tier(ref.digest) == "host":
                self._residency.drop(ref.digest)
            self._emit(Reply(call, error=_refusal(ref.name, error)))
            return
        self._residency.offer(adapter)
        self._emit(Reply(call, adapter))
        self.report_tier(ref.digest)

    def _on_read_ahead(self, call: int, name: str, read: Future) -> None:
        error = read.exception()
        if error:
            self._emit(Reply(call, error=_refusal(name, error)))
        else:
            self._emit(Reply(call, read.result()))

    def _on_uploaded(self, ref: AdapterRef, upload: Future) -> None:
        pin_calls = self._pin_calls.pop(ref.digest, [])
        error = upload.exception()
        refusal = None
        if error:
            if pin_calls:
                self._residency.unpin(ref.digest)
            refusal = _refusal(ref.name, error)
            self._scheduler.fail_adapter(ref.digest, refusal)
        else:
            self._residency.arrived(ref.digest)
            self.report_tier(ref.digest)
        for call in pin_calls:
            self._emit(Reply(call, error=refusal))


def _refusal(name: str, error: BaseException) -> ManyloraError:
    """Return the error to show the adapter's owner. An unforeseen one is logged too."""
    if isinstance(error, ManyloraError):
        return error
    logger.error("Reading adapter %r failed", name, exc_info=error)
    return AdapterError(
        ErrorText(
            "Adapter ",
            Name(name),
            " could not be read",
            Detail(f": {error!r}"),
            ". Check it with `manylora check`.",
        )
    )
