"""Charts from result files: bars for offline workloads, lines for online sweeps."""

import importlib.util
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from manylora.bench.plan import LLAMA_CPP, OURS, PEFT, SENTENCE_TRANSFORMERS, VLLM
from manylora.bench.record import Record
from manylora.bench.report import best_results, number
from manylora.bench.suites.offline import WORKLOADS
from manylora.bench.workloads import BASE, BESIDE_IDLE, MIXED, ONE
from manylora.errors import ConfigError

_COLORS = ("#1a66c9", "#d9730d", "#6b7280", "#2f9160", "#9348b8", "#c2334d")
_SYSTEMS = {
    OURS: ("manylora", _COLORS[0]),
    VLLM: ("vLLM", _COLORS[1]),
    LLAMA_CPP: ("llama.cpp", _COLORS[3]),
    PEFT: ("PEFT", _COLORS[2]),
    SENTENCE_TRANSFORMERS: ("sentence-tr.", _COLORS[2]),
}
_CASES = {
    BASE: ", no adapter",
    ONE: ", one adapter",
    MIXED: ", adapters",
    BESIDE_IDLE: ", + idle rank 128",
}
_UNITS = {
    "step_ms": "ms a token, lower is better",
    "tokens_per_second": "output tokens/s, higher is better",
    "pairs_per_second": "pairs/s, higher is better",
    "prefill_ms": "ms to the first token, lower is better",
    "gap_ms": "p99 gap between tokens, ms",
}
_INK = "#1f2937"
_FAINT = "#6b7280"
_STYLE = {
    "font.size": 9,
    "font.family": "sans-serif",
    "text.color": _INK,
    "axes.edgecolor": "#c8ccd2",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "manylora",
    "text.parse_math": False,
}
_Bar = tuple[str, float, str, bool]
"""Its label, value and colour, and whether it is the paler kind."""


def can_draw() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def check_target(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise ConfigError(f"{path} must end in .png or .svg.")
    if not can_draw():
        raise ConfigError("Charts need matplotlib. Run: pip install matplotlib")


def draw(records: Sequence[Record], path: Path, workloads: Sequence[str] = ()) -> None:
    """Where offline files hold the same case, the later file's counts."""
    check_target(path)
    for record in records:
        if record["kind"] not in ("offline", "online"):
            kind = record["kind"].capitalize()
            raise ConfigError(f"{kind} results have no chart. Give offline results or online ones.")
    if len({record["kind"] for record in records}) > 1:
        raise ConfigError("A chart shows offline results or online ones; these files have both.")
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(layout="constrained")
        try:
            if not any(record["results"] for record in records):
                raise ConfigError("There are no results to draw.")
            if records[0]["kind"] == "offline":
                _draw_bars(figure, records, workloads)
            else:
                _draw_lines(figure, records)
            image = _render(figure, path.suffix.lower())
        except ConfigError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise ConfigError(
                f"The results are damaged ({error!r}). Give files as `manylora bench` wrote them."
            ) from None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(image)
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be written ({error.strerror}). Name another file."
        ) from None


def _render(figure: Any, suffix: str) -> bytes:
    from PIL import Image

    drawn = io.BytesIO()
    if suffix == ".svg":
        figure.savefig(drawn, format="svg", metadata={"Date": None}, bbox_inches="tight")
        return drawn.getvalue()
    figure.savefig(drawn, format="png", dpi=130, bbox_inches="tight")
    small = io.BytesIO()
    Image.open(drawn).convert("RGB").quantize(48, Image.Quantize.MAXCOVERAGE).save(
        small, "png", optimize=True
    )
    return small.getvalue()


def _caption(figure: Any, parts: Sequence[str | None]) -> None:
    text = " · ".join(dict.fromkeys(filter(None, parts)))
    figure.supxlabel(text, x=0.01, ha="left", fontsize=8, color=_FAINT, wrap=True)


