"""Our layers, as transformers' code calls its own: without the batch, which they find in their
model's `Binding`.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from manylora.kernels.functional import normalise
from manylora.kernels.interface import LinearOutput, NormWeights
from manylora.layers import Attention, Batch, Embedding, Heads, Linear
from manylora.layers.layer import Layer
from manylora.layers.norm import Norm
from manylora.models.transformers.trace import TOKENS, AttentionCall, Unservable
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
from manylora.weights.sites import Site


@dataclass
class Binding:
    """One model's pass in progress."""

    batch: Any = None
    hidden: Any = None
    """What reached the head."""


class TransformersLinear(Linear):
    binding: Binding

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return (
            super()
            .forward(x.reshape(-1, x.shape[-1]), self.binding.batch)
            .total()
            .unflatten(0, x.shape[:-1])
        )


class TransformersEmbedding(Embedding):
    binding: Binding

    def forward(self, ids: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(ids.flatten(), self.binding.batch).unflatten(0, ids.shape)


class TransformersNorm(Norm):
    binding: Binding
    token_axis: int

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return (
            super()
            .forward(x.movedim(self.token_axis, 0), self.binding.batch)
            .movedim(0, self.token_axis)
        )


class TransformersAttention(Attention):
    binding: Binding
    weight: Tensor

    def __init__(self, call: AttentionCall) -> None:
        heads = Heads(call.heads, call.kv_heads, call.size)
        super().__init__(heads, scale=call.scale, window=call.window, soft_cap=call.soft_cap)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        batch: Batch = self.binding.batch
        qkv = torch.cat(
            [heads[0].transpose(0, 1).to(self.weight.dtype) for heads in (query, key, value)], 1
        )
        return super().forward(LinearOutput(qkv.flatten(1)), batch).view(
            1, len(qkv), query.shape[1], -1
        ), None


class TransformersHead(nn.Module):
    """Keeps the hidden states: the engine applies the real head to the rows that it needs."""

    binding: Binding

    def forward(self, x: Tensor) -> Tensor:
        self.binding.hidden = x
        return x[..., :1].clone()


class OtherTensors(Layer):
    """The parameters and buffers that none of our layers took.

    They become buffers, which no adapter can change.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._places = []
        self._in_float32 = ["freq", *(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
        for path, module in model.named_modules():
            learnt = dict(module.named_parameters(recurse=False))
            for name, tensor in (learnt | dict(module.named_buffers(recurse=False))).items():
                if tensor.ndim > 2 and name in learnt:
                    raise Unservable(f"its kind of experts, or whatever else {path}.{name} is")
                delattr(module, name)
                module.register_buffer(name, tensor.detach())
                self._places.append((module, name, f"{path}.{name}", name in learnt))

    def sites(self, path: str) -> Sequence[Site]:
        return ()

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        for module, name, key, learnt in self._places:
            tensor = getattr(module, name)
            if learnt:
                tensor = checkpoint.open(key, tuple(tensor.shape))[...]
            elif (stored := checkpoint.stored(key)) is not None:
                tensor = stored
            dtype = (
                torch.float32
                if any(re.search(word, key) for word in self._in_float32)
                else context.dtype
            )
            setattr(
                module,
                name,
                context.put(tensor, dtype if tensor.is_floating_point() else tensor.dtype),
            )
        self._places = []  # the process that reads adapters gets a copy of every layer


def replacement_for(module: Any, shapes: set[torch.Size | None], is_vocabulary: bool) -> Any:
    """Our layer for a module that was given inputs of these shapes, or None if it is to stay as it
    is.
    """
    shape = next(iter(shapes)) if len(shapes) == 1 else None
    if type(module) is nn.Linear or type(module).__name__ in ("Conv1D", "FalconLinear"):
        if not all(each and each[:-1].numel() == TOKENS for each in shapes):
            raise Unservable("linear layers that take anything but one row a token")
        transposed = not isinstance(module, nn.Linear)
        outputs, inputs = module.weight.shape[:: -1 if transposed else 1]
        is_linear_module = type(module).__name__ != "FalconLinear"
        bias = module.bias is not None
        return TransformersLinear(
            inputs, outputs, bias=bias, transposed=transposed, is_linear_module=is_linear_module
        )
    if (
        shape
        and shape.numel() == TOKENS
        and (type(module) is nn.Embedding or hasattr(module, "embed_scale"))
    ):
        scale = float(getattr(module, "embed_scale", 1.0))
        return TransformersEmbedding(
            *module.weight.shape, vocabulary=is_vocabulary, multiplier=scale
        )
    if is_vocabulary:
        raise Unservable(f"its own kind of embedding, {type(module).__name__}")
    if shape and TOKENS in shape[:-1] and (norm := _norm(module, shape[-1])):
        norm.token_axis = shape.index(TOKENS)
        return norm
    return None


def _norm(module: nn.Module, width: int) -> TransformersNorm | None:
    """Norms have a class for every model, so they are known by what they compute."""
    shapes = {name: tuple(tensor.shape) for name, tensor in module.named_parameters()}
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or shapes | {"bias": (width,)} != {
        "weight": (width,),
        "bias": (width,),
    }:
        return None
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(width, generator=generator) for name in shapes}
    x = (torch.randn(1, 2, width, generator=generator) + 1) * torch.tensor([[1.0], [eps**0.5]])
    theirs = torch.func.functional_call(module, tensors, (x,))
    for centered, offset in itertools.product((False, True), (0.0, 1.0)):
        weights = NormWeights(tensors["weight"] + offset, tensors.get("bias"), 0, eps, centered)
        if torch.allclose(normalise(x, weights.weight, weights.bias, weights), theirs, 1e-4, 1e-4):
            return TransformersNorm(width, eps, centered, "bias" in tensors, offset)
    return None
