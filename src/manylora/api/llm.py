"""The blocking API: an AsyncLLM on a private event loop, with the engine on a thread of this process."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from manylora.api.args import EngineArgs
from manylora.api.async_llm import AsyncLLM, ModelConfig, by_model, tokenize_inputs
from manylora.api.channel import ChannelFactory, ThreadChannel
from manylora.api.checks import check_task
from manylora.api.inputs import PromptType, paired, per_prompt, read_inputs, tokenize_options
from manylora.api.job import Job
from manylora.api.model import Model
from manylora.api.outputs import PoolingRequestOutput, RequestOutput
from manylora.api.params import LoRARequest, PoolingParams, SamplingParams
from manylora.api.sequence import Entry
from manylora.errors import EngineDeadError, RequestError
from manylora.protocol import ModelInfo, Stats
from manylora.text.chat import ChatOptions, Message
from manylora.text.prompts import Prompt

T = TypeVar("T")
Prompts = PromptType | Sequence[PromptType]
Loras = LoRARequest | Sequence[LoRARequest | None] | None
Samplings = SamplingParams | Sequence[SamplingParams] | None
Poolings = PoolingParams | Sequence[PoolingParams] | None
Options = Mapping[str, Any] | None
Bar = bool | Callable[..., Any]
Tokenize = Callable[[Model, list[int]], Awaitable[list[Prompt]]]

_BAR_SECONDS = 0.2
_FIRST_PART = 256
_LAUNCH_SECONDS = 0.01
"""After each part of a call, the engine's thread has the GIL to itself for this long, to launch steps."""


class _Batches(AsyncLLM):
    """Runs a whole call together, whatever its mix of adapters."""

    _online = False

    def _local_channel(self) -> ChannelFactory:
        return ThreadChannel

    async def run(
        self,
        tokenize: Tokenize,
        task: str | None,
        loras: Sequence[LoRARequest | None],
        params: Sequence[Any],
        priorities: Sequence[int],
        salts: Sequence[str],
        jobs: list[Job],
    ) -> list[Any]:
        check_task(await self.resolve(None), task)
        parts = [range(len(loras))] if task == "generate" else _growing_parts(len(loras))
        with contextlib.ExitStack() as running:  # an error in one part aborts the others
            async with self._open_all(loras) as models:
                defaults = {
                    model: SamplingParams(**model.sampling_defaults) if model.generates else PoolingParams()
                    for model in set(models)
                }
                params = [defaults[model] if own is None else own for model, own in zip(models, params, strict=True)]
                for part in parts:
                    if jobs:
                        await asyncio.sleep(_LAUNCH_SECONDS)
                    prompts = await by_model(models, tokenize, part)
                    entries = [
                        Entry(models[at], prompt, params[at], priorities[at], salts[at])
                        for at, prompt in zip(part, prompts, strict=True)
                    ]
                    jobs.append(running.enter_context(await self._start(entries, "", streams=False)))
            return [result for job in jobs for result in await job.results()]

    async def run_scores(self, score: Callable[[Model, list[int]], Any], loras: Sequence[Any]) -> list[Any]:
        async with self._open_all(loras) as models:
            return await by_model(models, score, range(len(models)))


