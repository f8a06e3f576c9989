"""What each replica takes of a Ray cluster, and how one is started there."""

import asyncio
import logging
import math
import os
import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from manylora.config.engine import PoolConfig
from manylora.engine.data_parallel.files import architecture_sources
from manylora.engine.data_parallel.member import Member
from manylora.engine.data_parallel.worker import ReplicaActor
from manylora.errors import ConfigError

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 20
_PLACEMENT_SECONDS = 900
"""Long enough for an autoscaler to bring a node."""


class RayCluster:
    """One placement group, spread over the nodes, with a bundle for each replica."""

    def __init__(self, pool: PoolConfig, environment: Mapping[str, str]) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._bundle = choose_bundle(pool, nodes, ray.available_resources().get("CPU", 0))
        self._config = replace(
            pool.for_replica(), device="cuda" if "GPU" in self._bundle else "cpu"
        )
        self._group = placement_group([self._bundle] * pool.size, strategy="SPREAD")
        self._sources = architecture_sources(pool.architectures)
        self._environment = {**environment}
        if "GPU" not in self._bundle:
            self._environment["OMP_NUM_THREADS"] = str(max(1, int(self._bundle["CPU"])))
        self._name = uuid.uuid4().hex

    async def start_replica(self, index: int) -> Member:
        options = {
            "num_cpus": self._bundle["CPU"],
            "num_gpus": self._bundle.get("GPU", 0),
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, index),
        }
        actor = (
            ray.remote(ReplicaActor)
            .options(**options)
            .remote(f"manylora-{self._name}-{index}", self._environment)
        )
        replica = Member(index, actor)
        try:
            await self._wait_placed(replica)
            nodes = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
            neighbours = list(nodes.values()).count(nodes[index])
            await replica.start(self._config, Path(self._config.model), self._sources, neighbours)
        except BaseException:
            await replica.stop()
            raise
        return replica

    async def _wait_placed(self, replica: Member) -> None:
        placed = asyncio.ensure_future(replica.locate())
        try:
            for seconds in _PATIENCE_SECONDS, _PLACEMENT_SECONDS - _PATIENCE_SECONDS:
                if (await asyncio.wait([placed], timeout=seconds))[0]:
                    return placed.result()
                logger.warning(
                    "Replica %d is waiting for a Ray node with %s free.",
                    replica.index,
                    self._bundle,
                )
        finally:
            placed.cancel()
        raise ConfigError(
            f"Ray has found no node with {self._bundle} free for replica {replica.index} in "
            f"{_PLACEMENT_SECONDS} s. See `ray status`; add nodes, or lower --data-parallel-size."
        )


def choose_bundle(
    pool: PoolConfig, nodes: list[dict[str, float]], free_cpus: float
) -> dict[str, float]:
    """Return a GPU for each rank, or else an even share of free CPUs, up to OMP_NUM_THREADS."""
    if pool.device not in ("auto", "cpu", "cuda"):
        raise ConfigError(
            f"device is {pool.device!r}, but Ray chooses the replicas' devices. Use auto, cpu or "
            "cuda."
        )
    gpus = sum(node.get("GPU", 0) for node in nodes)
    ranks = pool.tensor_parallel_size
    if pool.device == "cuda" or (pool.device == "auto" and gpus):
        if not pool.address and gpus < pool.size * ranks:
            raise ConfigError(
                f"{pool.size} replicas need {pool.size * ranks} GPUs, {ranks} each, but this "
                f"machine has {gpus:g}. Lower --data-parallel-size or --tensor-parallel-size, or "
                "name a cluster with --ray-address."
            )
        return {"GPU": ranks, "CPU": 0}
    sizes = [node["CPU"] for node in nodes if node.get("CPU")] or [1]
    share = min(min(sizes) / math.ceil(pool.size / len(sizes)), (free_cpus or math.inf) / pool.size)
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdigit():
        share = min(share, max(1, int(threads)))
    return {"CPU": math.floor(share) or math.floor(share * 1000) / 1000}
