"""The base model, or the base with one version of an adapter: what a request is tokenized for and
runs on.
"""

import functools
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np

from manylora.catalog.catalog import Version
from manylora.chat.conversation import Conversation, Message, read_conversation
from manylora.chat.render import RenderTask, render, render_task
from manylora.chat.sandbox import TemplateSandbox
from manylora.concurrency.fair_executor import FairExecutor
from manylora.config.args import EngineArgs
from manylora.errors import RequestError
from manylora.frontend.params import LoRARequest
from manylora.protocol import ModelInfo
from manylora.tenancy.caller import current_caller
from manylora.text.chat import ChatOptions
from manylora.text.profile import TextProfile
from manylora.text.prompts import (
    Prompt,
    PromptEncoder,
    Text,
    TokenizeOptions,
    need_tokenizer,
    too_long,
)
from manylora.text.tokenizer import Tokenizer

T = TypeVar("T")
Chat = Conversation | Sequence[Mapping[str, Any]]
"""A conversation, or its messages as Chat Completions and transformers have them."""

_INLINE_CHARACTERS = 500
"""Less text than this is tokenized sooner than a thread wakes up."""
_TURN_CHARACTERS = 2**19


class ModelHandle:
    """Holds its version until `release`, or the end of a `with` block.

    Jobs keep holds of their own.
    """

    def __init__(
        self,
        args: EngineArgs,
        info: ModelInfo,
        text: TextProfile,
        sandbox: TemplateSandbox,
        threads: FairExecutor,
        version: Version[TextProfile] | None = None,
    ) -> None:
        self.args, self.info, self.text, self.sandbox, self.version = (
            args,
            info,
            text,
            sandbox,
            version,
        )
        self._threads = threads
        self.lora_request: LoRARequest | None = None
        self.adapter = adapter = version.adapter if version else None
        self.name = adapter.ref.name if adapter else None
        self.digest = adapter.ref.digest if adapter else None
        self.vocab_size = (adapter or info).vocab_size
        self.labels = (adapter and adapter.labels) or info.labels
        self.generates = info.task == "generate"
        self.max_model_len = info.max_model_len
        if text.max_length and not self.generates:
            self.max_model_len = min(self.max_model_len, text.max_length)
        self._held = version is not None
        self.runs = True
        """False if its texts are only tokenized, and so may be longer than the model takes."""

    def with_adapter(
        self, version: Version[TextProfile], request: LoRARequest | None = None
    ) -> "ModelHandle":
        target = ModelHandle(
            self.args, self.info, version.text, self.sandbox, self._threads, version
        )
        target.lora_request, target.runs = request, self.runs
        return target

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        if self.version and self._held:
            self._held = False
            self.version.release()

    @property
    def tokenizer(self) -> Tokenizer:
        return need_tokenizer(self.text, "This request")

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """Keywords of SamplingParams, from generation_config.json and the engine's settings."""
        defaults = dict(self.text.sampling_defaults)
        if isinstance(defaults.get("max_tokens"), int):
            defaults["max_tokens"] = min(defaults["max_tokens"], self.max_model_len)
        return defaults

    def check_token_ids(self, token_ids: Iterable[int], param: str) -> None:
        self.pack_ids([list(token_ids)], param)

    def pack_ids(self, lists: Iterable[list[int]], param: str) -> list["array[int]"]:
        """Checked, and in the form that the engine keeps."""
        packed = []
        try:
            for token_ids in lists:
                # Unsigned: quicker to fill, and it turns away negative numbers.
                packed.append(own := array("I"))
                own.fromlist(token_ids)
        except (TypeError, OverflowError):
            raise RequestError(
                f"{param} must hold token ids, from 0 to {self.vocab_size - 1}.", param
            ) from None
        ids = np.frombuffer(b"".join(packed), np.uint32)
        if ids.size and (wrong := int(ids.max())) >= self.vocab_size:
            owner = f"adapter {self.name!r}" if self.name else "the model"
            message = (
                f"Token id {wrong} in {param} is outside the vocabulary of {owner} (0 to "
                f"{self.vocab_size - 1})."
            )
            if self.text.tokenizer and (
                token := self.text.tokenizer.vocabulary.added_tokens.get(wrong)
            ):
                message += f" The tokenizer has it as {token!r}, but no embedding was saved for it."
            raise RequestError(message, param)
        return packed

    def check_length(self, longest: int) -> None:
        if longest > self.max_model_len - self.generates:
            raise too_long(
                longest, self.max_model_len, ", with its output" if self.generates else ""
            )

    async def run(self, work: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Do a request's work off the event loop, in its caller's turn."""
        return await self._threads.run(self._owner, functools.partial(work, *arguments, **options))

    async def tokenize(
        self, prompts: Sequence[Text], options: TokenizeOptions | None = None
    ) -> list[Prompt]:
        if self.generates or not self.text.sentences.messages:
            return await self._in_pieces(self._encoder(options).singles, prompts)
        conversations = [
            [{"role": "user", "content": text}] for text in prompts if isinstance(text, str)
        ]
        rendered = iter(
            await self.tokenize_chats(
                conversations, ChatOptions(add_generation_prompt=False), options
            )
        )
        given = iter(
            self._encoder(options).singles([ids for ids in prompts if not isinstance(ids, str)])
        )
        return [next(rendered if isinstance(prompt, str) else given) for prompt in prompts]

    @property
    def renders_pairs(self) -> bool:
        return bool(self.args.chat_template or self.text.sentences.messages)

    async def tokenize_pairs(
        self,
        queries: Sequence[Text],
        documents: Sequence[Text],
        options: TokenizeOptions | None = None,
        template: ChatOptions | None = None,
    ) -> list[Prompt]:
        """With a template, each pair is rendered as two messages, whose roles are "query" and
        "document".
        """
        options = options or TokenizeOptions()
        if not (template and template.chat_template) and not self.renders_pairs:
            # One long query is tokenized once for all its documents, but uncut it would be copied
            # for each.
            weighed = [documents] if options.truncate_prompt_tokens else None
            return await self._in_pieces(
                self._encoder(options).pairs, queries, documents, weighed=weighed
            )
        queries, documents = await self.shorten(queries, documents, options)
        conversations = [
            [{"role": "query", "content": query}, {"role": "document", "content": document}]
            for query, document in zip(queries, documents, strict=True)
        ]
        return await self.tokenize_chats(
            conversations, template or ChatOptions(add_generation_prompt=False), options
        )

    async def shorten(
        self, queries: Sequence[Text], documents: Sequence[Text], options: TokenizeOptions
    ) -> tuple[list[Text], list[Text]]:
        """Apply the limits on tokens for each query and document."""
        shorten = self._encoder(options).shorten
        return (
            await self._beside_loop(
                lambda texts: shorten(texts, options.max_tokens_per_query), queries
            ),
            await self._in_pieces(
                lambda texts: shorten(texts, options.max_tokens_per_doc), documents
            ),
        )

    async def tokenize_chats(
        self,
        chats: Sequence[Chat],
        template: ChatOptions | None = None,
        options: TokenizeOptions | None = None,
    ) -> list[Prompt]:
        """The one way from conversations to tokens, for every route and method."""
        need_tokenizer(self.text, "A chat", "messages")
        template = template or ChatOptions()
        options = options or TokenizeOptions()
        own = None if self.generates else self.text.sentences.messages
        if own:
            template = _over(own, template, options.prompt_name)
        if not template.content_format:
            template = replace(template, content_format=self.args.chat_template_content_format)
        encoder = self._encoder(
            replace(options, add_special_tokens=bool(options.add_special_tokens))
        )
        if not chats:
            return []
        sandboxed = bool(template.chat_template or self.text.own_templates)
        tasks = await self.run(self._render_tasks, chats, template)

        if self.generates or (encoder.instruction and not own):
            prompts = await self._in_pieces(encoder.singles, await self._render(tasks, sandboxed))
            return [
                each._replace(template=task.template)
                for each, task in zip(prompts, tasks, strict=True)
            ]

        variables = {**tasks[0].defaults, **tasks[0].variables}
        system = own and (variables.get("instruction") or encoder.instruction)
        if system:
            tasks = await self.run(lambda: [_with_instruction(task, system) for task in tasks])
        outlines = []
        if encoder.cuts_text and self.text.sentences.restores_suffix:
            outlines = await self._render(await self.run(_outlines, tasks[0]), sandboxed)
        texts = await self._render(tasks, sandboxed)
        return await self._in_pieces(lambda piece: encoder.rendered(piece, outlines), texts)

    def _render_tasks(self, chats: Sequence[Chat], options: ChatOptions) -> list[RenderTask]:
        defaults = self.args.default_chat_template_kwargs
        tasks = []
        for chat in chats:
            if not isinstance(chat, Conversation):
                chat = read_conversation(chat, options.tools)
            tasks.append(render_task(self.tokenizer, chat, options, defaults))
        return tasks

    async def _render(self, tasks: Sequence[RenderTask], sandboxed: bool) -> list[str]:
        if sandboxed:
            return [await self.sandbox.render(task, self._owner) for task in tasks]
        return await self.run(lambda: [render(task) for task in tasks])

    def _encoder(self, options: TokenizeOptions | None) -> PromptEncoder:
        return PromptEncoder(
            self.text, options or TokenizeOptions(), self.max_model_len, self.generates, self.runs
        )

    @property
    def _owner(self) -> Hashable:
        return current_caller().flow or (self.digest,)

    async def _beside_loop(self, work: Callable[..., T], *batches: Sequence[Text]) -> T:
        characters = sum(len(item) for batch in batches for item in batch if isinstance(item, str))
        return work(*batches) if characters < _INLINE_CHARACTERS else await self.run(work, *batches)

    async def _in_pieces(
        self,
        work: Callable[..., list[T]],
        *batches: Sequence[Text],
        weighed: Sequence[Sequence[Text]] | None = None,
    ) -> list[T]:
        """Each piece is a turn of its own, and none follows one that has given a prompt that is too
        long.
        """
        results: list[T] = []
        last: list[T] = []
        for piece in _pieces(weighed or batches):
            self.check_length(
                max([len(each.token_ids) for each in last if isinstance(each, Prompt)], default=0)
            )
            results += (last := await self._beside_loop(work, *(batch[piece] for batch in batches)))
        return results


def _pieces(batches: Sequence[Sequence[Text]]) -> Iterator[slice]:
    start = characters = 0
    for index, texts in enumerate(zip(*batches, strict=True)):
        if characters >= _TURN_CHARACTERS:
            yield slice(start, index)
            start, characters = index, 0
        characters += sum(map(len, texts))
    yield slice(start, None)


def _with_instruction(task: RenderTask, instruction: str) -> RenderTask:
    """sentence-transformers gives its prompt as a system message, which a template may ignore."""
    messages = [
        Message("system", instruction, origin="the instruction"),
        *task.conversation.messages,
    ]
    return replace(
        task, conversation=task.conversation._replace(messages=messages), optional_messages=1
    )


def _outlines(task: RenderTask) -> list[RenderTask]:
    """The chat twice, with other words in all but the system's messages.

    They end alike only in markup.
    """
    outlines = []
    for filler in ("0", "1 2 3 4"):
        messages = [
            message if message.role == "system" else replace(message, content=filler)
            for message in task.conversation.messages
        ]
        outlines.append(replace(task, conversation=task.conversation._replace(messages=messages)))
    return outlines


def _over(own: ChatOptions, asked: ChatOptions, prompt_name: str | None) -> ChatOptions:
    """A request's options over a sentence-transformers folder's.

    `encode_query` tells the template its task.
    """
    task = {"task": prompt_name} if prompt_name in ("query", "document") else {}
    return replace(
        own,
        chat_template=asked.chat_template or own.chat_template,
        add_generation_prompt=asked.add_generation_prompt or own.add_generation_prompt,
        continue_final_message=asked.continue_final_message or own.continue_final_message,
        tools=asked.tools or own.tools,
        documents=asked.documents or own.documents,
        chat_template_kwargs={
            **task,
            **(own.chat_template_kwargs or {}),
            **(asked.chat_template_kwargs or {}),
        },
    )
