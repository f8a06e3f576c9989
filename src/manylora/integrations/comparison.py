"""lm-eval on the base and several adapters, with one engine, for one table."""

import json
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval import simple_evaluate
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.loggers import EvaluationTracker
from lm_eval.utils import handle_non_serializable

from manylora.errors import ConfigError, ManyloraError
from manylora.integrations.lm_eval import ManyloraLM

logger = logging.getLogger(__name__)

BASE = "base"
_AS_GIVEN = (
    *(
        "tasks",
        "num_fewshot",
        "limit",
        "samples",
        "check_integrity",
        "write_out",
        "system_instruction",
    ),
    *("apply_chat_template", "fewshot_as_multiturn", "gen_kwargs", "verbosity", "predict_only"),
    *("confirm_run_unsafe_code", "metadata"),
)
_SEEDS = ("random_seed", "numpy_random_seed", "torch_random_seed", "fewshot_random_seed")
_ROUNDING = 1e-5

Results = dict[str, Any]


class _Run(NamedTuple):
    results: Results
    outputs: dict[str, list[Any]]


def compare(config: EvaluatorConfig, adapters: Mapping[str, str]) -> dict[str, Results]:
    """lm-eval's results for the base and for each adapter, by name."""
    _check(config, adapters)
    manager = config.process_tasks(config.metadata)
    extras = {"device": config.device, "max_batch_size": config.max_batch_size}
    base = ManyloraLM.create_from_arg_obj(config.model_args, extras)
    try:
        # Every adapter is checked before any time goes into scoring.
        models = {BASE: base} | {
            name: _adapted(base, name, path) for name, path in adapters.items()
        }
        runs = {name: _evaluate(config, manager, name, model) for name, model in models.items()}
    finally:
        base.shutdown()
    for name in adapters:
        _warn_if_unchanged(name, runs[name].outputs, runs[BASE].outputs)
    return {name: run.results for name, run in runs.items()}


def table(results: Mapping[str, Results]) -> str:
    """Markdown, with a row for each metric and a column for each model."""
    rows = [["Task", "Filter", "Metric", *results]]
    rows.append(
        [
            "",
            "",
            "digest",
            *((own["config"]["adapter_digest"] or "none")[:12] for own in results.values()),
        ]
    )
    for task, metrics in results[BASE]["results"].items():
        for metric, _, filter_name in (key.partition(",") for key in metrics if "," in key):
            if not metric.endswith("_stderr"):
                cells = (
                    _cell(own["results"][task], metric, filter_name) for own in results.values()
                )
                rows.append([task, filter_name, metric, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _cell(metrics: Mapping[str, Any], metric: str, filter_name: str) -> str:
    value = metrics.get(f"{metric},{filter_name}")
    error = metrics.get(f"{metric}_stderr,{filter_name}")
    shown = f"{value:.4f}" if isinstance(value, float) else str(value)
    return f"{shown} ± {error:.4f}" if isinstance(error, float) else shown


def _check(config: EvaluatorConfig, adapters: Mapping[str, str]) -> None:
    if config.model != "manylora":
        raise ConfigError(
            f"--lora-modules needs the manylora backend; leave out --model {config.model}."
        )
    if config.model_args.get("lora_local_path"):
        raise ConfigError("Give adapters in --lora-modules or one in lora_local_path, not both.")
    if config.wandb_args or config.trackio_args or config.hf_hub_log_args:
        raise ConfigError(
            "W&B, Trackio and Hub logging take one model a run; use lora_local_path, not "
            "--lora-modules."
        )
    if len({_folder_name(name) for name in (BASE, *adapters)}) <= len(adapters):
        raise ConfigError(
            f"The names in --lora-modules must differ from {BASE!r} and in more than punctuation."
        )
    config.model_args.pop("enable_lora", None)


def _adapted(base: ManyloraLM, name: str, path: str) -> ManyloraLM:
    try:
        return base.with_adapter(path)
    except ManyloraError as error:
        raise ConfigError(f"cannot load {name}={path}: {error}") from None


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)


def _evaluate(config: EvaluatorConfig, manager: Any, name: str, model: ManyloraLM) -> _Run:
    info = model.get_model_info()
    tracker = EvaluationTracker(
        config.output_path and _output_path(Path(config.output_path), _folder_name(name))
    )
    results: Any = simple_evaluate(
        model=model,
        model_args=config.model_args
        | ({"lora_local_path": info["adapter_path"]} if info["adapter_path"] else {}),
        task_manager=manager,
        evaluation_tracker=tracker,
        use_cache=config.use_cache and f"{config.use_cache}_{info['adapter_digest'] or BASE}",
        log_samples=True,
        **{setting: getattr(config, setting) for setting in _AS_GIVEN},
        **dict(zip(_SEEDS, config.seed or [None] * len(_SEEDS), strict=True)),
        **config.cache_requests,
    )
    samples = results.pop("samples")
    # Before saving rewrites them.
    outputs = {task: [each["resps"] for each in own] for task, own in samples.items()}
    if config.show_config:
        print(json.dumps(results, indent=2, default=handle_non_serializable, ensure_ascii=False))
    tracker.save_results_aggregated(results, samples if config.log_samples else None)
    for task in samples if config.log_samples else ():
        tracker.save_results_samples(task, samples[task])
    return _Run(results, outputs)


def _output_path(given: Path, name: str) -> str:
    return str(given.with_stem(f"{given.stem}_{name}") if given.suffix == ".json" else given / name)


def _warn_if_unchanged(name: str, outputs: Mapping[str, Any], base: Mapping[str, Any]) -> None:
    tasks = [task for task in outputs if _alike(outputs[task], base[task])]
    if tasks:
        logger.warning(
            "Adapter %r gave the same outputs as the base on %s. It was applied, so it changes "
            "nothing there: check that it is the trained checkpoint, with `manylora check`.",
            *(name, ", ".join(tasks)),
        )


def _alike(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(_alike, ours, theirs))
    return (
        math.isclose(ours, theirs, rel_tol=_ROUNDING, abs_tol=_ROUNDING)
        if isinstance(ours, float)
        else ours == theirs
    )
