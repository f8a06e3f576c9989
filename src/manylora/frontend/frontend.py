"""An engine with names and text around it: what `LLM`, `AsyncLLM` and the server all run on."""

import atexit
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from manylora.catalog.catalog import Catalog
from manylora.catalog.version import Version
from manylora.chat.replies.formats import named_reasoning
from manylora.chat.sandbox import TemplateSandbox
from manylora.chat.template import read_template
from manylora.concurrency.fair_executor import FairExecutor
from manylora.config.architectures import ModelRegistry
from manylora.config.args import EngineArgs
from manylora.engine.channel import ChannelFactory, ProcessChannel, choose_channel, is_one_device
from manylora.errors import EngineDeadError, ManyloraError, RequestError
from manylora.frontend.assistant import with_assistant
from manylora.frontend.checks import check_requests, paired
from manylora.frontend.client import EngineClient, Observer
from manylora.frontend.engine_params import check_task
from manylora.frontend.image_settings import ImageSettings
from manylora.frontend.images import ImageWorkers
from manylora.frontend.input_processor import Scored, TextWorkers
from manylora.frontend.job import Job
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.outputs import PoolingRequestOutput
from manylora.frontend.params import LoRARequest, PoolingParams, SamplingParams
from manylora.frontend.pause import Pause
from manylora.frontend.request import PromptRequest
from manylora.frontend.rescaling import with_rescaling
from manylora.frontend.similarity import EmbeddedPairs
from manylora.frontend.task import choose_task
from manylora.frontend.traces import trace_job, trace_load
from manylora.protocol import AdapterRef, Stats
from manylora.signals.endpoint import open_tracer
from manylora.sources import DiskCache, fetch_model
from manylora.tenancy.caller import OPERATOR, Caller
from manylora.text.chat import ChatOptions
from manylora.text.profile import TextProfile, TextProfiles
from manylora.text.prompts import Prompt, TokenizeOptions

logger = logging.getLogger(__name__)

_TEXT_THREADS = min(32, (os.cpu_count() or 1) + 4)
"""As many as Python gives a thread pool by default."""
_TEXT_THREADS_PER_CALLER = _TEXT_THREADS // 3
"""No caller may take every thread."""
_STALL_SECONDS = 3.0
"""An engine reports after each step, and few steps take this long, even on a CPU."""


