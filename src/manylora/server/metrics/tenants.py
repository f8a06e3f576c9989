"""What each tenant has used."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client.core import Metric

from manylora.frontend.outputs import RequestMetrics
from manylora.server.metrics.series import family
from manylora.tenancy.caller import Caller

_COUNTERS = {
    "requests": "Sequences that have ended.",
    "errors": "Sequences that have failed.",
    "prompt_tokens": "Prompt tokens that were computed, or found in the prefix cache.",
    "prompt_tokens_cached": "Prompt tokens that were found in the prefix cache.",
    "generation_tokens": "Generated tokens of ended sequences.",
}


class TenantMetrics:
    def __init__(self) -> None:
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)

    def on_finish(self, metrics: RequestMetrics) -> None:
        if not metrics.tenant:
            return
        counts = self._counts[metrics.tenant]
        counts["requests"] += 1
        counts["errors"] += metrics.finish_reason == "error"
        counts["generation_tokens"] += metrics.output_tokens
        if metrics.choice == 0 and (
            metrics.last_token_time or metrics.finish_reason in ("stop", "length")
        ):
            counts["prompt_tokens"] += metrics.prompt_tokens
            counts["prompt_tokens_cached"] += metrics.cached_tokens

    def collect(self, caller: Caller) -> Iterator[Metric]:
        shown = self._counts.keys() & {caller.tenant} if caller.rights else self._counts
        for name, summary in _COUNTERS.items() if caller.tenant else ():
            series = [({"tenant": tenant}, self._counts[tenant][name]) for tenant in shown]
            yield family(f"manylora:tenant_{name}_total", summary, series)
