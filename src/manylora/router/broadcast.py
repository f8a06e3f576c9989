"""Sends one call, such as a pause, to every replica."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import islice
from typing import TypeVar

from manylora.errors import Detail, EngineDeadError, ErrorText
from manylora.http.errors import error_body, word
from manylora.router.fleet import Fleet
from manylora.router.replica import Replica, ReplicaResponse, Unavailable
from manylora.tenancy.caller import Caller

R = TypeVar("R")

_CAUSES_SHOWN = 8


async def broadcast(
    fleet: Fleet, caller: Caller, path: str, body: bytes, headers: Mapping[str, str]
) -> ReplicaResponse:
    """Answer as the replicas do if they agree, and otherwise with a 502.

    A replica that has not confirmed a /resume may be paused, so it leaves the pool until it does.
    """
    up = [replica for replica in fleet.replicas.values() if replica.up]
    answers, silent = await send_to_each(up, lambda each: each.call("POST", path, body, headers))
    done = [replica for replica, answer in answers.items() if answer.status == 200]
    if path == "/resume":
        for replica in fleet.replicas.values():
            if replica not in answers or answers[replica].may_pass:
                fleet.owe_resume(replica, headers)
    elif done and path.partition("?")[0] == "/pause":
        fleet.forget_resumes()

    if not up:
        raise EngineDeadError("No replica is up. The router's page and log say why.")
    if not silent and len(done) in (0, len(up)):
        return answers[up[0]]
    refusals = {each: answer.message for each, answer in answers.items() if each not in done}
    return refusal_by_some(caller, refusals | silent, len(up), "Send the call again.")


async def send_to_each(
    replicas: Iterable[Replica], call: Callable[[Replica], Awaitable[R]]
) -> tuple[dict[Replica, R], dict[Replica, str]]:
    """Return the results, and why the other replicas gave none."""
    results: dict[Replica, R] = {}
    failures: dict[Replica, str] = {}

    async def send(replica: Replica) -> None:
        try:
            results[replica] = await call(replica)
        except Unavailable as error:
            failures[replica] = str(error)
            replica.suspect.set()

    await asyncio.gather(*map(send, replicas))
    return results, failures


def refusal_by_some(
    reader: Caller, refusals: Mapping[Replica, str], num_asked: int, cure: str
) -> ReplicaResponse:
    shown = islice(refusals.items(), _CAUSES_SHOWN)
    causes = "; ".join(f"{replica.url}: {cause}" for replica, cause in shown)
    text = ErrorText(
        f"{len(refusals)} of {num_asked} replicas refused", Detail(f" ({causes})"), f". {cure}"
    )
    return ReplicaResponse(502, json.dumps(error_body(502, word(text, reader))).encode())
