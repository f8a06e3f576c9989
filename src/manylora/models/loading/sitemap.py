"""A model's layers and their sites, in table order.

Base loading and adapter packing both go through it.
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from manylora.adapters.towers import vision_digest
from manylora.errors import ConfigError, DraftHeadError
from manylora.kernels.table import Field, Layout, Packing, Stage, StageChanges
from manylora.layers.layer import Layer, open_tensor
from manylora.models.towers.tower import Tower
from manylora.signals.progress import ProgressLog
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
from manylora.weights.sites import Change, HeldMatrix, Site

logger = logging.getLogger(__name__)

_PLAIN_LORA = {Field.RANK, Field.A, Field.B}
_NOT_BY_TOKEN = re.compile(r"pos|wpe|token_type")
_TEXT_CURE = " To serve only text, pass --language-model-only."


def _with_token_tables(sites: dict[str, Site]) -> dict[str, Site]:
    """Marks the further embeddings that have a row for each token."""
    embeddings = [site for site in sites.values() if site.kind == "embedding"]
    vocab_sizes = {site.inputs for site in embeddings if site.resizes}
    for site in embeddings:
        if not site.resizes and site.inputs in vocab_sizes and not _NOT_BY_TOKEN.search(site.name):
            sites[site.name] = replace(site, resizes="token_table")
    return sites


class SiteMap:
    def __init__(
        self,
        model: nn.Module,
        checkpoint: Checkpoint,
        tower: Tower | None = None,
        mtp: nn.Module | None = None,
    ) -> None:
        foreign = [name for name, _ in model.named_parameters()]
        if foreign:
            raise ConfigError(
                f"{type(model).__name__} has parameters outside manylora's layers "
                f"({', '.join(foreign[:3])}), which neither the checkpoint nor adapters would "
                "reach. Build it from manylora.layers."
            )
        self._checkpoint = checkpoint
        self._layers: list[tuple[Layer, list[Site]]] = []
        in_mtp = mtp.named_modules(prefix="mtp") if mtp else ()
        for path, layer in (*model.named_modules(), *in_mtp):
            if isinstance(layer, Layer):
                missing = layer.optional and not checkpoint.has(f"{path}.weight")
                self._layers.append(
                    (layer, [replace(site, untrained=missing) for site in layer.sites(path)])
                )
        self._in_mtp = set(mtp.modules() if mtp else ())
        self._in_tower: set[Layer] = set()
        self._tower_roots: tuple[str, ...] = ()
        if tower:
            tower_layers = tower.layers_and_sites()
            self._layers += tower_layers
            self._in_tower = {layer for layer, _ in tower_layers}
            self._tower_roots = tuple(f"model.{name}." for name, _ in tower.named_children())
        self.sites = _with_token_tables(
            {site.name: site for _, sites in self._layers for site in sites}
        )
        owners = [(layer, part) for layer, sites in self._layers for part in range(len(sites))]
        self._places = {name: (index, *owners[index]) for index, name in enumerate(self.sites)}

    def load(self, context: LoadContext) -> None:
        """Give every layer its weights, and account for every tensor of the checkpoint."""
        first = 0
        with ProgressLog("Loading weights", len(self._layers)) as progress:
            for layer, sites in self._layers:
                try:
                    layer.load(sites, first, self._checkpoint, context)
                except ConfigError as error:
                    if layer in self._in_mtp:
                        raise DraftHeadError(str(error)) from None
                    if layer not in self._in_tower:
                        raise
                    raise ConfigError(f"{error}{_TEXT_CURE}") from None
                first += len(sites)
                progress.advance()
        tied = {f"{site.name}.weight" for site in self.sites.values() if site.tied_to}
        left = sorted(set(self._checkpoint.unread()) - tied)
        if left and self._in_mtp and all(name.startswith("mtp.") for name in left):
            raise DraftHeadError(f"The config does not explain the tensor {left[0]}.")
        if left:
            cure = _TEXT_CURE if all(name.startswith(self._tower_roots) for name in left) else ""
            raise ConfigError(
                f"The checkpoint has {len(left)} tensors that its config does not explain, such as "
                f"{', '.join(left[:3])}. Check that config.json belongs to these weights.{cure}"
            )
        for kind, nbytes in context.expanded.items():
            logger.info(
                "Weights in %s are expanded to %s, and take %.2f GiB: no kernel here reads them "
                "packed.",
                *(kind, str(context.dtype).removeprefix("torch."), nbytes / 2**30),
            )

    def read(self, name: str) -> Tensor:
        site, _, tensor = name.rpartition(".")
        return open_tensor(self._checkpoint, self.sites[site], tensor)[:].to("cpu", copy=True)

    def held_matrices(self) -> dict[str, HeldMatrix]:
        """The language model's matrices that this rank has whole, by site.

        A tower's are left out: `vision_digest` covers every bit that is computed from them.
        """
        matrices = {}
        for name, (_, layer, part) in self._places.items():
            held = layer.held_matrix(part)
            if held and self.sites[name].stage == "text":
                matrices[name] = held
        return matrices

    def pack(
        self,
        changes: Mapping[str, Change],
        attachments: Mapping[str, Tensor],
        settings: Any,
        dtype: torch.dtype,
    ) -> tuple[Packing, Layout]:
        entries = {}
        stages: dict[Stage, StageChanges] = {}
        for name, change in changes.items():
            index, layer, part = self._places[name]
            entries[index] = entry = layer.pack(part, change)
            kind = self.sites[name].kind
            stage = self.sites[name].stage
            rank, extras = stages.get(stage, StageChanges())
            if kind == "linear":
                rank = max(rank, cast(int, entry.get(Field.RANK, 0)))
            extras |= kind not in ("head", "experts") and (
                kind != "linear" or not entry.keys() <= _PLAIN_LORA
            )
            stages[stage] = StageChanges(rank, extras)
        text = stages.pop("text", StageChanges())
        packing = Packing(entries, attachments, len(self.sites), dtype)
        return packing, Layout(
            table=packing.table,
            rank=text.rank,
            extras=text.extras,
            vision=stages,
            vision_digest=vision_digest(changes, self.sites),
            attachments=packing.attachments,
            settings=settings,
            expert_rank=max(
                (change.rank for change in changes.values() if change.slices is not None), default=0
            ),
        )
