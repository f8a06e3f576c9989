"""One base model, thousands of LoRA adapters.

Names are imported on first use, so that `import manylora` is instant.
"""

import sys
from typing import TYPE_CHECKING, Any

from manylora.api.compat import VllmPaths, load_name
from manylora.version import __version__ as __version__

if TYPE_CHECKING:
    from manylora.api.async_llm import AsyncLLM
    from manylora.api.async_llm import AsyncLLM as AsyncLLMEngine
    from manylora.api.inputs import TextPrompt, TokensPrompt
    from manylora.api.llm import LLM
    from manylora.api.llm_engine import LLMEngine
    from manylora.config.architectures import ModelRegistry
    from manylora.config.args import AsyncEngineArgs, EngineArgs
    from manylora.errors import (
        AdapterError,
        ConfigError,
        EngineDeadError,
        ManyloraError,
        NotFoundError,
        NumericalError,
        RequestError,
        SourceError,
        UnavailableError,
    )
    from manylora.frontend.outputs import (
        CompletionOutput,
        Logprob,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
    )
    from manylora.frontend.params import (
        LoRARequest,
        PoolingParams,
        RequestOutputKind,
        SamplingParams,
        StructuredOutputsParams,
    )

__all__ = [
    "LLM",
    "AdapterError",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "ConfigError",
    "EngineArgs",
    "EngineDeadError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "ManyloraError",
    "ModelRegistry",
    "NotFoundError",
    "NumericalError",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "SourceError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "UnavailableError",
]

sys.meta_path.append(VllmPaths())


def __getattr__(name: str) -> Any:
    return load_name(__name__, name)


def __dir__() -> list[str]:
    return __all__
