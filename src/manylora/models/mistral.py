from typing import Any

from manylora.models.llama import Llama, Traits


class Mistral(Llama):
    model_type = "mistral"

    def _traits(self, config: Any) -> Traits:
        return Traits(activation=config.hidden_act, window=config.sliding_window)
