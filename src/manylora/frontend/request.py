"""One prompt of a call, with everything that is needed to submit it."""

from collections.abc import Sequence
from dataclasses import dataclass

from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.params import PoolingParams, SamplingParams
from manylora.text.prompts import Prompt


@dataclass(slots=True)
class PromptRequest:
    model: ModelHandle
    prompt: Prompt
    params: SamplingParams | PoolingParams
    priority: int = 0
    cache_salt: str = ""
    packed_ids: Sequence[int] = ()
    """The prompt's token ids as an array, once they are checked."""
