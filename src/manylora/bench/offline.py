"""A run of workloads through the Python API. A failure loses only its own result."""

import contextlib
import importlib.util
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from manylora.bench import report
from manylora.bench.limits import Rates, measure_rates
from manylora.bench.measure import time_batch, time_gaps, time_image_gaps
from manylora.bench.plan import (
    LLAMA_CPP,
    PEFT,
    SENTENCE_TRANSFORMERS,
    Session,
    WorkloadCase,
    plan_sessions,
    plan_waves,
)
from manylora.bench.processes import SystemFailedError
from manylora.bench.record import Record, Recorder
from manylora.bench.subject import Subject, open_subject, write_adapters
from manylora.bench.worker import SystemProcess
from manylora.bench.workloads import Workload
from manylora.errors import ConfigError, ManyloraError


@dataclass(frozen=True, kw_only=True)
class OfflineOptions:
    scratch: Path
    device: str
    dtype: str = "auto"
    peers: Sequence[str] = ()
    repeats: int | None = None
    short_warmup: bool = False
    baseline: bool = True
    peer_baseline: bool = True
    start_together: bool = False
    engine_settings: Mapping[str, Any] = field(default_factory=dict)
    vllm_settings: Mapping[str, Any] = field(default_factory=dict)
    llama_cpp_url: str | None = None


class OfflineRun:
    def __init__(self, options: OfflineOptions, recorder: Recorder) -> None:
        self._options = options
        self._recorder = recorder
        self._record = recorder.record
        self._rates: dict[str, Rates] = {}
        self._baselines: dict[tuple, Record] = {}
        self._began = time.monotonic()

    def run(self, workloads: Sequence[Workload]) -> None:
        options = self._options
        _check_peers(options.peers, workloads)
        self._recorder.update(card=None, rates={}, workloads={}, starts=[], results=[], failures=[])
        subjects: dict[str, Subject] = {}
        with_images = {workload.model for workload in workloads if workload.image}
        workloads = [
            workload
            for workload in workloads
            if self._prepare(workload, subjects, images=workload.model in with_images)
        ]
        sessions = plan_sessions(
            workloads,
            subjects,
            options.peers,
            baseline=options.baseline,
            peer_baseline=options.peer_baseline,
            settings=options.engine_settings,
            vllm_settings=options.vllm_settings,
            llama_cpp_url=options.llama_cpp_url,
        )
        free_bytes = self._free_device_bytes()
        while sessions:
            waves = plan_waves(sessions, free_bytes, options.start_together)
            sessions = [rest for wave in waves for rest in self._run_wave(wave)]
        lines = report.comparisons(self._record)
        if lines:
            print("", *lines, sep="\n")

    def _stamped(self, text: str) -> str:
        return f"{time.monotonic() - self._began:4.0f}s  {text}"

    def _say(self, text: str) -> None:
        print(self._stamped(text), flush=True)

    def _add(self, section: str, entry: Record, line: str) -> None:
        self._recorder.add(entry, self._stamped(line), section=section)

    def _fail(self, what: str, error: Exception | str) -> None:
        self._add("failures", {"what": what, "error": str(error)}, f"FAILED: {what}: {error}")

    def _prepare(self, workload: Workload, subjects: dict[str, Subject], images: bool) -> bool:
        options = self._options
        batch = workload.batch
        try:
            if workload.model not in subjects:
                subjects[workload.model] = open_subject(
                    workload.model, options.scratch, options.device, options.dtype, images
                )
            subject = subjects[workload.model]
            _check_fit(workload, subject)
            if subject.dtype not in self._rates:
                rates = measure_rates(options.device, subject.dtype)
                self._rates[subject.dtype] = rates
                self._record["rates"][subject.dtype] = rates._asdict()
                self._say(report.rates_line(subject.dtype, rates))
            written = write_adapters(subject, batch.loaded)
            if written:
                self._say(f"{workload.name}: wrote {written} adapters to {subject.adapter_root}")
        except (ManyloraError, OSError) as error:
            self._fail(workload.name, error)
            return False
        self._record["workloads"][workload.name] = {
            "model": subject.name,
            "dtype": subject.dtype,
            "requests": len(batch.lengths),
            "prompt_tokens": sum(batch.lengths),
            "output_tokens": batch.output_tokens * len(batch.lengths),
            "adapters": len(set(batch.adapters)),
            "resident": workload.resident,
        }
        return True

    def _free_device_bytes(self) -> int:
        device = self._options.device
        if device == "cpu":
            return 0
        import torch

        self._record["card"] = torch.cuda.get_device_name(device)
        self._record["versions"]["cuda"] = torch.version.cuda
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]

    def _run_wave(self, wave: Sequence[Session]) -> list[Session]:
        """Nothing is timed until every engine has started or failed.

        Returns what those that died have left undone.
        """
        undone = []
        self._say(f"starting {' and '.join(session.label for session in wave)}")
        with contextlib.ExitStack() as stack:
            workers = []
            for session in wave:
                name = f"{session.system}-{session.cases[0].workload.name}-r{session.max_rank}"
                worker = SystemProcess(session, self._options.scratch / "logs" / f"{name}.log")
                stack.callback(worker.close)
                workers.append(worker)
            starts = [self._wait_ready(worker, alone=len(wave) == 1) for worker in workers]
            for worker, start in zip(workers, starts, strict=True):
                if start is None:
                    continue
                cases_left = self._run_cases(worker)
                if cases_left:
                    undone.append(replace(worker.session, cases=cases_left, restarted=True))
                peak = worker.peak_memory()
                if peak and worker.session.system != LLAMA_CPP:  # whose worker is only a client
                    start["peak_host_bytes"] = peak
                    self._recorder.update()
                    label = worker.session.label
                    self._say(f"{label} peaked at {report.size(peak)} of host memory")
        return undone

    def _run_cases(self, worker: SystemProcess) -> list[WorkloadCase]:
        """An engine that dies is started again for the later workloads, but only once, since starts
        are slow.
        """
        cases = worker.session.cases
        for index, case in enumerate(cases):
            if (
                worker.broken
                and not worker.session.restarted
                and case.workload != cases[index - 1].workload
            ):
                return cases[index:]
            self._run_case(worker, case)
        return []

    def _wait_ready(self, worker: SystemProcess, alone: bool) -> Record | None:
        session = worker.session
        try:
            seconds = worker.wait_ready()
        except SystemFailedError as error:
            self._fail(f"starting {session.label}", error)
            worker.close()
            return None
        start: Record = {
            "system": session.system,
            "engine": session.label,
            "model": session.subject.name,
        }
        start |= {"seconds": seconds, "alone": alone}
        self._add(
            "starts",
            start,
            f"{session.label} started in {seconds:.1f} s{'' if alone else ', beside others'}",
        )
        return start

    def _run_case(self, worker: SystemProcess, case: WorkloadCase) -> None:
        workload, name, batch = case
        system = worker.session.system
        repeats = self._options.repeats or workload.repeats
        # Workloads that differ only in their adapters share a baseline.
        key = system, workload.model, batch
        try:
            if workload.streamed and workload.image:
                figures = time_image_gaps(worker, batch, repeats)
            elif workload.streamed:
                figures = time_gaps(worker, batch, repeats)
            elif key in self._baselines:
                figures = self._baselines[key]
            else:
                rates = self._rates[worker.session.subject.dtype]
                figures = time_batch(worker, batch, rates, repeats, self._options.short_warmup)
        except SystemFailedError as error:
            return self._fail(f"{workload.name}, {system}, {name}", error)
        if not batch.loaded:
            self._baselines[key] = figures
        result = {"workload": workload.name, "system": system, "case": name} | figures
        self._add("results", result, report.result_line(result))


