"""The blocking API, for whole batches."""

import functools
import itertools
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from manylora.api import batch, feed
from manylora.api.inputs import (
    PromptType,
    list_prompts,
    per_prompt,
    read_input,
    read_scored_input,
    tokenize_inputs,
    tokenize_options,
)
from manylora.api.llm_engine import LLMEngine
from manylora.api.loop import EngineLoop
from manylora.config.args import EngineArgs
from manylora.engine.channel import ChannelFactory
from manylora.errors import RequestError
from manylora.frontend.checks import paired
from manylora.frontend.engine_params import check_task
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.outputs import PoolingRequestOutput, RequestOutput
from manylora.frontend.params import LoRARequest, PoolingParams, SamplingParams
from manylora.tenancy.caller import OPERATOR
from manylora.text.chat import ChatOptions
from manylora.text.prompts import Prompt
from manylora.text.unicode import check_unicode

Message = Mapping[str, Any]
Prompts = PromptType | Sequence[PromptType]
Loras = LoRARequest | Sequence[LoRARequest | None] | None
Samplings = SamplingParams | Sequence[SamplingParams] | None
Poolings = PoolingParams | Sequence[PoolingParams] | None
Options = Mapping[str, Any] | None
ProgressBar = bool | Callable[..., Any]


class LLM:
    """A base model that answers batches of prompts, each with its own adapter or none.

    The settings are those of EngineArgs.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        channel: ChannelFactory | None = None,
        **settings: Any,
    ) -> None:
        self._loop = EngineLoop(EngineArgs(model, **settings), channel)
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
        use_tqdm: ProgressBar = True,
        lora_request: Loras = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Options = None,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
    ) -> list[RequestOutput]:
        if prompts is not None and prompt_token_ids is not None:
            raise RequestError("Give prompts or prompt_token_ids, not both.", "prompt")
        given = prompts if prompt_token_ids is None else prompt_token_ids
        return self._run_prompts(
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
        use_tqdm: ProgressBar = True,
        lora_request: Loras = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Options = None,
        tokenization_kwargs: Options = None,
        mm_processor_kwargs: Options = None,
    ) -> list[RequestOutput]:
        """One conversation or a list of them. Each is rendered with its own adapter's template."""
        is_batch = isinstance(messages, list | tuple) and all(
            isinstance(each, list | tuple) for each in messages
        )
        conversations: Any = messages if is_batch else [messages]
        check_unicode(conversations, "messages")
        check_unicode(tools, "tools")
        check_unicode(chat_template, "chat_template")
        check_unicode(chat_template_kwargs, "chat_template_kwargs")
        options = tokenize_options(tokenization_kwargs)
        if mm_processor_kwargs:
            options = replace(options, mm_processor_kwargs=mm_processor_kwargs)
        content_format = (
            None if chat_template_content_format == "auto" else chat_template_content_format
        )
        template = ChatOptions(
            chat_template=chat_template,
            content_format=content_format,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )

        def tokenize(model: ModelHandle, indices: list[int]) -> Awaitable[list[Prompt]]:
            return model.tokenize_chats(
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
        use_tqdm: ProgressBar = True,
        lora_request: Loras = None,
        pooling_task: str | None = None,
        tokenization_kwargs: Options = None,
    ) -> list[PoolingRequestOutput]:
        """Return embeddings or class scores, whichever the model makes, in `.outputs.data`."""
        task = PoolingParams(task=pooling_task).task
        return self._run_prompts(
            task, prompts, pooling_params, lora_request, tokenization_kwargs, use_tqdm
        )

    def embed(
        self,
        prompts: Prompts,
        *,
        use_tqdm: ProgressBar = True,
        pooling_params: Poolings = None,
        lora_request: Loras = None,
        tokenization_kwargs: Options = None,
    ) -> list[PoolingRequestOutput]:
        return self._run_prompts(
            "embed", prompts, pooling_params, lora_request, tokenization_kwargs, use_tqdm
        )

    def classify(
        self,
        prompts: Prompts,
        *,
        use_tqdm: ProgressBar = True,
        pooling_params: Poolings = None,
        lora_request: Loras = None,
        tokenization_kwargs: Options = None,
    ) -> list[PoolingRequestOutput]:
        return self._run_prompts(
            "classify", prompts, pooling_params, lora_request, tokenization_kwargs, use_tqdm
        )

    def score(
        self,
        data_1: Prompts,
        data_2: Prompts,
        /,
        *,
        use_tqdm: ProgressBar = True,
        pooling_params: PoolingParams | None = None,
        lora_request: Loras = None,
        tokenization_kwargs: Options = None,
        chat_template: str | None = None,
    ) -> list[PoolingRequestOutput]:
        """Score documents against one query, or one each, with a cross-encoder or an embedder."""
        check_unicode(chat_template, "chat_template")
        documents = [read_scored_input(each, "a document") for each in list_prompts(data_2)]
        given = [read_scored_input(each, "a query") for each in list_prompts(data_1)]
        queries = paired(given, documents)
        options = tokenize_options(tokenization_kwargs)
        template = ChatOptions(chat_template=chat_template, add_generation_prompt=False)

        def pairs(indices: list[int]) -> tuple[list[Any], list[Any]]:
            return [queries[index] for index in indices], [documents[index] for index in indices]

        def tokenize(model: ModelHandle, indices: list[int]) -> Awaitable[list[Prompt]]:
            return model.tokenize_pairs(*pairs(indices), options, template)

        def similarities(
            model: ModelHandle, indices: list[int]
        ) -> Awaitable[list[PoolingRequestOutput]]:
            return self._engine.score(model, *pairs(indices), pooling_params, options)

        if self._engine.info.task != "embed":
            return self._run(
                tokenize, "score", [""] * len(documents), pooling_params, lora_request, use_tqdm
            )
        loras = per_prompt(lora_request, len(documents), "lora_request")
        return self._numbered(self._loop.call(batch.for_each(self._engine, similarities, loras)))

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

    def _run_prompts(
        self,
        task: str | None,
        prompts: Any,
        params: Any,
        loras: Loras,
        tokenization_kwargs: Options,
        bar: ProgressBar,
        priority: Any = None,
    ) -> list[Any]:
        prompts = list_prompts(prompts)
        options = tokenize_options(tokenization_kwargs)
        salts = [""] * len(prompts)

        def tokenize(model: ModelHandle, indices: list[int]) -> Awaitable[list[Prompt]]:
            inputs = [read_input(prompts[index]) for index in indices]
            for index, each in zip(indices, inputs, strict=True):
                salts[index] = each.cache_salt
            return tokenize_inputs(model, inputs, options)

        return self._run(tokenize, task, salts, params, loras, bar, priority)

    def _run(
        self,
        tokenize: batch.Work[Prompt],
        task: str | None,
        salts: list[str],
        params: Any,
        loras: Loras,
        bar: ProgressBar,
        priority: Any = None,
    ) -> list[Any]:
        """Run a call that has one salt for each prompt. A `task` of None is any kind of pooling."""
        if task == "generate":
            params_name = "sampling_params"
            run_call = batch.generate
        else:
            params_name = "pooling_params"
            run_call = feed.pool
        count = len(salts)
        call = batch.CallArguments(
            tokenize=tokenize,
            loras=per_prompt(loras, count, "lora_request"),
            params=per_prompt(params, count, params_name),
            priorities=per_prompt(priority or 0, count, "priority"),
            salts=salts,
        )

        async def run() -> list[Any]:
            base = await self._engine.resolve(None, OPERATOR)
            check_task(base, task)
            return await run_call(self._engine, call)

        if not bar:
            return self._numbered(self._loop.call(run()))

        from tqdm.auto import tqdm

        make_bar = bar if callable(bar) else tqdm
        with make_bar(total=count, desc="Processed prompts", dynamic_ncols=True) as progress:

            def advance() -> None:
                progress.update(max(call.finished - progress.n, 0))

            results = self._loop.call(run(), on_tick=advance)
            advance()
        return self._numbered(results)

    def _numbered(self, results: list[Any]) -> list[Any]:
        for index, result in enumerate(results):
            result.index = index
            result.request_id = str(next(self._request_ids))
        return results
