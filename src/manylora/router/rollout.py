"""Sends loads and unloads to every replica, remembers them, and replays them to a replica that
lacks them.
"""

import asyncio
import json
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple

from manylora.errors import RequestError
from manylora.http.bodies import decode_json
from manylora.http.errors import error_body
from manylora.http.routes import LOAD_PATH, UNLOAD_PATH, ApiRoute
from manylora.router.archive import Archive, upload_path
from manylora.router.replica import Replica, ReplicaResponse, Unavailable
from manylora.router.reports import ListedAdapter, ReplicaListing
from manylora.sources.mix import mix_spec
from manylora.tenancy.caller import Caller

_REMEMBERED_UNLOADS = 10_000
_SECONDS_AFTER_REFUSAL = 15.0
_WITNESSES = 2

logger = logging.getLogger(__name__)


class _Load(NamedTuple):
    fields: Mapping[str, Any]
    digest: str | None = None
    inherited: bool = False
    """Found on a replica when this router met it, so another replica's version may be the newer."""
    archive: Archive | None = None


class _Replay(NamedTuple):
    path: str | None
    done: asyncio.Event


class Rollout:
    """Makes each load or unload on every replica, and replays it to those that join later.

    `replicas` is the fleet's live mapping, and `relist` rereads one replica's adapters.
    """

    def __init__(
        self, replicas: Mapping[str, Replica], relist: Callable[[Replica], Awaitable[None]]
    ) -> None:
        self._replicas = replicas
        self._relist = relist
        self._loads: dict[str, _Load] = {}
        self._unloads: dict[str, None] = {}
        self._changing: dict[str, asyncio.Event] = {}
        self._replays: dict[tuple[str, Replica], _Replay] = {}

    def is_changing(self, name: str) -> bool:
        return name in self._changing

    def latest_digest(self, name: str) -> str | None:
        """Of the last load of a name, if this router made it or saw it happen."""
        load = self._loads.get(name)
        return None if load is None or load.inherited else load.digest

    async def broadcast(
        self, path: str, body: bytes, headers: Mapping[str, str]
    ) -> ReplicaResponse:
        """Send one call to every replica that is up."""
        answers = await self._send(lambda replica: replica.post(path, body, headers))
        return _verdict(answers, "Send the call again.")

    async def load_or_unload(
        self, caller: Caller, route: ApiRoute, body: bytes, headers: Mapping[str, str]
    ) -> ReplicaResponse:
        """Make the change that a JSON call to one of the rollout routes asks for."""
        if route.name == "unload":
            fields = _parse(body, ("lora_name",))
            caller.check_change(fields["lora_name"])
            return await self.change(UNLOAD_PATH, fields, headers)
        fields = _parse(body, ("lora_name", "lora_path"))
        caller.check_change(fields["lora_name"], bool(fields.get("pinned")))
        if route.name == "load_in_place":
            fields["load_inplace"] = True
        return await self.change(LOAD_PATH, fields, headers)

    async def change(
        self,
        path: str,
        fields: dict[str, Any],
        headers: Mapping[str, str],
        archive: Archive | None = None,
    ) -> ReplicaResponse:
        """Load or unload a name on every replica that is up.

        A load's files are in `archive`, if they were uploaded.
        """
        name = fields["lora_name"]
        await self._wait_until_unchanging(name)
        self._changing[name] = asyncio.Event()
        try:
            for replay in [
                replay for (replayed, _), replay in self._replays.items() if replayed == name
            ]:
                await replay.done.wait()
            return await self._change(path, name, fields, headers, archive)
        finally:
            self._changing.pop(name).set()

    def enrol(self, replica: Replica) -> None:
        """Hold from a new or returning replica each name on which its listing is out of date."""
        for name in (*self._loads, *self._unloads):
            if self._is_behind(replica, name):
                replica.owed.setdefault(name, False)
        for name in self._changing:
            replica.owed.setdefault(name, False)
        # So that a router that has just started replays what its predecessor loaded.
        for name, entry in replica.listing.adapters.items():
            if entry.origin == "runtime" and name not in self._loads and name not in replica.owed:
                self._adopt(name, entry, inherited=True)
                for other in self._replicas.values():
                    if other.up and self._is_behind(other, name):
                        other.owed.setdefault(name, False)

    def notice(self, replica: Replica, changed: Iterable[str], previous: ReplicaListing) -> None:
        """A running replica's listing has changed.

        If not by this router, then by another: follow it.
        """
        for name in changed:
            entry = replica.listing.adapters.get(name)
            load = self._loads.get(name)
            old = previous.adapters.get(name)
            if entry and old and entry.version == old.version:
                continue
            # On a replica that is behind, only a new path shows a later load rather than a replay.
            replay = self._replays.get((name, replica))
            moved = (
                entry
                and load
                and entry.source not in (load.fields["lora_path"], replay and replay.path)
            )
            if name in self._changing or (name in replica.owed and not moved):
                continue
            if entry is None and name in self._loads:
                self._record(name, None)
            elif (
                entry is not None
                and entry.origin in ("runtime", None)
                and not self._is_current(name, entry)
            ):
                self._adopt(name, entry)

    async def catch_up(self, replica: Replica) -> None:
        """Replay what the replica is owed, until it is done or down."""
        while replica.up and replica.owed:
            # Another router may have made a change since the last listings, which a replay would
            # undo.
            peers = (
                other for other in self._replicas.values() if other.up and other is not replica
            )
            await asyncio.gather(
                *map(self._relist, sorted(peers, key=lambda other: len(other.owed))[:_WITNESSES])
            )
            refusals = []
            for name in list(replica.owed):
                await self._wait_until_unchanging(name)
                load = self._loads.get(name)
                self._replays[name, replica] = _Replay(
                    load.fields["lora_path"] if load else None, asyncio.Event()
                )
                try:
                    if name in replica.owed:
                        refusal = await self._replay(replica, name)
                        if refusal:
                            refusals.append(refusal)
                except Unavailable:
                    return
                finally:
                    self._replays.pop((name, replica)).done.set()
            summary = (
                f"it gets no requests for {len(refusals)} adapter(s) that it refuses. "
                f"{' '.join(refusals[:3])}"
            )
            if refusals:
                replica.warn("rollout", summary)
                await asyncio.sleep(_SECONDS_AFTER_REFUSAL)
        replica.warn("rollout", None)

    async def _wait_until_unchanging(self, name: str) -> None:
        """One change to a name at a time, so that all replicas see the changes in one order."""
        while name in self._changing:
            await self._changing[name].wait()

    async def _change(
        self,
        path: str,
        name: str,
        fields: dict[str, Any],
        headers: Mapping[str, str],
        archive: Archive | None,
    ) -> ReplicaResponse:
        loading = path == LOAD_PATH
        # Left to the replicas, a taken name would load on those that lack it and split the fleet.
        if loading and not fields.get("load_inplace"):
            await asyncio.gather(*map(self._relist, self._holders(name)))
            if self._holders(name):
                raise RequestError(
                    f"{name!r} is already loaded. Set load_inplace to replace it.", "lora_name"
                )
        before = {
            replica: replica.listing.adapters.get(name) for replica in self._replicas.values()
        }
        pinned = any(replica.listing.adapters[name].pinned for replica in self._holders(name))
        answers = await self._send(lambda replica: _call(replica, path, fields, archive, headers))
        if not any(answer.status == 200 for answer in answers.values()):
            return _verdict(answers, "")
        digest = _newest(name, before, answers)
        if loading:
            answers = {replica: _checked(answer, digest) for replica, answer in answers.items()}
        else:  # A replica that never had the name is as it should be.
            success = next(answer for answer in answers.values() if answer.status == 200)
            answers = {
                replica: success if answer.status == 404 else answer
                for replica, answer in answers.items()
            }
        done = [replica for replica, answer in answers.items() if answer.status == 200]
        for replica in self._replicas.values():
            if replica in done:
                replica.owed.pop(name, None)
            else:
                replica.owed[name] = True
        if pinned and fields.get("pinned") is None:
            fields["pinned"] = True  # A pin follows its name through swaps.
        self._record(name, _Load(fields, digest, archive=archive) if loading else None)
        await asyncio.gather(*map(self._relist, done))
        return _verdict(answers, f"They get no requests for {name!r}, and the router keeps trying.")

    def _holders(self, name: str) -> list[Replica]:
        return [
            replica
            for replica in self._replicas.values()
            if replica.up
            and name not in replica.owed
            and _is_loaded(replica.listing.adapters.get(name))
        ]

    async def _send(
        self, call: Callable[[Replica], Awaitable[ReplicaResponse]]
    ) -> dict[Replica, ReplicaResponse]:
        """The answers of the replicas that could be reached."""
        answers: dict[Replica, ReplicaResponse] = {}

        async def send(replica: Replica) -> None:
            try:
                answers[replica] = await call(replica)
            except Unavailable:
                replica.suspect.set()

        await asyncio.gather(*(send(replica) for replica in self._replicas.values() if replica.up))
        return answers

    async def _replay(self, replica: Replica, name: str) -> str | None:
        """Returns the replica's refusal, if any."""
        entry = replica.listing.adapters.get(name)
        if name in self._loads and (replica.owed[name] or self._is_behind(replica, name)):
            fields = {**self._loads[name].fields, "load_inplace": entry is not None}
            answer = await _call(replica, LOAD_PATH, fields, self._loads[name].archive)
            answer = await self._check_replay(replica, name, answer)
        elif name in self._unloads and entry is not None:
            answer = await replica.post(UNLOAD_PATH, json.dumps({"lora_name": name}).encode())
        else:
            del replica.owed[name]
            return None
        if answer.status != 200 and not (answer.status == 404 and name in self._unloads):
            return f"{name}: {_message(answer)}"
        await self._relist(replica)
        del replica.owed[name]
        logger.info("Replica %s is up to date on %r.", replica.url, name)
        return None

    async def _check_replay(
        self, replica: Replica, name: str, answer: ReplicaResponse
    ) -> ReplicaResponse:
        """Other files at the load's path are refused for as long as some replica has the right
        ones.
        """
        load = self._loads.get(name)
        if load is None:
            return answer
        refusal = _checked(answer, load.digest)
        if refusal is answer:
            return answer
        replica.owed[name] = True
        await self._relist(replica)
        if any(
            self._is_current(name, other.listing.adapters.get(name))
            for other in self._replicas.values()
        ):
            return refusal
        path = load.fields["lora_path"]
        logger.warning(
            "The files in %s have changed, and no replica has the old %r. Serving the new.",
            path,
            name,
        )
        self._record(name, load._replace(digest=answer.digest))
        return answer

    def _is_behind(self, replica: Replica, name: str) -> bool:
        entry = replica.listing.adapters.get(name)
        load = self._loads.get(name)
        disputed = (
            load is not None
            and load.inherited
            and entry is not None
            and entry.origin in ("runtime", None)
        )
        return not self._is_current(name, entry) and not (disputed and _is_loaded(entry))

    def _is_current(self, name: str, entry: ListedAdapter | None) -> bool:
        """Whether a replica's entry for a name is what the last change to that name asked for."""
        load = self._loads.get(name)
        if load is None:
            return not _is_loaded(entry)
        if entry is None or not _is_loaded(entry):
            return False
        if load.digest and entry.digest:
            return entry.digest == load.digest
        return bool(entry.source == load.fields["lora_path"])

    def _adopt(self, name: str, entry: ListedAdapter, *, inherited: bool = False) -> None:
        if entry.source and entry.usable:
            fields = {"lora_name": name, "lora_path": entry.source} | (
                {"pinned": True} if entry.pinned else {}
            )
            self._record(name, _Load(fields, entry.digest, inherited))

    def _record(self, name: str, load: _Load | None) -> None:
        self._loads.pop(name, None)
        self._unloads.pop(name, None)
        if load is not None:
            self._loads[name] = load
            return
        self._unloads[name] = None
        if len(self._unloads) > _REMEMBERED_UNLOADS:
            del self._unloads[next(iter(self._unloads))]


