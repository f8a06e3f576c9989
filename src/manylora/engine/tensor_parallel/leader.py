"""The first rank's runner under tensor parallelism: whatever it does, the other ranks do too."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from manylora.config.engine import EngineConfig
from manylora.engine.tensor_parallel.followers import Followers
from manylora.engine.tensor_parallel.group import ProcessGroup
from manylora.errors import ManyloraError
from manylora.protocol import Adapter, AdapterRef
from manylora.runner.runner import Forward, Runner
from manylora.scheduler.plan import Plan, Result, Transfer, Upload
from manylora.scheduler.sequence import Sequence

_CAUSE_SECONDS = 2
"""How long a broken collective waits to learn which rank broke it."""
_STUCK_SECONDS = 10


class Leader(Runner):
    """`post` runs a function on the engine's thread.

    `on_stuck` gets a failure that this thread cannot raise.
    """

    def __init__(
        self,
        config: EngineConfig,
        on_host_evict: Callable[[str], None],
        post: Callable[[Callable[[], None]], None],
        on_stuck: Callable[[BaseException], None],
    ) -> None:
        self._post, self._on_stuck = post, on_stuck
        self._group: ProcessGroup | None = None
        self._closed = threading.Event()
        self._followers = followers = Followers(config, self._failed)
        try:
            with self._watched():
                followers.wait_arrived()
                self._group = group = ProcessGroup(config, 0, followers.meeting_place)
                super().__init__(group.config, group.ranks, on_host_evict)
                group.wait_for_all()
        except BaseException:
            self._disband()
            raise
        followers.started = True

    def close(self) -> None:
        super().close()
        self._disband()

    def read(self, ref: AdapterRef) -> Future[Adapter]:
        futures = [super().read(ref), *self._followers.ask(ref)]
        return _joined(futures, lambda adapters: max(adapters, key=lambda adapter: adapter.nbytes))

    def apply(self, transfer: Transfer) -> Future | None:
        with self._watched():
            if not isinstance(transfer, Upload):
                self._followers.tell(transfer)
                return super().apply(transfer)
            upload = super().apply(transfer)
            assert upload
            return _joined([upload, *self._followers.ask(transfer)], lambda _: None)

    def forward(self, plan: Plan) -> Forward:
        with self._watched():
            self._followers.tell(plan)
            return super().forward(plan)

    def finish(self, forward: Forward, sequences: list[Sequence]) -> Callable[[], Result]:
        with self._watched():
            return self._watched()(super().finish(forward, sequences))

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """Time the block, and raise a rank's failure in place of whatever the block made of it."""
        try:
            with self._followers.activity:
                yield
        except ManyloraError:
            raise
        except Exception:
            self._followers.ended.wait(_CAUSE_SECONDS)
            self._raise_failure()
            raise
        self._raise_failure()  # an interrupted collective leaves garbage, not an error

    def _raise_failure(self) -> None:
        if self._followers.failure:
            raise self._followers.failure from None

    def _failed(self, failure: BaseException) -> None:
        def report_if_stuck() -> None:
            if not self._closed.wait(_STUCK_SECONDS):
                self._on_stuck(failure)

        self._post(self._raise_failure)
        threading.Thread(target=report_if_stuck, daemon=True).start()
        if self._group:
            threading.Thread(target=self._group.interrupt, daemon=True).start()

    def _disband(self) -> None:
        self._followers.close()
        if self._group:
            if self._group.uses_nccl:
                vars(self).pop("backend", None)
                gc.collect()
            self._group.leave()
        self._closed.set()


def _joined(futures: list[Future], combine: Callable[[list[Any]], Any]) -> Future:
    """Ends when all have, even after an error: until then, some rank may still write to the
    adapter's place.
    """
    joined: Future = Future()

    def advance(done: int) -> None:
        if done < len(futures):
            futures[done].add_done_callback(
                lambda future: None if future.cancelled() else advance(done + 1)
            )
        elif errors := [error for future in futures if (error := future.exception())]:
            joined.set_exception(errors[0])
        else:
            joined.set_result(combine([future.result() for future in futures]))

    advance(0)
    return joined
