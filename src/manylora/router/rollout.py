"""Makes a client's change to a name: on one replica, then in the registry, then on the others.

The first replica checks the adapter and the caller's rights, and words any refusal.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping

from msgspec.structs import replace

from manylora.catalog.names import name_problem
from manylora.errors import (
    Detail,
    EngineDeadError,
    ErrorText,
    ForbiddenError,
    ManyloraError,
    NotFoundError,
    RequestError,
    UnavailableError,
)
from manylora.http.identity import format_identity
from manylora.http.routes import LOAD_PATH
from manylora.http.uploads import unpacking
from manylora.registry import mirror
from manylora.registry.mirror import NameCopy, Offer, changed_at
from manylora.registry.records import NameRecord, VersionRecord
from manylora.registry.registry import already_loaded
from manylora.registry.uploads import receiving
from manylora.router import copies, plain
from manylora.router.broadcast import refusal_by_some, send_to_each
from manylora.router.change import Change
from manylora.router.fleet import Fleet
from manylora.router.replica import Refused, Replica, ReplicaResponse, Unavailable, Unreached
from manylora.tenancy.caller import Caller

_LEAST_SECONDS_LATER = 0.001
"""A change counts as later than the one before it, whatever the replicas' clocks say."""


class Rollout:
    """One change. `headers` authorize its caller to the replicas."""

    def __init__(
        self, fleet: Fleet, caller: Caller, change: Change, headers: Mapping[str, str]
    ) -> None:
        self._fleet = fleet
        self._registry = fleet.registry
        self._alignment = fleet.alignment
        self._caller = caller
        self._change = change
        self._name = change.name
        self._headers = headers

    async def run(self) -> ReplicaResponse:
        """A client that leaves does not stop it halfway through the fleet."""
        self._caller.check_change(self._name, self._change.pinned)
        await self._fleet.wait_for_names(self._inputs())
        return await self._alignment.turns.run(self._name, self._run_in_turn)

    async def _run_in_turn(self) -> ReplicaResponse:
        with self._alignment.changing(self._name):
            try:
                answer = await self._make_change()
            except (Refused, Unavailable) as error:
                text = ErrorText("A replica has failed during the change", Detail(f" ({error})"))
                raise UnavailableError(ErrorText(text, ". Retry.")) from None
            if answer.status != 200:
                return answer
            self._registry.claim_name(self._name)
            return await self._pass_on(answer)

    async def _make_change(self) -> ReplicaResponse:
        change = self._change
        if self._registry.is_shared:
            await self._registry.catch_up()
        is_registered = self._registry.get(self._name) is not None
        if change.source and not change.inplace:
            self._registry.check_free(self._name, change.source)
            # Left to a replica that lacks the name, it would replace what the others serve.
            if not is_registered and self._name in self._fleet.directory.explicit:
                raise already_loaded(self._name)
        if change.is_unload and not is_registered:
            return await self._unload_unregistered()

        candidates = self._candidates()
        for replica in candidates:
            try:
                return await self._change_on(replica)
            except Unreached as error:
                self._fleet.eject(replica, str(error))
        raise EngineDeadError("No replica is ready for that. The router's page and log say why.")

    def _inputs(self) -> set[str]:
        """Return the other names that the first replica must have as the registry has them."""
        followed = map(self._registry.index.followed, self._change.inputs())
        return set().union(*followed) - {self._name}

    def _candidates(self) -> list[Replica]:
        """List the replicas that can make the change first. Only manylora's can check it whole."""
        up = [replica for replica in self._fleet.replicas.values() if replica.up]
        if not self._fleet.has_only_plain:
            up = [replica for replica in up if not replica.is_plain]
        inputs = self._inputs()
        ready = [replica for replica in up if inputs.isdisjoint(replica.owed)]

        def rank(replica: Replica) -> tuple[bool, int, bool, bool, int]:
            return (
                not replica.listing.takes_changes,
                len(inputs - replica.listing.adapters.keys()),
                not self._alignment.shares_registry(replica),
                self._name in replica.owed,
                replica.in_flight,
            )

        return sorted(ready, key=rank)

    async def _change_on(self, replica: Replica) -> ReplicaResponse:
        if replica.is_plain:
            return await self._change_on_plain(replica)
        if not replica.listing.takes_changes:
            return await self._ask(replica)  # for its refusal
        if self._alignment.shares_registry(replica):
            return await self._change_on_sharing(replica)
        return await self._change_on_separate(replica)

    async def _change_on_sharing(self, replica: Replica) -> ReplicaResponse:
        answer = await self._ask(replica)
        if answer.status == 200:
            await self._registry.catch_up()
            members = self._fleet.replicas.values()
            if self._change.is_unload and not all(map(self._alignment.shares_registry, members)):
                await self._remember_unload()
        return answer

    async def _change_on_separate(self, replica: Replica) -> ReplicaResponse:
        await self._registry.create()
        before = await self._alignment.exchange(replica, self._name)
        # Until the router has the change, whatever comes of it on the replica is to be undone.
        replica.undo[self._name] = before
        try:
            answer = await self._ask(replica)
            if answer.status == 200:
                await self._adopt(replica, before)
        except (Refused, Unavailable, ManyloraError):
            replica.hold(self._name)
            with contextlib.suppress(Refused, Unavailable, ManyloraError):
                await self._alignment.align(replica, self._name)
            raise
        del replica.undo[self._name]
        return answer

    async def _adopt(self, replica: Replica, before: NameCopy) -> None:
        if self._change.is_unload:
            await self._remember_unload(after=before.record.updated_at)
            return
        after = await copies.read(replica, self._name)
        record = after.record
        if record.revision != before.record.revision:
            stamp = max(record.updated_at, before.record.updated_at + _LEAST_SECONDS_LATER)
            after = replace(after, record=replace(record, updated_at=stamp))
        max_bytes = self._fleet.settings.max_adapter_bytes
        await copies.pull(self._registry, replica, Offer(after, force=True), max_bytes)

    async def _change_on_plain(self, replica: Replica) -> ReplicaResponse:
        """With no manylora replica up, the router keeps the rules itself."""
        change = self._change
        if change.is_mix:
            raise RequestError("A mix needs a manylora replica, and none is up.", "mix")
        if change.is_unload:
            await self._remember_unload()
            return self._success("removed")
        problem = name_problem(self._name, self._fleet.directory.bases)
        if problem:
            raise RequestError(problem, "lora_name")
        if change.targets:
            self._check_targets()
            await self._registry.alias(
                self._caller,
                self._name,
                change.targets,
                inplace=change.inplace,
                pinned=change.pinned,
            )
            return self._success("added")

        max_bytes = self._fleet.settings.max_adapter_bytes
        if not isinstance(change.body, bytes):
            fill = unpacking(change.body)
            async with receiving(self._registry, self._caller, self._name, fill, max_bytes) as got:
                await got.synced
                return await self._load_on_plain(replica, got.ref.path, got.version)
        if self._caller.rights:
            raise ForbiddenError("These replicas cannot confine a load by path. Upload the files.")
        assert change.source
        version = await asyncio.to_thread(plain.describe_path, change.source, max_bytes)
        return await self._load_on_plain(replica, change.source, version)

    async def _load_on_plain(
        self, replica: Replica, path: str, version: VersionRecord
    ) -> ReplicaResponse:
        await self._registry.create()
        before = replica.listing.adapters.get(self._name)
        try:
            answer = await replica.call("POST", LOAD_PATH, plain.load_body(self._name, path))
            if answer.status != 200 and self._caller.rights:  # its words may have the path
                raise RequestError(
                    "The replica has refused the adapter. Ask the server's operator."
                )
            if answer.status != 200:
                return answer
            replica.loaded[self._name] = version.digest
            await self._registry.put(self._caller, self._name, version, pinned=self._change.pinned)
        except (Unavailable, ManyloraError):
            if self._registry.get(self._name):
                replica.hold(self._name)
            else:
                with contextlib.suppress(Unavailable):
                    await plain.restore(replica, self._name, before.source if before else None)
            raise
        await self._fleet.try_relist(replica)
        return self._success("added")

    def _check_targets(self) -> None:
        for target in self._change.targets:
            is_listed = not target.digest and target.name in self._fleet.directory.working
            is_known = is_listed or self._registry.resolve(target.model) is not None
            if not is_known or not self._caller.sees(target.name):
                raise NotFoundError(f"The model {target.model[:256]!r} does not exist.")

    async def _unload_unregistered(self) -> ReplicaResponse:
        """Any replica may have the name from its own flags or sources."""
        up = [replica for replica in self._fleet.replicas.values() if replica.up]
        answers, _ = await send_to_each(up, self._ask)
        if not answers:
            raise EngineDeadError("No replica is up. The router's page and log say why.")
        best = min(answers.values(), key=lambda answer: answer.status)
        if best.status == 200:
            await self._remember_unload()
        return best

    async def _remember_unload(self, after: float = 0.0) -> None:
        """Keep a record of the unload, for the replicas that have yet to hear of it."""
        last_change = changed_at(self._registry.index.record(self._name))
        earliest = max(after, last_change) + _LEAST_SECONDS_LATER
        updated_at = max(time.time(), earliest)
        record = NameRecord(self._name, author=self._caller.tenant, updated_at=updated_at)
        await mirror.take(self._registry, Offer(NameCopy(record), force=True))

    async def _ask(self, replica: Replica) -> ReplicaResponse:
        change = self._change
        body = change.body
        if not isinstance(body, bytes):
            body = _limited(body, self._fleet.settings.max_adapter_bytes)
        return await replica.call(change.method, change.path, body, self._headers)

    async def _pass_on(self, answer: ReplicaResponse) -> ReplicaResponse:
        """A replica that cannot be reached gets no requests for the name until it is in line."""
        up = [replica for replica in self._fleet.replicas.values() if replica.up]
        refusals: dict[Replica, str] = {}

        async def align(replica: Replica) -> None:
            try:
                await self._alignment.align(replica, self._name, load=not self._change.is_unload)
            except (Refused, ManyloraError) as error:
                refusals[replica] = str(error)
            if self._change.is_unload:
                await self._fleet.try_relist(replica)

        await send_to_each(up, align)
        for replica in self._fleet.replicas.values():
            if self._name in replica.doubtful and replica not in up:
                replica.hold(self._name)
        if refusals:
            cure = f"They get no requests for {self._name!r}, and the router keeps trying."
            return refusal_by_some(self._caller, refusals, len(up), cure)
        return answer

    def _success(self, verb: str) -> ReplicaResponse:
        text = f"Success: LoRA adapter '{self._name}' {verb} successfully."
        digest = self._registry.index.record(self._name).digest
        identity = format_identity(self._name, digest) if digest else ""
        return ReplicaResponse(200, text.encode(), "text/plain; charset=utf-8", identity)


async def _limited(pieces: AsyncIterator[bytes], max_bytes: int) -> AsyncIterator[bytes]:
    size = 0
    async for piece in pieces:
        size += len(piece)
        if size > max_bytes:
            raise RequestError(
                f"The upload is over {max_bytes:,} bytes, the router's --max-adapter-bytes."
            )
        yield piece
