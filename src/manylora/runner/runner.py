"""One rank's model and memory, like vLLM's model runner.

`forward` and `finish` only launch work. The function that `finish` returns waits for it.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from manylora.config.engine import EngineConfig
from manylora.errors import NoRoomError, NoRoomForTowerError, RequestError
from manylora.kernels.interface import Group, Spans
from manylora.kernels.table import BLOCK, table_blocks
from manylora.models.loading.drafting import load_assistant, with_mtp
from manylora.models.loading.sitemap import SiteMap
from manylora.models.loading.spec import ModelSpec, read_model_spec
from manylora.models.loading.towers import with_tower
from manylora.models.towers.tower import Tower
from manylora.protocol import Adapter, AdapterRef, ImageSupport, ModelInfo, Request, Sampling
from manylora.runner import memory
from manylora.runner.adapters.arena import Arena
from manylora.runner.adapters.reader import Reader
from manylora.runner.adapters.reader_process import ReaderProcess
from manylora.runner.backends.interface import RowState
from manylora.runner.device import choose_backend, choose_device, choose_dtype, start_norm_meter
from manylora.runner.images.budgets import ImageBudgets, image_rules, shrinking_budgets
from manylora.runner.images.encoder import Encoder
from manylora.runner.images.inputs import ImageInputs, example_images
from manylora.runner.state import longest_sequence
from manylora.runner.tasks.generate.task import GenerateTask
from manylora.runner.tasks.interface import Forward, RunnerTask
from manylora.runner.tasks.pooling.task import PoolingTask
from manylora.scheduler.plan import Limits, Plan, Result, Transfer
from manylora.scheduler.sampling import SamplingInputs
from manylora.signals.progress import ProgressLog
from manylora.weights.checkpoint import FileCheckpoint, RandomCheckpoint
from manylora.weights.context import LoadContext
from manylora.weights.sharding import Ranks
from manylora.weights.sites import Base

logger = logging.getLogger(__name__)


class Runner:
    """Holds one device's model, KV cache and adapters, and runs the scheduler's plans on them.

    `on_host_evict` is called, from any thread, with each digest that leaves host memory.
    """

    limits: Limits
    info: ModelInfo
    arena: Arena
    images: ImageInputs | None = None
    _tower: Tower | None = None
    _image_budgets: ImageBudgets | None = None

    @torch.inference_mode()
    def __init__(
        self, config: EngineConfig, ranks: Ranks, on_host_evict: Callable[[str], None]
    ) -> None:
        self._config = config
        self._ranks = ranks
        self.device = choose_device(config, ranks)
        self.backend = choose_backend(config, self.device)
        self._resources = contextlib.ExitStack()
        try:
            self._start(on_host_evict)
        except BaseException as error:
            self._resources.close()
            lacks_room = isinstance(error, NoRoomError | torch.OutOfMemoryError)
            if lacks_room and self._tower and not config.wants_images:
                raise NoRoomForTowerError(str(error)) from None
            raise

    def close(self) -> None:
        self._resources.close()

    def check(self, request: Request) -> None:
        """Raise RequestError if this model cannot serve the request."""
        self.task.check(request)
        if self.images:
            self.images.check(request)
        elif request.images:
            raise RequestError("This model is served without a vision tower. Send only text.")
        longest = len(request.token_ids)
        if isinstance(request.params, Sampling):
            longest += request.params.max_tokens - request.generated
        if len(request.token_ids) == 0 or longest > self.info.max_model_len:
            raise RequestError(
                f"A request has from 1 to {self.info.max_model_len} tokens; this one may reach "
                f"{longest}."
            )

    def read(self, ref: AdapterRef) -> Future[Adapter]:
        """Start to read and check an adapter's files."""
        return self.arena.read(ref)

    @torch.inference_mode()
    def apply(self, transfer: Transfer) -> Future | None:
        """Start a transfer. An upload returns a future that ends when steps may use the adapter."""
        return self.arena.apply(transfer)

    @torch.inference_mode()
    def forward(self, plan: Plan) -> Forward:
        """Launch the model over a step."""
        groups = []
        first = 0
        for digest, stop in plan.groups:
            adapter = self.arena.resident(digest) if digest else None
            groups.append(Group(adapter, first, stop))
            first = stop
        spans = Spans(plan.rows, plan.starts, plan.counts, groups, verifies=plan.verifies)
        images = None
        if self.images and plan.involves_images:
            spans, images = self.images.prepare(plan, spans)
        return self.task.forward(plan, spans, images)

    @torch.inference_mode()
    def finish(self, forward: Forward, sampling: SamplingInputs | None) -> Callable[[], Result]:
        """Launch the sampling, if the step has any, and return a function that waits for it all."""
        return forward(sampling)

    # Start-up.

    def _start(self, on_host_evict: Callable[[str], None]) -> None:
        config = self._config
        reader_process = None
        if config.online and self.backend.asynchronous:
            # It comes first, so that it imports PyTorch while the model loads.
            reader_process = ReaderProcess(config.hang_timeout, self._ranks.size)
            self._resources.callback(reader_process.close)

        times = [time.monotonic()]
        with ProgressLog("Reading the model's config"):
            model_spec = with_mtp(with_tower(read_model_spec(config), config), config)
        self._model = model_spec.model
        self._tower = model_spec.tower
        self._context = self._load_context(model_spec)
        sites, base = model_spec.survey(self._open_checkpoint(model_spec))
        times.append(time.monotonic())

        sites.load(self._context)
        self._model.check(self._context)
        last_sampled = torch.zeros(config.max_num_seqs, dtype=torch.int32, device=self.device)
        self._row_state = RowState(last_sampled)
        self.task = self._choose_task(model_spec)
        times.append(time.monotonic())

        with ProgressLog("Measuring memory"):
            budgets = self._divide_memory(len(sites.sites))
        times.append(time.monotonic())

        self.info = self._describe(model_spec, base, budgets)
        reader = self._start_reader(base, sites, reader_process)
        self.arena = Arena(reader, budgets, len(sites.sites), self._context, on_host_evict)
        self._resources.callback(self.arena.close)
        images = example_images(self._tower, self._model, self._context) if self._tower else None
        with ProgressLog("Warming up kernels"):
            self.backend.start(self._model, self._row_state, self.limits, self.arena.tensor, images)
            self.task.start(self.limits, self.arena.tensor)
            self._start_images()
        if config.online:
            self.limits = replace(
                self.limits,
                prefill_budget=self.backend.prefill_budget(),
                paces_streams=not config.max_num_batched_tokens,
            )
        if reader_process:
            reader_process.wait_ready()
        times.append(time.monotonic())
        logger.info(
            "Seconds to start: config %.1f, weights %.1f, kernels %.1f, caches and graphs %.1f",
            *np.diff(times),
        )

    def _load_context(self, model_spec: ModelSpec) -> LoadContext:
        dtype = choose_dtype(self._config, self.device, self._model.config)
        cache_dtype = torch.uint8 if self._config.kv_cache_dtype == "fp8" else None
        max_positions = model_spec.max_model_len
        matmul = self.backend.matmul
        return LoadContext(self.device, dtype, self._ranks, max_positions, matmul, cache_dtype)

    def _open_checkpoint(self, model_spec: ModelSpec) -> FileCheckpoint | RandomCheckpoint:
        if self._config.load_format == "dummy":
            dtype = self._context.dtype
            stored = getattr(model_spec.config, "dtype", None)
            if self._context.matmul.pack_plain and stored in (torch.bfloat16, torch.float16):
                dtype = stored  # the backend's speed depends on it
            return RandomCheckpoint(self._config.seed, self.device, dtype)
        return FileCheckpoint(Path(self._config.model), model_spec.rename)

    def _choose_task(self, model_spec: ModelSpec) -> RunnerTask:
        config = self._config
        if self._model.task != "generate":
            return PoolingTask(self._model, config, self._context, self.backend)
        head = model_spec.mtp
        if config.speculation and config.speculation.assistant:
            head = load_assistant(model_spec, Path(config.speculation.assistant), self._context)
        return GenerateTask(
            self._model, config, self._context, self._ranks, self.backend, self._row_state, head
        )

    def _divide_memory(self, num_sites: int) -> memory.MemoryBudgets:
        """Measure the largest step, and share out what it leaves. All ranks take the least."""
        config = self._config
        for limits, images, working in self._ways_to_work(num_sites):  # noqa: B007
            if images is None:
                break
            is_enough = memory.leaves_enough(config, self.device, working, self.task.has_kv_cache)
            if self._ranks.least(int(is_enough), self.device):
                break
        else:
            if not config.wants_images:
                raise NoRoomError("The smallest images leave too little memory for text.")
        self._image_budgets = images
        own = memory.divide(config, self.device, working, self.task.has_kv_cache)
        budgets = memory.MemoryBudgets(*(self._ranks.least(each, self.device) for each in own))

        self.limits = replace(
            limits,
            pools=self.task.allocate_cache(budgets.kv_cache),
            adapter_bytes=budgets.adapters,
            prefix_caching=config.enable_prefix_caching,
        )
        return budgets

    def _ways_to_work(self, num_sites: int) -> Iterator[tuple[Limits, ImageBudgets | None, int]]:
        """Yield a step's limits, its images' budgets and the bytes of both, the largest first."""
        config = self._config
        dtype = self._context.dtype
        spare_bytes = self._ranks.least(memory.spare(config, self.device), self.device)
        sizes = [
            config.max_num_batched_tokens or self.backend.step_tokens(self._model, dtype, room)
            for room in (spare_bytes, spare_bytes // 4, 0)
        ]
        task_bytes = self.task.start_profiling()
        table_size = table_blocks(num_sites, dtype) * BLOCK
        empty_arena = torch.zeros(table_size, dtype=dtype, device=self.device)
        for limits in dict.fromkeys(map(self.task.limits, sizes)):
            step = self.backend.working_bytes(self._model, self._row_state, limits, empty_arena)
            if self._tower is None:
                yield limits, None, step + task_bytes
                return
            wanted = config.max_image_tokens
            for images in shrinking_budgets(self._tower, wanted, spare_bytes, dtype):
                # The tower runs before the model and the task's work after it, in the same memory.
                shared = max(task_bytes, images.call_bytes)
                yield limits, images, step + shared + images.kept_bytes(limits)

    def _start_images(self) -> None:
        tower = self._tower
        budgets = self._image_budgets
        if tower is None or budgets is None:
            return
        rules = image_rules(tower, self._model)
        if not self.task.has_kv_cache:
            rules = rules._replace(step_features=budgets.step_features(self.limits))
        max_tokens = budgets.max_features
        if rules.two_way:  # such an image is one span, which must fit beside each window
            spans = [pool.longest_span for pool in self.limits.pools if pool.slides]
            max_tokens = min([max_tokens, *spans])
        wanted = self._config.max_image_tokens
        if wanted and max_tokens < wanted:
            logger.warning(
                "An image may have only %d tokens, not the %d of --max-image-tokens: the model's "
                "sliding window, or the KV cache beside it, holds no more.",
                max_tokens,
                wanted,
            )
        elif not wanted and max_tokens < tower.most_features:
            logger.info("An image may have up to %d tokens; see --max-image-tokens.", max_tokens)
        support = ImageSupport(
            model_type=tower.config.model_type,
            token_id=tower.config.image_token_id,
            max_tokens=max_tokens,
        )
        encoder = Encoder(tower, budgets, self.backend, self._context)
        encoder.start(self.arena.tensor)
        self.images = ImageInputs(
            tower, self._model, encoder, rules, support, self._context, self.arena.resident
        )
        self.limits = replace(self.limits, images=rules)
        self.info = replace(self.info, images=support)

    def _start_reader(
        self, base: Base, sites: SiteMap, process: ReaderProcess | None
    ) -> Reader | ReaderProcess:
        max_bytes = self._config.max_adapter_bytes
        dtype = self._context.dtype
        meter = start_norm_meter(sites, self.device, dtype)
        reader = Reader(base, sites, dtype, max_bytes, self.task.prepare_adapter, meter)
        if process is None:
            return reader
        process.adopt(reader)
        return process

    def _describe(
        self, model_spec: ModelSpec, base: Base, budgets: memory.MemoryBudgets
    ) -> ModelInfo:
        pools = self.limits.pools
        room = longest_sequence(pools)
        embedding = next(site for site in base.sites.values() if site.resizes == "vocabulary")
        return ModelInfo(
            architecture=model_spec.architecture,
            task=self._model.task,
            device=self.device.type,
            dtype=str(self._context.dtype).removeprefix("torch."),
            max_model_len=_fitting_length(self._config, model_spec.max_model_len, room),
            vocab_size=embedding.inputs,
            eos_token_ids=model_spec.eos_token_ids,
            labels=model_spec.labels,
            kv_pages=pools[0].pages if pools else 0,
            adapter_memory=budgets.adapters,
            host_adapter_memory=budgets.host_adapters,
            step_tokens=self.limits.step_tokens,
            step_inputs=self.limits.rows,
        )


def _fitting_length(config: EngineConfig, wanted: int, room: float) -> int:
    """Cut the model's length to what the KV cache holds, unless the user asked for that length."""
    if wanted <= room:
        return wanted
    advice = "Raise --kv-cache-memory-bytes or --gpu-memory-utilization"
    if config.max_model_len:
        raise NoRoomError(
            f"The KV cache holds {room:,} tokens, under --max-model-len {wanted:,}. {advice}, or "
            "lower it."
        )
    logger.warning(
        "The KV cache holds %d tokens, so requests are limited to that, not %d. %s.",
        room,
        wanted,
        advice,
    )
    return int(room)
