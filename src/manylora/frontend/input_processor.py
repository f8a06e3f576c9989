"""Turns texts, pairs and chats into prompts for one model, without holding up the event loop."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

from manylora.chat.adapt import ImageMarkup
from manylora.chat.conversation import (
    Conversation,
    Message,
    image_part,
    is_image,
    read_conversation,
    text_part,
)
from manylora.chat.images import refuse_typed, take_images
from manylora.chat.render import RenderTask, render, render_task
from manylora.chat.sandbox import TemplateSandbox
from manylora.concurrency.fair_executor import FairExecutor
from manylora.config.args import EngineArgs
from manylora.errors import RequestError
from manylora.frontend.images import CallImages, ImagePrompt, ImageWorkers
from manylora.images.source import ImageSource
from manylora.tenancy.caller import Caller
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
Scored = Text | Message
"""A query or a document. One that has parts, such as images, is a message."""
Input = Text | Message | ImagePrompt

_INLINE_CHARACTERS = 500
"""Less text than this is tokenized sooner than a thread wakes up."""
_PIECE_CHARACTERS = 2**19
"""A large batch gives up its thread after this much text, so that other callers get their share."""
_MAX_PAIRED_PARTS = 2**15
"""Each pair repeats the query's parts, so a small body could make millions."""


