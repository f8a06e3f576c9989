"""The names that the fleet knows, indexed so that no request has to scan the replicas' listings."""

from collections import Counter

from manylora.router.reports import ListedAdapter, ReplicaListing


class Directory:
    def __init__(self) -> None:
        self.bases: Counter[str] = Counter()
        self.adapters: Counter[str] = Counter()
        self.working: Counter[str] = Counter()
        """Names that some replica has not refused."""
        self.explicit: Counter[str] = Counter()
        """Names that were given to a replica, and that another therefore cannot find on demand."""
        self.disputed: set[str] = set()
        """Names with more than one digest."""
        self._digests: dict[str, Counter[str]] = {}

    def replace(self, old: ReplicaListing, new: ReplicaListing) -> list[str]:
        """Swap one replica's listing for its next. Returns the adapter names that changed."""
        self.bases.update(new.bases)
        self.bases -= Counter(old.bases)
        changed = [name for name, entry in new.adapters.items() if old.adapters.get(name) != entry]
        changed += old.adapters.keys() - new.adapters.keys()
        for name in changed:
            self._count(new.adapters.get(name), 1)
            self._count(old.adapters.get(name), -1)
        return changed

    def _count(self, entry: ListedAdapter | None, step: int) -> None:
        if entry is None:
            return
        name = entry.id
        _add(self.adapters, name, step)
        if entry.usable:
            _add(self.working, name, step)
        if entry.explicit:
            _add(self.explicit, name, step)
        if entry.digest is not None:
            digests = self._digests.setdefault(name, Counter())
            _add(digests, entry.digest, step)
            (self.disputed.add if len(digests) > 1 else self.disputed.discard)(name)
            if not digests:
                del self._digests[name]


def _add(counts: Counter[str], key: str, step: int) -> None:
    counts[key] += step
    if not counts[key]:
        del counts[key]
