from typing import Any

from manylora.models.families.llama import Llama, Traits


class Mistral(Llama):
    """Also Ministral and Ministral 3."""

    model_type = "mistral"

    def _traits(self, config: Any) -> Traits:
        return Traits(
            activation=config.hidden_act,
            sliding_window=config.sliding_window,
            scales_queries=config.model_type == "ministral3",
        )
