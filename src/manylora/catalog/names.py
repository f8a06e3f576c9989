"""What an adapter may be called, and what to say when nothing is called that."""

import difflib
import heapq
from collections import Counter
from collections.abc import Collection, Sequence

_MAX_LENGTH = 256
_PAIRS = 40
_COMPARED = 50
_SHOWN = 5


def name_problem(name: str, base_names: Collection[str]) -> str | None:
    """Why a name cannot be used.

    Names travel in headers, and in metric labels that routers split on commas.
    """
    if not name or len(name) > _MAX_LENGTH:
        return f"An adapter's name must have 1 to {_MAX_LENGTH} characters, not {len(name)}."
    if name in base_names:
        return f"{name!r} is the base model's name. Give the adapter another."
    if "," in name or name != name.strip() or not name.isprintable():
        return (
            f"{name!r} cannot name an adapter. Leave out commas, control characters and spaces at "
            "either end."
        )
    return None


def unknown_name(name: str, adapters: Sequence[str], base_names: Sequence[str]) -> str:
    name = name[:_MAX_LENGTH]
    names = [other for other in dict.fromkeys([*base_names, *adapters]) if other != name]
    message = f"The model {name!r} does not exist."
    if near := _near(name.lower(), names):
        return f"{message} Did you mean {' or '.join(map(repr, near))}?"
    rest = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return (
        f"{message} Use one of {', '.join(map(repr, names[:_SHOWN]))}{rest}." if names else message
    )


def _near(name: str, names: Sequence[str]) -> list[str]:
    # difflib is too slow for thousands of names, so shared pairs of letters choose the few that it
    # compares.
    lowered = {other.lower(): other for other in names}
    shared: Counter[str] = Counter()
    for pair in list(dict.fromkeys(name[index : index + 2] for index in range(len(name))))[
        -_PAIRS:
    ]:
        shared.update([other for other in lowered if pair in other])
    ratios = {
        lowered[other]: difflib.SequenceMatcher(None, name, other).ratio()
        for other, _ in shared.most_common(_COMPARED)
    }
    return [
        other for other in heapq.nlargest(3, ratios, key=ratios.__getitem__) if ratios[other] >= 0.6
    ]
