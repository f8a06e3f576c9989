"""Gives prompts their images: fetched on the event loop, and decoded on threads of their own."""

import asyncio
import contextlib
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from manylora.concurrency.fair_executor import FairExecutor
from manylora.concurrency.fair_semaphore import FairSemaphore
from manylora.concurrency.tasks import gather_or_cancel
from manylora.config.args import EngineArgs
from manylora.config.flags import MAX_IMAGES
from manylora.errors import RequestError
from manylora.images.budget import LARGEST_IMAGES, ImageBudget
from manylora.images.cache import ImageCache
from manylora.images.decode import ImageDecoder
from manylora.images.limit import LOW_DETAIL
from manylora.images.pipeline import ImagePlan, TowerInput, plan_image, prepare_image
from manylora.images.placeholders import Ranges, expand_ids, expand_text, find_ranges, miscounted
from manylora.images.processors.base import Expansion
from manylora.images.source import ImageSource
from manylora.images.urls import ImageUrls, is_inline, is_remote
from manylora.protocol import ImageSupport, PromptImage
from manylora.text.profile import TextProfile
from manylora.text.prompts import Prompt, Text, need_tokenizer

T = TypeVar("T")

_THREADS = min(16, (os.cpu_count() or 1) + 1)
"""Pillow releases the GIL. More threads than cores would only hold more pixels in memory."""
_DOWNLOADS_PER_CALL = 8
_UNDECODED_FILES = 128
"""All requests may together hold this many of the largest files, which is 4 GiB by default."""
_MAX_FEATURES = 2**24
"""In a request, whose every pair repeats the query's. That is 8,192 for each of 2,048 documents."""


@dataclass(frozen=True, eq=False)
class ImagePrompt:
    """Text or token ids with a placeholder for each image. Ids may also be expanded already."""

    content: Text
    images: Sequence[ImageSource]


class ImageWorkers:
    """What the images of all requests share."""

    def __init__(self, args: EngineArgs, *, online: bool) -> None:
        """A call that is not `online` is a whole batch, in which each prompt is a request."""
        self.args = args
        self.online = online
        self.support: ImageSupport | None = None
        """It is set once the engine has started."""
        self.urls = ImageUrls(
            args.allowed_media_domains or (),
            args.allowed_local_media_path,
            args.max_image_bytes,
            args.image_fetch_timeout,
        )
        self.decoder = ImageDecoder(args.max_image_pixels)
        self.cache = ImageCache(int(args.mm_processor_cache_gb * 2**30))
        self.threads = FairExecutor("manylora-images", _THREADS, each=_THREADS - 1)
        self.files = FairSemaphore(_UNDECODED_FILES if online else math.inf)
        self.pixels = FairSemaphore(args.max_pending_pixels if online else math.inf)

    def new_budget(self) -> ImageBudget:
        return ImageBudget(self.args.max_image_bytes, self.args.max_image_pixels)