@dataclass(frozen=True)
class TextWorkers:
    """Where the text of all requests is worked on."""

    threads: FairExecutor
    sandbox: TemplateSandbox
    images: ImageWorkers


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
    caller: Caller
    held: ExitStack = field(default_factory=ExitStack)
    """The room that the images of its prompts take, until a job takes that over."""

    async def run(self, work: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Do a request's work on a thread, which callers share fairly."""
        call = functools.partial(work, *arguments, **options)
        return await self.workers.threads.run(self._fairness_key(), call)

    def check_length(self, num_tokens: int) -> None:
        if num_tokens >= self.max_model_len:
            raise too_long(num_tokens, self.max_model_len, ", with its output")

    async def tokenize(self, prompts: Sequence[Input], options: TokenizeOptions) -> list[Prompt]:
        encoder = self._encoder(options)
        return await self._encode(encoder.singles, prompts, encoder)

    @property
    def renders_pairs(self) -> bool:
        return bool(self.args.chat_template or self.text.sentences.messages)

    async def tokenize_pairs(
        self,
        queries: Sequence[Scored],
        documents: Sequence[Scored],
        options: TokenizeOptions,
        template: ChatOptions | None,
    ) -> list[Prompt]:
        """A template gets each pair as two messages, whose roles are "query" and "document"."""
        has_template = template is not None and template.chat_template
        if not has_template and not self.renders_pairs:
            if any(isinstance(item, Message) for item in (*queries, *documents)):
                raise RequestError(
                    "A query or a document with images needs a cross-encoder with a template, its "
                    "own or --chat-template.",
                    "documents",
                )
            # A long query is tokenized once for all its documents, so it does not count towards a
            # piece's size. Uncut, though, its tokens would be copied for each of them.
            counted = [documents] if options.truncate_prompt_tokens else None
            encode = self._encoder(options).pairs
            return await self._in_pieces(encode, queries, documents, counted=counted)
        messages = [item for item in (*queries, *documents) if isinstance(item, Message)]
        parts = sum(len(message.content or ()) for message in messages)
        if self.workers.images.online and parts > _MAX_PAIRED_PARTS:
            problem = f"The pairs have over {_MAX_PAIRED_PARTS:,} parts in all. Split the request."
            raise RequestError(problem, "documents")
        queries, documents = await self.shorten(queries, documents, options)
        chats = [
            Conversation([_message("query", query, 0), _message("document", document, 1)])
            for query, document in zip(queries, documents, strict=True)
        ]
        template = template or ChatOptions(add_generation_prompt=False)
        return await self.tokenize_chats(chats, template, options)

    async def shorten(
        self, queries: Sequence[Scored], documents: Sequence[Scored], options: TokenizeOptions
    ) -> tuple[list[Scored], list[Scored]]:
        """Apply the limits on tokens for each query and document."""
        encoder = self._encoder(options)
        cut_queries = functools.partial(_shortened, encoder, options.max_tokens_per_query)
        cut_documents = functools.partial(_shortened, encoder, options.max_tokens_per_doc)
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
        if not self._frames_chats:  # a template writes the special tokens itself
            options = replace(options, add_special_tokens=bool(options.add_special_tokens))
        encoder = self._encoder(options)
        if not chats:
            return []
        sandboxed = bool(template.chat_template or self.text.own_templates)
        tasks, images = await self.run(self._render_tasks, chats, template)
        return await self._encode_chats(tasks, images, encoder, sandboxed)

    @property
    def _frames_chats(self) -> bool:
        return False

    def _chat_options(self, template: ChatOptions, options: TokenizeOptions) -> ChatOptions:
        return template

    async def _encode_chats(
        self,
        tasks: list[RenderTask],
        images: list[list[ImageSource]],
        encoder: PromptEncoder,
        sandboxed: bool,
    ) -> list[Prompt]:
        texts = await self._render(tasks, sandboxed)
        prompts = await self._encode(encoder.singles, _with_images(texts, images), encoder)
        return [
            prompt._replace(template=task.template)
            for prompt, task in zip(prompts, tasks, strict=True)
        ]

    def _render_tasks(
        self, chats: Sequence[Chat], options: ChatOptions
    ) -> tuple[list[RenderTask], list[list[ImageSource]]]:
        """What to render for each chat, and its images."""
        tokenizer = need_tokenizer(self.text, "A chat", "messages")
        defaults = self.args.default_chat_template_kwargs
        tasks = []
        images = []
        for chat in chats:
            if not isinstance(chat, Conversation):
                chat = read_conversation(chat, options.tools)
            chat, sources = take_images(chat)
            task = render_task(tokenizer, chat, options, defaults)
            if sources:
                processor = self.text.images.processor_with(None)
                refuse_typed(chat.messages, (processor.placeholder, processor.image_token))
                task = replace(task, markup=ImageMarkup(processor.placeholder, processor.marker))
            tasks.append(task)
            images.append(sources)
        return tasks, images

    async def _encode(
        self, work: Callable[..., list[Prompt]], inputs: Sequence[Input], encoder: PromptEncoder
    ) -> list[Prompt]:
        """Tokenize with `work`, one of the encoder's methods, and give prompts their images."""
        given = {index: each for index, each in enumerate(inputs) if isinstance(each, ImagePrompt)}
        if not given:
            return await self._in_pieces(work, inputs)
        images = CallImages(
            self.workers.images,
            self.text,
            encoder.options.mm_processor_kwargs,
            self._fairness_key(),
            self.caller.tenant,
            self.held,
        )
        with_images = list(given.values())
        with await images.room_for_files(with_images):
            expanded = await images.expand(with_images)
            prompts = await self._in_pieces(work, _replaced(inputs, given, expanded))
            if not self.must_fit:
                return prompts
            self.check_length(max(len(prompt.token_ids) for prompt in prompts))
            tokenized = [prompts[index] for index in given]
            attached = await images.attach(with_images, tokenized, encoder.cuts_left)
        return _replaced(prompts, given, attached)

    async def _render(self, tasks: Sequence[RenderTask], sandboxed: bool) -> list[str]:
        if sandboxed:
            return [await self.workers.sandbox.render(task, self._fairness_key()) for task in tasks]
        return await self.run(lambda: [render(task) for task in tasks])

    def _encoder(self, options: TokenizeOptions) -> PromptEncoder:
        return PromptEncoder(self.text, options, self.max_model_len, self.generates, self.must_fit)

    def _fairness_key(self) -> Hashable:
        """Work counts against its tenant, or else against its adapter."""
        return self.caller.flow or (self.digest,)

    async def _run_unless_small(self, work: Callable[..., T], *batches: Sequence[Any]) -> T:
        items = (item for batch in batches for item in batch)
        characters = sum(_size(item) for item in items if not isinstance(item, list))
        if characters < _INLINE_CHARACTERS:
            return work(*batches)
        return await self.run(work, *batches)

    async def _in_pieces(
        self,
        work: Callable[..., list[T]],
        *batches: Sequence[Any],
        counted: Sequence[Sequence[Any]] | None = None,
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

    async def tokenize(self, prompts: Sequence[Input], options: TokenizeOptions) -> list[Prompt]:
        messages = [self._as_message(prompt) for prompt in prompts]
        chats = [Conversation([message]) for message in messages if message]
        if not chats:
            return await super().tokenize(prompts, options)
        template = ChatOptions(add_generation_prompt=False)
        rendered = iter(await self.tokenize_chats(chats, template, options))
        others = [prompt for prompt, message in zip(prompts, messages, strict=True) if not message]
        plain = iter(await super().tokenize(others, options))
        return [next(rendered if message else plain) for message in messages]

    @property
    def _frames_chats(self) -> bool:
        return bool(self.text.sentences.messages and self.text.sentences.has_processor)

    def _as_message(self, prompt: Input) -> Message | None:
        """None for an input that is tokenized as it stands."""
        if isinstance(prompt, Message):
            return prompt
        if not self.text.sentences.messages:
            return None
        if isinstance(prompt, str):
            return _message("user", prompt, 0)
        if isinstance(prompt, list) or not isinstance(prompt.content, str):
            return None
        if self.text.images.processor_with(None).placeholder in prompt.content:
            return None
        parts = [image_part(source) for source in prompt.images]
        if prompt.content:
            parts.append(text_part(prompt.content))
        return Message("user", parts, origin="the prompt")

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
        self,
        tasks: list[RenderTask],
        images: list[list[ImageSource]],
        encoder: PromptEncoder,
        sandboxed: bool,
    ) -> list[Prompt]:
        if self.text.sentences.messages:
            variables = {**tasks[0].defaults, **tasks[0].variables}
            instruction = variables.get("instruction") or encoder.instruction
            if instruction:
                tasks = await self.run(_with_instruction, tasks, instruction)
        elif encoder.instruction:  # it goes in front of the rendered text
            return await super()._encode_chats(tasks, images, encoder, sandboxed)

        outlines = []
        if encoder.cuts_text and self.text.sentences.restores_suffix:
            outline_tasks = await self.run(_outlines, tasks[0])
            outlines = await self._render(outline_tasks, sandboxed)
        texts = await self._render(tasks, sandboxed)
        encode = functools.partial(encoder.rendered, outlines=outlines)
        return await self._encode(encode, _with_images(texts, images), encoder)


def _message(role: str, content: Scored, position: int) -> Message:
    if isinstance(content, Message):
        return replace(content, role=role)
    if not isinstance(content, str):
        raise RequestError("A template takes text, and not token ids.", "messages")
    return Message(role, content, origin=f"message {position}")


def _with_images(texts: list[str], images: list[list[ImageSource]]) -> list[Input]:
    return [
        ImagePrompt(text, sources) if sources else text
        for text, sources in zip(texts, images, strict=True)
    ]


def _replaced(items: Sequence[Any], positions: Iterable[int], values: Sequence[Any]) -> list[Any]:
    result = list(items)
    for position, value in zip(positions, values, strict=True):
        result[position] = value
    return result


def _shortened(encoder: PromptEncoder, most: int, items: Sequence[Scored]) -> list[Scored]:
    """Each text cut to `most` tokens. Images stay, and do not count."""
    plain = iter(encoder.shorten([item for item in items if not isinstance(item, Message)], most))
    result: list[Scored] = []
    for item in items:
        if not isinstance(item, Message):
            result.append(next(plain))
            continue
        assert isinstance(item.content, list)
        parts = [
            part if is_image(part) else part | {"text": encoder.shorten([part["text"]], most)[0]}
            for part in item.content
        ]
        result.append(replace(item, content=parts))
    return result


def _size(item: Scored) -> int:
    return len(item.text if isinstance(item, Message) else item)


def _pieces(batches: Sequence[Sequence[Any]]) -> Iterator[slice]:
    start = 0
    characters = 0
    for index, texts in enumerate(zip(*batches, strict=True)):
        if characters >= _PIECE_CHARACTERS:
            yield slice(start, index)
            start = index
            characters = 0
        characters += sum(map(_size, texts))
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
