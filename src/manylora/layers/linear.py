"""The linear layer and the activation that follows it.

A `Linear` declares its parts and their split among ranks, and thereby its sites for LoRA.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

import torch
from torch import Tensor, nn

from manylora.errors import ConfigError
from manylora.kernels import functional, interface
from manylora.kernels.interface import LinearOutput, LinearWeights
from manylora.kernels.table import Entry, Field
from manylora.layers.batch import Batch
from manylora.layers.layer import Layer, open_tensor, scaled_b
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
from manylora.weights.matrices import make_weight, read_matrix
from manylora.weights.sharding import Width
from manylora.weights.sites import Change, HeldMatrix, Site

_MAX_PARTS = 4
_ACTIVATIONS: Mapping[str, interface.Activation] = MappingProxyType(
    {
        "silu": "silu",
        "swish": "silu",
        "gelu": "gelu",
        "gelu_new": "gelu_tanh",
        "gelu_fast": "gelu_tanh",
        "gelu_pytorch_tanh": "gelu_tanh",
        "quick_gelu": "quick_gelu",
        "relu": "relu",
        "relu2": "relu2",
    }
)


class Linear(Layer):
    """One product for up to four of the checkpoint's linear modules that share an input.

    `outputs` is a width, or the widths of several parts by name, which are siblings of this layer
    in the checkpoint. Split outputs make a column split. Split inputs make a row split, whose
    results are summed. Without `quantize`, as for a router, --quantization fp8 leaves it alone.
    bitsandbytes leaves it alone unless it `is_linear_module`: an nn.Linear or a Conv1D in
    transformers.
    """

    def __init__(
        self,
        inputs: int | Width,
        outputs: int | Width | Mapping[str, int | Width],
        *,
        bias: bool = False,
        transposed: bool = False,
        quantize: bool = True,
        is_linear_module: bool = True,
    ) -> None:
        super().__init__()
        self._inputs = Width.of(inputs)
        self._names: list[str] | None = None
        if isinstance(outputs, Mapping):
            self._names = list(outputs)
            self._outputs = [Width.of(width) for width in outputs.values()]
        else:
            self._outputs = [Width.of(outputs)]
        self._has_bias = bias
        self._transposed = transposed
        self._quantizes = quantize
        self._is_linear_module = is_linear_module
        if len(self._outputs) > _MAX_PARTS:
            raise ConfigError(
                f"A Linear fuses at most {_MAX_PARTS} parts, not {self._names}. Use two layers."
            )

    def sites(self, path: str) -> Sequence[Site]:
        parent = path[: path.rfind(".") + 1]
        names = [parent + name for name in self._names] if self._names else [path]
        return [
            Site(
                name=name,
                kind="linear",
                inputs=self._inputs.whole,
                outputs=width.whole,
                bias=self._has_bias,
                transposed=self._transposed,
                quantizes=self._quantizes,
                is_linear_module=self._is_linear_module,
            )
            for name, width in zip(names, self._outputs, strict=True)
        ]

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        ranks = context.ranks
        self._ranks = ranks
        self._summed = self._inputs.divided and ranks.size > 1
        # The ranks' results of a row split are summed, so only one of them adds the bias.
        self._adds_bias = not self._summed or ranks.rank == 0
        self._biases = []
        matrices = []
        own_biases = []
        for site, outputs in zip(sites, self._outputs, strict=True):
            matrices.append(read_matrix(checkpoint, site, outputs, self._inputs, context))
            whole_bias = torch.zeros(outputs.whole, dtype=torch.float32, device="cpu")
            if self._has_bias:
                whole_bias.copy_(open_tensor(checkpoint, site, "bias")[:])
            self._biases.append(whole_bias)
            own_biases.append(outputs.take(whole_bias, 0, ranks))
        weight = make_weight(matrices, context)
        bias = None
        if self._has_bias and self._adds_bias:
            bias = context.put(torch.cat(own_biases))
        widths = tuple(len(matrix) for matrix in matrices)
        self.weights = LinearWeights(weight, bias, first, widths)

    def pack(self, part: int, change: Change) -> Entry:
        outputs = self._outputs[part]
        a = change.a
        b = None if change.b is None else scaled_b(change)
        scale = change.scale
        if change.weight is not None:
            # The base product times zero, plus the new matrix as a pair of factors.
            a, b = _factor(change, change.weight.float())
            scale = torch.zeros(outputs.whole)

        entry: dict[Field, Tensor | int] = {}
        if a is not None:
            entry[Field.RANK] = len(a)
            entry[Field.A] = self._inputs.take(a, 1, self._ranks)
            entry[Field.B] = outputs.take(b, 1, self._ranks)
        if scale is not None:
            entry[Field.SCALE] = outputs.take(scale, 0, self._ranks)
        if change.bias is not None or (scale is not None and self._has_bias):
            # The base product comes with the base's bias, which the scale then multiplies.
            base_bias = self._biases[part]
            wanted = base_bias if change.bias is None else change.bias.float()
            given = base_bias if scale is None else base_bias * scale.float()
            entry[Field.BIAS] = outputs.take((wanted - given) * self._adds_bias, 0, self._ranks)
        return entry

    def held_matrix(self, part: int) -> HeldMatrix | None:
        outputs = self._outputs[part]
        is_divided = self._ranks.size > 1 and (self._inputs.divided or outputs.divided)
        if is_divided or self._inputs.order:
            return None
        first = sum(self.weights.widths[:part])
        return HeldMatrix(self.weights.weight, range(first, first + outputs.whole), outputs.order)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        out = self.unsummed(x, batch)
        if self._summed:
            return LinearOutput(self._ranks.all_reduce(out.total()))
        return out

    def unsummed(self, x: Tensor, batch: Batch) -> LinearOutput:
        """This rank's partial sum of a row split, for a caller that has an all-reduce to share."""
        return batch.kernels.linear(x, self.weights)


def _factor(change: Change, weight: Tensor) -> tuple[Tensor, Tensor]:
    """A replaced matrix as A and B: itself and an identity, on its narrower side."""
    if change.a is not None and change.b is not None:
        weight = weight + change.b.float() @ change.a.float()
    if change.scale is not None:
        weight = weight * change.scale.float()[:, None]
    outputs, inputs = weight.shape
    if outputs <= inputs:
        return weight, torch.eye(outputs)
    return torch.eye(inputs), weight.T


def find_activation(name: str) -> interface.Activation:
    if name not in _ACTIVATIONS:
        raise ConfigError(
            f"The activation {name!r} is not implemented. Known: {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


class Activation(nn.Module):
    """An activation by its name in transformers.

    If gated, the first half of its input gates the second.
    """

    def __init__(self, name: str, *, gated: bool = False) -> None:
        super().__init__()
        self._activation = find_activation(name)
        self._gated = gated

    def forward(self, x: LinearOutput, batch: Batch, times: Tensor | None = None) -> Tensor:
        """`times` multiplies the result, element by element."""
        return batch.kernels.activate(x, self._activation, self._gated, times)

    def outside(self, x: Tensor) -> Tensor:
        """The activation of pooled rows, for use between heads."""
        return functional.ACTIVATIONS[self._activation](x)