def _check_peers(peers: Sequence[str], workloads: Sequence[Workload]) -> None:
    packages = [peer for peer in peers if peer != LLAMA_CPP]
    if PEFT in peers and any(workload.text for workload in workloads):
        packages.append(SENTENCE_TRANSFORMERS)
    for package in packages:
        if not importlib.util.find_spec(package.replace("-", "_")):
            raise ConfigError(
                f"{package} is not installed. Run `pip install {package}`, or leave out that "
                "--peer."
            )


def _check_fit(workload: Workload, subject: Subject) -> None:
    batch = workload.batch
    task, flag = ("generate", "--model") if batch.output_tokens else ("classify", "--reranker")
    if subject.task != task:
        raise ConfigError(
            f"{subject.name} is a model for the task {subject.task!r}. Give {flag} one for "
            f"{task!r}."
        )
    longest = max(batch.lengths) + batch.output_tokens
    if longest > subject.max_length:
        raise ConfigError(
            f"A request has {longest:,} tokens, and {subject.name} takes {subject.max_length:,}. "
            "Lower --max-prompt-tokens or --max-output-tokens."
        )
    if batch.image:
        if subject.vision is None:
            raise ConfigError(
                f"It sends images. Give --model a Qwen that takes them, not {subject.name}."
            )
        image_tokens = subject.vision.tokens(batch.image)
        if image_tokens + 2 > min(batch.lengths):
            raise ConfigError(
                f"An image has {image_tokens:,} tokens on {subject.name}, more than a prompt may. "
                "Raise --max-prompt-tokens, or give another --model."
            )
    if batch.text and not (subject.folder / "tokenizer.json").exists():
        raise ConfigError(
            f"It scores texts, and {subject.name} has no tokenizer.json. Give --reranker a real "
            "model."
        )
