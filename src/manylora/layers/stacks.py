"""Each expert's matrices, from any of the ways that a checkpoint stores a layer of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from manylora.adapters.sites import Site
from manylora.errors import ConfigError
from manylora.kernels.formats import Codes, Matrix, e2m1_blocks
from manylora.layers.checkpoint import Checkpoint
from manylora.layers.layer import LoadContext
from manylora.layers.parallel import Width
from manylora.layers.weights import read_matrix, share

_MIXTRALS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def read_stack(
    checkpoint: Checkpoint, sites: Sequence[Site], outputs: Width, inputs: Width, context: LoadContext
) -> list[list[Matrix]]:
    """This rank's share of each expert's matrices, at the gate's and up's sites, or at down's alone."""
    path = sites[0].name.rpartition(".")[0]
    name = f"{path}.gate_up_proj" if len(sites) == 2 else sites[0].name
    if checkpoint.has(name) or checkpoint.has(f"{name}_blocks"):
        return [
            [share(matrix, outputs, inputs, context) for matrix in expert]
            for expert in read_fused(checkpoint, name, sites, context.device)
        ]
    with checkpoint.many_reads():
        return [
            [read_matrix(checkpoint, single(checkpoint, site, expert), outputs, inputs, context) for site in sites]
            for expert in range(sites[0].experts)
        ]


def halves(site: Site) -> tuple[slice, slice]:
    """The gate's and up's rows, where they are one matrix."""
    if site.interleaved:
        return slice(0, None, 2), slice(1, None, 2)
    return slice(0, site.outputs), slice(site.outputs, None)


def single(checkpoint: Checkpoint, site: Site, expert: int) -> Site:
    path, _, part = site.name.rpartition(".")
    if checkpoint.has(f"{path}.{expert}.{_MIXTRALS[part]}.weight"):
        part = _MIXTRALS[part]
    return replace(site, name=f"{path}.{expert}.{part}", kind="linear", experts=0, transposed=False, bias=False)


def _divide(checkpoint: Checkpoint, whole: Matrix, sites: Sequence[Site]) -> list[Matrix]:
    parts = halves(sites[0]) if len(sites) == 2 else [slice(None)]
    if isinstance(whole, Codes):
        return [whole.rows(torch.arange(len(whole))[rows]) for rows in parts]
    return [checkpoint.quantize(site.name, whole[rows]) for site, rows in zip(sites, parts, strict=True)]


def read_fused(
    checkpoint: Checkpoint, name: str, sites: Sequence[Site], device: torch.device
) -> Iterator[list[Matrix]]:
    """Each expert's whole matrices at those sites, quantized as single ones would be."""
    return (_divide(checkpoint, whole, sites) for whole in _stored(checkpoint, name, sites, device))


def _stored(checkpoint: Checkpoint, name: str, sites: Sequence[Site], device: torch.device) -> Iterator[Matrix]:
    count, outputs, inputs = sites[0].experts, len(sites) * sites[0].outputs, sites[0].inputs
    if not checkpoint.has(name):  # gpt-oss's MXFP4
        blocks = _bytes(checkpoint, f"{name}_blocks", (count, outputs, inputs // 32, 16)).to(device)
        scales = _bytes(checkpoint, f"{name}_scales", (count, outputs, inputs // 32)).to(device)
        return map(e2m1_blocks, blocks.flatten(2), scales)
    if sites[0].transposed:
        stack = checkpoint.open(name, (count, inputs, outputs))[:].to(device).mT
    else:
        stack = checkpoint.open(name, (count, outputs, inputs))[:].to(device)
    return iter(stack)


def _bytes(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> Tensor:
    tensor = checkpoint.stored(name)
    if tensor is None or (tensor.shape, tensor.dtype) != (shape, torch.uint8):
        found = "missing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
        raise ConfigError(
            f"{name} is {found}, but config.json implies MXFP4 bytes {list(shape)}. Download the model again."
        )
    return tensor
