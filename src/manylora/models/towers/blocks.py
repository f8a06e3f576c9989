"""The transformer block that most towers share. They differ in its names and in details."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from manylora.errors import ConfigError
from manylora.layers import Activation, Attention, Batch, Heads, Linear, LinearOutput, split
from manylora.layers.norm import Norm


class BlockNames(NamedTuple):
    """What a checkpoint calls the modules of a block."""

    attention_norm: str
    attention: str
    qkv: tuple[str, ...]
    """One fused module, or three."""
    attention_output: str
    mlp_norm: str
    mlp: str
    up: tuple[str, ...]
    """One module, or a gate and what it multiplies."""
    down: str


@dataclass(frozen=True, kw_only=True)
class BlockTraits:
    names: BlockNames
    width: int
    inner_width: int
    heads: int
    activation: str
    norm: Callable[[int], Norm]
    bias: bool = True


class Named(nn.Module):
    """Only gives its layers their place in a checkpoint's names."""

    def __init__(self, **layers: nn.Module) -> None:
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)


def rotated_head_size(width: int, heads: int) -> int:
    """Return the size of a head whose pairs are turned by two axes of position."""
    if width % (4 * heads):
        raise ConfigError(f"The vision tower's {heads} heads cannot rotate a width of {width}.")
    return width // heads


class VisionBlock(nn.Module):
    def __init__(self, traits: BlockTraits) -> None:
        super().__init__()
        names = traits.names
        width = traits.width
        heads = Heads(traits.heads, traits.heads, width // traits.heads)
        inner = split(traits.inner_width)
        qkv_parts = dict.fromkeys(names.qkv, heads.query)
        if len(names.qkv) == 1:
            qkv_parts = {names.qkv[0]: heads.query + heads.query + heads.query}

        attention_norm = traits.norm(width)
        qkv = Linear(width, qkv_parts, bias=traits.bias)
        self.attend = Attention(heads, causal=False)
        output = Linear(heads.query, width, bias=traits.bias)
        mlp_norm = traits.norm(width)
        up = Linear(width, dict.fromkeys(names.up, inner), bias=traits.bias)
        self.activation = Activation(traits.activation, gated=len(names.up) == 2)
        down = Linear(inner, width, bias=traits.bias)

        self.add_module(names.attention_norm, attention_norm)
        self.add_module(names.attention, Named(fused=qkv, **{names.attention_output: output}))
        self.add_module(names.mlp_norm, mlp_norm)
        self.add_module(names.mlp, Named(fused=up, **{names.down: down}))
        self._layers = (attention_norm, qkv, output, mlp_norm, up, down)

    def forward(
        self, x: Tensor | LinearOutput, residual: Tensor | None, batch: Batch
    ) -> tuple[LinearOutput, Tensor]:
        """The block's input is x plus the residual, and its output the sum of what it returns."""
        attention_norm, qkv, output, mlp_norm, up, down = self._layers
        hidden, residual = attention_norm.add(x, residual, batch)
        attended = self.attend(qkv(hidden, batch), batch)
        hidden, residual = mlp_norm.add(output(attended, batch), residual, batch)
        inner = self.activation(up(hidden, batch), batch)
        # Nothing stays pending, since other work may run before the next block.
        return LinearOutput(down(inner, batch).total()), residual


def vision_blocks(traits: BlockTraits, count: int) -> nn.ModuleList:
    return nn.ModuleList(VisionBlock(traits) for _ in range(count))
