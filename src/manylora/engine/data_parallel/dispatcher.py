"""Unfinished requests: which replica has each, and what happens to it when that replica is lost."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from manylora.engine.data_parallel.member import Member, Needs
from manylora.errors import AdapterError, Detail, EngineDeadError, ErrorText, ManyloraError
from manylora.placement.policy import Choice, Placement, prefix_marks
from manylora.protocol import Abort, FinishReason, Request, Sampling, Submit, Update

_SLACK_TOKENS = 512
_LOSSES = 3
"""A request that has been on this many lost replicas may be the cause, and is not tried again."""


@dataclass(eq=False, slots=True)
class _Job:
    request: Request
    generated: list[int] = field(default_factory=list)
    choice: Choice | None = None
    replica: Member | None = None
    sent: bool = False
    aborted: bool = False
    losses: int = 0

    @property
    def digest(self) -> str | None:
        return self.request.adapter.ref.digest if self.request.adapter else None

    @property
    def needs(self) -> Needs:
        adapter = self.request.adapter
        params = self.request.params
        grammar = params.grammar if isinstance(params, Sampling) else None
        return Needs(adapter.ref if adapter else None, grammar.tokenizer if grammar else None)

    def remainder(self, staged: Needs) -> Request:
        """Return the request with one replica's paths, to go on from where the last one stopped."""
        request = self.request
        params = request.params
        if request.adapter and staged.adapter and staged.adapter != request.adapter.ref:
            request = replace(request, adapter=replace(request.adapter, ref=staged.adapter))
        if isinstance(params, Sampling) and params.grammar and staged.tokenizer:
            grammar = replace(params.grammar, tokenizer=staged.tokenizer)
            request = replace(request, params=replace(params, grammar=grammar))
        if self.generated and isinstance(request.params, Sampling):
            request = replace(
                request,
                token_ids=[*request.token_ids, *self.generated],
                generated=len(self.generated),
                params=replace(request.params, prompt_logprobs=None),
            )
        return request


class Dispatcher:
    """Places requests on replicas.

    `live` is the pool's replicas by name. `report` takes the updates that no replica sent.
    """

    def __init__(
        self,
        live: Mapping[str, Member],
        seed: int,
        report: Callable[[list[Update]], None],
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        self.placement = Placement(slack=_SLACK_TOKENS)
        self._live = live
        self._report = report
        self._spawn = spawn
        self._seeds = random.Random(seed)
        self._jobs: dict[str, _Job] = {}

    def submit(self, requests: Sequence[Request]) -> None:
        jobs = [_Job(self._seeded(request)) for request in requests]
        self._jobs.update((job.request.id, job) for job in jobs)
        self._place(jobs)

    def abort(self, request_ids: Sequence[str]) -> None:
        sent = defaultdict(list)
        unsent = []
        for job in filter(None, map(self._jobs.get, dict.fromkeys(request_ids))):
            job.aborted = True
            if job.replica and job.sent:
                sent[job.replica].append(job.request.id)
            else:
                unsent.append(job)
        for replica, ids in sent.items():
            replica.send(Abort(ids))
        self._end(unsent, "abort")

    def accept(self, replica: Member, updates: list[Update]) -> list[Update]:
        """Return a replica's updates, as the front end should see them."""
        accepted = []
        for update in updates:
            job = self._jobs.get(update.request_id)
            if job is None or job.replica is not replica:
                continue
            if update.digest != job.digest:
                replica.send(Abort([update.request_id]))
                error = AdapterError(
                    f"Replica {replica.index} answered with {update.digest or 'the base model'} "
                    f"in place of {job.digest or 'the base model'}, so its answer was discarded. "
                    "Install the same manylora on every node."
                )
                update = Update(update.request_id, job.digest, [], "error", error=error)
            # A resumed request's prompt is longer.
            if update.cached_tokens > len(job.request.token_ids):
                update = update._replace(cached_tokens=len(job.request.token_ids))
            job.generated += update.token_ids
            if update.finish_reason:
                self._unassign(self._jobs.pop(update.request_id))
            accepted.append(update)
        return accepted

    def add(self, replica: Member) -> None:
        self.placement.add(str(replica.index))
        self._place([job for job in self._jobs.values() if not job.replica])

    def remove(self, replica: Member, cause: str) -> int:
        """Move a lost replica's requests to the others, or hold them until there is one.

        Returns how many.
        """
        jobs = [job for job in self._jobs.values() if job.replica is replica]
        for job in jobs:
            if job.sent:
                job.losses += 1
            self._unassign(job)
        self.placement.remove(str(replica.index))
        self._end([job for job in jobs if job.aborted], "abort")
        error = EngineDeadError(
            ErrorText(
                f"{_LOSSES} replicas were lost while they had this request.",
                Detail(f" The last: {cause}"),
            )
        )
        given_up = [job for job in jobs if not job.aborted and job.losses >= _LOSSES]
        self._end(given_up, "error", error)
        moved = [job for job in jobs if job.request.id in self._jobs]
        self._place(moved)
        return len(moved)

    def _seeded(self, request: Request) -> Request:
        """Give the request the seed that a single engine would, whichever replica takes it.

        Left to themselves, the replicas would all draw the same seeds.
        """
        seed = self._seeds.getrandbits(64)
        params = request.params
        if isinstance(params, Sampling) and params.seed is None and params.temperature:
            return replace(request, params=replace(params, seed=seed))
        return request

    def _place(self, jobs: Iterable[_Job]) -> None:
        shares = defaultdict(list)
        for job in jobs:
            request = job.request
            tokens = len(request.token_ids)
            if isinstance(request.params, Sampling):
                tokens += request.params.max_tokens
            prefix = prefix_marks(_prompt_bytes(request))
            choice = self.placement.choose(job.digest, cost=tokens, prefix=prefix)
            if not choice:
                break
            job.choice = choice
            job.replica = self._live[choice.replica]
            shares[job.replica, job.needs].append(job)
        for (replica, needs), share in shares.items():
            self._spawn(self._send(replica, needs, share))

    async def _send(self, replica: Member, needs: Needs, jobs: list[_Job]) -> None:
        try:
            staged = await replica.stage_all(needs)
        except EngineDeadError:
            return  # `remove` moves them
        except ManyloraError as error:
            self._end([job for job in jobs if job.replica is replica], "error", error)
            return
        jobs = [job for job in jobs if job.replica is replica]
        for job in jobs:
            job.sent = True
        replica.send(Submit([job.remainder(staged) for job in jobs]))

    def _end(
        self, jobs: list[_Job], reason: FinishReason, error: ManyloraError | None = None
    ) -> None:
        for job in jobs:
            self._unassign(self._jobs.pop(job.request.id))
        if jobs:
            self._report(
                [Update(job.request.id, job.digest, [], reason, error=error) for job in jobs]
            )

    def _unassign(self, job: _Job) -> None:
        if job.choice:
            self.placement.release(job.choice)
        job.choice = None
        job.replica = None
        job.sent = False


def _prompt_bytes(request: Request) -> bytes:
    """Return the token ids, with a part of each image's identity in place of its placeholders."""
    tokens = np.array(request.token_ids, np.int32)
    for image in request.images:
        tokens[image.start : image.stop] = int.from_bytes(image.identity[:4], signed=True)
    return tokens.tobytes()
