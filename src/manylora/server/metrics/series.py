"""Series as prometheus_client's metric families."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

from prometheus_client.core import Metric

Labels = dict[str, str]


class Histogram:
    """Unlike prometheus_client's, it takes all the equal gaps of a step in one call."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def add_to(self, metric: Metric, labels: Labels) -> None:
        for edge, total in zip(
            [*map(float, self._bounds), "+Inf"], accumulate(self._counts), strict=True
        ):
            metric.add_sample(f"{metric.name}_bucket", labels | {"le": str(edge)}, total)
        metric.add_sample(f"{metric.name}_count", labels, total)
        metric.add_sample(f"{metric.name}_sum", labels, self._sum)


def family(name: str, summary: str, series: Iterable[tuple[Labels, float]]) -> Metric:
    """A counter if its name ends in _total, otherwise a gauge."""
    metric = Metric(
        name.removesuffix("_total"), summary, "counter" if name.endswith("_total") else "gauge"
    )
    for labels, value in series:
        metric.add_sample(name, labels, value)
    return metric


def histograms(name: str, summary: str, series: Iterable[tuple[Labels, Histogram]]) -> Metric:
    metric = Metric(name, summary, "histogram")
    for labels, histogram in series:
        histogram.add_to(metric, labels)
    return metric
