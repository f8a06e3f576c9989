"""Each expert's matrices, from any of the ways that a checkpoint stores a layer of them.

Single: `experts.N.gate_proj` and so on, or Mixtral's `w1` to `w3`, each a linear module in any
format. Fused: gate and up are one matrix, `gate_up_proj`, or `up_proj` if there is no gate. All the
experts' are one tensor, which may be in FP8 or MXFP4. Unsloth's 4-bit gpt-oss has fused matrices
too, but as linear modules: `gate_up_projs.N` and `down_projs.N`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from manylora.errors import ConfigError
from manylora.kernels.formats import Matrix, QuantizedMatrix, e2m1_blocks
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
from manylora.weights.matrices import read_matrix, share
from manylora.weights.quantization import Module
from manylora.weights.sharding import Width
from manylora.weights.sites import Site

MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def read_stack(
    checkpoint: Checkpoint,
    sites: Sequence[Site],
    outputs: Width,
    inputs: Width,
    context: LoadContext,
) -> list[list[Matrix]]:
    """This rank's share of each expert's matrices, at the gate's and up's sites, or at one
    site alone.
    """
    name = fused_name(sites)
    with checkpoint.many_reads():
        if is_fused(checkpoint, name):
            return [
                [share(matrix, outputs, inputs, context) for matrix in expert]
                for expert in read_fused(checkpoint, name, sites, context.device)
            ]
        return [
            [
                read_matrix(checkpoint, single(checkpoint, site, expert), outputs, inputs, context)
                for site in sites
            ]
            for expert in range(sites[0].experts)
        ]


def read_biases(checkpoint: Checkpoint, sites: Sequence[Site]) -> Tensor:
    """[experts, outputs]: the biases of the fused matrices at those sites."""
    name = fused_name(sites)
    count = sites[0].experts
    outputs = len(sites) * sites[0].outputs
    if checkpoint.has(f"{name}_bias") or not _has_modules(checkpoint, name):
        return checkpoint.open(f"{name}_bias", (count, outputs))[:]
    with checkpoint.many_reads():
        return torch.stack(
            [checkpoint.open(f"{name}s.{expert}.bias", (outputs,))[:] for expert in range(count)]
        )


def fused_name(sites: Sequence[Site]) -> str:
    """The name of the one matrix for the gate's and up's sites, or for one site alone."""
    if len(sites) == 1:
        return sites[0].name
    path = sites[0].name.rpartition(".")[0]
    return f"{path}.gate_up_proj"


def is_fused(checkpoint: Checkpoint, name: str) -> bool:
    return (
        checkpoint.has(name) or checkpoint.has(f"{name}_blocks") or _has_modules(checkpoint, name)
    )


def halves(site: Site) -> tuple[slice, slice]:
    """The gate's and up's rows, where they are one matrix."""
    if site.interleaved:
        return slice(0, None, 2), slice(1, None, 2)
    return slice(0, site.outputs), slice(site.outputs, None)


def single(checkpoint: Checkpoint, site: Site, expert: int) -> Site:
    """The site of one expert's matrix, in a checkpoint that stores them one by one."""
    path, _, part = site.name.rpartition(".")
    if checkpoint.has(f"{path}.{expert}.{MIXTRAL_NAMES[part]}.weight"):
        part = MIXTRAL_NAMES[part]
    return replace(site, name=f"{path}.{expert}.{part}", experts=0, transposed=False, bias=False)


def read_fused(
    checkpoint: Checkpoint, name: str, sites: Sequence[Site], device: torch.device
) -> Iterator[list[Matrix]]:
    """Each expert's whole matrices at those sites, quantized as single ones would be."""
    parts = halves(sites[0]) if len(sites) == 2 else [slice(None)]
    quantizers = [checkpoint.quantizer(site) for site in sites]
    fused = replace(sites[0], name=name, outputs=len(sites) * sites[0].outputs)
    for whole in _stored(checkpoint, fused, device):
        matrices: list[Matrix] = []
        for rows, quantize in zip(parts, quantizers, strict=True):
            if isinstance(whole, QuantizedMatrix):
                matrices.append(whole.rows(torch.arange(len(whole))[rows]))
            elif quantize:
                matrices.append(quantize(whole[rows]))
            else:
                matrices.append(whole[rows])
        yield matrices


