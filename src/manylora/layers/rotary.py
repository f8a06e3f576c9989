from typing import Any

import torch
from torch import Tensor

from manylora.errors import ConfigError
from manylora.weights.context import LoadContext


class Rotary:
    """Rotary positions as a transformers config describes them.

    Layers share one, and with it one table.
    """

    def __init__(
        self,
        config: Any,
        head_size: int,
        layer_type: str | None = None,
        *,
        scales_queries: bool = False,
    ) -> None:
        self._config = config
        self._head_size = head_size
        self._layer_type = layer_type
        self._scales_queries = scales_queries
        self._table: Tensor | None = None

    def table(self, context: LoadContext) -> Tensor:
        if self._table is None:
            frequencies, gain = self._frequencies(context.max_positions)
            angles = torch.outer(torch.arange(context.max_positions).float(), frequencies.float())
            self._table = context.put(
                torch.stack([angles.cos(), angles.sin()], 1) * gain, torch.float32
            )
        return self._table

    def query_gain(self, context: LoadContext) -> Tensor | None:
        """Ministral 3 scales queries up with each multiple of the length that it was first trained
        for.
        """
        parameters = self._config.rope_parameters
        if not self._scales_queries or not (beta := parameters.get("llama_4_scaling_beta")):
            return None
        multiples = (
            torch.arange(context.max_positions) // parameters["original_max_position_embeddings"]
        )
        return context.put(1 + beta * multiples.log1p(), torch.float32)

    def _frequencies(self, max_positions: int) -> tuple[Tensor, float]:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        parameters = self._config.rope_parameters
        parameters = parameters[self._layer_type] if self._layer_type else parameters
        kind = parameters.get("rope_type", "default")
        if kind == "default":
            rotated = int(self._head_size * parameters.get("partial_rotary_factor", 1.0))
            return 1.0 / parameters["rope_theta"] ** (
                torch.arange(0, rotated, 2).float() / rotated
            ), 1.0
        if kind not in ROPE_INIT_FUNCTIONS:
            raise ConfigError(
                f"The RoPE type {kind!r} is unknown. Known: default, "
                f"{', '.join(ROPE_INIT_FUNCTIONS)}."
            )
        # Cached keys cannot be turned again, so types that depend on the length get the longest one
        # served.
        return ROPE_INIT_FUNCTIONS[kind](
            self._config, seq_len=max_positions, layer_type=self._layer_type
        )
