"""Gemma 4's assistant: a small checkpoint of its own, which reads the model's KV cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manylora.errors import ConfigError
from manylora.kernels.interface import AddLora, Group, Spans
from manylora.layers import Attention, Batch, Head, Linear
from manylora.layers.layer import Layer
from manylora.models.drafting.head import DraftHead
from manylora.models.families.gemma4 import Block, Stack
from manylora.models.families.llama import Traits
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
from manylora.weights.sites import Site


class TokenClusters(Layer):
    """The small assistants were trained to score only the tokens of the likeliest clusters."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._top = config.centroid_intermediate_top_k
        self._vocab_size = config.text_config.vocab_size
        self.centroids = Head(config.text_config.hidden_size, config.num_centroids)

    def sites(self, path: str) -> Sequence[Site]:
        self._name = f"{path}.token_ordering"
        return ()

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        ordering = checkpoint.stored(self._name)
        if ordering is None or ordering.shape != (self._vocab_size,):
            raise ConfigError(f"The assistant lacks its {self._name}. Download it again.")
        cluster_size = self._vocab_size // self.centroids.outputs
        self._cluster_of_token = (ordering.argsort() // cluster_size).to(context.device)

    def keep_likeliest(self, logits: Tensor, hidden: Tensor) -> Tensor:
        scores = self.centroids(hidden, None)
        is_chosen = scores >= scores.topk(self._top).values[:, -1:]
        return logits.where(is_chosen[:, self._cluster_of_token], -torch.inf)


class Assistant(DraftHead):
    """It has no cache: every guess attends from one position. No adapter changes it."""

    def __init__(self, config: Any, target: Stack, target_config: Any) -> None:
        text = config.text_config
        super().__init__(text, "generate")
        _require_same("width", config.backbone_hidden_size, target_config.hidden_size)
        _require_same("vocabulary", text.vocab_size, target_config.vocab_size)
        bias = text.attention_bias
        traits = Traits(activation=text.hidden_activation, qkv_bias=bias, output_bias=bias)
        self._borrowed = (target.embed_tokens,)  # so that it is not a child module
        self.model = Stack(text, traits, Block, target.lenders)
        attentions = [layer for layer in self.model.modules() if isinstance(layer, Attention)]
        for kind, own in zip(text.layer_types, attentions, strict=True):
            _require_same("keys", _keys_of(own), _keys_of(target.lenders[kind]))
        self.pre_projection = Linear(2 * config.backbone_hidden_size, text.hidden_size)
        self.post_projection = Linear(text.hidden_size, config.backbone_hidden_size)
        tied_to = self.model.embed_tokens if config.tie_word_embeddings else None
        self.lm_head = Head(
            text.hidden_size, text.vocab_size, resizes="vocabulary", tied_to=tied_to
        )
        self.masked_embedding = TokenClusters(config) if config.use_ordered_embeddings else None

    def forward(self, batch: Batch) -> Tensor:
        [embed_tokens] = self._borrowed
        tokens = embed_tokens(self.tokens.take(len(batch.positions)), batch)
        joined = torch.cat([tokens, self.states.take(len(tokens))], 1)
        hidden = self.model.run(self.pre_projection(joined, batch).total(), batch)
        return torch.cat([hidden, self.post_projection(hidden, batch).total()], 1)

    def spans(self, last: Spans, step: int) -> Spans:
        """It sees what the last token saw, and is rotated as the token after that."""
        shifts = np.ones_like(last.starts) + (last.rotary_positions - last.starts)
        return replace(last, groups=[Group(None, 0, len(last.rows))], rotary_shifts=shifts)

    def finish(
        self, out: Tensor, groups: Sequence[Group], add_lora: AddLora | None
    ) -> tuple[Tensor, Tensor]:
        hidden = out[:, : self.config.hidden_size].contiguous()
        logits = self.lm_head(hidden, None)
        if self.masked_embedding:
            logits = self.masked_embedding.keep_likeliest(logits, hidden)
        return logits, out[:, self.config.hidden_size :]


def _keys_of(layer: Attention) -> str:
    return f"{layer.heads.kv_count} heads of {layer.heads.size} in a window of {layer.window}"


def _require_same(what: str, assistants: Any, models: Any) -> None:
    if assistants != models:
        raise ConfigError(
            f"The assistant is for a model whose {what} is {assistants}, and this one's is "
            f"{models}. Name this model's own assistant in --speculative-config."
        )
