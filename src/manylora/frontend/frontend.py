"""An engine with names and text around it: what `LLM`, `AsyncLLM` and the server all run on."""

import atexit
import contextlib
import copy
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from manylora.catalog.catalog import Catalog
from manylora.catalog.versions import Version
from manylora.chat.replies.formats import named_reasoning
from manylora.chat.sandbox import TemplateSandbox
from manylora.chat.template import read_template
from manylora.concurrency.fair_executor import FairExecutor
from manylora.config.architectures import ModelRegistry
from manylora.config.args import EngineArgs
from manylora.engine.channel import ChannelFactory, ProcessChannel, choose_channel, is_one_device
from manylora.errors import AdapterError, ConfigError, EngineDeadError, ManyloraError, RequestError
from manylora.frontend.checks import check_entries, check_task, paired
from manylora.frontend.client import EngineClient, Observer
from manylora.frontend.job import Job
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.output_state import Entry
from manylora.frontend.outputs import PoolingOutput, PoolingRequestOutput
from manylora.frontend.params import LoRARequest, PoolingParams, SamplingParams
from manylora.frontend.pause import Pause
from manylora.frontend.rescaling import with_rescaling
from manylora.protocol import AdapterRef, Stats
from manylora.sources import DiskCache, fetch_model
from manylora.text.chat import ChatOptions
from manylora.text.profile import TextProfile, TextProfiles
from manylora.text.prompts import Prompt, Text, TokenizeOptions

logger = logging.getLogger(__name__)

_TEXT_THREADS = min(32, (os.cpu_count() or 1) + 4)


