"""vLLM's import paths, such as `manylora.lora.request`.

Each is an empty module that finds any public name.
"""

import functools
import importlib
from importlib.machinery import ModuleSpec
from types import MappingProxyType, ModuleType
from typing import Any

_HOMES = MappingProxyType(
    {
        "config.args": "AsyncEngineArgs EngineArgs",
        "api.async_llm": "AsyncLLM",
        "config.flags": "FlexibleArgumentParser",
        "api.inputs": "PromptType TextPrompt TokensPrompt",
        "api.llm": "LLM",
        "api.llm_engine": "LLMEngine",
        "frontend.outputs": "CompletionOutput Logprob PoolingOutput PoolingRequestOutput RequestOutput",
        "frontend.params": "LoRARequest PoolingParams RequestOutputKind SamplingParams StructuredOutputsParams",
        "api.compat": "random_uuid",
        "errors": "AdapterError ConfigError EngineDeadError ManyloraError NotFoundError NumericalError RequestError "
        "SourceError UnavailableError",
        "config.architectures": "ModelRegistry",
    }
)
_ALIASES = MappingProxyType(
    {
        "AsyncLLMEngine": "AsyncLLM",
        "GuidedDecodingParams": "StructuredOutputsParams",
        **{f"{task}Output": "PoolingOutput" for task in ("Embedding", "Classification", "Scoring")},
        **{
            f"{task}RequestOutput": "PoolingRequestOutput"
            for task in ("Embedding", "Classification", "Scoring")
        },
    }
)
_PATHS = (
    *(f"api.{name}" for name in ("args", "flags", "outputs", "params")),
    "engine.arg_utils",
    "engine.async_llm_engine",
    "engine.llm_engine",
    "entrypoints.llm",
    "inputs.data",
    "logprobs",
    "lora.request",
    "model_executor.models.registry",
    "outputs",
    "pooling_params",
    "sampling_params",
    "utils.argparse_utils",
    "v1.engine.async_llm",
    "v1.engine.exceptions",
    "v1.engine.llm_engine",
)


def find(module: str, name: str) -> Any:
    real = _ALIASES.get(name, name)
    for home, names in _HOMES.items():
        if real in names.split():
            return getattr(importlib.import_module(f"manylora.{home}"), real)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def random_uuid() -> str:
    import uuid

    return uuid.uuid4().hex


class VllmPaths:
    """An import hook. It comes last, so it is asked only about modules that have no file."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if any(f"manylora.{known}.".startswith(f"{name}.") for known in _PATHS):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(find, module.__name__)
