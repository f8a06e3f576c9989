"""What the engine needs from a family of models."""

import enum
import re
from typing import Any, ClassVar

from torch import Tensor, nn

from manylora.errors import ConfigError
from manylora.kernels.interface import HeadAdapter
from manylora.layers import Batch, Head
from manylora.models.pooling.recipe import LabelTokens
from manylora.protocol import Task
from manylora.weights.context import LoadContext

_BUFFER = re.compile(
    r"(rotary_emb\.\w*inv_freq|embeddings\.(position|token_type)_ids|\.attn\.(masked_)?bias)$"
)


class FastPath(enum.Flag):
    """What a family promises about its own code, so that the engine may take a shortcut."""

    FUSED_PRODUCT = enum.auto()
    """It never changes a `Linear`'s input in place."""
    MIXED_HEADS = enum.auto()
    """`classify` only passes its adapter on to layers, so the rows may have different ones."""
    FIRST_TOKENS = enum.auto()
    """`forward` calls `Batch.narrow` when the kernels offer it, and nothing later reads another
    token.
    """
    LAST_TOKENS = enum.auto()
    """When it generates, it does the same, and then gives only each span's last token."""


class Model(nn.Module):
    """A family of models. Its modules have the names that they have in transformers' class for the
    task.
    """

    model_type: ClassVar[str | None] = None
    """The transformers config class that reads a config.json whose own model_type is unknown."""
    tasks: ClassVar[tuple[Task, ...]] = ("embed",)
    backbone: ClassVar[str] = "model"
    """The module that holds everything but the heads."""
    other_heads: ClassVar[tuple[str, ...]] = ()
    """Modules beside the backbone that a checkpoint may have.

    Those that this model lacks are passed over.
    """
    fast_paths: ClassVar[FastPath] = FastPath(0)
    """A derived class keeps them unless it has its own `__init__`, `forward` or `classify`."""
    lm_head: Head
    """For generation."""

    def __init__(self, config: Any, task: Task) -> None:
        super().__init__()
        self.config = config
        self.task = task
        self.max_positions: int = config.max_position_embeddings
        self.pooling = "cls" if task == "classify" else "mean"
        """How an input's hidden states become one row, unless a folder or a setting says otherwise.
        """
        self.label_tokens: LabelTokens | None = None
        """Set on a model that was built to generate, and classifies by these logits."""
        self.unused: tuple[str, ...] = ()
        """Modules that do not affect this task, in checkpoints and in adapters."""

    @classmethod
    def allows(cls, path: FastPath) -> bool:
        promiser = next(each for each in cls.__mro__ if "fast_paths" in vars(each))
        unchanged = all(
            getattr(cls, name) is getattr(promiser, name)
            for name in ("__init__", "forward", "classify")
        )
        return unchanged and path in cls.fast_paths

    def forward(self, batch: Batch) -> Tensor:
        """The last hidden state of every token."""
        raise NotImplementedError

    def classify(self, pooled: Tensor, adapter: HeadAdapter) -> Tensor:
        """The logits of pooled rows that share an adapter."""
        raise NotImplementedError

    def check(self, context: LoadContext) -> None:
        """Called once the weights are loaded.

        Raise ConfigError if the model cannot be served so.
        """

    def rename(self, key: str) -> str | None:
        """The name here of a checkpoint's tensor, or None if it has no use."""
        key = key.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
            "LayerNorm.beta", "LayerNorm.bias"
        )
        root = key.partition(".")[0]
        if root not in self._modules:
            if root in self.other_heads:
                return None
            backbone = self._modules.get(self.backbone)
            if backbone is not None and (
                root in backbone._modules or f"{self.backbone}.{root}" in self.unused
            ):
                key = f"{self.backbone}.{key}"  # saved from the bare backbone
        return (
            None
            if _BUFFER.search(key)
            or f"{key}.".startswith(tuple(f"{name}." for name in self.unused))
            else key
        )


def require_given(config: Any, *names: str) -> None:
    """Refuse a config that lacks settings for which transformers has no default."""
    missing = [name for name in names if getattr(config, name, None) is None]
    if missing:
        raise ConfigError(
            f"config.json lacks {', '.join(missing)}, which {config.model_type} needs. "
            "Take the file from the model as it was published."
        )


def require(config: Any, **implemented: Any) -> None:
    """Refuse a config that sets one of these options to any other value."""
    for name, value in implemented.items():
        found = getattr(config, name, None)
        if found not in (None, value):
            raise ConfigError(
                f"config.json sets {name} to {found!r}, and only {value!r} is implemented for "
                f"{config.model_type}. Serve another model, or register an architecture that "
                "implements it."
            )
