"""The first rank's runner under tensor parallelism: whatever it does, the other ranks do too."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from manylora.config.engine import EngineConfig
from manylora.engine.tensor_parallel.followers import Followers
from manylora.engine.tensor_parallel.group import ProcessGroup
from manylora.errors import ManyloraError
from manylora.protocol import Adapter, AdapterRef
from manylora.runner.runner import Runner
from manylora.runner.tasks.interface import Forward
from manylora.scheduler.plan import ArenaUpload, Plan, Result, Transfer
from manylora.scheduler.sampling import SamplingInputs

_CAUSE_SECONDS = 2
"""How long a broken collective waits to learn which rank broke it."""
_STUCK_SECONDS = 10
"""How long the engine's thread has to raise a failure itself before it counts as stuck."""


class Leader(Runner):
    """A runner that sends each of its commands to the other ranks.

    `post` runs a function on the engine's thread. `on_stuck` gets a failure that this thread
    cannot raise.
    """

    def __init__(
        self,
        config: EngineConfig,
        on_host_evict: Callable[[str], None],
        post: Callable[[Callable[[], None]], None],
        on_stuck: Callable[[BaseException], None],
    ) -> None:
        self._post = post
        self._on_stuck = on_stuck
        self._group: ProcessGroup | None = None
        self._closed = threading.Event()
        self._followers = Followers(config, self._failed)
        try:
            with self._watched():
                self._followers.wait_arrived()
                self._group = ProcessGroup(config, 0, self._followers.meeting_place)
                super().__init__(self._group.config, self._group.ranks, on_host_evict)
                self._group.wait_for_all()
        except BaseException:
            self._disband()
            raise
        self._followers.started = True

    def close(self) -> None:
        super().close()
        self._disband()

    def read(self, ref: AdapterRef) -> Future[Adapter]:
        futures = [super().read(ref), *self._followers.ask(ref)]
        return _joined(futures, lambda adapters: max(adapters, key=lambda adapter: adapter.nbytes))

    def apply(self, transfer: Transfer) -> Future | None:
        with self._watched():
            if not isinstance(transfer, ArenaUpload):
                self._followers.tell(transfer)
                return super().apply(transfer)
            upload = super().apply(transfer)
            assert upload
            return _joined([upload, *self._followers.ask(transfer)], lambda _: None)

    def forward(self, plan: Plan) -> Forward:
        with self._watched():
            if self.images and plan.involves_images:
                self._followers.tell(self.images.without_known_pixels(plan))
            else:
                self._followers.tell(plan)
            return super().forward(plan)

    def finish(self, forward: Forward, sampling: SamplingInputs | None) -> Callable[[], Result]:
        with self._watched():
            wait = super().finish(forward, sampling)
        return self._watched()(wait)  # the wait for the device is watched too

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
            # NCCL waits for the graphs that captured its collectives to be freed. A start that
            # failed early has no backend.
            if self._group.uses_nccl and hasattr(self, "backend"):
                self.backend.free_graphs()
                gc.collect()
            self._group.leave()
        self._closed.set()


def _joined(futures: list[Future], combine: Callable[[list[Any]], Any]) -> Future:
    """Return a future of the combined results, or of the first error.

    It ends only when all have: until then, some rank may still write to the adapter's place.
    """
    joined: Future = Future()

    def wait_from(index: int) -> None:
        if index < len(futures):
            futures[index].add_done_callback(partial(on_done, index))
            return
        errors = [future.exception() for future in futures if future.exception()]
        if errors:
            joined.set_exception(errors[0])
        else:
            joined.set_result(combine([future.result() for future in futures]))

    def on_done(index: int, future: Future) -> None:
        if not future.cancelled():
            wait_from(index + 1)

    wait_from(0)
    return joined
