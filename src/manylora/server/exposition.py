"""Prometheus' text format. Gateways scrape every 50 ms, so a histogram keeps its text until it changes."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def labels(**values: object) -> str:
    escaped = (str(value).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") for value in values.values())
    return ",".join(f'{name}="{value}"' for name, value in zip(values, escaped, strict=True))


def heading(name: str, kind: str, summary: str) -> str:
    return f"# HELP {name} {summary}\n# TYPE {name} {kind}\n"


def family(name: str, summary: str, series: Iterable[tuple[str, float]]) -> str:
    """A counter if its name ends in _total, otherwise a gauge."""
    kind = "counter" if name.endswith("_total") else "gauge"
    return heading(name, kind, summary) + "".join([f"{name}{{{key}}} {value}\n" for key, value in series])


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0
        self._text = ""

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times
        self._text = ""

    def render(self, name: str, key: str) -> str:
        """The name and labels must be the same on every call."""
        if not self._text:
            totals = list(accumulate(self._counts))
            edges = zip([*map(float, self._bounds), "+Inf"], totals, strict=True)
            self._text = "".join([f'{name}_bucket{{{key},le="{edge}"}} {total}\n' for edge, total in edges])
            self._text += f"{name}_count{{{key}}} {totals[-1]}\n{name}_sum{{{key}}} {self._sum}\n"
        return self._text