class Frontend:
    """Blocks until the engine is ready. Its coroutines serve one event loop at a time."""

    def __init__(
        self,
        engine_args: EngineArgs,
        *,
        observer: Observer | None = None,
        channel: ChannelFactory | None = None,
        offline: ChannelFactory | None = None,
    ) -> None:
        """`offline` is for callers that wait only for whole batches: the channel to an engine on
        one device.
        """
        self.args = args = engine_args.resolved()
        named_reasoning(args.reasoning_parser or "auto")
        self._jobs: set[Job] = set()
        self._pause = Pause()
        self._base_names = list(args.served_model_name or ())
        with contextlib.ExitStack() as undo:
            cache = DiskCache(args.download_dir, args.disk_cache_size)  # type: ignore[arg-type]
            undo.callback(cache.close)
            weights = args.load_format != "dummy"
            self.folder = fetch_model(
                args.model, args.revision, weights=weights, token=args.hf_token, cache=cache
            )
            config = replace(
                args.engine_config(str(self.folder), ModelRegistry.registered()), online=not offline
            )
            self.config = config = with_rescaling(config, args, cache)
            one_engine = not channel and is_one_device(args)
            channel = channel or choose_channel(args, offline or ProcessChannel)
            self.shares_lock = channel is offline
            """Whether the engine runs in this process, and so competes for the interpreter's lock.
            """
            self._client = EngineClient(config, channel, observer)
            undo.callback(self._client.close)
            self.catalog: Catalog[TextProfile] = Catalog(
                self._client,
                self._prepare,
                base_names=self._base_names,
                sources=args.adapter_source or (),
                max_adapter_bytes=config.max_adapter_bytes,
                cache=cache,
                token=args.hf_token,
                keep_files=args.keep_adapter_files,
                same_text=_same_text,
            )
            self._client.on_tier = self.catalog.on_tier
            self._profiles = TextProfiles(
                self.folder,
                self._tokenizer_folder(cache),
                chat_template=read_template(args.chat_template) if args.chat_template else None,
                generation_config=args.generation_config,
                generation_overrides=args.override_generation_config,
                trust_remote_code=args.trust_remote_code,
            )
            self.info = self._client.channel.wait_ready()
            if self.info.task == "generate" and (problem := _defaults_problem(self._profiles.base)):
                raise ConfigError(f"The model's sampling defaults cannot be used: {problem}")
            # A CPU has no room to keep what it reads ahead.
            if one_engine and self.info.device == "cuda":
                self.catalog.hash_in_engine(self._client.read_ahead, self.info.host_adapter_memory)
            if self.info.task != "generate" and (
                problem := self._profiles.base.sentences.problem()
            ):
                raise ConfigError(f"{args.model} cannot be served. {problem}")
            undo.pop_all()
        threads = FairExecutor("manylora-text", _TEXT_THREADS, each=_TEXT_THREADS // 3)
        self.base = ModelHandle(
            args, self.info, self._profiles.base, TemplateSandbox(config.hang_timeout), threads
        )
        self._counting_base = copy.copy(self.base)
        self._counting_base.runs = False
        self._owner: int | None = os.getpid()
        atexit.register(self.shutdown)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @property
    def max_model_len(self) -> int:
        """The base model's. A sentence-transformers folder may allow fewer tokens than the engine
        does.
        """
        return self.base.max_model_len

    @property
    def stats(self) -> Stats:
        return self._client.stats

    @property
    def prompt_tokens_total(self) -> int:
        return self._client.prompt_tokens

    @property
    def generation_tokens_total(self) -> int:
        return self._client.generated_tokens

    @property
    def unfinished(self) -> int:
        """How many sequences are waiting or running."""
        return len(self._client.trackers)

    def unfinished_of(self, tenant: str) -> int:
        return sum(job.unfinished for job in self._jobs if job.caller.tenant == tenant)

    @property
    def death(self) -> EngineDeadError | None:
        return self._client.death

    async def check_health(self) -> None:
        self._client.check_alive()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """The condition is tested after each batch of the engine's events."""
        await self._client.wait_until(condition)

    async def wait_dead(self) -> EngineDeadError:
        await self.wait_until(lambda: self.death)
        assert self.death
        return self.death

    async def drain(self) -> None:
        await self.wait_until(lambda: not self.unfinished)

    async def reset_prefix_cache(self) -> bool:
        await self._client.reset_prefix_cache()
        return True

    async def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """Hold new requests until `resume_generation`.

        Unfinished ones are aborted, waited for, or kept running.
        """
        if mode not in ("abort", "wait", "keep"):
            raise RequestError(f"mode is {mode!r:.50}; use abort, wait or keep.", "mode")
        self._enter()
        self._pause.begin()
        if mode == "keep":
            return
        jobs = list(self._jobs)
        for job in jobs if mode == "abort" else ():
            job.abort()
        await self.wait_until(lambda: all(job.done for job in jobs))
        if clear_cache:
            await self.reset_prefix_cache()

    async def resume_generation(self) -> None:
        self._pause.end()

    async def is_paused(self) -> bool:
        return self._pause.is_on

    async def abort(self, request_id: str | Sequence[str]) -> None:
        request_ids = {request_id} if isinstance(request_id, str) else set(request_id)
        for job in self._jobs:
            if job.request_id in request_ids:
                job.abort()

    def fail_requests(self, error: ManyloraError) -> None:
        """End every unfinished request with this error."""
        self._pause.end(error)
        for job in self._jobs:
            job.fail(error)

    def shutdown(self, timeout: float | None = None) -> None:
        """Stop the engine and free its memory.

        Unfinished requests fail; `drain` first to let them end.
        """
        if self._owner == os.getpid():  # a fork must leave its parent's engine alone
            self._owner = None
            atexit.unregister(self.shutdown)
            self._client.close()
            self.base.sandbox.close()
            self.catalog.close()

    async def resolve(self, name: str | None, *, runs: bool = True) -> ModelHandle:
        """The version that a served name points to now.

        Release it when the request has been submitted. A request that `runs` the model waits for
        the end of a pause, and so gets the version that it brought.
        """
        self._enter()
        if runs:
            await self._pause.wait()
        base = self.base if runs else self._counting_base
        if not name or name in self._base_names:
            return base
        return base.with_adapter(await self.catalog.acquire(name))

    async def open(self, request: LoRARequest | None, *, runs: bool = True) -> ModelHandle:
        """As `resolve`, for the version that lies at a request's path now."""
        if request is None:
            return await self.resolve(None, runs=runs)
        if not isinstance(request, LoRARequest):
            raise RequestError(
                f"lora_request must be a LoRARequest, not {type(request).__name__}.", "lora_request"
            )
        self._enter()
        if runs:
            await self._pause.wait()
        return (self.base if runs else self._counting_base).with_adapter(
            await self._hold(request), request
        )

    async def submit(
        self,
        target: ModelHandle,
        prompts: Sequence[Prompt],
        params: SamplingParams | PoolingParams,
        *,
        request_id: str = "",
        priority: int = 0,
        cache_salt: str = "",
    ) -> Job:
        """Submit all of the prompts, or raise and submit none."""
        return await self.start(
            [Entry(target, each, params, priority, cache_salt or "") for each in prompts],
            request_id,
        )

    async def start(
        self, entries: list[Entry], request_id: str, *, streams: bool = True, more: bool = False
    ) -> Job:
        """As `submit`, for prompts that each have their own target and parameters."""
        checked = await check_entries(entries)
        await self._pause.wait()
        job = Job(
            self._client,
            entries,
            checked,
            request_id,
            self._jobs.discard,
            streams=streams,
            more=more,
        )
        if entries:
            self._jobs.add(job)
        if self.args.enable_log_requests:
            for entry in entries:
                name, shown = (
                    entry.target.name or self._base_names[0],
                    entry.prompt.text or entry.prompt.token_ids,
                )
                logger.info("Request %r for %r: %.2000r, %s", request_id, name, shown, entry.params)
        return job

    async def score(
        self,
        target: ModelHandle,
        queries: Sequence[Text],
        documents: Sequence[Text],
        params: PoolingParams | None = None,
        options: TokenizeOptions | None = None,
        *,
        template: ChatOptions | None = None,
        request_id: str = "",
        priority: int = 0,
        cache_salt: str = "",
    ) -> list[PoolingRequestOutput]:
        """A cross-encoder's score for each pair, or the similarity of an embedder's two vectors."""
        queries, options = paired(queries, documents), options or TokenizeOptions()
        params = replace(params or PoolingParams(), task=None)
        if self.info.task != "embed":
            check_task(target, "score")
            prompts = await target.tokenize_pairs(queries, documents, options, template)
        else:
            queries, documents = await target.shorten(queries, documents, options)
            sides = [
                text if isinstance(text, str) else tuple(text) for text in (*queries, *documents)
            ]
            distinct = dict(zip(sides, (*queries, *documents), strict=True))
            prompts = await target.tokenize(list(distinct.values()), options)
        job = await self.submit(
            target, prompts, params, request_id=request_id, priority=priority, cache_salt=cache_salt
        )
        results = await job.results()
        if self.info.task != "embed":
            return results
        found = dict(zip(distinct, results, strict=True))
        pairs = zip(sides[: len(queries)], sides[len(queries) :], strict=True)
        measure = target.text.sentences.similarity
        return [
            _similarity(index, found[one], found[other], measure)
            for index, (one, other) in enumerate(pairs)
        ]

    def _enter(self) -> None:
        self._client.enter()
        self._client.check_alive()

    async def _hold(self, request: LoRARequest) -> Version[TextProfile]:
        return await self.catalog.acquire(
            request.name, request.path, refresh=request.load_inplace, lora_id=request.adapter_id
        )

    def _tokenizer_folder(self, cache: DiskCache) -> Path | None:
        args = self.args
        if args.skip_tokenizer_init or not (args.tokenizer or args.tokenizer_revision):
            return None if args.skip_tokenizer_init else self.folder
        spec = args.tokenizer or args.model
        if (folder := Path(spec).expanduser()).is_dir():
            return folder
        return fetch_model(
            spec, args.tokenizer_revision, weights=False, token=args.hf_token, cache=cache
        )

    def _prepare(self, ref: AdapterRef, files: Mapping[str, bytes]) -> TextProfile:
        profile = self._profiles.for_adapter(ref.name, files)
        if self.info.task == "generate" and (problem := _defaults_problem(profile)):
            raise AdapterError(
                f"The sampling defaults of adapter {ref.name!r} cannot be used: {problem}"
            )
        if self.info.task != "generate" and (problem := profile.sentences.problem()):
            raise AdapterError(f"The adapter {ref.name!r} is refused:", [problem])
        return profile


def _same_text(first: TextProfile, second: TextProfile) -> bool:
    def meaning(profile: TextProfile) -> tuple[object, ...]:
        own = profile.tokenizer
        tokens = own and (own.vocabulary, own.templates, own.hf.special_tokens_map)
        return tokens, replace(profile, tokenizer=None)

    return meaning(first) == meaning(second)


def _defaults_problem(profile: TextProfile) -> str | None:
    if profile.generation.problems:
        return (
            f"{'; '.join(profile.generation.problems)}. Take that out of generation_config.json, "
            "set it to null with --override-generation-config, "
            "or pass over the file with --generation-config vllm."
        )
    try:
        SamplingParams(**profile.sampling_defaults)
    except RequestError as error:
        return (
            f"{error} Mend generation_config.json, or pass over it with --generation-config vllm."
        )
    return None


def _similarity(
    index: int, query: PoolingRequestOutput, document: PoolingRequestOutput, measure: str
) -> PoolingRequestOutput:
    left, right = query.outputs.data, document.outputs.data
    if measure in ("euclidean", "manhattan"):
        score = -np.linalg.norm(left - right, 2 if measure == "euclidean" else 1)
    else:
        score = (
            left
            @ right
            / (1 if measure == "dot" else max(np.linalg.norm(left) * np.linalg.norm(right), 1e-12))
        )
    return replace(
        document,
        index=index,
        prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
        outputs=PoolingOutput(np.array([score], np.float32)),
    )
