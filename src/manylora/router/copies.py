"""The calls that copy a name's record and files between the router and a manylora replica.

They raise Refused or Unavailable for the replica's failures, and typed errors for the router's.
"""

import contextlib
from urllib.parse import urlencode

import msgspec
from msgspec.structs import replace

from manylora.errors import NotFoundError, RequestError
from manylora.http.routes import FILES_PATH, FOLLOW_PATH, OFFER_PATH
from manylora.http.uploads import archive_pieces, unpacking
from manylora.registry import mirror
from manylora.registry.mirror import NameCopy, Offer, OfferResult
from manylora.registry.records import NameRecord
from manylora.registry.registry import Registry
from manylora.router.replica import Refused, Replica


async def push(registry: Registry, replica: Replica, offer: Offer) -> NameCopy:
    """Make an offer, with the files that it needs. Return what the replica has afterwards."""
    result = await _offer(replica, offer)
    if not result.missing:
        return result.copy
    sizes = offer.copy.stored_sizes()
    lost = []
    for digest in result.missing:
        try:
            with await mirror.open_files(registry, digest, sizes[digest]) as archive:
                path = f"{FILES_PATH}?digest={digest}"
                (await replica.call("PUT", path, archive_pieces(archive))).check()
        except NotFoundError:
            lost.append(digest)
    result = await _offer(replica, replace(offer, copy=offer.copy.without_files(lost)))
    if result.missing:
        raise Refused("it has not kept the files that it was sent")
    return result.copy


async def pull(registry: Registry, replica: Replica, offer: Offer, max_bytes: int) -> None:
    """Take a replica's record into the router's registry, with the files that it needs."""
    missing = (await mirror.take(registry, offer)).missing
    if not missing:
        return
    sizes = offer.copy.stored_sizes()
    lost = []
    for digest in missing:
        path = f"{FILES_PATH}?digest={digest}&size={sizes[digest]}"
        try:
            async with replica.download(path) as pieces:
                await mirror.take_files(registry, digest, unpacking(pieces), max_bytes)
        except NotFoundError:
            lost.append(digest)
        except RequestError as error:
            raise Refused(f"its files did not arrive whole ({error})") from None
    result = await mirror.take(registry, replace(offer, copy=offer.copy.without_files(lost)))
    if result.missing:
        raise Refused("its files were not kept")


async def read(replica: Replica, name: str) -> NameCopy:
    """Return a replica's record, by making it an offer that is older than any."""
    return (await _offer(replica, Offer(NameCopy(NameRecord(name))))).copy


async def follow(replica: Replica, revision: int, load: str | None) -> None:
    """Wait until a replica has reached a revision of its registry, and has loaded a name."""
    query: dict[str, object] = {"revision": revision}
    if load is not None:
        query["load"] = load
    (await replica.call("POST", f"{FOLLOW_PATH}?{urlencode(query)}")).check()


async def _offer(replica: Replica, offer: Offer) -> OfferResult:
    answer = await replica.call("POST", OFFER_PATH, msgspec.json.encode(offer))
    answer.check()
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(answer.body, type=OfferResult)
    raise Refused("its answer is not a record. Run the same release on the router and the replicas")
