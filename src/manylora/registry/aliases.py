"""An alias's targets: how they are written, and which of them a request gets."""

import hashlib
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

from manylora.errors import RequestError
from manylora.registry.records import AliasTarget, split_digest

MAX_TARGETS = 16
_MAX_WEIGHT = 1e9
_HASH_BYTES = 6
"""Few enough that a float holds them exactly."""


def parse_alias(weights: Any) -> list[AliasTarget]:
    """Read {"sql@D1": 9, "sql@D2": 1}. A digest may still be cut short."""
    if not isinstance(weights, Mapping) or not 1 <= len(weights) <= MAX_TARGETS:
        raise RequestError(
            f"An alias maps 1 to {MAX_TARGETS} targets to their shares of its requests, such as "
            '{"sql@DIGEST": 9, "sql": 1}.',
            "alias",
        )
    targets = []
    for model, weight in weights.items():
        is_number = isinstance(weight, int | float) and not isinstance(weight, bool)
        if not is_number or not 0 <= weight <= _MAX_WEIGHT:
            raise RequestError(
                f"The share of {model!r:.300} in the alias is {weight!r:.50}; use a number from 0 "
                f"to {_MAX_WEIGHT:,.0f}.",
                "alias",
            )
        name, digest = split_digest(model)
        targets.append(AliasTarget(name, digest, float(weight)))
    if not any(target.weight for target in targets):
        raise RequestError("Give at least one of the alias's targets a share above 0.", "alias")
    return targets


def choose_target(alias: str, targets: Sequence[AliasTarget], session: str) -> AliasTarget:
    """Draw a target by weight. One session always draws the same, on every replica.

    This is rendezvous hashing, so when a target's share grows, it keeps the sessions that it had.
    """
    if not session:
        return random.choices(targets, [target.weight for target in targets])[0]

    def score(target: AliasTarget) -> float:
        key = "\0".join([alias, target.model, session]).encode(errors="surrogatepass")
        number = int.from_bytes(hashlib.blake2b(key, digest_size=_HASH_BYTES).digest())
        uniform = (number + 0.5) / 256**_HASH_BYTES
        return target.weight / -math.log(uniform)

    return max(targets, key=score)
