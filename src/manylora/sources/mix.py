"""A weighted sum of adapters: how it is written in place of a path, and its digest."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from manylora.errors import RequestError
from manylora.protocol import AdapterRef

MIX = "mix:"
MAX_PARTS = 64
_MAX_WEIGHT = 1e6


def mix_spec(weights: Any) -> str:
    """{"sql": 0.7, "json": 0.3} as mix:sql=0.7,json=0.3. No name has a comma."""
    if not isinstance(weights, Mapping) or not 1 <= len(weights) <= MAX_PARTS:
        raise RequestError(
            f'A mix maps 1 to {MAX_PARTS} adapters to their weights, such as {{"sql": 0.7}}.', "mix"
        )
    for name, weight in weights.items():
        if not isinstance(name, str) or "," in name:
            raise RequestError(f"{name!r:.300} in the mix is not an adapter's name.", "mix")
        check_weight(name, weight)
    return MIX + ",".join(f"{name}={float(weight)!r}" for name, weight in weights.items())


def check_weight(name: str, weight: Any) -> None:
    is_number = isinstance(weight, Real) and not isinstance(weight, bool)
    if not is_number or not -_MAX_WEIGHT <= weight <= _MAX_WEIGHT:
        raise RequestError(
            f"The weight of {name!r:.300} in the mix is {weight!r:.50}; use a number within "
            f"±{_MAX_WEIGHT:,.0f}.",
            "mix",
        )


def parse_mix(spec: str) -> list[tuple[str, float]]:
    entries = [entry.rpartition("=") for entry in spec.removeprefix(MIX).split(",", MAX_PARTS)]
    try:
        parts = [(name.strip(), float(weight)) for name, _, weight in entries]
    except ValueError:
        raise RequestError(
            f"{spec!r:.300} is not a mix; write {MIX}NAME=WEIGHT,NAME=WEIGHT.", "mix"
        ) from None
    for name, weight in parts:
        check_weight(name, weight)
    return parts


def identify_mix(name: str, parts: Iterable[tuple[AdapterRef, float]]) -> AdapterRef:
    """Mixes among the parts are multiplied out and equal parts added up, so names and order do not
    count.
    """
    refs: dict[str, AdapterRef] = {}
    terms: dict[str, list[float]] = {}
    for part, weight in parts:
        for ref, inner in part.parts or [(part, 1.0)]:
            refs.setdefault(ref.digest, ref)
            terms.setdefault(ref.digest, []).append(weight * inner)
    if len(refs) > MAX_PARTS:
        raise RequestError(
            f"The mix {name!r} comes to {len(refs)} adapters, and the limit is {MAX_PARTS}.", "mix"
        )
    flat = tuple((refs[digest], math.fsum(terms[digest]) + 0.0) for digest in sorted(refs))
    for ref, weight in flat:
        check_weight(ref.name, weight)
    # Clients keep digests, so this must not change.
    listing = "mix\n" + "".join(f"{ref.digest} {weight!r}\n" for ref, weight in flat)
    return AdapterRef(name, hashlib.sha256(listing.encode()).hexdigest(), "", flat)
