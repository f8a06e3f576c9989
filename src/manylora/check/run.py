"""One check, from fetching to the verdict."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import torch

from manylora.check.case import Case, open_case
from manylora.check.images import make_image_probe
from manylora.check.probes import Answers, distance, make_probes
from manylora.check.references import References, ask_references, require_libraries
from manylora.check.report import Report, Verdict, describe
from manylora.check.subjects import Server, ask_engine
from manylora.config.args import EngineArgs
from manylora.errors import AdapterError
from manylora.protocol import Task
from manylora.sources import fetch_adapter, identify

_FLOAT32_TOLERANCE = 0.001
_HALF_TOLERANCES = MappingProxyType({"generate": 0.15, "classify": 0.1, "embed": 0.05})
_FP8_FACTOR = 2
"""Rounding activations to FP8 alone moves SmolLM2-135M's logprobs by 0.11 to 0.14."""
_NOISE = 2e-5
"""Below this, two float32 results are the same."""


def check(
    args: EngineArgs,
    adapter: str,
    *,
    prompts: Sequence[str],
    query: str | None,
    image: str | None = None,
    server: Server | None,
    tolerance: float | None,
    reference_dtype: str,
) -> Report:
    report = Report(base=args.model, adapter=adapter, checked=server.url if server else "manylora")
    try:
        folder = fetch_adapter(adapter, max_bytes=int(args.max_adapter_bytes))
        ref = identify(Path(adapter).name or adapter, folder, int(args.max_adapter_bytes))
        report.digest = ref.digest
        case = open_case(args, ref)
        _describe(report, case)
        require_libraries(case)
        task = case.base.task
        probes = make_probes(case, prompts, query)
        image_probe = make_image_probe(case, image, prompts[0] if prompts else None)
        probes = replace(probes, image=image_probe)
        measured = server.ask(case, probes) if server else ask_engine(case, probes)
    except AdapterError as error:
        report.verdict = "refused"
        report.summary = error.args[0]
        report.problems = list(error.problems)
        return report

    shown = measured.probes.image
    if shown and shown.token_ids and shown.num_features != shown.plan.expansion.num_features:
        report.verdict = "differs"
        report.summary = (
            f"the server makes {shown.num_features} tokens of a picture, and the adapter's "
            f"settings give {shown.plan.expansion.num_features}. It may not apply the adapter's "
            "processor files or its size limit, or it has --mm-processor-kwargs."
        )
        return report

    device = args.device
    if device == "auto":
        # A running server has usually taken the GPU's memory.
        device = "cuda" if torch.cuda.is_available() and not server else "cpu"
    references = ask_references(case, measured.probes, device, reference_dtype)
    if tolerance is None:
        tolerance = _default_tolerance(case, measured.dtype, reference_dtype)
    report.tolerance = tolerance
    answers = measured.answers
    if shown:
        after_picture = _part(references, slice(-1, None))
        references = _part(references, slice(-1))
        answers = answers[:-1]
    report.gaps = _gaps(task, answers, references)
    report.notes = [
        *measured.notes,
        *references.notes,
        *_notes_on_peft(case, references, tolerance),
    ]
    report.verdict, report.summary = judge(task, answers, references, tolerance)
    if shown:
        _judge_picture(report, task, measured.answers[-1:], after_picture, tolerance)
    elif case.changes_tower and report.verdict in ("ok", "no_effect"):
        report.verdict = "inconclusive"
        report.summary = (
            "on text the answers are PEFT's, but the adapter also changes the vision tower, and "
            "without sentence-transformers' files for images there is nothing to compare that with."
        )
    if measured.other_digest:
        report.verdict = "differs"
        report.summary = (
            "the server has other files under this name, such as an earlier checkpoint or "
            "another adapter."
        )
    elif report.verdict == "ok" and measured.says_base:
        report.verdict = "ignored"
        report.summary = "the server says that its base model answered."
    return report


def _default_tolerance(case: Case, dtype: str, reference_dtype: str) -> float:
    if dtype == reference_dtype == "float32":
        return _FLOAT32_TOLERANCE
    tolerance = _HALF_TOLERANCES[case.base.task]
    if case.base.quantization == "fp8" and dtype != "float32":
        tolerance *= _FP8_FACTOR
    return tolerance