async def _call(
    replica: Replica,
    path: str,
    fields: dict[str, Any],
    archive: Archive | None,
    headers: Mapping[str, str] | None = None,
) -> ReplicaResponse:
    if archive:
        return await replica.post(upload_path(fields), archive.pieces(), headers)
    return await replica.post(path, json.dumps(fields).encode(), headers)


def _parse(body: bytes, required: Iterable[str]) -> dict[str, Any]:
    fields = decode_json(body)
    if isinstance(fields, dict) and fields.get("mix") is not None and not fields.get("lora_path"):
        fields["lora_path"] = mix_spec(fields.pop("mix"))  # as replicas list it
    for key in required:
        if not isinstance(fields, dict) or not isinstance(fields.get(key), str) or not fields[key]:
            raise RequestError(f"The body needs {key}, a string that is not empty.", key)
    return fields


def _is_loaded(entry: ListedAdapter | None) -> bool:
    return entry is not None and entry.explicit


def _newest(
    name: str,
    before: Mapping[Replica, ListedAdapter | None],
    answers: Mapping[Replica, ReplicaResponse],
) -> str | None:
    """The digest that a load meant.

    Replicas may each have a copy of the path, and some copies may lag.
    """
    digests = {
        replica: answer.digest
        for replica, answer in answers.items()
        if answer.status == 200 and answer.digest
    }
    if not digests:
        return None
    changed = []
    for replica, digest in digests.items():
        old = before.get(replica)
        if old is None or old.digest != digest:
            changed.append(digest)
    current = [digest for replica, digest in digests.items() if name not in replica.owed]
    votes = Counter(changed or current or digests.values())
    return votes.most_common(1)[0][0]