class CallImages:
    """The images of one call's prompts, all of which are for one model.

    `expand` comes before tokenizing and `attach` after it, both within `room_for_files`.
    """

    def __init__(
        self,
        workers: ImageWorkers,
        text: TextProfile,
        processor_kwargs: Mapping[str, Any] | None,
        owner: Hashable,
        tenant: str,
        held: contextlib.ExitStack,
    ) -> None:
        """`owner` shares threads and memory with others, and only `tenant` hits what it has cached.

        `held` gets the room that the pixels take, until the engine is done with them.
        """
        self._workers = workers
        self._text = text
        self._owner = owner
        self._tenant = tenant
        self._held = held
        self._processor = text.images.processor_with(processor_kwargs)
        assert workers.support
        self._support = workers.support
        self._budget = workers.new_budget()
        self._downloads = asyncio.Semaphore(_DOWNLOADS_PER_CALL)
        self._plans: dict[Hashable, ImagePlan] = {}

    async def room_for_files(self, prompts: Sequence[ImagePrompt]) -> contextlib.ExitStack:
        """Wait for room for the files that are yet to be read, whose sizes are not known."""
        given = (source.data for prompt in prompts for source in prompt.images)
        count = sum(isinstance(data, str) and not is_inline(data) for data in given)
        return await self._acquire(self._workers.files, min(count, LARGEST_IMAGES))

    async def expand(self, prompts: Sequence[ImagePrompt]) -> list[Text]:
        """Open the images, and expand the placeholders."""
        self._check_tokenizer()
        planning = {}
        for prompt in prompts:
            check_count(len(prompt.images), self._workers.args)
            budget = self._budget if self._workers.online else self._workers.new_budget()
            for source in prompt.images:
                planning[_key(source)] = (source, budget)
        plans = await gather_or_cancel([self._plan(*each) for each in planning.values()])
        self._plans = dict(zip(planning, plans, strict=True))
        return await self._run(self._expand_all, prompts)

    async def attach(
        self, given: Sequence[ImagePrompt], prompts: Sequence[Prompt], cuts_left: bool
    ) -> list[Prompt]:
        """Decode the images that truncation has left, and add them to the tokenized prompts."""
        found = await self._run(self._locate, given, prompts, cuts_left)
        needed = {}
        for image_prompt, ranges_by_number in zip(given, found, strict=True):
            for number in ranges_by_number:
                source = image_prompt.images[number]
                needed[_key(source)] = source
        pixels = sum(self._plans[key].expansion.pixels for key in needed)
        self._held.enter_context(await self._acquire(self._workers.pixels, pixels))
        inputs = await gather_or_cancel([self._prepare(source) for source in needed.values()])
        prepared = dict(zip(needed, inputs, strict=True))

        attached = []
        for image_prompt, prompt, ranges_by_number in zip(given, prompts, found, strict=True):
            images = []
            for number, all_ranges in ranges_by_number.items():
                key = _key(image_prompt.images[number])
                scale, shift = self._plans[key].processor.scale_and_shift()
                for (identity, arrays), ranges in zip(prepared[key], all_ranges, strict=True):
                    image = PromptImage(
                        identity=identity, ranges=ranges, arrays=arrays, scale=scale, shift=shift
                    )
                    images.append(image)
            # Whoever logs or echoes the prompt wants the placeholders as they were written.
            text = image_prompt.content if isinstance(image_prompt.content, str) else None
            attached.append(prompt._replace(images=tuple(images), text=text))
        return attached

    def _locate(
        self, given: Sequence[ImagePrompt], prompts: Sequence[Prompt], cuts_left: bool
    ) -> list[dict[int, list[Ranges]]]:
        return [
            find_ranges(prompt.token_ids, self._support.token_id, self._expansions(each), cuts_left)
            for each, prompt in zip(given, prompts, strict=True)
        ]

    def _check_tokenizer(self) -> None:
        tokenizer = self._text.tokenizer
        token = self._processor.image_token
        if tokenizer and tokenizer.encode([token]) != [[self._support.token_id]]:
            raise RequestError(
                f"The tokenizer does not have {token} as token {self._support.token_id}, where "
                "the model takes an image. Use the tokenizer of the base model."
            )

    async def _plan(self, source: ImageSource, budget: ImageBudget) -> ImagePlan:
        urls = self._workers.urls
        data = source.data
        with _naming(source):
            if data is None:
                raise RequestError(
                    "It holds no image, and the server stores no files. Give its URL or its data."
                )
            if isinstance(data, str) and is_remote(data):
                async with self._downloads:
                    data = await urls.download(data, budget)
            elif isinstance(data, str):
                data = await self._run(urls.read, data)
                budget.spend_bytes(len(data))
            plan = await self._run(self._open, source, data)
            budget.spend_pixels(plan.pixels)
        return plan

    def _open(self, source: ImageSource, data: Any) -> ImagePlan:
        processor = self._processor
        if source.processor_kwargs:
            processor = self._text.images.processor_with(source.processor_kwargs)
        limits = [self._text.images.limit]
        if source.low_detail:
            limits.append(LOW_DETAIL)
        opened = self._workers.decoder.open(data)
        return plan_image(opened, limits, processor, self._support.max_tokens)

    async def _prepare(self, source: ImageSource) -> list[TowerInput]:
        plan = self._plans[_key(source)]
        cache = self._workers.cache
        key = (self._tenant, plan.cache_key)
        inputs = cache.get(key)
        if inputs is None:
            with _naming(source):
                inputs = await self._run(prepare_image, plan, self._workers.decoder)
            if plan.cache_key:
                cache.put(key, inputs)
        return inputs

    def _expansions(self, prompt: ImagePrompt) -> list[Expansion]:
        return [self._plans[_key(source)].expansion for source in prompt.images]

    def _expand_all(self, prompts: Sequence[ImagePrompt]) -> list[Text]:
        expansions = [each for prompt in prompts for each in self._expansions(prompt)]
        features = sum(expansion.num_features for expansion in expansions)
        if self._workers.online and features > _MAX_FEATURES:
            raise RequestError(
                f"The request's images make over {_MAX_FEATURES:,} tokens in all of its prompts. "
                "Split it, or send fewer or smaller images."
            )
        return [self._expanded(prompt) for prompt in prompts]

    def _expanded(self, prompt: ImagePrompt) -> Text:
        processor = self._processor
        expansions = self._expansions(prompt)
        if isinstance(prompt.content, str):
            return expand_text(prompt.content, processor, expansions)

        token_ids = prompt.content
        features = token_ids.count(self._support.token_id)
        expected = sum(expansion.num_features for expansion in expansions)
        if features == expected:
            return token_ids
        [placeholder_id] = self._encode(processor.placeholder)
        placeholders = token_ids.count(placeholder_id)
        if features > len(expansions):
            raise RequestError(
                f"The prompt has {features:,} tokens for images, but its images need {expected:,} "
                "with this model's processor. Give one placeholder for each, or the ids from "
                "/tokenize.",
                "prompt",
            )
        if placeholders != len(expansions) or features not in (0, placeholders):
            raise miscounted(processor, placeholders, len(expansions))
        return expand_ids(token_ids, placeholder_id, expansions, self._encode, self._spell)

    def _encode(self, text: str) -> list[int]:
        token = self._processor.image_token
        count = text.count(token)
        if text == token * count:  # which needs no tokenizer
            return [self._support.token_id] * count
        return need_tokenizer(self._text, "An image's placeholder", "prompt").encode([text])[0]

    def _spell(self, token_id: int) -> str:
        return need_tokenizer(self._text, "An image's placeholder", "prompt").token_text(token_id)

    async def _acquire(self, room: FairSemaphore, amount: int) -> contextlib.ExitStack:
        # Only tenants have a reserve, since clients can make any number of other owners.
        return await room.acquire(self._owner, amount, has_reserve=bool(self._tenant))

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await self._workers.threads.run(self._owner, work, *arguments)


def check_count(count: int, args: EngineArgs) -> None:
    most = (args.limit_mm_per_prompt or {}).get("image", MAX_IMAGES)
    if count > most:
        raise RequestError(
            f"A prompt has {count:,} images, and the limit is {most:,}. Send fewer, or raise "
            "--limit-mm-per-prompt."
        )


def _key(source: ImageSource) -> Hashable:
    """Pairs that share a query share its image, which is then read once."""
    return id(source.data), source.low_detail, id(source.processor_kwargs)


@contextlib.contextmanager
def _naming(source: ImageSource) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        message = f"{source.origin.capitalize()} is refused. {error}"
        raise RequestError(message, error.param) from None
