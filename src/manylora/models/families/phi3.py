from typing import Any

from manylora.models.families.llama import Llama, Traits


class Phi3(Llama):
    model_type = "phi3"

    def _traits(self, config: Any) -> Traits:
        return Traits(
            activation=config.hidden_act, fused=True, sliding_window=config.sliding_window
        )
