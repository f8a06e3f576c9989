"""The task of generating tokens."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from manylora.config.engine import EngineConfig
from manylora.errors import RequestError
from manylora.kernels.interface import Group, Spans
from manylora.kernels.table import Resident
from manylora.models import Model
from manylora.protocol import Logprobs, Request, Sampling
from manylora.runner.adapters.reader import Prepare
from manylora.runner.backends.interface import Backend, RowState, StepImages
from manylora.runner.copies import download, upload
from manylora.runner.state import StateMemory
from manylora.runner.tasks.generate.logprobs import launch_logprobs
from manylora.runner.tasks.generate.sampler import sample
from manylora.runner.tasks.interface import Forward
from manylora.scheduler.plan import Limits, Plan, Pool, Readout, Result, Scoring
from manylora.scheduler.sampling import SamplingInputs
from manylora.weights.context import LoadContext
from manylora.weights.sharding import Ranks

_SCORED_LOGITS = 2**24
"""Prompt logprobs are computed this many logits at a time, however long the prompt."""
_LOGITS_COPIES = 4
"""Sampling and logprobs hold up to this many float32 copies of a step's logits."""

_PendingLogprobs = list[Callable[[], list[Logprobs]]]
"""One scoring's logprobs, as a function that waits for each chunk."""


class GenerateTask:
    has_kv_cache = True
    prepare_adapter: Prepare | None = None

    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        context: LoadContext,
        ranks: Ranks,
        backend: Backend,
        row_state: RowState,
    ) -> None:
        self._model = model
        self._config = config
        self._ranks = ranks
        self._backend = backend
        self._row_state = row_state
        self._device = context.device
        self._max_positions = context.max_positions

    def limits(self, step_tokens: int) -> Limits:
        return Limits(
            rows=self._config.max_num_seqs,
            step_tokens=step_tokens,
            length=self._max_positions,
            readout=Readout.LAST_TOKEN,
        )

    def start_profiling(self) -> int:
        rows = self._config.max_num_seqs
        self._state = StateMemory(self._model, rows, self._max_positions, self._device)
        self._state.allocate(self._state.divide(0))  # the smallest cache that a step can run on
        most_logits = max(rows * self._model.lm_head.outputs, _SCORED_LOGITS)
        return _LOGITS_COPIES * torch.float32.itemsize * most_logits

    def allocate_cache(self, nbytes: int) -> tuple[Pool, ...]:
        pools = self._state.divide(nbytes, whole_length=bool(self._config.max_model_len))
        self._state.allocate(pools)
        return pools

    def check(self, request: Request) -> None:
        if not isinstance(request.params, Sampling):
            raise RequestError(
                "This model is served for the task 'generate'; see --runner and --convert."
            )
        if request.params.max_tokens <= request.generated:
            raise RequestError("max_tokens leaves no token to generate; raise it.", "max_tokens")

    def forward(self, plan: Plan, spans: Spans, images: StepImages | None) -> Forward:
        self._state.apply(plan.cache)
        if len(plan.rows) == 0:
            return self._wait_for_tower
        hidden = self._backend.run(spans, plan.token_ids, None, plan.logit_indices, images)
        prompt_logprobs = [
            self._score(hidden, scoring, _adapter_of(scoring, plan, spans))
            for scoring in plan.scorings
        ]
        num_ending = len(plan.ending)
        if num_ending == 0:
            return partial(self._skip_sampling, prompt_logprobs)

        rows = upload(plan.rows[plan.ending], self._device)
        if plan.scorings:
            hidden = hidden[:num_ending]
        groups = spans.groups
        if num_ending < len(plan.rows):
            groups = _ending_groups(groups, plan.ending)
        head = self._model.lm_head
        logits = head.mixed(hidden, groups, self._backend.head_lora()).contiguous()
        return partial(self._sample, logits, rows, prompt_logprobs)

    def _wait_for_tower(self, inputs: SamplingInputs | None) -> Callable[[], Result]:
        """Finish a step with no tokens. Without a wait, such steps would pile up on the device."""
        wait_for_device = download(self._row_state.last_sampled[:1])

        def wait() -> Result:
            wait_for_device()
            return Result()

        return wait

    def _skip_sampling(
        self, prompt_logprobs: list[_PendingLogprobs], inputs: SamplingInputs | None
    ) -> Callable[[], Result]:
        """Finish a step in which no span reaches the end of its sequence."""
        return lambda: Result(prompt_logprobs=_collect(prompt_logprobs))

    def _sample(
        self,
        logits: Tensor,
        rows: Tensor,
        prompt_logprobs: list[_PendingLogprobs],
        inputs: SamplingInputs | None,
    ) -> Callable[[], Result]:
        """Launch the choice of tokens. Only the first rank has inputs; the rest get its tokens."""
        wait_for_logprobs: Callable[[], dict[int, list[Logprobs]]] = dict
        if inputs is None:
            tokens = torch.empty_like(rows, dtype=torch.int32)
        else:
            tokens, wait_for_logprobs = sample(logits, inputs, self._backend)
        wait_for_tokens = download(self._ranks.broadcast(tokens))
        # The next step, which may be planned already, looks these up: NOT_FINITE is no valid id.
        self._row_state.last_sampled[rows] = tokens.clamp(min=0)

        def wait() -> Result:
            return Result(
                tokens=wait_for_tokens()[:, None].tolist(),
                logprobs=wait_for_logprobs(),
                prompt_logprobs=_collect(prompt_logprobs),
            )

        return wait

    def _score(
        self, hidden: Tensor, scoring: Scoring, adapter: Resident | None
    ) -> _PendingLogprobs:
        """Launch a run of prompt logprobs, in chunks that bound the logits held at once."""
        head = self._model.lm_head
        chunk_size = max(1, _SCORED_LOGITS // max(head.outputs, head.size(adapter)))
        states = hidden[scoring.first : scoring.first + len(scoring.targets)]
        targets = upload(scoring.targets, self._device)
        pending = []
        for chunk, tokens in zip(states.split(chunk_size), targets.split(chunk_size), strict=True):
            logits = head(chunk, adapter).contiguous()
            tops = [scoring.top] * len(chunk)
            pending.append(launch_logprobs(logits, tokens, tops, self._backend))
            del logits  # before the next chunk's are made
        return pending


def _adapter_of(scoring: Scoring, plan: Plan, spans: Spans) -> Resident | None:
    digests = [digest for digest, _ in plan.groups]
    return spans.groups[digests.index(scoring.digest)].adapter


def _ending_groups(groups: Sequence[Group], ending: np.ndarray) -> list[Group]:
    """Return the groups with only their ending spans, numbered as the rows of the logits are."""
    stops = np.searchsorted(ending, [group.stop for group in groups]).tolist()
    kept = []
    first = 0
    for group, stop in zip(groups, stops, strict=True):
        if first < stop:
            kept.append(Group(group.adapter, first, stop))
        first = stop
    return kept


def _collect(prompt_logprobs: list[_PendingLogprobs]) -> list[list[Logprobs]]:
    return [[entry for wait in chunks for entry in wait()] for chunks in prompt_logprobs]
