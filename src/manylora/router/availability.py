"""Which replicas can answer a request for a model with the weights that it stands for."""

from collections.abc import Callable, Mapping

from manylora.registry.mirror import changed_at
from manylora.registry.records import split_digest
from manylora.registry.registry import Registry
from manylora.router import plain
from manylora.router.directory import Directory
from manylora.router.replica import Replica

Allowed = Callable[[Replica], bool]


class Availability:
    """The registry decides for the names that it has, and the replicas' listings for the rest."""

    def __init__(
        self,
        registry: Registry,
        directory: Directory,
        replicas: Mapping[str, Replica],
        assume_on_demand: bool,
    ) -> None:
        self._registry = registry
        self._directory = directory
        self._replicas = replicas
        self._assume_on_demand = assume_on_demand

    def name_in(self, model: str) -> str:
        """Return the name in NAME@DIGEST. A name may itself look like that."""
        name, digest = split_digest(model)
        if digest is None or self._registry.get(model):
            return model
        if model in self._directory.adapters and self._registry.index.record(name).is_empty:
            return model
        return name

    def is_registered(self, name: str) -> bool:
        record = self._registry.get(name)
        return record is not None and changed_at(record) > 0

    def names_behind(self, model: str) -> set[str]:
        """Return the names whose last change decides what a request for this model gets."""
        return self._registry.index.followed(self.name_in(model))

    def serves(self, model: str | None) -> Allowed:
        if not model:
            return lambda replica: True
        if model in self._directory.bases:
            return lambda replica: model in replica.listing.bases
        name = self.name_in(model)
        if self.is_registered(name) or (name != model and self._registry.resolve(model)):
            return self._is_in_line(model)
        finds = self._finds(name)
        if name != model:
            return lambda replica: not replica.is_plain and finds(replica)
        return finds

    def _is_in_line(self, model: str) -> Allowed:
        names = self.names_behind(model)
        # An alias may follow a name that replicas have from their own flags or sources. If none
        # has it any more, any replica can say so, and can answer for the other targets.
        unregistered = {
            name for name in names - {self.name_in(model)} if not self.is_registered(name)
        }
        up = [replica for replica in self._replicas.values() if replica.up] if unregistered else []
        finders = [finds for finds in map(self._finds, unregistered) if any(map(finds, up))]

        def serves(replica: Replica) -> bool:
            if not replica.owed.keys().isdisjoint(names):
                return False
            if replica.is_plain:
                needed = plain.names_for(self._registry, model) - unregistered
                if not needed <= replica.loaded.keys():
                    return False
            return all(finds(replica) for finds in finders)

        return serves

    def _finds(self, name: str) -> Allowed:
        findable = name not in self._directory.explicit
        replicas = self._replicas.values() if name in self._directory.working else ()

        def serves(replica: Replica) -> bool:
            if name in replica.owed or name in replica.lacks:
                return False
            entry = replica.listing.adapters.get(name)
            if entry is not None and entry.usable:
                return findable or entry.explicit
            if not replica.listing.native:
                return self._assume_on_demand
            if entry is None or (entry.retryable and replica.listing.on_demand):
                return findable and replica.listing.on_demand
            # With no working copy that is up, the replica that refused it is the one that can say
            # why.
            return findable and not any(
                other.up and other.listing.has_working(name) for other in replicas
            )

        return serves