class Frontend:
    """Starts an engine, and blocks until it is ready. It serves one event loop at a time."""

    def __init__(
        self,
        engine_args: EngineArgs,
        *,
        observer: Observer | None = None,
        channel: ChannelFactory | None = None,
        offline: ChannelFactory | None = None,
    ) -> None:
        """`channel` replaces the usual way to reach the engine.

        `offline` is for callers that wait only for whole batches: it is the channel to use if the
        engine has one device.
        """
        args = engine_args.resolved()
        named_reasoning(args.reasoning_parser or "auto")  # refuses an unknown name at once
        image_workers = ImageWorkers(args, online=not offline)
        self.args = args
        self.on_job_done: Callable[[Job], None] | None = None
        """Gets each job when its last sequence has ended, before its reader hears of that."""
        self._jobs: set[Job] = set()
        self._pause = Pause()
        self._num_opening = 0
        """How many requests wait for their adapter, or for the end of a pause."""
        self._base_names = list(args.served_model_name or ())
        is_one_engine = not channel and is_one_device(args)

        with contextlib.ExitStack() as undo:
            self.tracer = open_tracer(args.otlp_traces_endpoint, "manylora")
            if self.tracer:
                undo.callback(self.tracer.close)
            cache = DiskCache(args.download_dir, args.disk_cache_size)
            undo.callback(cache.close)
            needs_weights = args.load_format != "dummy"
            self.folder = fetch_model(
                args.model, args.revision, weights=needs_weights, token=args.hf_token, cache=cache
            )
            config = args.engine_config(str(self.folder), ModelRegistry.registered())
            config = with_assistant(replace(config, online=not offline), args, cache)
            self.config = with_rescaling(config, args, cache)

            logger.info("Starting the engine")
            channel = channel or choose_channel(args, offline or ProcessChannel)
            self.shares_lock = channel is offline
            """Whether the engine runs in this process, and so competes for the GIL."""
            self._client = EngineClient(self.config, channel, observer)
            undo.callback(self._client.close)
            if self.tracer:
                self._client.times_tokens = True

            # The engine loads the model meanwhile.
            self.catalog = self._make_catalog(cache)
            self._client.on_tier = self.catalog.on_tier
            self._profiles = self._read_text_profiles(cache)

            self.info = self._client.channel.wait_ready()
            self.task = choose_task(self.info)
            self.task.check_base(args.model, self._profiles.base)
            image_workers.support = self.info.images
            model_type = self.info.images.model_type if self.info.images else None
            self._image_settings = ImageSettings(
                args, self.folder, model_type, self._profiles.base, cache
            )
            self._profiles.base = self._image_settings.for_base(self._profiles.base)
            if is_one_engine and self.info.device == "cuda":  # a CPU has no room to read ahead
                self.catalog.hash_in_engine(self._client.read_ahead, self.info.host_adapter_memory)
            undo.pop_all()

        self._workers = TextWorkers(
            FairExecutor("manylora-text", _TEXT_THREADS, each=_TEXT_THREADS_PER_CALLER),
            TemplateSandbox(self.config.hang_timeout),
            image_workers,
        )
        self.base = self._base_handle(OPERATOR, runs=True)
        self._owner_pid: int | None = os.getpid()
        atexit.register(self.shutdown)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @property
    def max_model_len(self) -> int:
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
        return len(self._client.states)

    @property
    def num_waiting(self) -> int:
        """How many are not running, whether or not the engine has heard of them."""
        return max(self.unfinished - self.stats.running, 0) + self._num_opening

    @property
    def stalled_seconds(self) -> float:
        """How long the engine has made no progress with its work, or 0 if that is not unusual."""
        seconds = self._client.silent_seconds
        return seconds if seconds >= _STALL_SECONDS else 0.0

    def unfinished_of(self, tenant: str) -> int:
        return sum(job.unfinished for job in self._jobs if job.caller.tenant == tenant)

    @property
    def death(self) -> EngineDeadError | None:
        return self._client.death

    async def check_health(self) -> None:
        self._client.check_alive()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition, which is tested after each batch of the engine's events."""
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
        self._attach()
        self._pause.begin(aborts=mode == "abort")
        if mode == "abort":
            for job in list(self._jobs):
                job.abort()
        await self._pause.wait_for_preparing()
        if mode == "keep" or not self._pause.is_on:
            return
        jobs = list(self._jobs)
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
        if self._owner_pid == os.getpid():  # a fork must leave its parent's engine alone
            self._owner_pid = None
            atexit.unregister(self.shutdown)
            self._client.close()
            self._workers.sandbox.close()
            self.catalog.close()
            if self.tracer:
                self.tracer.close()

    async def resolve(
        self,
        name: str | None,
        caller: Caller,
        session: str = "",
        *,
        runs: bool = True,
        trace_headers: Mapping[str, str] | None = None,
    ) -> ModelHandle:
        """A handle on the version that a served name points to now.

        Release it when the request has been submitted. A request that `runs` the model waits for
        the end of a pause, and so gets the version that was loaded during it. Requests with
        one `session` stay on one target of an alias.
        """
        if not name or name in self._base_names:
            return await self._open_model(caller, None, runs, trace_headers)
        view = self.catalog.view(caller)
        return await self._open_model(
            caller, lambda: view.acquire(name, session), runs, trace_headers
        )

    async def open(
        self,
        request: LoRARequest | None,
        *,
        runs: bool = True,
        trace_headers: Mapping[str, str] | None = None,
    ) -> ModelHandle:
        """Like `resolve`, for the version that lies at a request's path now."""
        if request is not None and not isinstance(request, LoRARequest):
            message = f"lora_request must be a LoRARequest, not {type(request).__name__}."
            raise RequestError(message, "lora_request")
        if request is None:
            return await self._open_model(OPERATOR, None, runs, trace_headers)
        return await self._open_model(
            OPERATOR, lambda: self._acquire_version(request), runs, trace_headers, request
        )

    async def submit(
        self,
        model: ModelHandle,
        prompts: Sequence[Prompt],
        params: SamplingParams | PoolingParams,
        *,
        request_id: str = "",
        priority: int = 0,
        cache_salt: str = "",
    ) -> Job:
        """Submit all of the prompts, or raise and submit none."""
        requests = [
            PromptRequest(model, prompt, params, priority, cache_salt or "") for prompt in prompts
        ]
        return await self.start(requests, request_id)

    async def start(
        self,
        requests: list[PromptRequest],
        request_id: str,
        *,
        streams: bool = True,
        more: bool = False,
    ) -> Job:
        """Like `submit`, for prompts that each have their own model and parameters."""
        engine_params = await check_requests(requests)
        models = {request.model for request in requests}
        if not any(map(self._pause.is_preparing, models)):
            await self._pause.wait()
        job = Job(
            self._client,
            requests,
            engine_params,
            request_id,
            on_done=self._end_job,
            streams=streams,
            more=more,
        )
        if requests:
            self._jobs.add(job)
        if self._pause.aborts:
            job.abort()
        for model in models:
            self._pause.stop_preparing(model)
            if model.on_submit:
                model.on_submit(job)
        if self.args.enable_log_requests:
            for request in requests:
                self._log_request(request_id, request)
        return job

    async def score(
        self,
        model: ModelHandle,
        queries: Sequence[Scored],
        documents: Sequence[Scored],
        params: PoolingParams | None = None,
        options: TokenizeOptions | None = None,
        *,
        template: ChatOptions | None = None,
        request_id: str = "",
        priority: int = 0,
        cache_salt: str = "",
    ) -> list[PoolingRequestOutput]:
        """A cross-encoder's score for each pair, or the similarity of an embedder's two vectors."""
        queries = paired(queries, documents)
        options = options or TokenizeOptions()
        params = replace(params or PoolingParams(), task=None)

        async def pool(
            prompts: list[Prompt], uses: Sequence[int] = ()
        ) -> list[PoolingRequestOutput]:
            job = await self.submit(
                model,
                prompts,
                params,
                request_id=request_id,
                priority=priority,
                cache_salt=cache_salt,
            )
            job.uses = uses or job.uses
            return await job.results()

        if self.info.task != "embed":
            check_task(model, "score")
            return await pool(await model.tokenize_pairs(queries, documents, options, template))
        pairs = EmbeddedPairs(*await model.shorten(queries, documents, options))
        embeddings = await pool(await model.tokenize(pairs.texts, options), pairs.uses)
        return pairs.scores(embeddings, model.text.sentences.similarity)

    async def _open_model(
        self,
        caller: Caller,
        acquire: Callable[[], Awaitable[Version[TextProfile]]] | None,
        runs: bool,
        trace_headers: Mapping[str, str] | None,
        request: LoRARequest | None = None,
    ) -> ModelHandle:
        """Return a handle on the version that `acquire` gives, or without it on the base."""
        self._attach()
        trace_headers = trace_headers or {}
        if acquire and self.tracer:
            acquire = partial(trace_load, self.tracer, trace_headers, acquire)
        self._num_opening += 1
        try:
            model = await self._open_between_pauses(caller, acquire, runs, request)
        finally:
            self._num_opening -= 1
        model.trace_headers = trace_headers
        return model

    async def _open_between_pauses(
        self,
        caller: Caller,
        acquire: Callable[[], Awaitable[Version[TextProfile]]] | None,
        runs: bool,
        request: LoRARequest | None,
    ) -> ModelHandle:
        while True:
            if runs:
                await self._pause.wait()
            pauses_before = self._pause.count
            model = self._base_handle(caller, runs)
            if acquire:
                model = model.with_adapter(await acquire(), request)
            if not runs:
                return model
            if self._pause.count == pauses_before:
                self._pause.start_preparing(model)
                return model
            model.release()  # a pause began during the load, so the name may have moved on

    def _end_job(self, job: Job) -> None:
        self._jobs.discard(job)
        allowance = job.caller.allowance
        if allowance:
            counts = job.token_counts()
            allowance.spend_tokens(counts.prompt_tokens + counts.completion_tokens)
        if self.on_job_done:
            self.on_job_done(job)
        if self.tracer:
            trace_job(self.tracer, job, self._base_names[0])

    def _attach(self) -> None:
        self._client.attach()
        self._client.check_alive()

    async def _acquire_version(self, request: LoRARequest) -> Version[TextProfile]:
        return await self.catalog.paths.acquire(
            request.name, request.path, refresh=request.load_inplace, lora_id=request.adapter_id
        )

    def _log_request(self, request_id: str, request: PromptRequest) -> None:
        name = request.model.name or self._base_names[0]
        prompt = request.prompt.text or request.prompt.token_ids
        logger.info("Request %r for %r: %.2000r, %s", request_id, name, prompt, request.params)

    def _base_handle(self, caller: Caller, runs: bool) -> ModelHandle:
        text = self._profiles.base
        return ModelHandle(self.args, self.info, self.task, text, self._workers, caller, runs=runs)

    def _make_catalog(self, cache: DiskCache) -> Catalog[TextProfile]:
        return Catalog(
            self._client,
            self._prepare_text,
            base_names=self._base_names,
            sources=self.args.adapter_source or (),
            max_adapter_bytes=self.config.max_adapter_bytes,
            cache=cache,
            token=self.args.hf_token,
            keep_files=self.args.keep_adapter_files,
            same_text=TextProfile.is_equivalent,
        )

    def _read_text_profiles(self, cache: DiskCache) -> TextProfiles:
        args = self.args
        return TextProfiles(
            self.folder,
            self._tokenizer_folder(cache),
            chat_template=read_template(args.chat_template) if args.chat_template else None,
            generation_config=args.generation_config,
            generation_overrides=args.override_generation_config,
            trust_remote_code=args.trust_remote_code,
        )

    def _tokenizer_folder(self, cache: DiskCache) -> Path | None:
        args = self.args
        if args.skip_tokenizer_init:
            return None
        if not args.tokenizer and not args.tokenizer_revision:
            return self.folder
        spec = args.tokenizer or args.model
        folder = Path(spec).expanduser()
        if folder.is_dir():
            return folder
        return fetch_model(
            spec, args.tokenizer_revision, weights=False, token=args.hf_token, cache=cache
        )

    def _prepare_text(self, ref: AdapterRef, files: Mapping[str, bytes]) -> TextProfile:
        profile = self._profiles.for_adapter(ref.name, files)
        self.task.check_adapter(ref.name, profile)
        return self._image_settings.for_adapter(ref, files, profile)
