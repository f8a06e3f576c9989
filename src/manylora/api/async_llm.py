"""The asynchronous API, with the engine in a process of its own."""

import asyncio
import contextlib
import copy
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from manylora.api.args import EngineArgs
from manylora.api.channel import ChannelFactory
from manylora.api.client import Observer
from manylora.api.frontend import Frontend
from manylora.api.inputs import Input, PromptType, read_input, tokenize_options
from manylora.api.job import Job
from manylora.api.model import Model
from manylora.api.outputs import PoolingRequestOutput, RequestOutput
from manylora.api.params import LoRARequest, PoolingParams, SamplingParams
from manylora.api.sequence import Entry
from manylora.errors import ConfigError, NotFoundError, RequestError
from manylora.text.prompts import Prompt, TokenizeOptions

T = TypeVar("T")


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

        config = AutoConfig.from_pretrained(self._folder, trust_remote_code=self._args.trust_remote_code)
        config.update(self._args.hf_overrides or {})
        return config


class AsyncLLM(Frontend):
    def __init__(
        self, engine_args: EngineArgs, *, observer: Observer | None = None, channel: ChannelFactory | None = None
    ) -> None:
        super().__init__(engine_args, observer=observer, channel=channel)
        self._loras: dict[int, dict[tuple[str, str], None]] = {}
        """The names and paths that each id has stood for, the latest last."""
        self._preparing: dict[object, str] = {}
        """The ids of requests that have no job yet, while their adapter loads or their prompt is tokenized."""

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
        if stat_loggers:
            raise ConfigError("vLLM's stat_loggers are not supported; read `stats` and each output's `metrics`.")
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
        """Outputs as `sampling_params.output_kind` says. Closing the generator, or cancelling its task, aborts."""
        given = prompt if prompt_token_ids is None else {"prompt": prompt, "prompt_token_ids": prompt_token_ids}
        with await self._begin(given, sampling_params, request_id, lora_request, tokenization_kwargs, priority) as job:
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
        job = await self._begin(prompt, params, request_id, lora_request, tokenization_kwargs, priority)
        [output] = await job.results()
        yield output

    async def abort(self, request_id: str | Sequence[str]) -> None:
        request_ids = {request_id} if isinstance(request_id, str) else set(request_id)
        self._preparing = {key: each for key, each in self._preparing.items() if each not in request_ids}
        await super().abort(list(request_ids))

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Load and check an adapter ahead of its first request."""
        with await self._open(lora_request):
            return True

    async def remove_lora(self, lora_id: int) -> bool:
        """Free an adapter once its running requests have ended. False if the id is unknown."""
        self._enter()
        keys = self._loras.pop(lora_id, {})
        for key in keys:
            if not any(key in others for others in self._loras.values()):
                with contextlib.suppress(NotFoundError):  # the catalog lets go of long unused paths by itself
                    await self.catalog.unload(*key)
        return bool(keys)

    async def list_loras(self) -> set[int]:
        return set(self._loras)

    async def pin_lora(self, lora_id: int) -> bool:
        """Keep an adapter on the device until it is removed."""
        self._enter()
        if lora_id not in self._loras:
            raise NotFoundError(f"No adapter has the id {lora_id}; call add_lora first.")
        await self.catalog.pin(*next(reversed(self._loras[lora_id])))
        return True

    def get_tokenizer(self) -> Any:
        """A copy of the base model's transformers tokenizer. It may also be awaited, as in older vLLM."""
        return self._awaitable_tokenizer

    @functools.cached_property
    def model_config(self) -> ModelConfig:
        return ModelConfig(
            model=self.args.model,
            tokenizer=self.args.tokenizer or self.args.model,
            served_model_name=self._base_names[0],
            max_model_len=self.max_model_len,
            dtype=self.info.dtype,
            runner_type="generate" if self.info.task == "generate" else "pooling",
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

    def _copy_tokenizer(self) -> Any:
        """Callers switch on padding and truncation, which must not reach ours."""
        tokenizer = Model(self._served).tokenizer
        hf = copy.deepcopy(tokenizer.hf)
        hf.chat_template = tokenizer.templates if len(tokenizer.templates) > 1 else tokenizer.chat_template
        return hf

    @functools.cached_property
    def _awaitable_tokenizer(self) -> Any:
        hf = self._copy_tokenizer()
        plain = type(hf)

        def itself(tokenizer: Any) -> Generator[Any, None, Any]:
            return asyncio.sleep(0, tokenizer).__await__()

        def pickled(tokenizer: Any, protocol: int) -> Any:
            return object.__new__, (plain,), vars(tokenizer)

        hf.__class__ = type(plain.__name__, (plain,), {"__await__": itself, "__reduce_ex__": pickled})
        return hf

    async def _begin(
        self,
        prompt: Any,
        params: SamplingParams | PoolingParams | None,
        request_id: str,
        lora_request: LoRARequest | None,
        options: Mapping[str, Any] | None,
        priority: int,
    ) -> Job:
        self._preparing[key := object()] = request_id
        try:
            with await self._open(lora_request) as model:
                params = params or SamplingParams(**model.sampling_defaults)
                job = await self._start([await _entry(model, prompt, params, options, priority)], request_id)
        finally:
            aborted = key not in self._preparing
            self._preparing.pop(key, None)
        if aborted:
            job.abort()
        return job

    async def _open(self, request: LoRARequest | None) -> Model:
        self._enter()
        if request is None:
            return Model(self._served)
        if not isinstance(request, LoRARequest):
            raise RequestError(f"lora_request must be a LoRARequest, not {type(request).__name__}.", "lora_request")
        key = request.lora_name, request.lora_path
        version = await self.catalog.acquire(*key, refresh=request.load_inplace)
        keys = self._loras.setdefault(request.lora_int_id, {})
        keys.pop(key, None)
        keys[key] = None
        return Model(self._served, version, request)

    @contextlib.asynccontextmanager
    async def _open_all(self, requests: Sequence[LoRARequest | None]) -> AsyncIterator[list[Model]]:
        """A model for each request. Distinct adapters load side by side."""
        keys = [
            (each.lora_name, each.lora_int_id, each.lora_path, each.load_inplace)
            if isinstance(each, LoRARequest)
            else id(each)
            for each in requests
        ]
        models: dict[Any, Model] = {}

        async def open_one(key: Any, request: LoRARequest | None) -> None:
            models[key] = await self._open(request)

        try:
            await gather_or_cancel([open_one(*item) for item in dict(zip(keys, requests, strict=True)).items()])
            yield [models[key] for key in keys]
        finally:
            for model in models.values():
                model.release()


async def gather_or_cancel(coroutines: Sequence[Any]) -> list[Any]:
    """Like `asyncio.gather`, but the first error cancels the others."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first


async def by_model(
    models: Sequence[Model], work: Callable[[Model, list[int]], Awaitable[list[T]]], positions: range
) -> list[T]:
    """Do each model's share of these positions in one go, and put the results back in order."""
    shares: dict[Model, list[int]] = {}
    for index in positions:
        shares.setdefault(models[index], []).append(index)
    results: dict[int, T] = {}
    done = await gather_or_cancel([work(model, indices) for model, indices in shares.items()])
    for indices, share in zip(shares.values(), done, strict=True):
        results.update(zip(indices, share, strict=True))
    return [results[index] for index in positions]


async def tokenize_inputs(model: Model, inputs: Sequence[Input], options: TokenizeOptions) -> list[Prompt]:
    prompts = await model.tokenize([each.content for each in inputs], options)
    cut_left = options.truncation_side == "left"
    return [each.complete(prompt, cut_left) for each, prompt in zip(inputs, prompts, strict=True)]


async def _entry(
    model: Model, given: Any, params: SamplingParams | PoolingParams, options: Mapping[str, Any] | None, priority: int
) -> Entry:
    read = read_input(given)
    [prompt] = await tokenize_inputs(model, [read], tokenize_options(options))
    return Entry(model, prompt, params, priority, read.cache_salt)