def _part(references: References, inputs: slice) -> References:
    """The references' answers to some of the inputs."""
    parts = {}
    for name in ("base", "peft", "merged", "as_stored"):
        answers = getattr(references, name)
        parts[name] = answers and answers[inputs]
    return replace(references, **parts)


def _gaps(task: Task, answers: Answers, references: References) -> dict[str, float | None]:
    names = ("base", "peft", "merged")
    return {name: distance(task, answers, getattr(references, name)) for name in names}


def _judge_picture(
    report: Report, task: Task, answers: Answers, references: References, tolerance: float
) -> None:
    """The picture is judged by itself, since the texts would hide a gap in their mean."""
    gaps = report.image_gaps = _gaps(task, answers, references)
    verdict, summary = judge(task, answers, references, tolerance)
    if verdict != "ok":
        summary = f"after a picture, {summary}"
    if references.without_tower is not None:
        to_rest = distance(task, answers, [references.without_tower])
        gaps["without_tower"] = to_rest
        to_peft = gaps["peft"] or 0
        if to_rest is not None and to_peft > _NOISE and 2 * to_rest < to_peft:
            verdict = "ignored"
            summary = "the adapter's part on the vision tower is not applied."
    if report.verdict not in ("ignored", "differs") and verdict != "no_effect":
        report.verdict = verdict
        report.summary = summary


def _describe(report: Report, case: Case) -> None:
    weights = case.weights
    parts = {
        id(part): part for change in weights.changes.values() for part in vars(change).values()
    }.values()
    report.task = case.base.task
    report.rank = weights.rank
    report.vocab_size = weights.vocab_size
    report.bytes = sum(map(len, case.files.values()))
    report.parameters = sum(
        p.numel() for p in parts if isinstance(p, torch.Tensor) and p.is_floating_point()
    )
    report.labels = list(weights.labels or case.model_spec.labels)
    report.placed = {
        name: describe(weights.changes[name]) for name in case.base.sites if name in weights.changes
    }
    report.warnings = list(weights.warnings)


def judge(
    task: Task, answers: Answers, references: References, tolerance: float
) -> tuple[Verdict, str]:
    if references.peft is None:
        return "inconclusive", "the adapter loads, but PEFT gave nothing to compare it with."
    effect = distance(task, references.peft, references.base)
    to_base = distance(task, answers, references.base)
    to_peft = distance(task, answers, references.peft)
    if effect is not None and effect < _NOISE:
        return (
            "no_effect",
            "in PEFT too, the adapter changes nothing on these prompts. Was it saved untrained?",
        )
    if to_base is not None and to_base <= tolerance and (to_peft is None or 4 * to_base < to_peft):
        return "ignored", "the answers are the base model's: the adapter is not applied."
    if to_peft is None or to_peft > tolerance:
        return (
            "differs",
            "the answers are not PEFT's: the adapter is applied in part, wrongly or not at all.",
        )
    if to_base is not None and 2 * to_peft > to_base:
        return "inconclusive", (
            "the answers are about as near the base's as PEFT's, so the adapter may be applied "
            "only in part. Give a --prompt from its training data, or compute in float32."
        )
    return "ok", "the adapter applies, and agrees with PEFT."


def _notes_on_peft(case: Case, references: References, tolerance: float) -> list[str]:
    """Where PEFT differs from itself, which is no fault of the adapter's serving."""
    if references.peft is None:
        return []
    task = case.base.task
    notes = []
    stored = references.as_stored
    if stored is not None and (distance(task, stored, references.peft) or 0) > _NOISE:
        to_base = distance(task, stored, references.base)
        result = (
            "the base model's answers"
            if to_base is not None and to_base < _NOISE
            else "other answers"
        )
        notes.append(
            f"PEFT itself ignores keys in the form that they are stored in, and gives {result}. "
            "The comparison is with PEFT on the repaired keys."
        )
    if any(name.startswith("new_embeddings.") for name in case.files):
        notes.append(
            "PEFT itself ignores the new_embeddings file. Its rows were given to PEFT for the "
            "comparison."
        )
    if (distance(task, references.peft, references.merged) or 0) > tolerance:
        notes.append(
            "Merging changes this adapter's output in PEFT itself, as it does when LoRA is "
            "merged into tied embeddings. The unmerged output is the one that was trained."
        )
    return notes
