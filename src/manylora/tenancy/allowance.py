"""What is left of a tenant's requests and tokens for the minute."""

import math
import time
from collections.abc import Callable

from manylora.errors import RateLimitError

_MINUTE = 60


class _Bucket:
    """Holds a minute's worth at most, refills evenly, and can be overdrawn."""

    def __init__(self, now: float) -> None:
        self.per_minute: int | None = None
        self._used = 0.0
        self._used_at = now

    def spend(self, amount: int, now: float) -> None:
        if self.per_minute is None:
            return
        refilled = (now - self._used_at) * self.per_minute / _MINUTE
        self._used = max(self._used - refilled, 0) + amount
        self._used_at = now

    def seconds_until_open(self, now: float) -> float:
        """How long it takes until there is room for one more."""
        if self.per_minute is None:
            return 0
        self.spend(0, now)
        return max(self._used + 1 - self.per_minute, 0) * _MINUTE / self.per_minute


class Allowance:
    """A request's tokens are known only at its end, so they hold back the requests after it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._requests = _Bucket(clock())
        self._tokens = _Bucket(clock())

    @property
    def limits_tokens(self) -> bool:
        return self._tokens.per_minute is not None

    def set_limits(self, requests_per_minute: int | None, tokens_per_minute: int | None) -> None:
        self._requests.per_minute = requests_per_minute
        self._tokens.per_minute = tokens_per_minute

    def spend_request(self) -> None:
        """Count one request, or refuse it and count nothing."""
        now = self._clock()
        request_wait = self._requests.seconds_until_open(now)
        token_wait = self._tokens.seconds_until_open(now)
        if not request_wait and not token_wait:
            self._requests.spend(1, now)
            return
        if request_wait > token_wait:
            limit = f"{self._requests.per_minute:,} requests"
        else:
            limit = f"{self._tokens.per_minute:,} tokens"
        seconds = math.ceil(max(request_wait, token_wait))
        raise RateLimitError(
            f"This key has used its {limit} a minute. Retry in {seconds} s.", seconds
        )

    def spend_tokens(self, count: int) -> None:
        self._tokens.spend(count, self._clock())
