"""Turns texts, pairs and chats into prompts for one model, without holding up the event loop."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from manylora.chat.conversation import Conversation, Message, read_conversation
from manylora.chat.render import RenderTask, render, render_task
from manylora.chat.sandbox import TemplateSandbox
from manylora.concurrency.fair_executor import FairExecutor
from manylora.config.args import EngineArgs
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

T = TypeVar("T")
Chat = Conversation | Sequence[Mapping[str, Any]]
"""A conversation, or its messages as Chat Completions and transformers have them."""

_INLINE_CHARACTERS = 500
"""Less text than this is tokenized sooner than a thread wakes up."""
_PIECE_CHARACTERS = 2**19
"""A large batch gives up its thread after this much text, so that other callers get their share."""


@dataclass(frozen=True)
class TextWorkers:
    """Where the text of all requests is worked on."""

    threads: FairExecutor
    sandbox: TemplateSandbox


@dataclass
class InputProcessor:
    """Processes the inputs of a model that generates."""

    generates: ClassVar[bool] = True

    args: EngineArgs
    text: TextProfile
    workers: TextWorkers
    digest: str | None
    max_model_len: int
    must_fit: bool
    """False if the texts are only tokenized, and so may be longer than the model takes."""
    flow: str
    """The caller's fair queue, if it has one."""

    async def run(self, work: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Do a request's work on a thread, which callers share fairly."""
        call = functools.partial(work, *arguments, **options)
        return await self.workers.threads.run(self._fairness_key(), call)

    def check_length(self, num_tokens: int) -> None:
        if num_tokens >= self.max_model_len:
            raise too_long(num_tokens, self.max_model_len, ", with its output")

    async def tokenize(self, prompts: Sequence[Text], options: TokenizeOptions) -> list[Prompt]:
        return await self._in_pieces(self._encoder(options).singles, prompts)

    @property
    def renders_pairs(self) -> bool:
        return bool(self.args.chat_template or self.text.sentences.messages)

    async def tokenize_pairs(
        self,
        queries: Sequence[Text],
        documents: Sequence[Text],
        options: TokenizeOptions,
        template: ChatOptions | None,
    ) -> list[Prompt]:
        """A template gets each pair as two messages, whose roles are "query" and "document"."""
        has_template = template is not None and template.chat_template
        if not has_template and not self.renders_pairs:
            # A long query is tokenized once for all its documents, so it does not count towards a
            # piece's size. Uncut, though, its tokens would be copied for each of them.
            counted = [documents] if options.truncate_prompt_tokens else None
            encode = self._encoder(options).pairs
            return await self._in_pieces(encode, queries, documents, counted=counted)
        queries, documents = await self.shorten(queries, documents, options)
        chats = [
            [{"role": "query", "content": query}, {"role": "document", "content": document}]
            for query, document in zip(queries, documents, strict=True)
        ]
        template = template or ChatOptions(add_generation_prompt=False)
        return await self.tokenize_chats(chats, template, options)

    async def shorten(
        self, queries: Sequence[Text], documents: Sequence[Text], options: TokenizeOptions
    ) -> tuple[list[Text], list[Text]]:
        """Apply the limits on tokens for each query and document."""
        encoder = self._encoder(options)
        cut_queries = functools.partial(encoder.shorten, most=options.max_tokens_per_query)
        cut_documents = functools.partial(encoder.shorten, most=options.max_tokens_per_doc)
        short_queries = await self._run_unless_small(cut_queries, queries)
        short_documents = await self._in_pieces(cut_documents, documents)
        return short_queries, short_documents

    async def tokenize_chats(
        self, chats: Sequence[Chat], template: ChatOptions, options: TokenizeOptions
    ) -> list[Prompt]:
        """The one way from conversations to tokens, for every route and method."""
        need_tokenizer(self.text, "A chat", "messages")
        template = self._chat_options(template, options)
        if not template.content_format:
            template = replace(template, content_format=self.args.chat_template_content_format)
        # A template writes the special tokens itself.
        options = replace(options, add_special_tokens=bool(options.add_special_tokens))
        encoder = self._encoder(options)
        if not chats:
            return []
        sandboxed = bool(template.chat_template or self.text.own_templates)
        tasks = await self.run(self._render_tasks, chats, template)
        return await self._encode_chats(tasks, encoder, sandboxed)

    def _chat_options(self, template: ChatOptions, options: TokenizeOptions) -> ChatOptions:
        return template

    async def _encode_chats(
        self, tasks: list[RenderTask], encoder: PromptEncoder, sandboxed: bool
    ) -> list[Prompt]:
        texts = await self._render(tasks, sandboxed)
        prompts = await self._in_pieces(encoder.singles, texts)
        return [
            prompt._replace(template=task.template)
            for prompt, task in zip(prompts, tasks, strict=True)
        ]

    def _render_tasks(self, chats: Sequence[Chat], options: ChatOptions) -> list[RenderTask]:
        tokenizer = need_tokenizer(self.text, "A chat", "messages")
        defaults = self.args.default_chat_template_kwargs
        tasks = []
        for chat in chats:
            if not isinstance(chat, Conversation):
                chat = read_conversation(chat, options.tools)
            tasks.append(render_task(tokenizer, chat, options, defaults))
        return tasks

    async def _render(self, tasks: Sequence[RenderTask], sandboxed: bool) -> list[str]:
        if sandboxed:
            return [await self.workers.sandbox.render(task, self._fairness_key()) for task in tasks]
        return await self.run(lambda: [render(task) for task in tasks])

    def _encoder(self, options: TokenizeOptions) -> PromptEncoder:
        return PromptEncoder(self.text, options, self.max_model_len, self.generates, self.must_fit)

    def _fairness_key(self) -> Hashable:
        """Work counts against its tenant, or else against its adapter."""
        return self.flow or (self.digest,)

    async def _run_unless_small(self, work: Callable[..., T], *batches: Sequence[Text]) -> T:
        characters = sum(len(item) for batch in batches for item in batch if isinstance(item, str))
        if characters < _INLINE_CHARACTERS:
            return work(*batches)
        return await self.run(work, *batches)

    async def _in_pieces(
        self,
        work: Callable[..., list[T]],
        *batches: Sequence[Text],
        counted: Sequence[Sequence[Text]] | None = None,
    ) -> list[T]:
        """Apply `work` to parallel batches, a piece at a time, sized by the `counted` batches.

        A prompt that is too long stops the pieces after its own.
        """
        results: list[T] = []
        latest: list[T] = []
        for piece in _pieces(counted or batches):
            lengths = [len(item.token_ids) for item in latest if isinstance(item, Prompt)]
            self.check_length(max(lengths, default=0))
            latest = await self._run_unless_small(work, *(batch[piece] for batch in batches))
            results += latest
        return results


class PoolingInputProcessor(InputProcessor):
    """Also renders inputs as a sentence-transformers folder asks."""

    generates = False

    def check_length(self, num_tokens: int) -> None:
        if num_tokens > self.max_model_len:
            raise too_long(num_tokens, self.max_model_len)

    async def tokenize(self, prompts: Sequence[Text], options: TokenizeOptions) -> list[Prompt]:
        if not self.text.sentences.messages:
            return await super().tokenize(prompts, options)
        chats = [[{"role": "user", "content": text}] for text in prompts if isinstance(text, str)]
        template = ChatOptions(add_generation_prompt=False)
        from_text = iter(await self.tokenize_chats(chats, template, options))
        token_lists = [ids for ids in prompts if not isinstance(ids, str)]
        from_ids = iter(self._encoder(options).singles(token_lists))
        return [next(from_text if isinstance(prompt, str) else from_ids) for prompt in prompts]

    def _chat_options(self, template: ChatOptions, options: TokenizeOptions) -> ChatOptions:
        """Lay a request's options over those of the sentence-transformers folder."""
        own = self.text.sentences.messages
        if not own:
            return template
        variables: dict[str, Any] = {}
        if options.prompt_name in ("query", "document"):  # as `encode_query` tells the template
            variables["task"] = options.prompt_name
        variables.update(own.chat_template_kwargs or {})
        variables.update(template.chat_template_kwargs or {})
        return replace(
            own,
            chat_template=template.chat_template or own.chat_template,
            add_generation_prompt=template.add_generation_prompt or own.add_generation_prompt,
            continue_final_message=template.continue_final_message or own.continue_final_message,
            tools=template.tools or own.tools,
            documents=template.documents or own.documents,
            chat_template_kwargs=variables,
        )

    async def _encode_chats(
        self, tasks: list[RenderTask], encoder: PromptEncoder, sandboxed: bool
    ) -> list[Prompt]:
        if self.text.sentences.messages:
            variables = {**tasks[0].defaults, **tasks[0].variables}
            instruction = variables.get("instruction") or encoder.instruction
            if instruction:
                tasks = await self.run(_with_instruction, tasks, instruction)
        elif encoder.instruction:  # it goes in front of the rendered text
            return await super()._encode_chats(tasks, encoder, sandboxed)

        outlines = []
        if encoder.cuts_text and self.text.sentences.restores_suffix:
            outline_tasks = await self.run(_outlines, tasks[0])
            outlines = await self._render(outline_tasks, sandboxed)
        texts = await self._render(tasks, sandboxed)
        return await self._in_pieces(functools.partial(encoder.rendered, outlines=outlines), texts)


def _pieces(batches: Sequence[Sequence[Text]]) -> Iterator[slice]:
    start = 0
    characters = 0
    for index, texts in enumerate(zip(*batches, strict=True)):
        if characters >= _PIECE_CHARACTERS:
            yield slice(start, index)
            start = index
            characters = 0
        characters += sum(map(len, texts))
    yield slice(start, None)


def _with_messages(task: RenderTask, messages: list[Message]) -> RenderTask:
    return replace(task, conversation=task.conversation._replace(messages=messages))


def _with_instruction(tasks: list[RenderTask], instruction: str) -> list[RenderTask]:
    """sentence-transformers gives its prompt as a system message, which a template may ignore."""
    instructed = []
    for task in tasks:
        system = Message("system", instruction, origin="the instruction")
        task = _with_messages(task, [system, *task.conversation.messages])
        instructed.append(replace(task, optional_messages=1))
    return instructed


def _outlines(task: RenderTask) -> list[RenderTask]:
    """The chat twice, with other words in all but the system's messages.

    Whatever the two have in common at their ends is the template's markup.
    """
    outlines = []
    for filler in ("0", "1 2 3 4"):
        messages = [
            message if message.role == "system" else replace(message, content=filler)
            for message in task.conversation.messages
        ]
        outlines.append(_with_messages(task, messages))
    return outlines
