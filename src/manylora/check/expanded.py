"""A quantized base written out with the values that it is served with, so that PEFT needs no format's library."""

import copy
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from manylora.adapters.sites import Site
from manylora.check.case import Case
from manylora.kernels.formats import Codes, Matrix
from manylora.layers.checkpoint import Checkpoint, FileCheckpoint
from manylora.layers.layer import open_tensor
from manylora.layers.stacks import read_fused, single
from manylora.models.loading.configs import read_fields

_SHARD_BYTES = 2**30
_MATRIX = re.compile(r"(.*)\.(weight|qweight|weight_packed)")


def expand_base(case: Case, folder: Path, dtype: torch.dtype) -> Case:
    """The same case on a copy of its base in `folder`, which is not quantized."""
    folder.mkdir()
    index: dict[str, str] = {}
    for number, shard in enumerate(_shards(_tensors(case), dtype)):
        save_file(shard, folder / (name := f"expanded-{number}.safetensors"), {"format": "pt"})
        index |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    fields, overrides = read_fields(case.folder), dict(case.args.hf_overrides or {})
    for each in fields, overrides:
        each.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(fields))
    for entry in case.folder.iterdir():
        if not (folder / entry.name).exists() and entry.suffix != ".safetensors":
            (folder / entry.name).symlink_to(entry.absolute())
    args = copy.copy(case.args)
    args.hf_overrides = overrides
    return replace(case, folder=folder, args=args)


def _shards(tensors: Iterator[tuple[str, Tensor]], dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    shard, nbytes = {}, 0
    for key, tensor in tensors:
        shard[key] = (tensor.to(dtype) if tensor.is_floating_point() else tensor).contiguous()
        if (nbytes := nbytes + shard[key].nbytes) > _SHARD_BYTES:
            yield shard
            shard, nbytes = {}, 0
    yield shard


def _tensors(case: Case) -> Iterator[tuple[str, Tensor]]:
    """Under the keys that an unquantized checkpoint would have."""
    rename, sites = case.blueprint.model.rename, dict(case.base.sites)
    stored = FileCheckpoint(case.folder, lambda key: key)
    checkpoint, keys = Checkpoint(FileCheckpoint(case.folder, rename), case.blueprint.scheme), sorted(stored.unread())
    for site in case.base.sites.values():
        sites |= {own.name: own for own in (single(checkpoint, site, expert) for expert in range(site.experts))}
    for key in keys:
        if found := _MATRIX.fullmatch(key):
            if own := sites.get((rename(f"{found[1]}.weight") or "").removesuffix(".weight")):
                yield f"{found[1]}.weight", open_tensor(checkpoint, own, "weight")[:].clone()
        elif parts := _fused_sites(name := (rename(key) or "").removesuffix("_blocks"), sites):
            experts = read_fused(checkpoint, name, parts, torch.device("cpu"))
            stack = torch.stack([_joined(matrices, parts[0].interleaved) for matrices in experts])
            yield key.removesuffix("_blocks"), stack.mT if parts[0].transposed else stack
    left = checkpoint.unread()
    for key in keys:
        if rename(key) in left and (tensor := stored.stored(key)) is not None:
            yield key, tensor


def _joined(matrices: list[Matrix], interleaved: bool) -> Tensor:
    values = [each.values() if isinstance(each, Codes) else each for each in matrices]
    return torch.stack(values, int(interleaved)).flatten(0, 1)


def _fused_sites(name: str, sites: dict[str, Site]) -> list[Site]:
    path, _, last = name.rpartition(".")
    parts = [sites.get(f"{path}.{part}") for part in (("gate_proj", "up_proj") if last == "gate_up_proj" else (last,))]
    return [site for site in parts if site and site.experts]
