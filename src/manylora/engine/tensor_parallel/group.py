"""Joining the ranks of one machine in torch.distributed, with nothing listening beyond loopback."""

import logging
import math
import os
import sys
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError
from manylora.runner.device import choose_device
from manylora.weights.sharding import Ranks

logger = logging.getLogger(__name__)

_NEVER = timedelta(days=7)
"""The first rank keeps its own watch, which can say who is stuck and where."""


class ProcessGroup:
    """Making one blocks until every rank has joined. Its `config` is this rank's own."""

    def __init__(self, config: EngineConfig, rank: int, meeting_place: str) -> None:
        if dist.is_initialized():
            raise ConfigError(
                "This process already uses torch.distributed. Give the engine a process of its own."
            )
        size = config.tensor_parallel_size
        self.ranks = Ranks(rank, size)
        device = choose_device(config, self.ranks)
        self._device = device
        ranks_per_gpu = math.ceil(size / torch.cuda.device_count()) if device.type == "cuda" else 1
        self.uses_nccl = device.type == "cuda" and ranks_per_gpu == 1
        self.config = config
        # NCCL refuses two ranks on one GPU, and gloo's collectives cannot be captured.
        if ranks_per_gpu > 1:
            logger.warning(
                "%d tensor-parallel ranks share %d GPUs, over gloo and without CUDA graphs. That "
                "is slower than one rank a GPU, and only good for tests.",
                size,
                torch.cuda.device_count(),
            )
            share = config.gpu_memory_utilization / ranks_per_gpu
            self.config = replace(config, enforce_eager=True, gpu_memory_utilization=share)
        self._threads = torch.get_num_threads()
        torch.set_num_threads(max(1, self._threads // size))
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ["GLOO_SOCKET_IFNAME"] = loopback
        os.environ["NCCL_SOCKET_IFNAME"] = loopback
        dist.init_process_group(
            "nccl" if self.uses_nccl else "gloo",
            store=dist.FileStore(os.path.join(meeting_place, "store"), size),
            rank=rank,
            world_size=size,
            timeout=_NEVER,
            device_id=device if self.uses_nccl else None,
        )

    def wait_for_all(self) -> None:
        self.ranks.least(0, self._device)

    def interrupt(self) -> None:
        """End the collectives in flight. gloo needs no help: it notices when a peer has gone."""
        world = dist.group.WORLD
        if self.uses_nccl and world:
            world.abort()

    def leave(self) -> None:
        """Leave the group. The other ranks may be gone already.

        Free any CUDA graphs first, since NCCL waits for that.
        """
        torch.set_num_threads(self._threads)
        self.interrupt()
        dist.destroy_process_group()
