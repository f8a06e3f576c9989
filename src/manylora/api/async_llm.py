"""The asynchronous API, with the engine in a process of its own."""

import asyncio
import copy
import functools
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from manylora.api.inputs import PromptType, read_input, tokenize_inputs, tokenize_options
from manylora.api.tensors import write_adapter
from manylora.config.args import EngineArgs
from manylora.engine.channel import ChannelFactory
from manylora.errors import ConfigError, RequestError
from manylora.frontend.client import Observer
from manylora.frontend.frontend import Frontend
from manylora.frontend.job import Job
from manylora.frontend.outputs import PoolingRequestOutput, RequestOutput
from manylora.frontend.params import LoRARequest, PoolingParams, SamplingParams
from manylora.frontend.request import PromptRequest
from manylora.sources.mix import MIX, check_weight
from manylora.sources.upload import UPLOAD


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The fields of vLLM's ModelConfig that scripts read."""

    model: str
    tokenizer: str
    served_model_name: str
    max_model_len: int
    dtype: str
    runner_type: str
    vocab_size: int
    _folder: Path
    _args: EngineArgs

    def get_vocab_size(self) -> int:
        return self.vocab_size

    @functools.cached_property
    def hf_config(self) -> Any:
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(
            self._folder, trust_remote_code=self._args.trust_remote_code
        )
        config.update(self._args.hf_overrides)
        return config


def refuse_stat_loggers(stat_loggers: Any) -> None:
    if stat_loggers:
        raise ConfigError(
            "vLLM's stat_loggers are not supported; read `stats` and each output's `metrics`."
        )


