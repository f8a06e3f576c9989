"""Takes out of a plain replica's answers what a tenant may not know."""

import json
import re

from manylora.http.errors import error_response
from manylora.registry.records import split_digest
from manylora.router.events import EventRelay
from manylora.router.replica import Replica

# Neither matches in generated text, whose quotes are escaped.
_MODEL = re.compile(rb'"model": ?("(?:[^"\\]|\\.)*")')
_ERROR = re.compile(rb'"error": ?[{"]')
_WITHHELD = "The replica could not serve this request. Ask the server's operator."


class Mask:
    """For one request. `own_name` is its model on the replica, and `alias` has lent that."""

    def __init__(self, replica: Replica, own_name: str | None, alias: str | None) -> None:
        self._own_name = own_name
        self._alias = alias
        listing = replica.listing
        names = listing.cards.keys() & {own_name, *listing.bases}
        secrets = {listing.cards[name].get("root") for name in names} - names
        if alias and own_name:
            secrets.add(split_digest(own_name)[0])
        self._secrets = [
            json.dumps(secret, ensure_ascii=is_escaped)[1:-1].encode()
            for secret in filter(None, secrets)
            for is_escaped in (False, True)
        ]

    def answer(self, status: int, text: bytes, path: str) -> bytes:
        if status < 400:
            return self._renamed(text)
        if not self._has_secret(text):
            return text
        response = error_response(status, _WITHHELD)
        response.use_dialect_of(path)
        return bytes(response.body)

    def events(self, text: bytes, relay: EventRelay) -> bytes:
        events = self._renamed(text).split(b"\n\n")
        for index, event in enumerate(events):
            if _ERROR.search(event) and self._has_secret(event):
                events[index] = relay.error_event(502, _WITHHELD).rstrip()
        return b"\n\n".join(events)

    def _has_secret(self, text: bytes) -> bool:
        return any(secret in text for secret in self._secrets)

    def _renamed(self, text: bytes) -> bytes:
        def rename(field: re.Match[bytes]) -> bytes:
            if json.loads(field[1]) != self._own_name:
                return field[0]
            return b'"model":' + json.dumps(self._alias).encode()

        return _MODEL.sub(rename, text) if self._alias else text
