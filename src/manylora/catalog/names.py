"""What an adapter may be called, and what to say when nothing is called that."""

import difflib
import heapq
from collections import Counter
from collections.abc import Collection, Sequence

from manylora.errors import ErrorText, Name
from manylora.registry.records import NameRecord

_MAX_LENGTH = 256
_MAX_BIGRAMS = 40
_MAX_COMPARED = 50
"""difflib is too slow for thousands of names, so shared bigrams choose the few that it compares."""
_MIN_SIMILARITY = 0.6
"""The same as the default of `difflib.get_close_matches`."""
_MAX_SUGGESTED = 3
_MAX_LISTED = 5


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


def unknown_name(asked: Name, adapters: Sequence[str], base_names: Sequence[str]) -> ErrorText:
    """The message for a name that does not exist, with the likeliest ones that do."""
    name = asked.text[:_MAX_LENGTH]
    message = ErrorText("The model ", Name(name, asked.given_by), " does not exist.")
    names = [other for other in dict.fromkeys([*base_names, *adapters]) if other != name]
    if not names:
        return message

    def field(other: str) -> str | Name:
        return repr(other) if other in base_names else Name(other)

    similar = _similar_names(name.lower(), names)
    if similar:
        return ErrorText(
            message, " Did you mean ", ErrorText.joined(" or ", map(field, similar)), "?"
        )
    listed = ErrorText.joined(", ", map(field, names[:_MAX_LISTED]))
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ErrorText(message, " Use one of ", listed, f"{more}.")


def unknown_version(record: NameRecord, digest: str) -> str:
    kept = ", ".join(version.digest[:12] for version in reversed(record.versions))
    return (
        f"The adapter {record.name!r} has no version {digest[:64]!r}, or no longer keeps it. It "
        f"has {kept}; give at least twelve digits."
    )


def _similar_names(name: str, names: Sequence[str]) -> list[str]:
    by_lowered = {other.lower(): other for other in names}
    bigrams = list(dict.fromkeys(name[index : index + 2] for index in range(len(name))))
    num_shared: Counter[str] = Counter()
    for bigram in bigrams[-_MAX_BIGRAMS:]:
        num_shared.update([other for other in by_lowered if bigram in other])
    ratios = {
        by_lowered[other]: difflib.SequenceMatcher(None, name, other).ratio()
        for other, _ in num_shared.most_common(_MAX_COMPARED)
    }
    best = heapq.nlargest(_MAX_SUGGESTED, ratios, key=ratios.__getitem__)
    return [other for other in best if ratios[other] >= _MIN_SIMILARITY]
