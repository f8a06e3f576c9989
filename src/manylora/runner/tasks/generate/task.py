"""The task of generating tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from manylora.config.engine import EngineConfig
from manylora.errors import RequestError
from manylora.kernels.interface import Group, Spans
from manylora.kernels.table import Resident
from manylora.models import Model
from manylora.models.drafting.head import DraftHead, HeldInput
from manylora.protocol import Logprobs, Request, Sampling
from manylora.runner.adapters.reader import Prepare
from manylora.runner.backends.interface import Backend, RowState, StepImages, select_rows
from manylora.runner.copies import download, upload
from manylora.runner.state import StateMemory
from manylora.runner.tasks.generate.drafts import HeadRunner, accepted_rows
from manylora.runner.tasks.generate.logprobs import launch_logprobs
from manylora.runner.tasks.generate.replay import Replayer, can_take_drafts_back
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


class _LaunchedStep(NamedTuple):
    plan: Plan
    spans: Spans
    prompt_logprobs: list[_PendingLogprobs]
    all_hidden: Tensor | None
    """Every token's hidden state, if the draft head has work in this step."""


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
        draft_head: DraftHead | None,
    ) -> None:
        self._model = model
        self._config = config
        self._ranks = ranks
        self._backend = backend
        self._row_state = row_state
        self._device = context.device
        self._max_positions = context.max_positions
        self._most_verified = 0
        if config.speculation and can_take_drafts_back(model):
            self._most_verified = backend.max_speculative_batch(model)
        self._replayer = Replayer(model, self._most_verified, context.device)
        self._draft_head = draft_head
        self._head_runner: HeadRunner | None = None
        if draft_head:
            width = model.config.hidden_size
            draft_head.tokens = HeldInput((), torch.int32, context.device)
            draft_head.states = HeldInput((width,), context.dtype, context.device)

    def limits(self, step_tokens: int) -> Limits:
        return Limits(
            rows=self._config.max_num_seqs,
            step_tokens=step_tokens,
            length=self._max_positions,
            readout=Readout.LAST_TOKEN,
            max_speculative_batch=self._most_verified,
            has_draft_head=self._draft_head is not None,
            looks_ahead=self._draft_head is not None and self._draft_head.has_cache,
        )

    def start_profiling(self) -> int:
        rows = self._config.max_num_seqs
        models = nn.ModuleList(filter(None, [self._model, self._draft_head]))
        self._state = StateMemory(models, rows, self._max_positions, self._device)
        self._state.allocate(self._state.divide(0))  # the smallest cache that a step can run on
        most_logits = max(
            max(rows, self._most_verified) * self._model.lm_head.outputs, _SCORED_LOGITS
        )
        return _LOGITS_COPIES * torch.float32.itemsize * most_logits

    def allocate_cache(self, nbytes: int) -> tuple[Pool, ...]:
        pools = self._state.divide(nbytes, whole_length=bool(self._config.max_model_len))
        self._state.allocate(pools)
        return pools

    def start(self, limits: Limits, arena: Tensor) -> None:
        shared = self._backend, self._row_state, limits, arena
        self._replayer.start(*shared)
        if self._draft_head:
            self._head_runner = HeadRunner(self._draft_head, *shared)

    def check(self, request: Request) -> None:
        if not isinstance(request.params, Sampling):
            raise RequestError(
                "This model is served for the task 'generate'; see --runner and --convert."
            )
        if request.params.max_tokens <= request.generated:
            raise RequestError("max_tokens leaves no token to generate; raise it.", "max_tokens")

    def forward(self, plan: Plan, spans: Spans, images: StepImages | None) -> Forward:
        self._state.apply(plan.cache, self._replayer)
        if len(plan.rows) == 0:
            return self._wait_for_tower
        if plan.verifies:
            self._replayer.keep_from(plan.first_kept)
        all_hidden = None
        if self._head_runner and (plan.num_head_drafts or plan.following_tokens is not None):
            all_hidden = self._backend.run(spans, plan.token_ids, None, None, images)
            hidden = select_rows(all_hidden, plan.logit_indices)
        else:
            hidden = self._backend.run(spans, plan.token_ids, None, plan.logit_indices, images)
        prompt_logprobs = [
            self._score(hidden, scoring, _adapter_of(scoring, plan, spans))
            for scoring in plan.scorings
        ]
        step = _LaunchedStep(plan, spans, prompt_logprobs, all_hidden)
        num_ending = len(plan.ending)
        if num_ending == 0:
            return partial(self._skip_sampling, step)

        if plan.scorings:
            hidden = hidden[:num_ending]
        groups = spans.groups
        if plan.verifies:
            groups = _logit_groups(groups, np.repeat(plan.ending, plan.counts))
        elif num_ending < len(plan.rows):
            groups = _logit_groups(groups, plan.ending)
        head = self._model.lm_head
        logits = head.mixed(hidden, groups, self._backend.head_lora()).contiguous()
        rows = upload(plan.rows[plan.ending], self._device)
        return partial(self._sample, step, logits, rows)

    def _wait_for_tower(self, inputs: SamplingInputs | None) -> Callable[[], Result]:
        """Finish a step with no tokens. Without a wait, such steps would pile up on the device."""
        wait_for_device = download(self._row_state.last_sampled[:1])

        def wait() -> Result:
            wait_for_device()
            return Result()

        return wait

    def _skip_sampling(
        self, step: _LaunchedStep, inputs: SamplingInputs | None
    ) -> Callable[[], Result]:
        """Finish a step in which no span reaches the end of its sequence."""
        if self._head_runner and step.all_hidden is not None:
            self._head_runner.fill(step.plan, step.spans, step.all_hidden, None)
        return lambda: Result(prompt_logprobs=_collect(step.prompt_logprobs))

    def _sample(
        self, step: _LaunchedStep, logits: Tensor, rows: Tensor, inputs: SamplingInputs | None
    ) -> Callable[[], Result]:
        """Launch the choice of tokens. Only the first rank has inputs; the rest get its tokens."""
        plan = step.plan
        wait_for_logprobs: Callable[[], dict[int, list[Logprobs]]] = dict
        if inputs is None:
            tokens = torch.empty(len(logits), dtype=torch.int32, device=self._device)
        else:
            tokens, wait_for_logprobs = sample(logits, inputs, self._backend)
        wait_for_tokens = download(self._ranks.broadcast(tokens))
        tokens = tokens.clamp(min=0)  # NOT_FINITE is no valid id
        last_tokens = tokens
        if plan.verifies:
            last_tokens = select_rows(tokens, step.spans.bounds[1:] - 1)
        self._row_state.last_sampled[rows] = last_tokens  # the next step may be planned already
        wait_for_guesses = self._run_head(step, tokens, wait_for_tokens)

        def wait() -> Result:
            sampled = wait_for_tokens()
            logprobs = wait_for_logprobs()
            if plan.verifies:
                runs = accepted_rows(plan, sampled)
                stood = [sampled[run.start : run.stop].tolist() for run in runs]
                logprobs = _logprobs_of_runs(logprobs, runs)
            else:
                stood = sampled[:, None].tolist()
            return Result(
                tokens=stood,
                logprobs=logprobs,
                prompt_logprobs=_collect(step.prompt_logprobs),
                head_drafts=wait_for_guesses().tolist() if wait_for_guesses else (),
            )

        return wait

    def _run_head(
        self, step: _LaunchedStep, tokens: Tensor, wait_for_tokens: Callable[[], np.ndarray]
    ) -> Callable[[], np.ndarray] | None:
        """Launch the draft head's work, and return a function that waits for any guesses."""
        plan, spans, _, hidden = step
        if self._head_runner is None or hidden is None:
            return None
        self._head_runner.fill(plan, spans, hidden, tokens)
        if not plan.num_head_drafts:
            return None
        runs = accepted_rows(plan, wait_for_tokens())
        return self._head_runner.guess(plan, spans, hidden, tokens, runs)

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


def _logprobs_of_runs(
    by_row: dict[int, list[Logprobs]], runs: list[range]
) -> dict[int, list[Logprobs]]:
    return {
        span: [entry for row in run for entry in by_row[row]]
        for span, run in enumerate(runs)
        if run.start in by_row
    }


def _logit_groups(groups: Sequence[Group], spans: np.ndarray) -> list[Group]:
    """Return the groups of the rows of logits, given the span of each row."""
    stops = np.searchsorted(spans, [group.stop for group in groups]).tolist()
    kept = []
    first = 0
    for group, stop in zip(groups, stops, strict=True):
        if first < stop:
            kept.append(Group(group.adapter, first, stop))
        first = stop
    return kept


def _collect(prompt_logprobs: list[_PendingLogprobs]) -> list[list[Logprobs]]:
    return [[entry for wait in chunks for entry in wait()] for chunks in prompt_logprobs]
