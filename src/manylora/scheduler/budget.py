import math

from manylora.scheduler.plan import PrefillBudget


class Budget:
    """What is left of a step: its tokens and, while streams wait for it, its time."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self._time, self._context = math.inf, math.inf

    def __bool__(self) -> bool:
        return self.tokens > 0 and self._time > 0

    def keep(self, pace: PrefillBudget) -> None:
        self._time, self._context = pace

    def take(self, wanted: int, position: int) -> int:
        """As many of a prompt's next tokens as fit, and at least one.

        Later ones cost more, for their attention.
        """
        count = min(wanted, self.tokens)
        if self._time < math.inf:
            # The n for which n (1 + (position + n / 2) / context) is the time left.
            before = self._context + position
            count = min(
                count, math.ceil(math.sqrt(before**2 + 2 * self._time * self._context) - before)
            )
            self._time -= count * (before + count / 2) / self._context
        self.tokens -= count
        return count