def _growing_parts(count: int) -> Iterator[range]:
    """The device works on a pooling call's first inputs while the later ones are tokenized and checked."""
    stop = 0
    while (start := stop) < count:
        stop = min(count, start + max(_FIRST_PART, start // 4))
        yield range(start, stop)


class LLMEngine:
    """`LLM.llm_engine`: the adapters that an LLM holds, and its load."""

    def __init__(self, args: EngineArgs, channel: ChannelFactory | None) -> None:
        self._engine = _Batches(args, channel=channel)
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_run_loop, args=[self._loop], name="manylora-front-end", daemon=True)
        thread.start()
        self._stop = weakref.finalize(self, _stop, self._engine, self._loop, thread)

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

    def remove_lora(self, lora_id: int) -> bool:
        return self._call(self._engine.remove_lora(lora_id))

    def list_loras(self) -> set[int]:
        return self._call(self._engine.list_loras())

    def pin_lora(self, lora_id: int) -> bool:
        return self._call(self._engine.pin_lora(lora_id))

    def _call(self, coroutine: Coroutine[Any, Any, T], on_tick: Callable[[], None] = lambda: None) -> T:
        """Wait for a coroutine on the private loop. Ctrl-C cancels it, which aborts its requests."""
        if not self._stop.alive:
            coroutine.close()
            raise EngineDeadError("The engine was shut down.")
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            while not concurrent.futures.wait([future], _BAR_SECONDS).done:
                if self._loop.is_closed() and (future.cancelled() or not future.done()):
                    raise EngineDeadError("The engine was shut down.")
                on_tick()
            return future.result()
        finally:
            future.cancel()
            del future  # an error's traceback holds this frame, and the future holds the error


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()


def _stop(engine: AsyncLLM, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    engine.shutdown()
    loop.call_soon_threadsafe(loop.stop)
    if not threading.current_thread().name.startswith(("manylora", "asyncio")):  # the collector runs anywhere
        thread.join()


class LLM:
    """A base model that answers batches of prompts, each with its own adapter or none. Takes any of EngineArgs."""

    def __init__(
        self, model: str | os.PathLike[str], *, channel: ChannelFactory | None = None, **settings: Any
    ) -> None:
        self.llm_engine = LLMEngine(EngineArgs(model, **settings), channel)
        self._engine = self.llm_engine._engine
        self._request_ids = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Stop the engine and free its memory. Dropping the last reference does the same."""
        self.llm_engine._stop()

    def generate(
        self,
        prompts: Prompts | None = None,
        sampling_params: Samplings = None,
        *,
        use_tqdm: Bar = True,
        lora_request: Loras = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Options = None,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
    ) -> list[RequestOutput]:
        if prompts is not None and prompt_token_ids is not None:
            raise RequestError("Give prompts or prompt_token_ids, not both.", "prompt")
        given = prompts if prompt_token_ids is None else prompt_token_ids
        return self._complete("generate", given, sampling_params, lora_request, tokenization_kwargs, use_tqdm, priority)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Samplings = None,
        use_tqdm: Bar = True,
        lora_request: Loras = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Options = None,
        tokenization_kwargs: Options = None,
    ) -> list[RequestOutput]:
        """One conversation or a list of them. Each is rendered with its own adapter's template."""
        is_batch = isinstance(messages, list | tuple) and all(isinstance(each, list | tuple) for each in messages)
        conversations: Any = messages if is_batch else [messages]
        options = tokenize_options(tokenization_kwargs)
        template = ChatOptions(
            chat_template=chat_template,
            content_format=None if chat_template_content_format == "auto" else chat_template_content_format,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )

        def tokenize(model: Model, indices: list[int]) -> Awaitable[list[Prompt]]:
            return model.tokenize_chats([conversations[index] for index in indices], template, options)

        salts = [""] * len(conversations)
        return self._run(tokenize, "generate", salts, sampling_params, lora_request, use_tqdm, priority)

    def encode(
        self,
        prompts: Prompts,
        pooling_params: Poolings = None,
        *,
        use_tqdm: Bar = True,
        lora_request: Loras = None,
        pooling_task: str | None = None,
        tokenization_kwargs: Options = None,
    ) -> list[PoolingRequestOutput]:
        """Whichever the model makes, embeddings or class scores, in `.outputs.data`."""
        task = PoolingParams(task=pooling_task).task
        return self._complete(task, prompts, pooling_params, lora_request, tokenization_kwargs, use_tqdm)

    def embed(
        self,
        prompts: Prompts,
        *,
        use_tqdm: Bar = True,
        pooling_params: Poolings = None,
        lora_request: Loras = None,
        tokenization_kwargs: Options = None,
    ) -> list[PoolingRequestOutput]:
        return self._complete("embed", prompts, pooling_params, lora_request, tokenization_kwargs, use_tqdm)

    def classify(
        self,
        prompts: Prompts,
        *,
        use_tqdm: Bar = True,
        pooling_params: Poolings = None,
        lora_request: Loras = None,
        tokenization_kwargs: Options = None,
    ) -> list[PoolingRequestOutput]:
        return self._complete("classify", prompts, pooling_params, lora_request, tokenization_kwargs, use_tqdm)

    def score(
        self,
        data_1: Prompts,
        data_2: Prompts,
        /,
        *,
        use_tqdm: Bar = True,
        pooling_params: PoolingParams | None = None,
        lora_request: Loras = None,
        tokenization_kwargs: Options = None,
        chat_template: str | None = None,
    ) -> list[PoolingRequestOutput]:
        """Score one query, or a query each, against documents: with a cross-encoder, or by an embedder's cosine."""
        documents = [each.content for each in read_inputs(data_2)]
        queries = paired([each.content for each in read_inputs(data_1)], documents)
        options = tokenize_options(tokenization_kwargs)
        template = ChatOptions(chat_template=chat_template, add_generation_prompt=False)

        def pairs(indices: list[int]) -> tuple[list[Any], list[Any]]:
            return [queries[index] for index in indices], [documents[index] for index in indices]

        def tokenize(model: Model, indices: list[int]) -> Awaitable[list[Prompt]]:
            return model.tokenize_pairs(*pairs(indices), options, template)

        def cosines(model: Model, indices: list[int]) -> Awaitable[list[PoolingRequestOutput]]:
            return self._engine.score(model, *pairs(indices), pooling_params, options)

        if self._engine.info.task != "embed":
            return self._run(tokenize, "score", [""] * len(documents), pooling_params, lora_request, use_tqdm)
        loras = per_prompt(lora_request, len(documents), "lora_request")
        return self._numbered(self.llm_engine._call(self._engine.run_scores(cosines, loras)))

    def get_tokenizer(self) -> Any:
        """A copy of the base model's transformers tokenizer."""
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self.llm_engine._call(self._engine.resolve(None)).sampling_defaults)

    def reset_prefix_cache(self) -> bool:
        return self.llm_engine._call(self._engine.reset_prefix_cache())

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self._engine._copy_tokenizer()

    def _complete(
        self, task: str | None, prompts: Any, params: Any, loras: Loras, given: Options, bar: Bar, priority: Any = None
    ) -> list[Any]:
        inputs, options = read_inputs(prompts), tokenize_options(given)

        def tokenize(model: Model, indices: list[int]) -> Awaitable[list[Prompt]]:
            return tokenize_inputs(model, [inputs[index] for index in indices], options)

        return self._run(tokenize, task, [each.cache_salt for each in inputs], params, loras, bar, priority)

    def _run(
        self,
        tokenize: Tokenize,
        task: str | None,
        salts: list[str],
        params: Any,
        loras: Loras,
        bar: Bar,
        priority: Any = None,
    ) -> list[Any]:
        count = len(salts)
        jobs: list[Job] = []
        columns = (
            per_prompt(loras, count, "lora_request"),
            per_prompt(params, count, "sampling_params" if task == "generate" else "pooling_params"),
            per_prompt(priority or 0, count, "priority"),
        )
        work = self._engine.run(tokenize, task, *columns, salts, jobs)
        if not bar:
            return self._numbered(self.llm_engine._call(work))
        from tqdm.auto import tqdm

        with (bar if callable(bar) else tqdm)(total=count, desc="Processed prompts", dynamic_ncols=True) as shown:

            def advance() -> None:
                shown.update(sum(job.finished_prompts for job in jobs) - shown.n)

            results = self.llm_engine._call(work, advance)
            advance()
        return self._numbered(results)

    def _numbered(self, results: list[Any]) -> list[Any]:
        for index, result in enumerate(results):
            result.index, result.request_id = index, str(next(self._request_ids))
        return results
