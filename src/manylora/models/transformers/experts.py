"""Experts behind transformers' experts interface become ours.

Routers stay its code, around a product of ours.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manylora.kernels.cpu import CpuKernels
from manylora.kernels.formats import Dense
from manylora.kernels.functional import ACTIVATIONS
from manylora.kernels.interface import Routing
from manylora.layers import Experts
from manylora.models.transformers.layers import Binding, TransformersLinear
from manylora.models.transformers.trace import TOKENS, Unservable
from manylora.weights.sites import Site

_NAMES = {"gelu_tanh": "gelu_pytorch_tanh"}
"""The activations that transformers calls otherwise."""


class TransformersExperts(Experts):
    binding: Binding

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:  # type: ignore[override]
        kernels = self.binding.batch.kernels
        weights = self.weights
        # The proof at start-up, on a GPU.
        if isinstance(kernels, CpuKernels) and len(weights.down) < self.count:
            gate_up, down = (
                list(map(Dense, stack.dense().chunk(self.count)))
                for [stack] in (weights.gate_up, weights.down)
            )
            weights = replace(weights, gate_up=gate_up, down=down)
        return kernels.experts(
            x, Routing(chosen.int().contiguous(), shares.float().contiguous()), weights, None
        )


class RouterProduct(TransformersLinear):
    """A child of the router, whose `weight` it stands for."""

    def sites(self, path: str) -> Sequence[Site]:
        return super().sites(path.rpartition(".")[0])


class RouterWeight:
    """What a router's code takes for its weight, so that its F.linear gets each token's adapter."""

    def __init__(self, product: RouterProduct) -> None:
        self.product = product

    @property
    def dtype(self) -> torch.dtype:
        return self.product.weight.dtype  # type: ignore[return-value]

    def to(self, *_: Any, **__: Any) -> "RouterWeight":
        return self

    type = float = to

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple = (), options: Any = None
    ) -> Any:
        if function is not F.linear or options:
            return NotImplemented
        x, weight, *bias = args
        logits = weight.product(x.to(weight.dtype)).to(x.dtype)
        return logits + bias[0] if bias and bias[0] is not None else logits


def prepare_experts(model: nn.Module) -> dict[nn.Module, TransformersExperts]:
    """Each layer of experts gets its stand-in when the model is traced, since only a call shows how
    many are taken.
    """
    ours: dict[nn.Module, TransformersExperts] = {}
    for module in model.modules():
        if hasattr(module, "has_gate"):

            def record(*args: Tensor, module: Any = module, **options: Any) -> Tensor:
                if (
                    options
                    or len(args) != 3
                    or module in ours
                    or any(each.shape[:-1] != (TOKENS,) for each in args)
                ):
                    raise Unservable("to call its experts in a way of its own")
                ours[module] = _replacement_for(module, args[1].shape[1])
                return torch.empty_like(args[0])

            module.forward = record
    return ours


def _replacement_for(module: Any, top: int) -> TransformersExperts:
    own = {name for name, _ in module.named_parameters()} - {"gate_up_proj_bias", "down_proj_bias"}
    up = "gate_up_proj" if module.has_gate else "up_proj"
    if own != {up, "down_proj"} or getattr(module, "has_post_expert_norm", False):
        raise Unservable("experts that have more than their matrices")
    count, *sides = module.down_proj.shape
    hidden, width = sides[::-1] if module.is_transposed else sides
    interleaved = not getattr(module, "is_concatenated", True)
    layout = {
        "gated": module.has_gate,
        "bias": module.has_bias,
        "transposed": module.is_transposed,
        "interleaved": interleaved,
    }
    return TransformersExperts(
        count, top, hidden, width, _activation(module, width, interleaved), **layout
    )


def _activation(module: Any, width: int, interleaved: bool) -> str:
    """Known by what it computes, over a range that would show any clamp."""
    gate = (
        torch.randn(64, width, generator=torch.Generator().manual_seed(0))
        * torch.logspace(-1, 3, 64)[:, None]
    )
    up = gate.flip(1)
    if module.has_gate:
        theirs = module._apply_gate(torch.stack([gate, up], 2 if interleaved else 1).flatten(1))
    else:
        theirs = module.act_fn(gate) * up
    for kind, function in ACTIVATIONS.items():
        if torch.allclose(function(gate) * up, theirs, 1e-5, 1e-5):
            return _NAMES.get(kind, kind)
    raise Unservable("its experts' own kind of activation")


def adopt_routers(
    model: nn.Module, experts: dict[nn.Module, TransformersExperts]
) -> dict[nn.Module, RouterProduct]:
    """A router is a module beside a layer of experts with a row of weights for each.

    Call it after the trace.
    """
    products = {}
    for parent in list(model.modules()):
        counts = {experts[child].count for child in parent.children() if child in experts}
        for module in parent.children() if counts else ():
            weight = dict(module.named_parameters(recurse=False)).get("weight")
            if (
                type(module) is not nn.Linear
                and weight is not None
                and weight.ndim == 2
                and len(weight) in counts
            ):
                del module.weight
                product = RouterProduct(
                    weight.shape[1], len(weight), quantize=False, is_linear_module=False
                )
                module.product = product
                module.weight, products[product] = RouterWeight(product), product  # type: ignore[assignment]
    return products  # type: ignore[return-value]


def refuse_other_layouts(conversions: Sequence[Any]) -> None:
    """We join single experts as transformers does, and do nothing else to them."""
    for conversion in conversions:
        operations = {type(each).__name__ for each in getattr(conversion, "operations", ())}
        if "experts" in str(conversion.target_patterns) and operations - {
            "MergeModulelist",
            "Concatenate",
        }:
            raise Unservable("its checkpoint's own layout of experts")
