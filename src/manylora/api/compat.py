"""The package's public names, and vLLM's import paths for them, such as `manylora.lora.request`.

Nothing is imported until it is asked for.
"""

import functools
import importlib
from importlib.machinery import ModuleSpec
from types import MappingProxyType, ModuleType
from typing import Any

_NAMES_BY_HOME = MappingProxyType(
    {
        "api.async_llm": ("AsyncLLM",),
        "api.compat": ("random_uuid",),
        "api.inputs": ("PromptType", "TextPrompt", "TokensPrompt"),
        "api.llm": ("LLM",),
        "api.llm_engine": ("LLMEngine",),
        "config.architectures": ("ModelRegistry",),
        "config.args": ("AsyncEngineArgs", "EngineArgs"),
        "config.parser": ("FlexibleArgumentParser",),
        "errors": (
            "AdapterError",
            "ConfigError",
            "EngineDeadError",
            "ManyloraError",
            "NotFoundError",
            "NumericalError",
            "RequestError",
            "SourceError",
            "UnavailableError",
        ),
        "frontend.outputs": (
            "CompletionOutput",
            "Logprob",
            "PoolingOutput",
            "PoolingRequestOutput",
            "RequestOutput",
        ),
        "frontend.params": (
            "LoRARequest",
            "PoolingParams",
            "RequestOutputKind",
            "SamplingParams",
            "StructuredOutputsParams",
        ),
    }
)
_HOMES = MappingProxyType({name: home for home, names in _NAMES_BY_HOME.items() for name in names})

_ALIASES = MappingProxyType(
    {
        "AsyncLLMEngine": "AsyncLLM",
        "GuidedDecodingParams": "StructuredOutputsParams",
        "ClassificationOutput": "PoolingOutput",
        "EmbeddingOutput": "PoolingOutput",
        "ScoringOutput": "PoolingOutput",
        "ClassificationRequestOutput": "PoolingRequestOutput",
        "EmbeddingRequestOutput": "PoolingRequestOutput",
        "ScoringRequestOutput": "PoolingRequestOutput",
    }
)
"""vLLM's names for classes that have another name here."""

_VLLM_PATHS = MappingProxyType(
    {
        "engine.arg_utils": ("AsyncEngineArgs", "EngineArgs", "FlexibleArgumentParser"),
        "engine.async_llm_engine": ("AsyncEngineArgs", "AsyncLLMEngine"),
        "engine.llm_engine": ("LLMEngine",),
        "entrypoints.llm": ("LLM",),
        "inputs": ("PromptType", "TextPrompt", "TokensPrompt"),
        "inputs.data": ("PromptType", "TextPrompt", "TokensPrompt"),
        "logprobs": ("Logprob",),
        "lora": (),
        "lora.request": ("LoRARequest",),
        "model_executor": (),
        "model_executor.models": ("ModelRegistry",),
        "model_executor.models.registry": ("ModelRegistry",),
        "outputs": (
            "ClassificationOutput",
            "ClassificationRequestOutput",
            "CompletionOutput",
            "EmbeddingOutput",
            "EmbeddingRequestOutput",
            "PoolingOutput",
            "PoolingRequestOutput",
            "RequestOutput",
            "ScoringOutput",
            "ScoringRequestOutput",
        ),
        "pooling_params": ("PoolingParams",),
        "sampling_params": (
            "GuidedDecodingParams",
            "RequestOutputKind",
            "SamplingParams",
            "StructuredOutputsParams",
        ),
        "utils": ("FlexibleArgumentParser", "random_uuid"),
        "utils.argparse_utils": ("FlexibleArgumentParser",),
        "v1": (),
        "v1.engine": (),
        "v1.engine.async_llm": ("AsyncLLM",),
        "v1.engine.exceptions": ("EngineDeadError",),
        "v1.engine.llm_engine": ("LLMEngine",),
    }
)
"""The names that each of vLLM's modules offers."""


def load_name(module: str, name: str) -> Any:
    """Import a public name from its home, on behalf of `module`."""
    own_name = _ALIASES.get(name, name)
    if own_name not in _HOMES:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home = importlib.import_module(f"manylora.{_HOMES[own_name]}")
    return getattr(home, own_name)


def random_uuid() -> str:
    import uuid

    return uuid.uuid4().hex


class VllmPaths:
    """An import hook that makes vLLM's modules. It comes last, so a real file would win."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package == "manylora" and rest in _VLLM_PATHS:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = _VLLM_PATHS[module.__name__.removeprefix("manylora.")]
        vars(module)["__all__"] = list(names)
        vars(module)["__getattr__"] = functools.partial(_load_listed, module.__name__, names)


def _load_listed(module: str, names: tuple[str, ...], name: str) -> Any:
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return load_name(module, name)
