"""A quantized base written out with the values that it is served with, so that PEFT needs no
format's library.
"""

import copy
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from manylora.check.case import Case
from manylora.kernels.formats import Matrix, QuantizedMatrix
from manylora.layers.layer import open_tensor
from manylora.models.loading.configs import read_fields
from manylora.weights.checkpoint import Checkpoint, FileCheckpoint
from manylora.weights.sites import Site
from manylora.weights.stacks import fused_name, read_biases, read_fused, single

_SHARD_BYTES = 2**30
_MATRIX = re.compile(r"(.*)\.(weight|qweight|weight_packed)")
_FUSED_SUFFIX = re.compile(r"(_blocks|s\.0\.weight)$")
"""What follows the name of a stack of experts in MXFP4, or in the first of Unsloth's modules."""


def expand_base(case: Case, folder: Path, dtype: torch.dtype) -> Case:
    """The same case on a copy of its base in `folder`, which is not quantized."""
    folder.mkdir()
    index: dict[str, str] = {}
    for number, shard in enumerate(_shards(_tensors(case), dtype)):
        name = f"expanded-{number}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        index |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
    fields = read_fields(case.folder)
    overrides = dict(case.args.hf_overrides or {})
    for each in fields, fields.get("text_config") or {}, overrides:
        each.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(fields))
    for entry in case.folder.iterdir():
        if not (folder / entry.name).exists() and entry.suffix != ".safetensors":
            (folder / entry.name).symlink_to(entry.absolute())
    args = copy.copy(case.args)
    args.hf_overrides = overrides
    return replace(case, folder=folder, args=args)


def _shards(
    tensors: Iterator[tuple[str, Tensor]], dtype: torch.dtype
) -> Iterator[dict[str, Tensor]]:
    shard = {}
    nbytes = 0
    for key, tensor in tensors:
        shard[key] = (tensor.to(dtype) if tensor.is_floating_point() else tensor).contiguous()
        nbytes = nbytes + shard[key].nbytes
        if nbytes > _SHARD_BYTES:
            yield shard
            shard = {}
            nbytes = 0
    yield shard


def _tensors(case: Case) -> Iterator[tuple[str, Tensor]]:
    """Under the keys that an unquantized checkpoint would have."""
    rename = case.model_spec.rename
    sites = dict(case.base.sites)
    stored = FileCheckpoint(case.folder, lambda key: key)
    checkpoint = Checkpoint(FileCheckpoint(case.folder, rename), case.model_spec.quant_config)
    keys = sorted(stored.unread())
    for site in case.base.sites.values():
        sites |= {
            own.name: own
            for own in (single(checkpoint, site, expert) for expert in range(site.experts))
        }
    for key in keys:
        matrix = _MATRIX.fullmatch(key)
        site_name = (rename(f"{matrix[1]}.weight") or "").removesuffix(".weight") if matrix else ""
        if matrix and site_name in sites:
            site = sites[site_name]
            weight = open_tensor(checkpoint, site, "weight")[:].clone()
            yield _usual_key(f"{matrix[1]}.weight"), weight.view(site.stored_shape or weight.shape)
            continue
        fused_key = _FUSED_SUFFIX.sub("", key)
        parts = _fused_sites(rename(fused_key) or "", sites)
        if parts:
            yield fused_key, _expanded_stack(checkpoint, parts)
            if parts[0].bias:
                yield f"{fused_key}_bias", read_biases(checkpoint, parts)
    left = checkpoint.unread()
    for key in keys:
        if rename(key) in left and (tensor := stored.stored(key)) is not None:
            yield _usual_key(key), tensor


def _usual_key(key: str) -> str:
    """transformers does not know the name that Unsloth's 4-bit gpt-oss has for its routers."""
    return key.replace(".router.linear.", ".router.")


def _expanded_stack(checkpoint: Checkpoint, parts: list[Site]) -> Tensor:
    experts = read_fused(checkpoint, fused_name(parts), parts, torch.device("cpu"))
    stack = torch.stack([_joined(matrices, parts[0].interleaved) for matrices in experts])
    return stack.mT if parts[0].transposed else stack


def _joined(matrices: list[Matrix], interleaved: bool) -> Tensor:
    values = [each.values() if isinstance(each, QuantizedMatrix) else each for each in matrices]
    return torch.stack(values, int(interleaved)).flatten(0, 1)


def _fused_sites(name: str, sites: dict[str, Site]) -> list[Site]:
    path, _, last = name.rpartition(".")
    parts = [
        sites.get(f"{path}.{part}")
        for part in (("gate_proj", "up_proj") if last == "gate_up_proj" else (last,))
    ]
    return [site for site in parts if site and site.experts]
