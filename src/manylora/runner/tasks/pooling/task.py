"""The task of embedding and classifying. Each input runs whole in one step, with no KV cache."""

import numpy as np
from torch import Tensor

from manylora.config.engine import EngineConfig
from manylora.errors import RequestError
from manylora.kernels.interface import Spans
from manylora.models import FastPath, Model
from manylora.protocol import Pooling, Request
from manylora.runner.adapters.reader import Prepare
from manylora.runner.backends.interface import Backend, StepImages
from manylora.runner.tasks.interface import Forward
from manylora.runner.tasks.pooling.pooler import Pooler
from manylora.runner.tasks.pooling.recipes import Recipes
from manylora.scheduler.plan import Limits, Plan, Pool, Readout, Result
from manylora.weights.context import LoadContext


class PoolingTask:
    has_kv_cache = False

    def __init__(
        self, model: Model, config: EngineConfig, context: LoadContext, backend: Backend
    ) -> None:
        self._task_name = model.task
        self._backend = backend
        self._rows = config.max_num_seqs
        self._max_positions = context.max_positions
        self._untrained_layers = [
            name for name, layer in model.named_modules() if getattr(layer, "untrained", False)
        ]
        self._recipes = Recipes(model, config, context)
        self._pooler = Pooler(model, self._recipes, context.device)
        self.prepare_adapter: Prepare | None = self._recipes.read_adapter

        # An embedder's adapters may pool in their own way, so only a classifier is sure of this.
        reads_first_token = model.task == "classify" and self._recipes.base.modes == ("cls",)
        self._readout = Readout.ALL_TOKENS
        if reads_first_token and model.allows(FastPath.FIRST_TOKENS):
            self._readout = Readout.FIRST_TOKEN

    def limits(self, step_tokens: int) -> Limits:
        return Limits(
            rows=self._rows,
            step_tokens=max(step_tokens, self._max_positions),
            length=self._max_positions,
            readout=self._readout,
        )

    def start_profiling(self) -> int:
        return 0

    def allocate_cache(self, nbytes: int) -> tuple[Pool, ...]:
        return ()

    def start(self, limits: Limits, arena: Tensor) -> None:
        pass

    def check(self, request: Request) -> None:
        if not isinstance(request.params, Pooling):
            raise RequestError(
                f"This model is served for the task {self._task_name!r}; see --runner and "
                "--convert."
            )
        if self._untrained_layers and request.adapter is None:
            raise RequestError(
                f"The base model has no weights for {', '.join(self._untrained_layers)}, so its "
                "scores would be random. Name an adapter that brings its own head.",
                "model",
            )
        dimensions = request.params.dimensions
        widest = request.adapter.dimensions if request.adapter else self._recipes.base.dimensions
        if dimensions is not None and not 1 <= dimensions <= widest:
            cure = f"use 1 to {widest}" if widest else "a classifier takes none"
            raise RequestError(f"dimensions is {dimensions}; {cure}.", "dimensions")

    def forward(self, plan: Plan, spans: Spans, images: StepImages | None) -> Forward:
        token_types = _token_types(plan)
        hidden = self._backend.run(spans, plan.token_ids, token_types, plan.logit_indices, images)
        heads = self._backend.heads(spans.groups)
        if self._readout is Readout.FIRST_TOKEN:
            spans = spans.firsts
        wait_for_vectors = self._pooler.pool(hidden, spans, plan.token_ids, plan.pooling, heads)

        def wait() -> Result:
            return Result(pooled=wait_for_vectors())

        return lambda _: wait  # nothing is left to launch


def _token_types(plan: Plan) -> np.ndarray | None:
    """Return whether each token is in the second text of a pair, or None if there is no pair."""
    second_starts = [params.second_segment for params in plan.pooling]
    if all(start is None for start in second_starts):
        return None
    first_lengths = [
        count if start is None else min(start, count)
        for start, count in zip(second_starts, plan.counts.tolist(), strict=True)
    ]
    run_lengths = np.column_stack([first_lengths, plan.counts - first_lengths]).ravel()
    return np.repeat(np.tile([False, True], len(first_lengths)), run_lengths)
