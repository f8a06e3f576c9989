"""What a model offers to adapters, and what an adapter does to it.

Shapes are whole, whatever the sharding.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from torch import Tensor

from manylora.config.engine import Rescaling
from manylora.kernels.interface import Weight
from manylora.kernels.table import Stage
from manylora.protocol import Task

EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")
"""The sites of a layer of experts, below its path. Ungated experts lack the first."""


@dataclass(frozen=True, kw_only=True)
class Site:
    """One module of the transformers model."""

    name: str
    """Its path in the transformers class for the served task, such as
    model.layers.0.self_attn.q_proj.
    """
    kind: Literal["linear", "embedding", "norm", "head", "experts"]
    """A head is a linear layer after the backbone: lm_head, a pooler's dense layer, a classifier.
    """
    inputs: int
    """For an embedding, its rows. For a norm, its width."""
    outputs: int
    bias: bool = False
    transposed: bool = False
    """The checkpoint stores the weight as [inputs, outputs], like GPT-2's Conv1D."""
    resizes: Literal["vocabulary", "token_table", "labels"] | None = None
    """What an adapter changes by bringing this weight with another number of rows.

    A token table is a further embedding that grows with the vocabulary, such as Gemma 4's per-layer
    one.
    """
    tied_to: str | None = None
    """The embedding whose weight this head shares."""
    untrained: bool = False
    """The base has no weights here, so an adapter must bring them."""
    quantizes: bool = True
    """False for the gates of a mixture, which --quantization fp8 leaves alone."""
    is_linear_module: bool = True
    """transformers has it as an nn.Linear or a Conv1D, which bitsandbytes rounds.

    Most routers are bare parameters.
    """
    offset: float = 0.0
    """A norm multiplies by its weight plus this: 1 for Gemma."""
    experts: int = 0
    """How many the site stands for. `inputs` and `outputs` are each one's."""
    interleaved: bool = False
    """Where the experts' gate and up are one matrix, their rows alternate."""
    stage: Stage = "text"
    stored_shape: tuple[int, ...] | None = None
    """The weight's shape in files, if that has over two dimensions, as a convolution's has."""

    @property
    def has_token_rows(self) -> bool:
        return self.resizes in ("vocabulary", "token_table")


class HeldMatrix(NamedTuple):
    """Where a site's whole matrix is, among the weights that are served."""

    weight: Weight
    rows: range
    order: tuple[int, ...] = ()
    """The site's output in each of those rows, unless they are in order."""


class DoraFactors(NamedTuple):
    """Stands for W * columns + b a. DoRA divides by the norms of its rows."""

    a: Tensor
    b: Tensor
    columns: Tensor


DeviceNorms = Callable[[Mapping[str, DoraFactors]], dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class Base:
    """The served model, as the adapter loader sees it."""

    architecture: str
    task: Task
    sites: Mapping[str, Site]
    backbone: str
    """The prefix of the backbone's sites, such as "model" or "bert": transformers'
    base_model_prefix.
    """
    unused: tuple[str, ...] = ()
    """Modules that the transformers class may have but that do not affect this task, such as an
    embedder's pooler.
    """
    classes: frozenset[str] | None = None
    """Classes outside transformers that compute what this model does.

    None if the operator registered its code.
    """
    quantization: str = ""
    """Such as "bitsandbytes", or empty."""
    rescaling: Rescaling | None = None
    """Set if its layers' inputs are not, or may not be, those of the model that it was quantized
    from.
    """
    has_quantized_tower: bool = False
    """The checkpoint has its vision tower quantized, which may then have been rescaled too."""
    read: Callable[[str], Tensor]
    """A base tensor by "<site>.weight" or "<site>.bias": whole, on the CPU, with the values that
    are served.

    It is laid out as in an unquantized checkpoint.
    """
    stored: Callable[[str], Tensor | None]
    """Any tensor of the checkpoint as it is stored, or None if there is none of that name."""
    device_norms: DeviceNorms | None = None
    """DoRA's norms by site, without reading W. It leaves out sites that no device holds whole."""


class Pieces(NamedTuple):
    """What joins the factors of experts that are stored one by one.

    Joined all at once, they would be another copy.
    """

    a: Callable[[], Tensor]
    """[rows, inputs]"""
    b: Callable[[], Tensor]
    """[rows, outputs], with the LoRA scaling folded in."""
    rows: int


@dataclass(frozen=True, kw_only=True)
class Change:
    """What an adapter does to one site.

    Tensors are on the CPU, in any float dtype; None leaves the base's.
    linear, head:  y = scale * (W x + b a x) + bias
    embedding:     y = scale * (W[token] + b a[:, token]), before the model's own multiplier
    experts:       y = W[expert] x + b a x, with that expert's rows of a and columns of b
    norm:          `weight` and `bias` replace the base's, in the checkpoint's form

    W is `weight` or else the base's, with `rows` written at `row_ids`.
    """

    a: Tensor | None = None
    """[rank, inputs]"""
    b: Tensor | None = None
    """[outputs, rank], with the LoRA scaling folded in."""
    scale: Tensor | None = None
    """[outputs]: DoRA's magnitude over the norm."""
    bias: Tensor | None = None
    """[outputs]: the whole bias, replacing the base's."""
    weight: Tensor | None = None
    """[outputs, inputs], even at a transposed site; [rows, outputs] for an embedding."""
    row_ids: Tensor | None = None
    """Embeddings and heads only. Distinct, and within W."""
    rows: Tensor | None = None
    size: int | None = None
    """Without `weight`: the base's matrix is cut or extended to this many rows.

    `row_ids` covers every new one.
    """
    slices: Tensor | None = None
    """[experts, 3]: each one's rank, its first row of `a` and its first column of `b`.

    Experts may share either.
    """
    pieces: Pieces | None = None
    """Stands for `a` and `b`, if the loader was asked not to join them."""

    def joined(self) -> "Change":
        return (
            replace(self, a=self.pieces.a(), b=self.pieces.b().T, pieces=None)
            if self.pieces
            else self
        )

    @property
    def rank(self) -> int:
        if self.slices is not None:
            return int(self.slices[:, 0].max())
        return 0 if self.a is None else len(self.a)


@dataclass(frozen=True, kw_only=True)
class AdapterWeights:
    """An adapter's files, checked against a base and reduced to changes at its sites."""

    changes: Mapping[str, Change]
    rank: int
    vocab_size: int
    labels: tuple[str, ...] = ()
    """Its classifier's label names, when it has a head or names of its own."""
    invocation: tuple[int, ...] = ()
    """An aLoRA's tokens."""
    is_folded: bool = False
    """The scales of a rescaled base are in its changes."""
    warnings: tuple[str, ...] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The folder's other digested files, such as sentence-transformers modules, by relative path.
    """
