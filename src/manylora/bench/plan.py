"""Which engines a run needs, how each is sized, and which of them start side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from manylora.bench.subject import Subject
from manylora.bench.workloads import MAX_RUNNING, RequestBatch, Workload
from manylora.config.engine import PAGE_TOKENS
from manylora.scheduler.plan import TYPICAL_LENGTH

OURS = "manylora"
VLLM = "vllm"
VLLM_DUAL = "vllm-dual"
"""vLLM with its second stream for LoRA."""
VLLM_BASE = "vllm-base"
"""vLLM without LoRA."""
PEFT = "peft"
LLAMA_CPP = "llama.cpp"
SENTENCE_TRANSFORMERS = "sentence-transformers"

_GIB = 2**30
_CONTEXT = 10240
_WORKING_BYTES = 6 * _GIB
"""A guess at an engine's activations, graphs and CUDA context."""


class WorkloadCase(NamedTuple):
    workload: Workload
    name: str
    batch: RequestBatch


@dataclass
class Session:
    """One engine in one process, and the cases that it runs."""

    system: str
    subject: Subject
    cases: list[WorkloadCase] = field(default_factory=list)
    settings: Mapping[str, Any] = field(default_factory=dict)
    restarted: bool = False

    @property
    def label(self) -> str:
        names = ", ".join(dict.fromkeys(case.workload.name for case in self.cases))
        return f"{self.system} ({names}{'' if self.max_rank else '; no adapter'})"

    @property
    def streamed(self) -> bool:
        return self.cases[0].workload.streamed

    @property
    def resident(self) -> int | None:
        return self.cases[0].workload.resident

    @property
    def max_rank(self) -> int:
        return max(
            (adapter.rank for case in self.cases for adapter in case.batch.loaded), default=0
        )

    @property
    def max_adapters(self) -> int:
        return max(len(case.batch.loaded) for case in self.cases)

    @property
    def max_length(self) -> int:
        longest = max(max(case.batch.lengths) + case.batch.output_tokens for case in self.cases)
        return min(self.subject.max_length, max(longest, _CONTEXT))

    @property
    def cache_bytes(self) -> int:
        """A KV cache that never makes a request wait."""
        typical = min(self.max_length, TYPICAL_LENGTH)
        kinds = self.subject.mixers
        loads = [
            (min(len(b.lengths), MAX_RUNNING), max(b.lengths) + b.output_tokens + 16)
            for *_, b in self.cases
        ]
        # Of the typical length, by which the engine divides the cache among its pools.
        sequences = max(
            count * kind.pages_for(length) / kind.pages_for(typical)
            for count, length in [*loads, (1, self.max_length)]
            for kind in kinds
        )
        page_bytes = {
            kind: own.kept_bytes * (1 if kind.recurrent else PAGE_TOKENS)
            for kind, own in kinds.items()
        }
        return int(
            1.15
            * sequences
            * sum(kind.pages_for(typical) * size for kind, size in page_bytes.items())
        )

    @property
    def adapter_bytes(self) -> int:
        """The room for adapters. vLLM gives every one a slot of the largest rank."""
        subject = self.subject
        largest = subject.adapter_parameters(self.max_rank) * subject.itemsize
        if self.system in (VLLM, VLLM_DUAL):
            return (self.resident or self.max_adapters) * largest
        # The adapter's table, and alignment.
        padding = 1024 * (len(subject.targets) + len(subject.saved))
        if self.resident:
            return self.resident * (largest + padding)
        return (
            max(subject.adapter_bytes(case.batch.loaded) for case in self.cases)
            + (self.max_adapters + 1) * padding
        )

    @property
    def device_bytes(self) -> int:
        subject = self.subject
        layers = (subject.layer_parameters + subject.routed.parameters) * subject.layer_itemsize
        weights = layers + 2 * subject.head_parameters * subject.itemsize
        return weights + self.cache_bytes + self.adapter_bytes + _WORKING_BYTES


def plan_sessions(
    workloads: Sequence[Workload],
    subjects: Mapping[str, Subject],
    peers: Sequence[str],
    *,
    baseline: bool,
    peer_baseline: bool,
    settings: Mapping[str, Any],
    vllm_settings: Mapping[str, Any] | None = None,
    llama_cpp_url: str | None = None,
) -> list[Session]:
    """Ours come first. Cases share an engine whenever that changes none of their figures."""
    sessions: dict[tuple, Session] = {}
    changes = {OURS: settings, VLLM: vllm_settings, LLAMA_CPP: {"url": llama_cpp_url}}
    for family in (OURS, *peers):
        own_settings = changes.get(family) or {}
        for workload in workloads:
            subject = subjects[workload.model]
            if own_settings.get("quantization") == "fp8" and subject.device != "cpu":
                subject = replace(subject, is_fp8=True)
            for name, batch in workload.cases(
                baseline and (family == OURS or peer_baseline)
            ).items():
                for system, *kind in _engines(family, workload, batch):
                    blank = Session(system, subject, settings=own_settings)
                    sessions.setdefault((system, workload.model, *kind), blank).cases.append(
                        WorkloadCase(workload, name, batch)
                    )
    return list(sessions.values())


def _engines(family: str, workload: Workload, batch: RequestBatch) -> list[tuple]:
    """Each system of the family that runs this case, with whatever sets its engine apart."""
    if family == OURS:
        return [(OURS, workload.resident, workload.streamed)]
    if workload.streamed:
        return []
    if family == LLAMA_CPP:
        return [(LLAMA_CPP,)] if batch.output_tokens and not workload.image else []
    if family == PEFT:
        if workload.image:
            return []
        return [] if workload.resident else [(SENTENCE_TRANSFORMERS if batch.text else PEFT,)]
    if not batch.loaded:
        return [(VLLM,)]
    # vLLM's speed depends on its largest rank, so each gets an engine. Rank 8 shares with 16 unless
    # slots are many.
    crowded = len(batch.lengths) > MAX_RUNNING
    rank = max(0 if crowded else 16, *(adapter.rank for adapter in batch.loaded))
    return [(system, rank, workload.resident) for system in (VLLM, VLLM_DUAL)]


def plan_waves(sessions: Sequence[Session], free_bytes: int, together: bool) -> list[list[Session]]:
    """The sessions of a wave start side by side.

    Only vLLM's do unless `together`, since it spoils start times.
    """
    waves: list[list[Session]] = []

    def shares(session: Session) -> bool:
        return session.system in (VLLM, VLLM_DUAL) or (together and session.system == OURS)

    for session in sessions:
        roomy = (
            wave
            for wave in waves
            if shares(session)
            and shares(wave[0])
            and sum(s.device_bytes for s in (*wave, session)) <= free_bytes
        )
        wave = next(roomy, None)
        if wave:
            wave.append(session)
        else:
            waves.append([session])
    return waves
