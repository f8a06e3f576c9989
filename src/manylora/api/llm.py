"""The blocking API, for whole batches."""

import functools
import itertools
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Self

from manylora.api import batch, feed
from manylora.api.inputs import (
    PromptType,
    list_prompts,
    per_prompt,
    read_input,
    tokenize_inputs,
    tokenize_options,
)
from manylora.api.llm_engine import LLMEngine
from manylora.api.loop import Loop
from manylora.config.args import EngineArgs
from manylora.engine.channel import ChannelFactory
from manylora.errors import RequestError
from manylora.frontend.checks import check_task, paired
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.outputs import PoolingRequestOutput, RequestOutput
from manylora.frontend.params import LoRARequest, PoolingParams, SamplingParams
from manylora.text.chat import ChatOptions
from manylora.text.prompts import Prompt

Message = Mapping[str, Any]
Prompts = PromptType | Sequence[PromptType]
Loras = LoRARequest | Sequence[LoRARequest | None] | None
Samplings = SamplingParams | Sequence[SamplingParams] | None
Poolings = PoolingParams | Sequence[PoolingParams] | None
Options = Mapping[str, Any] | None
Bar = bool | Callable[..., Any]


class LLM:
    """A base model that answers batches of prompts, each with its own adapter or none.

    Takes any of EngineArgs.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        channel: ChannelFactory | None = None,
        **settings: Any,
    ) -> None:
        self._loop = Loop(EngineArgs(model, **settings), channel)
        self._engine = self._loop.engine
        self.llm_engine = LLMEngine(self._loop)
        self._request_ids = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Stop the engine and free its memory. Dropping the last reference does the same."""
        self._loop.stop()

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
        return self._complete(
            "generate",
            given,
            sampling_params,
            lora_request,
            tokenization_kwargs,
            use_tqdm,
            priority,
        )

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
        is_batch = isinstance(messages, list | tuple) and all(
            isinstance(each, list | tuple) for each in messages
        )
        conversations: Any = messages if is_batch else [messages]
        options = tokenize_options(tokenization_kwargs)
        template = ChatOptions(
            chat_template=chat_template,
            content_format=None
            if chat_template_content_format == "auto"
            else chat_template_content_format,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )

        def tokenize(target: ModelHandle, indices: list[int]) -> Awaitable[list[Prompt]]:
            return target.tokenize_chats(
                [conversations[index] for index in indices], template, options
            )

        salts = [""] * len(conversations)
        return self._run(
            tokenize, "generate", salts, sampling_params, lora_request, use_tqdm, priority
        )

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
        return self._complete(
            task, prompts, pooling_params, lora_request, tokenization_kwargs, use_tqdm
        )

    def embed(
        self,
        prompts: Prompts,
        *,
        use_tqdm: Bar = True,
        pooling_params: Poolings = None,
        lora_request: Loras = None,
        tokenization_kwargs: Options = None,
    ) -> list[PoolingRequestOutput]:
        return self._complete(
            "embed", prompts, pooling_params, lora_request, tokenization_kwargs, use_tqdm
        )

    def classify(
        self,
        prompts: Prompts,
        *,
        use_tqdm: Bar = True,
        pooling_params: Poolings = None,
        lora_request: Loras = None,
        tokenization_kwargs: Options = None,
    ) -> list[PoolingRequestOutput]:
        return self._complete(
            "classify", prompts, pooling_params, lora_request, tokenization_kwargs, use_tqdm
        )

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
        """Score one query, or a query each, against documents: with a cross-encoder, or by an
        embedder's cosine.
        """
        documents = [read_input(each).content for each in list_prompts(data_2)]
        queries = paired([read_input(each).content for each in list_prompts(data_1)], documents)
        options = tokenize_options(tokenization_kwargs)
        template = ChatOptions(chat_template=chat_template, add_generation_prompt=False)

        def pairs(indices: list[int]) -> tuple[list[Any], list[Any]]:
            return [queries[index] for index in indices], [documents[index] for index in indices]

        def tokenize(target: ModelHandle, indices: list[int]) -> Awaitable[list[Prompt]]:
            return target.tokenize_pairs(*pairs(indices), options, template)

        def cosines(
            target: ModelHandle, indices: list[int]
        ) -> Awaitable[list[PoolingRequestOutput]]:
            return self._engine.score(target, *pairs(indices), pooling_params, options)

        if self._engine.info.task != "embed":
            return self._run(
                tokenize, "score", [""] * len(documents), pooling_params, lora_request, use_tqdm
            )
        loras = per_prompt(lora_request, len(documents), "lora_request")
        return self._numbered(self._loop.call(batch.for_each(self._engine, cosines, loras)))

    def get_tokenizer(self) -> Any:
        """A copy of the base model's transformers tokenizer."""
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._engine.base.sampling_defaults)

    def reset_prefix_cache(self) -> bool:
        return self._loop.call(self._engine.reset_prefix_cache())

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self._engine.copy_tokenizer()

    def _complete(
        self,
        task: str | None,
        prompts: Any,
        params: Any,
        loras: Loras,
        given: Options,
        bar: Bar,
        priority: Any = None,
    ) -> list[Any]:
        prompts, options = list_prompts(prompts), tokenize_options(given)
        salts = [""] * len(prompts)

        def tokenize(target: ModelHandle, indices: list[int]) -> Awaitable[list[Prompt]]:
            inputs = [read_input(prompts[index]) for index in indices]
            for index, each in zip(indices, inputs, strict=True):
                salts[index] = each.cache_salt
            return tokenize_inputs(target, inputs, options)

        return self._run(tokenize, task, salts, params, loras, bar, priority)

    def _run(
        self,
        tokenize: batch.Work[Prompt],
        task: str | None,
        salts: list[str],
        params: Any,
        loras: Loras,
        bar: Bar,
        priority: Any = None,
    ) -> list[Any]:
        count = len(salts)
        call = batch.Call(
            tokenize,
            per_prompt(loras, count, "lora_request"),
            per_prompt(
                params, count, "sampling_params" if task == "generate" else "pooling_params"
            ),
            per_prompt(priority or 0, count, "priority"),
            salts,
        )

        async def run() -> list[Any]:
            check_task(await self._engine.resolve(None), task)
            return await (batch.generate if task == "generate" else feed.pool)(self._engine, call)

        if not bar:
            return self._numbered(self._loop.call(run()))
        from tqdm.auto import tqdm

        with (bar if callable(bar) else tqdm)(
            total=count, desc="Processed prompts", dynamic_ncols=True
        ) as shown:

            def advance() -> None:
                shown.update(max(call.finished - shown.n, 0))

            results = self._loop.call(run(), advance)
            advance()
        return self._numbered(results)

    def _numbered(self, results: list[Any]) -> list[Any]:
        for index, result in enumerate(results):
            result.index, result.request_id = index, str(next(self._request_ids))
        return results