def _has_modules(checkpoint: Checkpoint, name: str) -> bool:
    return checkpoint.has(f"{name}s.0.weight")


def _stored(checkpoint: Checkpoint, fused: Site, device: torch.device) -> Iterator[Matrix]:
    """Each expert's fused matrix, as [outputs, inputs]."""
    if not checkpoint.has(fused.name):
        read = _from_modules if _has_modules(checkpoint, fused.name) else _from_mxfp4
        return read(checkpoint, fused, device)
    if checkpoint.quant_config.read and checkpoint.has(f"{fused.name}_scale_inv"):
        return _from_fp8(checkpoint, fused, device)
    shape = (fused.experts, fused.outputs, fused.inputs)
    transposed_shape = (fused.experts, fused.inputs, fused.outputs)
    # Qwen3-VL's mixtures were published transposed, and transformers saves them either way.
    fits = checkpoint.is_plain(fused.name, shape)
    if fused.transposed or (not fits and checkpoint.is_plain(fused.name, transposed_shape)):
        return iter(checkpoint.open(fused.name, transposed_shape)[:].to(device).mT)
    return iter(checkpoint.open(fused.name, shape)[:].to(device))


def _from_modules(checkpoint: Checkpoint, fused: Site, device: torch.device) -> Iterator[Matrix]:
    for expert in range(fused.experts):
        site = replace(fused, name=f"{fused.name}s.{expert}", experts=0, transposed=False)
        codes = checkpoint.codes(site, device)
        yield checkpoint.weight(site)[:].to(device) if codes is None else codes


def _from_mxfp4(checkpoint: Checkpoint, fused: Site, device: torch.device) -> Iterator[Matrix]:
    groups = (fused.experts, fused.outputs, fused.inputs // 32)
    blocks = _bytes(checkpoint, f"{fused.name}_blocks", (*groups, 16)).to(device)
    scales = _bytes(checkpoint, f"{fused.name}_scales", groups).to(device)
    return map(e2m1_blocks, blocks.flatten(2), scales)


def _from_fp8(checkpoint: Checkpoint, fused: Site, device: torch.device) -> Iterator[Matrix]:
    weights = checkpoint.stored(fused.name)
    scales = checkpoint.stored(f"{fused.name}_scale_inv")
    # Passed over: each token gets a scale of its own.
    checkpoint.stored(f"{fused.name}_activation_scale")
    assert weights is not None and scales is not None and checkpoint.quant_config.read
    if any(tensor.ndim != 3 or len(tensor) != fused.experts for tensor in (weights, scales)):
        raise ConfigError(
            f"{fused.name} is {list(weights.shape)} with scales {list(scales.shape)}, but "
            f"config.json implies a matrix of each for {fused.experts} experts. Check that "
            "config.json belongs to these weights."
        )
    if fused.transposed or weights.shape[1:] != (fused.outputs, fused.inputs):
        weights = weights.mT
        scales = scales.mT
    for weight, scale in zip(weights.to(device), scales.to(device), strict=True):
        tensors = {"weight": weight.contiguous(), "weight_scale_inv": scale}
        yield checkpoint.quant_config.read(
            Module(fused.name, fused.outputs, fused.inputs, tensors.get)
        )


def _bytes(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> Tensor:
    tensor = checkpoint.stored(name)
    if tensor is None or (tensor.shape, tensor.dtype) != (shape, torch.uint8):
        found = "missing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
        raise ConfigError(
            f"{name} is {found}, but config.json implies MXFP4 bytes {list(shape)}. Download the "
            "model again."
        )
    return tensor
