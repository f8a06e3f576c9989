"""vLLM's LLMEngine: adapters, and requests that are added one by one and read step by step."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from manylora.api.async_llm import ModelConfig, refuse_stat_loggers
from manylora.api.inputs import PromptType
from manylora.api.loop import EngineLoop
from manylora.config.args import EngineArgs
from manylora.errors import RequestError
from manylora.frontend.job import Job
from manylora.frontend.params import LoRARequest, PoolingParams, SamplingParams
from manylora.protocol import ModelInfo, Stats


class LLMEngine:
    """Takes requests one by one, and gives their outputs step by step. Use it from one thread.

    The engine does not wait for `step`, which gives all that is new since the last.
    """

    def __init__(self, loop: EngineLoop) -> None:
        self._engine = loop.engine
        self._call = loop.call
        self._stop = loop.stop
        self._jobs: dict[str, Job] = {}

    @classmethod
    def from_engine_args(
        cls,
        engine_args: EngineArgs,
        usage_context: Any = None,
        stat_loggers: Any = None,
        enable_multiprocessing: bool = False,
    ) -> Self:
        refuse_stat_loggers(stat_loggers)
        return cls(EngineLoop(engine_args, None))

    def shutdown(self) -> None:
        """Stop the engine and free its memory. Dropping the last reference does the same."""
        self._stop()

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> str:
        if not isinstance(request_id, str) or request_id in self._jobs:
            raise RequestError(
                f"request_id is {request_id!r}; use text that no unfinished request has.",
                "request_id",
            )
        begin = self._engine.begin(
            prompt, params, request_id, lora_request, tokenization_kwargs, priority, trace_headers
        )
        self._jobs[request_id] = self._call(begin)
        return request_id

    def step(self) -> list[Any]:
        """Wait until some request has new output, and give an output for each that has.

        A request's error is raised alone.
        """
        return self._call(self._step()) if self._jobs else []

    def has_unfinished_requests(self) -> bool:
        """A request is finished once `step` has given its last output."""
        return bool(self._jobs)

    def get_num_unfinished_requests(self) -> int:
        return len(self._jobs)

    def abort_request(self, request_ids: str | Sequence[str]) -> None:
        """Abort these requests, which then give no more outputs. Unknown ids are ignored."""
        if isinstance(request_ids, str):
            request_ids = [request_ids]
        known = [request_id for request_id in request_ids if request_id in self._jobs]
        for request_id in known:
            self._jobs.pop(request_id, None)
        self._call(self._engine.abort(known))

    def get_tokenizer(self) -> Any:
        return self._engine.get_tokenizer()

    def reset_prefix_cache(self) -> bool:
        return self._call(self._engine.reset_prefix_cache())

    @property
    def info(self) -> ModelInfo:
        return self._engine.info

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    @property
    def model_config(self) -> ModelConfig:
        return self._engine.model_config

    def add_lora(self, lora_request: LoRARequest) -> bool:
        return self._call(self._engine.add_lora(lora_request))

    def add_lora_from_tensors(
        self,
        lora_name: str,
        lora_int_id: int,
        tensors: Mapping[str, Any],
        config: Any,
        files: Mapping[str, bytes | str] | None = None,
    ) -> LoRARequest:
        return self._call(
            self._engine.add_lora_from_tensors(lora_name, lora_int_id, tensors, config, files)
        )

    def add_lora_mix(
        self, lora_name: str, lora_int_id: int, parts: Mapping[LoRARequest, float]
    ) -> LoRARequest:
        return self._call(self._engine.add_lora_mix(lora_name, lora_int_id, parts))

    def remove_lora(self, lora_id: int) -> bool:
        return self._call(self._engine.remove_lora(lora_id))

    def list_loras(self) -> set[int]:
        return self._call(self._engine.list_loras())

    def pin_lora(self, lora_id: int) -> bool:
        return self._call(self._engine.pin_lora(lora_id))

    async def _step(self) -> list[Any]:
        jobs = list(self._jobs.values())
        await self._engine.wait_until(lambda: any(job.has_unread or job.error for job in jobs))
        for job in jobs:
            if job.error:
                del self._jobs[job.request_id]
                raise job.error
        outputs = [output for job in jobs if job.has_unread for output in await anext(job)]
        for output in outputs:
            if output.finished:
                del self._jobs[output.request_id]
        return outputs
