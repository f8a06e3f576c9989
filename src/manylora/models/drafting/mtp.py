"""The head that Qwen3-Next and Qwen3.5 have among their own tensors, as `mtp`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from manylora.kernels.interface import AddLora, Group, LinearOutput, Spans
from manylora.layers import Attention, Batch, Linear, RMSNorm
from manylora.models.drafting.head import DraftHead
from manylora.models.families.llama import Block, Llama, SelfAttention, Stack
from manylora.models.model import Model


class MtpHead(DraftHead):
    """One more block of the model's kind, between the model's own embedding and vocabulary.

    Its entry at a position joins the next token with the state there, after the final norm.
    """

    has_cache = True

    def __init__(self, model: Llama, stack: Stack) -> None:
        super().__init__(model.config, "generate")
        config = model.config
        traits = model.traits
        width = config.hidden_size
        *_, like = (layer for layer in stack.modules() if isinstance(layer, Attention))
        self._borrowed = stack.embed_tokens, model.lm_head  # so that they are not child modules
        self.pre_fc_norm_embedding = RMSNorm(width, config.rms_norm_eps, offset=traits.norm_offset)
        self.pre_fc_norm_hidden = RMSNorm(width, config.rms_norm_eps, offset=traits.norm_offset)
        self.fc = Linear(2 * width, width, quantize=False)
        attention = SelfAttention(config, traits, like.heads, like.rotary, sliding=False)
        self.layers = nn.ModuleList([Block(config, traits, attention, layer=0)])
        self.norm = RMSNorm(width, config.rms_norm_eps, offset=traits.norm_offset)

    def forward(self, batch: Batch) -> Tensor:
        block = self.get_submodule("layers.0")
        assert isinstance(block, Block)
        hidden, residual = block.mix(self.join(batch), None, batch)
        return self.norm(block.finish(hidden, batch), batch, residual)

    def join(self, batch: Batch) -> LinearOutput:
        embed_tokens, _ = self._borrowed
        token_ids = self.tokens.take(len(batch.positions))
        tokens = self.pre_fc_norm_embedding(embed_tokens(token_ids, batch), batch)
        states = self.pre_fc_norm_hidden(self.states.take(len(tokens)), batch)
        return self.fc(torch.cat([tokens, states], 1), batch)

    def filler(self) -> Model:
        return _CacheFiller(self)

    def spans(self, last: Spans, step: int) -> Spans:
        return replace(last, starts=last.starts + step)

    def finish(
        self, out: Tensor, groups: Sequence[Group], add_lora: AddLora | None
    ) -> tuple[Tensor, Tensor]:
        _, lm_head = self._borrowed
        return lm_head.mixed(out, groups, add_lora), out


class _CacheFiller(Model):
    def __init__(self, head: MtpHead) -> None:
        super().__init__(head.config, "generate")
        self.head = head

    def forward(self, batch: Batch) -> Tensor:
        block = self.head.get_submodule("layers.0")
        hidden = block.get_submodule("input_layernorm")(self.head.join(batch), batch)
        self_attn = block.get_submodule("self_attn")
        assert isinstance(self_attn, SelfAttention)
        self_attn.attention.store(self_attn.qkv_proj(hidden, batch), batch)
        return hidden