class AsyncLLM(Frontend):
    @classmethod
    def from_engine_args(
        cls,
        engine_args: EngineArgs,
        start_engine_loop: bool = True,
        usage_context: Any = None,
        stat_loggers: Any = None,
        *,
        observer: Observer | None = None,
        channel: ChannelFactory | None = None,
    ) -> Self:
        refuse_stat_loggers(stat_loggers)
        return cls(engine_args, observer=observer, channel=channel)

    async def generate(
        self,
        prompt: PromptType | None = None,
        sampling_params: SamplingParams | None = None,
        request_id: str = "",
        lora_request: LoRARequest | None = None,
        *,
        prompt_token_ids: list[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        data_parallel_rank: int | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield outputs as `sampling_params.output_kind` says.

        Closing the generator, or cancelling its task, aborts.
        """
        given: Any = prompt
        if prompt_token_ids is not None:
            given = {"prompt": prompt, "prompt_token_ids": prompt_token_ids}
        job = await self.begin(
            given,
            sampling_params,
            request_id,
            lora_request,
            tokenization_kwargs,
            priority,
            trace_headers,
        )
        with job:
            async for [output] in job:
                yield output

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams | None = None,
        request_id: str = "",
        lora_request: LoRARequest | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        params = pooling_params or PoolingParams()
        job = await self.begin(
            prompt, params, request_id, lora_request, tokenization_kwargs, priority, trace_headers
        )
        [output] = await job.results()
        yield output

    async def begin(
        self,
        prompt: Any,
        params: SamplingParams | PoolingParams | None,
        request_id: str,
        lora_request: LoRARequest | None,
        options: Mapping[str, Any] | None,
        priority: int,
        trace_headers: Mapping[str, str] | None = None,
    ) -> Job:
        """Load the adapter, tokenize the prompt and submit it."""
        key = object()
        self._preparing[key] = request_id
        try:
            with await self.open(lora_request, trace_headers=trace_headers) as model:
                params = params or SamplingParams(**model.sampling_defaults)
                given = read_input(prompt)
                [tokens] = await tokenize_inputs(model, [given], tokenize_options(options))
                request = PromptRequest(model, tokens, params, priority, given.cache_salt)
                job = await self.start([request], request_id)
        finally:
            aborted = key not in self._preparing
            self._preparing.pop(key, None)
        if aborted:
            job.abort()
        return job

    async def abort(self, request_id: str | Sequence[str]) -> None:
        request_ids = {request_id} if isinstance(request_id, str) else set(request_id)
        self._preparing = {
            key: each for key, each in self._preparing.items() if each not in request_ids
        }
        await super().abort(list(request_ids))

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Load and check an adapter ahead of its first request."""
        with await self.open(lora_request, runs=False):
            return True

    async def add_lora_from_tensors(
        self,
        lora_name: str,
        lora_int_id: int,
        tensors: Mapping[str, Any],
        config: Any,
        files: Mapping[str, bytes | str] | None = None,
    ) -> LoRARequest:
        """Copy an adapter from memory, in place of any earlier one of this name.

        Use it by the request returned.
        """
        request = LoRARequest(lora_name, lora_int_id, UPLOAD)
        self._attach()
        write = functools.partial(write_adapter, tensors, config, files or {})
        await self.catalog.paths.push(lora_name, write)
        await self.add_lora(request)
        return request

    async def add_lora_mix(
        self, lora_name: str, lora_int_id: int, parts: Mapping[LoRARequest, float]
    ) -> LoRARequest:
        """Make the weighted sum of these adapters, as they are now.

        Use it by the request returned.
        """
        is_mapping = isinstance(parts, Mapping) and len(parts) > 0
        if not is_mapping or not all(isinstance(part, LoRARequest) for part in parts):
            raise RequestError("parts must map one or more LoRARequests to their weights.", "mix")
        for part, weight in parts.items():
            check_weight(part.name, weight)
        weights = [(part, float(weight)) for part, weight in parts.items()]
        source = MIX + ",".join(f"{part.name}@{part.path}={weight!r}" for part, weight in weights)
        request = LoRARequest(lora_name, lora_int_id, source)
        self._attach()
        acquirers = [
            (functools.partial(self._acquire_version, part), weight) for part, weight in weights
        ]
        await self.catalog.paths.mix(lora_name, request.path, acquirers)
        await self.add_lora(request)
        return request

    async def remove_lora(self, lora_id: int) -> bool:
        """Free an adapter once its running requests have ended. False if the id is unknown."""
        self._attach()
        return await self.catalog.paths.unload_id(lora_id)

    async def list_loras(self) -> set[int]:
        return self.catalog.paths.ids()

    async def pin_lora(self, lora_id: int) -> bool:
        """Keep an adapter on the device until it is removed."""
        self._attach()
        await self.catalog.paths.pin_id(lora_id)
        return True

    def get_tokenizer(self) -> Any:
        """A copy of the base model's transformers tokenizer.

        It may also be awaited, as in older vLLM.
        """
        return self._awaitable_tokenizer

    @functools.cached_property
    def model_config(self) -> ModelConfig:
        return ModelConfig(
            model=self.args.model,
            tokenizer=self.args.tokenizer or self.args.model,
            served_model_name=self._base_names[0],
            max_model_len=self.max_model_len,
            dtype=self.info.dtype,
            runner_type=self.task.runner_type,
            vocab_size=self.info.vocab_size,
            _folder=self.folder,
            _args=self.args,
        )

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    @property
    def errored(self) -> bool:
        return self.death is not None

    @property
    def is_running(self) -> bool:
        return self.death is None

    def copy_tokenizer(self) -> Any:
        """Copy the base's tokenizer, since callers switch on padding and truncation in theirs."""
        tokenizer = self.base.tokenizer
        hf = copy.deepcopy(tokenizer.hf)
        hf.chat_template = tokenizer.chat_template
        if len(tokenizer.templates) > 1:
            hf.chat_template = tokenizer.templates
        return hf

    @functools.cached_property
    def _awaitable_tokenizer(self) -> Any:
        """A tokenizer that gives itself when awaited, and is pickled as a plain one."""
        hf = self.copy_tokenizer()
        plain = type(hf)

        def itself(tokenizer: Any) -> Generator[Any, None, Any]:
            return asyncio.sleep(0, tokenizer).__await__()

        def pickled(tokenizer: Any, protocol: int) -> Any:
            return object.__new__, (plain,), vars(tokenizer)

        hf.__class__ = type(
            plain.__name__, (plain,), {"__await__": itself, "__reduce_ex__": pickled}
        )
        return hf

    @functools.cached_property
    def _preparing(self) -> dict[object, str]:
        """The ids of the requests whose adapter is loading, or whose prompt is being tokenized."""
        return {}