def _checked(answer: ReplicaResponse, digest: str | None) -> ReplicaResponse:
    """Having loaded another version counts as a refusal."""
    if answer.status != 200 or not digest or not answer.digest or answer.digest == digest:
        return answer
    message = (
        f"it finds other files at that path, with digest {answer.digest[:12]} and not "
        f"{digest[:12]}. Give it the same files, or load the name again with load_inplace."
    )
    return ReplicaResponse(409, json.dumps(error_body(409, message)).encode())


def _message(answer: ReplicaResponse) -> str:
    try:
        return str(json.loads(answer.body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"{answer.status} {answer.body[:200].decode(errors='replace')}"


def _verdict(answers: Mapping[Replica, ReplicaResponse], cure: str) -> ReplicaResponse:
    """The replicas' own answer if they agree on success or failure; otherwise a 502 that names
    those that failed.
    """
    failed = {replica: answer for replica, answer in answers.items() if answer.status != 200}
    if answers and len(failed) in (0, len(answers)):
        return max(answers.values(), key=lambda answer: bool(answer.identity))
    if not answers:
        status = 503
        message = "No replica is up. The router's page and log say why."
    else:
        causes = "; ".join(
            f"{replica.url}: {_message(answer)}" for replica, answer in list(failed.items())[:8]
        )
        status = 502
        message = f"{len(failed)} of {len(answers)} replicas refused ({causes}). {cure}"
    return ReplicaResponse(status, json.dumps(error_body(status, message)).encode())
