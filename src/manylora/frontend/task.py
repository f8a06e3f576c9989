"""What the front end does differently for a model that generates and for one that pools."""

from typing import Any, Protocol

from manylora.errors import AdapterError, ConfigError, RequestError
from manylora.frontend.input_processor import InputProcessor, PoolingInputProcessor
from manylora.frontend.params import PoolingParams, SamplingParams
from manylora.protocol import ModelInfo
from manylora.text.profile import TextProfile


class FrontendTask(Protocol):
    runner_type: str
    """vLLM's name for this kind of task."""
    input_processor: type[InputProcessor]

    def max_model_len(self, info: ModelInfo, text: TextProfile) -> int: ...

    def default_params(self, sampling_defaults: dict[str, Any]) -> SamplingParams | PoolingParams:
        """The parameters of a request that brings none."""

    def check_base(self, model: str, text: TextProfile) -> None:
        """Raise ConfigError if the base's text settings cannot be served."""

    def check_adapter(self, name: str, text: TextProfile) -> None:
        """Raise AdapterError if an adapter's text settings cannot be served."""


def choose_task(info: ModelInfo) -> FrontendTask:
    if info.task == "generate":
        return _Generation()
    return _Pooling()


class _Generation:
    runner_type = "generate"
    input_processor: type[InputProcessor] = InputProcessor

    def max_model_len(self, info: ModelInfo, text: TextProfile) -> int:
        return info.max_model_len

    def default_params(self, sampling_defaults: dict[str, Any]) -> SamplingParams:
        return SamplingParams(**sampling_defaults)

    def check_base(self, model: str, text: TextProfile) -> None:
        problem = _sampling_defaults_problem(text)
        if problem:
            raise ConfigError(f"The model's sampling defaults cannot be used: {problem}")

    def check_adapter(self, name: str, text: TextProfile) -> None:
        problem = _sampling_defaults_problem(text)
        if problem:
            raise AdapterError(
                f"The sampling defaults of adapter {name!r} cannot be used: {problem}"
            )


class _Pooling:
    runner_type = "pooling"
    input_processor: type[InputProcessor] = PoolingInputProcessor

    def max_model_len(self, info: ModelInfo, text: TextProfile) -> int:
        """A sentence-transformers folder may allow fewer tokens than the engine does."""
        return min(info.max_model_len, text.max_length or info.max_model_len)

    def default_params(self, sampling_defaults: dict[str, Any]) -> PoolingParams:
        return PoolingParams()

    def check_base(self, model: str, text: TextProfile) -> None:
        problem = text.sentences.problem()
        if problem:
            raise ConfigError(f"{model} cannot be served. {problem}")

    def check_adapter(self, name: str, text: TextProfile) -> None:
        problem = text.sentences.problem()
        if problem:
            raise AdapterError(f"The adapter {name!r} is refused:", [problem])


def _sampling_defaults_problem(text: TextProfile) -> str | None:
    if text.generation.problems:
        return (
            f"{'; '.join(text.generation.problems)}. Take that out of generation_config.json, "
            "set it to null with --override-generation-config, "
            "or pass over the file with --generation-config vllm."
        )
    try:
        SamplingParams(**text.sampling_defaults)
    except RequestError as error:
        return (
            f"{error} Mend generation_config.json, or pass over it with --generation-config vllm."
        )
    return None
