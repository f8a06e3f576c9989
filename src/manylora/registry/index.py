"""The registry's names in memory, so that no request waits for the database."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from manylora.registry.aliases import choose_target
from manylora.registry.records import AliasTarget, NameRecord, VersionRecord, split_digest

KEPT_VERSIONS = 5

Hops = tuple[tuple[str, str], ...]
"""For each alias on the way to a version, its author and the name that it led to."""


class Resolved(NamedTuple):
    """What a request's `model` stands for, with any alias followed."""

    name: str
    version: VersionRecord | None
    """None if an alias leads to a name that the registry lacks, but a source may have."""
    hops: Hops = ()


class NameIndex:
    def __init__(self, records: Iterable[NameRecord] = ()) -> None:
        self.num_served = 0
        self.adapters: Counter[str] = Counter()
        """By author, how many names it has."""
        self.stored_bytes: Counter[str] = Counter()
        """By author, the size of its versions of which the registry has a copy."""
        self._records: dict[str, NameRecord] = {}
        self._references: Counter[tuple[str, str]] = Counter()
        self._digests: Counter[str] = Counter()
        for record in records:
            self.apply(record)

    def __iter__(self) -> Iterator[NameRecord]:
        return iter(self._records.values())

    def record(self, name: str) -> NameRecord:
        """Return a name's record, which is empty if the name is unknown."""
        return self._records.get(name) or NameRecord(name)

    def has_digest(self, digest: str) -> bool:
        return digest in self._digests

    def is_referenced(self, name: str, digest: str) -> bool:
        """Whether an alias or a mix needs this version."""
        return (name, digest) in self._references

    def apply(self, record: NameRecord) -> None:
        old = self._records.get(record.name)
        if old:
            self._count(old, -1)
        if record.is_empty:
            self._records.pop(record.name, None)
        else:
            self._records[record.name] = record
            self._count(record, 1)

    def resolve(self, model: str, session: str = "") -> Resolved | None:
        """Look up NAME or NAME@DIGEST. A session keeps to one of an alias's targets."""
        record = self._records.get(model)
        if record is None or not record.is_served:
            name, prefix = split_digest(model)
            return self._resolve_digest(name, prefix) if prefix else None
        hops: Hops = ()
        while record.targets:
            target = choose_target(record.name, record.targets, session)
            hops += ((record.author, target.name),)
            record = self.record(target.name)
            if target.digest:
                return Resolved(target.name, record.version(target.digest), hops)
        return Resolved(record.name, record.current, hops)

    def leaves(self, name: str) -> list[Resolved]:
        """List everything that a request for this name may get."""
        record = self.record(name)
        if not record.targets:
            return [Resolved(name, record.current)]
        found = []
        for hops, target in self._reachable(record):
            record = self.record(target.name)
            if target.digest:
                found.append(Resolved(target.name, record.version(target.digest), hops))
            elif not record.targets:
                found.append(Resolved(target.name, record.current, hops))
        return found

    def followed(self, name: str) -> set[str]:
        """Return a name, and those that it follows if it is an alias."""
        reachable = self._reachable(self.record(name))
        return {name, *(target.name for _, target in reachable if not target.digest)}

    def leads_to(self, targets: Iterable[AliasTarget], name: str) -> bool:
        """Whether these targets follow this name, at once or through other aliases."""
        reachable = self._reachable(NameRecord(name, targets=tuple(targets)))
        return any(target.name == name and not target.digest for _, target in reachable)

    def trimmed(self, records: Iterable[NameRecord]) -> dict[str, NameRecord]:
        """Return the changed records without the versions that are no longer kept.

        Other names come with them, if the change ends the last need for one of their versions.
        """
        changed = {record.name: record for record in records}
        gained: Counter[tuple[str, str]] = Counter()
        for name, record in changed.items():
            gained.update(record.references())
            gained.subtract(self.record(name).references())

        pending = {*changed, *(name for name, _ in gained)}
        while pending:
            name = pending.pop()
            record = changed.get(name) or self.record(name)
            latest = record.versions[-KEPT_VERSIONS:] if record.is_served else ()
            kept = []
            for version in record.versions:
                key = (name, version.digest)
                if version in latest or self._references[key] + gained[key] > 0:
                    kept.append(version)
                    continue
                for part in version.parts:
                    gained[part.name, part.digest] -= 1
                    pending.add(part.name)
            if len(kept) < len(record.versions):
                changed[name] = replace(record, versions=tuple(kept))
        return changed

    def _resolve_digest(self, name: str, prefix: str) -> Resolved | None:
        version = self.record(name).version(prefix)
        if version:
            return Resolved(name, version)
        for leaf in self.leaves(name):
            if leaf.version and leaf.version.digest.startswith(prefix):
                return leaf
        return None

    def _reachable(self, alias: NameRecord) -> Iterator[tuple[Hops, AliasTarget]]:
        """Yield the targets of an alias and of those that it follows, with the way to each."""
        pending: list[tuple[Hops, NameRecord]] = [((), alias)]
        followed = set()
        while pending:
            earlier, record = pending.pop()
            for target in record.targets:
                hops = (*earlier, (record.author, target.name))
                yield hops, target
                if not target.digest and target.name not in followed:
                    followed.add(target.name)
                    pending.append((hops, self.record(target.name)))

    def _count(self, record: NameRecord, step: int) -> None:
        if record.is_served:
            self.num_served += step
            self.adapters[record.author] += step
        for reference in record.references():
            _add(self._references, reference, step)
        for version in record.versions:
            _add(self._digests, version.digest, step)
            if version.stored:
                self.stored_bytes[version.author] += step * version.size


def _add(counts: Counter, key: object, step: int) -> None:
    """Change a count, and keep none that is zero."""
    count = counts.get(key, 0) + step
    if count:
        counts[key] = count
    else:
        del counts[key]
