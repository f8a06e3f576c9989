"""An engine with names and text around it: what `LLM`, `AsyncLLM` and the server all run on."""

import atexit
import contextlib
import functools
import importlib
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from manylora.api.args import EngineArgs
from manylora.api.catalog import Catalog
from manylora.api.channel import ChannelFactory, ProcessChannel
from manylora.api.checks import check_task
from manylora.api.client import EngineClient, Observer
from manylora.api.inputs import paired
from manylora.api.job import Job, check_entries
from manylora.api.model import Model, Served
from manylora.api.outputs import PoolingOutput, PoolingRequestOutput
from manylora.api.params import PoolingParams, SamplingParams
from manylora.api.sequence import Entry
from manylora.errors import AdapterError, ConfigError, EngineDeadError, ManyloraError, RequestError
from manylora.protocol import AdapterRef, Stats
from manylora.registry import ModelRegistry
from manylora.sources import DiskCache, fetch_model, read_adapter
from manylora.text.chat import ChatOptions, read_template
from manylora.text.profile import TextProfile, TextProfiles, has_text_files
from manylora.text.prompts import Prompt, Text, TokenizeOptions
from manylora.text.sandbox import TemplateSandbox

logger = logging.getLogger(__name__)


class Frontend:
    """Blocks until the engine is ready. Its coroutines serve one event loop at a time."""

    _online = True

    def __init__(
        self, engine_args: EngineArgs, *, observer: Observer | None = None, channel: ChannelFactory | None = None
    ) -> None:
        self.args = args = engine_args.resolved()
        self._jobs: set[Job] = set()
        self._base_names = list(args.served_model_name or ())
        with contextlib.ExitStack() as undo:
            cache = DiskCache(args.download_dir, args.disk_cache_size)  # type: ignore[arg-type]
            undo.callback(cache.close)
            weights = args.load_format != "dummy"
            self.folder = fetch_model(args.model, args.revision, weights=weights, token=args.hf_token, cache=cache)
            config = replace(args.engine_config(str(self.folder), ModelRegistry.registered()), online=self._online)
            self._client = EngineClient(config, channel or self._default_channel(), observer)
            undo.callback(self._client.close)
            self.catalog: Catalog[TextProfile] = Catalog(
                self._client,
                self._prepare,
                base_names=self._base_names,
                sources=args.adapter_source or (),
                max_adapter_bytes=config.max_adapter_bytes,
                cache=cache,
                token=args.hf_token,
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
            if problem := _defaults_problem(self._profiles.base):
                raise ConfigError(f"The model's sampling defaults cannot be used: {problem}")
            self.info = self._client.channel.wait_ready()
            undo.pop_all()
        self._served = Served(args, self.info, self._profiles.base, TemplateSandbox())
        self._owner: int | None = os.getpid()
        atexit.register(self.shutdown)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @property
    def max_model_len(self) -> int:
        """The base model's. A sentence-transformers folder may allow fewer tokens than the engine does."""
        return Model(self._served).max_model_len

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
        return len(self._client.receivers)

    @property
    def death(self) -> EngineDeadError | None:
        return self._client.death

    async def check_health(self) -> None:
        self._client.check_alive()

    async def wait_dead(self) -> EngineDeadError:
        await self._client.wait_until(lambda: self.death)
        assert self.death
        return self.death

    async def drain(self) -> None:
        await self._client.wait_until(lambda: not self.unfinished)

    async def reset_prefix_cache(self) -> bool:
        await self._client.reset_prefix_cache()
        return True

    async def abort(self, request_id: str | Sequence[str]) -> None:
        request_ids = {request_id} if isinstance(request_id, str) else set(request_id)
        for job in self._jobs:
            if job.request_id in request_ids:
                job.abort()

    def fail_requests(self, error: ManyloraError) -> None:
        """End every unfinished request with this error."""
        for job in self._jobs:
            job.fail(error)

    def shutdown(self, timeout: float | None = None) -> None:
        """Stop the engine and free its memory. Unfinished requests fail; `drain` first to let them end."""
        if self._owner == os.getpid():  # a fork must leave its parent's engine alone
            self._owner = None
            atexit.unregister(self.shutdown)
            self._client.close()
            self._served.sandbox.close()
            self.catalog.close()

    async def resolve(self, name: str | None) -> Model:
        """The version that a served name points to now. Release it when the request has been submitted."""
        self._enter()
        if not name or name in self._base_names:
            return Model(self._served)
        return Model(self._served, await self.catalog.acquire(name))

    async def submit(
        self,
        model: Model,
        prompts: Sequence[Prompt],
        params: SamplingParams | PoolingParams,
        *,
        request_id: str = "",
        priority: int = 0,
        cache_salt: str = "",
    ) -> Job:
        """Submit all of the prompts, or raise and submit none."""
        if isinstance(params, SamplingParams) and model.generates and (params.max_tokens or 0) > model.max_model_len:
            raise RequestError(
                f"max_tokens is {params.max_tokens}, but the model's maximum context length is {model.max_model_len}.",
                "max_tokens",
            )
        return await self._start(
            [Entry(model, each, params, priority, cache_salt or "") for each in prompts], request_id
        )

    async def score(
        self,
        model: Model,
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
        """A cross-encoder's score for each pair, or the cosine of an embedder's two vectors."""
        queries, options = paired(queries, documents), options or TokenizeOptions()
        params = replace(params or PoolingParams(), task=None)
        if self.info.task != "embed":
            check_task(model, "score")
            prompts = await model.tokenize_pairs(queries, documents, options, template)
        else:
            queries, documents = await model.shorten(queries, documents, options)
            sides = [text if isinstance(text, str) else tuple(text) for text in (*queries, *documents)]
            distinct = dict(zip(sides, (*queries, *documents), strict=True))
            prompts = await model.tokenize(list(distinct.values()), options)
        job = await self.submit(model, prompts, params, request_id=request_id, priority=priority, cache_salt=cache_salt)
        results = await job.results()
        if self.info.task != "embed":
            return results
        found = dict(zip(distinct, results, strict=True))
        pairs = zip(sides[: len(queries)], sides[len(queries) :], strict=True)
        return [_cosine(index, found[query], found[document]) for index, (query, document) in enumerate(pairs)]

    def _enter(self) -> None:
        self._client.enter()
        self._client.check_alive()

    async def _start(self, entries: list[Entry], request_id: str, *, streams: bool = True) -> Job:
        checked = await check_entries(entries)
        job = Job(self._client, entries, checked, request_id, self._jobs.discard, streams=streams)
        if entries:
            self._jobs.add(job)
        if self.args.enable_log_requests:
            for model, prompt, params, _, _ in entries:
                shown = prompt.token_ids if prompt.text is None else prompt.text
                logger.info(
                    "Request %r for %r: %.2000r, %s", request_id, model.name or self._base_names[0], shown, params
                )
        return job

    def _default_channel(self) -> ChannelFactory:
        if self.args.data_parallel_size > 1 or self.args.ray_address:
            open_channel = importlib.import_module("manylora.integrations.ray").open_channel
            return functools.partial(open_channel, size=self.args.data_parallel_size, address=self.args.ray_address)
        # torch.distributed's group belongs to a process, and a rank that hangs must be killable.
        return ProcessChannel if self.args.tensor_parallel_size > 1 else self._local_channel()

    def _local_channel(self) -> ChannelFactory:
        return ProcessChannel

    def _tokenizer_folder(self, cache: DiskCache) -> Path | None:
        args = self.args
        if args.skip_tokenizer_init or not (args.tokenizer or args.tokenizer_revision):
            return None if args.skip_tokenizer_init else self.folder
        spec = args.tokenizer or args.model
        if (folder := Path(spec).expanduser()).is_dir():
            return folder
        return fetch_model(spec, args.tokenizer_revision, weights=False, token=args.hf_token, cache=cache)

    def _prepare(self, ref: AdapterRef) -> TextProfile:
        if not has_text_files(Path(ref.path)):
            return self._profiles.base
        profile = self._profiles.for_adapter(ref.name, read_adapter(ref, int(self.args.max_adapter_bytes)))
        if problem := _defaults_problem(profile):
            raise AdapterError(f"The sampling defaults of adapter {ref.name!r} cannot be used: {problem}")
        return profile


def _defaults_problem(profile: TextProfile) -> str | None:
    try:
        SamplingParams(**profile.sampling_defaults)
    except RequestError as error:
        return f"{error} Mend generation_config.json, or pass over it with --generation-config vllm."
    return None


def _cosine(index: int, query: PoolingRequestOutput, document: PoolingRequestOutput) -> PoolingRequestOutput:
    left, right = query.outputs.data, document.outputs.data
    cosine = left @ right / max(np.linalg.norm(left) * np.linalg.norm(right), 1e-12)
    return replace(
        document,
        index=index,
        prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
        outputs=PoolingOutput(np.array([cosine], np.float32)),
    )