def _draw_bars(figure: Any, records: Sequence[Record], chosen: Sequence[str]) -> None:
    machines = {record["card"] or record["cpu"] for record in records}
    if len(machines) > 1:
        raise ConfigError(
            f"These results are from {' and '.join(sorted(machines))}. Draw one machine at a time."
        )
    results = {key: result for record in records for key, result in best_results(record).items()}
    sizes = {name: size for record in records for name, size in record["workloads"].items()}
    present = list(dict.fromkeys(workload for workload, _, _ in results))
    missing = [name for name in chosen if name not in present]
    if missing:
        raise ConfigError(
            f"There are no results for {missing[0]!r}; there are for {', '.join(present)}."
        )
    panels = {name: _bars(name, sizes[name], results) for name in chosen or present}
    columns = min(2, len(panels))
    counts = [len(bars) for _, bars in panels.values()]
    heights = [max(counts[first : first + columns]) for first in range(0, len(panels), columns)]
    figure.set_size_inches(
        1.8 + 4.3 * columns, 0.35 + sum(0.68 + 0.25 * height for height in heights)
    )
    grid = figure.add_gridspec(
        len(heights), columns, height_ratios=heights, hspace=0.1, wspace=0.05
    )
    for index, (name, (measure, bars)) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[divmod(index, columns)])
        for row, (_, value, color, pale) in enumerate(bars):
            bar = axes.barh(row, value, 0.74, color=color, alpha=0.3 if pale else 1)
            axes.bar_label(bar, [number(value)], padding=3, weight="normal" if pale else "bold")
        axes.set_yticks(range(len(bars)), [label for label, *_ in bars])
        longest = max(value for _, value, *_ in bars)
        axes.set(xticks=[], xlim=(0, 1.2 * longest), ylim=(heights[index // columns] - 0.5, -0.5))
        axes.tick_params(length=0)
        axes.spines["bottom"].set_visible(False)
        axes.set_title(_title(name, sizes[name]), loc="left", fontsize=9.5, weight="bold", pad=16)
        axes.annotate(
            _UNITS[measure],
            (0, 1),
            xycoords="axes fraction",
            xytext=(0, 4),
            textcoords="offset points",
            color=_FAINT,
        )
    systems = {system for workload, system, _ in results if workload in panels}
    versions = [
        f"{package} {record['versions'][package]}"
        for record in records
        for package in (*sorted(systems), "torch")
        if package in record["versions"]
    ]
    _caption(
        figure,
        [
            *machines,
            *(f"{sizes[name]['model']}, {sizes[name]['dtype']}" for name in panels),
            *versions,
        ],
    )


def _title(name: str, size: Record) -> str:
    """A workload that was cut down does not get the whole one's description."""
    for workload in WORKLOADS:
        if workload.name == name and sum(workload.batch.lengths) == size["prompt_tokens"]:
            return f"{name}: {workload.summary}"
    return f"{name}: {size['requests']:,} requests, {size['adapters']} adapters"


def _bars(
    name: str, size: Record, results: dict[tuple[str, str, str], Record]
) -> tuple[str, list[_Bar]]:
    own = [
        (s, case, results[name, s, case])
        for s in _SYSTEMS
        for case in _CASES
        if (name, s, case) in results
    ]
    measure = next(
        m for m in _UNITS if m in own[0][2] and (m != "step_ms" or size["requests"] == 1)
    )
    bars = []
    for system, case, result in own:
        label, color = _SYSTEMS[system]
        if measure == "gap_ms":
            bars.append((f"{case}, normally", result[measure]["p99"], color, True))
            if "loading_gap_ms" in result:
                loading = result["loading_gap_ms"]["p99"]
                bars.append((f"{case}, while loading", loading, color, False))
        else:
            bars.append((label + _CASES[case], result[measure], color, case in (BASE, ONE)))
    return measure, bars


def _draw_lines(figure: Any, records: Sequence[Record]) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    rates = sorted(
        {result["rate"] or math.inf for record in records for result in record["results"]}
    )
    figure.set_size_inches(9.8, 5.2)
    grid = figure.subplot_mosaic(
        [["rate", "ttft p50", "tpot p50"], ["rate", "ttft p99", "tpot p99"]]
    )
    for index, record in enumerate(records):
        for case in (MIXED, BASE):
            stages = {
                rates.index(r["rate"] or math.inf): r
                for r in record["results"]
                if r["case"] == case
            }
            style = {"color": _COLORS[index % len(_COLORS)], "marker": "o", "markersize": 3.5}
            style |= {"linestyle": "--", "alpha": 0.45} if case == BASE else {"linewidth": 2}
            failed = sum(stage["failed"] for stage in stages.values())
            label = f"{record['label']}, {case}" + (f" ({failed} failed)" if failed else "")
            for panel, axes in grid.items() if stages else ():
                axes.plot(
                    sorted(stages),
                    [_point(stages[x], panel) for x in sorted(stages)],
                    label=label,
                    **style,
                )
    for panel, axes in grid.items():
        measure, _, statistic = panel.partition(" ")
        title = f"{measure.upper()} {statistic}, ms" if statistic else "Output tokens/s"
        axes.set_title(title, loc="left", fontsize=9.5, weight="bold")
        axes.set_xticks(
            range(len(rates)), [f"{rate:g}" if rate < math.inf else "∞" for rate in rates]
        )
        axes.set_xlabel("" if statistic == "p50" else "requests/s", color=_FAINT)
        axes.grid(axis="y", color="#e5e7eb")
        if measure == "ttft" and axes.dataLim.y1 > 20 * axes.dataLim.y0 > 0:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator())
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter("{x:,g}")
    figure.legend(
        *grid["rate"].get_legend_handles_labels(), loc="outside upper left", ncols=4, frameon=False
    )
    lengths = [
        f"{record['prompt_tokens']:,} tokens in, {record['output_tokens']:,} out"
        for record in records
    ]
    counts = [f"{len(record['models'].get(MIXED, ()))} adapters" for record in records]
    versions = [
        f"{record['label']} {record['server_version']}"
        for record in records
        if record["server_version"]
    ]
    _caption(figure, [*(record["card"] for record in records), *lengths, *counts, *versions])


def _point(stage: Record, panel: str) -> float:
    measure, _, statistic = panel.partition(" ")
    if not statistic:
        return stage["tokens_per_second"]
    return (stage[f"{measure}_ms"] or {}).get(statistic, math.nan)
