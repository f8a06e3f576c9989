"""A Llama that misbehaves on one rank, as the environment variable FAULT says: "RANK WHEN HOW"."""

import os
import signal
import time

import torch.distributed as dist

from manylora.layers import Linear
from manylora.models import Llama


def _strike(when):
    rank, moment, how = os.environ["FAULT"].split()
    if moment == when and dist.get_rank() == int(rank):
        if how == "raise":
            raise MemoryError("no room on this rank")
        time.sleep(600) if how == "hang" else os.kill(os.getpid(), getattr(signal, how))


class FaultyLlama(Llama):
    def __init__(self, *arguments, **keywords):
        _strike("start")
        super().__init__(*arguments, **keywords)
        layer = next(layer for layer in self.modules() if isinstance(layer, Linear))
        pack, packed = layer.pack, []

        def faulty_pack(part, change):
            if part == 0 and len(change.a) == 3:
                _strike("reread" if packed else "read")
                packed.append(part)
            return pack(part, change)

        layer.pack = faulty_pack

    def forward(self, batch):
        _strike("step")
        return super().forward(batch)
