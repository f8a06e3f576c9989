"""How much more work fits in the step that is being planned."""

import math

from manylora.scheduler.plan import PrefillBudget


class StepBudget:
    """The tokens left in a step and, while streams wait for the step, the time left.

    Time is counted in tokens at the start of a prompt. It is true while something is left.
    """

    def __init__(self, tokens: int, prefill_budget: PrefillBudget | None = None) -> None:
        self.tokens = tokens
        self.time = math.inf
        self._context = math.inf
        if prefill_budget:
            self.time = prefill_budget.tokens
            self._context = prefill_budget.context
        self.step_time = self.time

    def __bool__(self) -> bool:
        return self.tokens > 0 and self.time > 0

    def spend(self, time: float) -> None:
        """Spend time on work that adds no token to the step."""
        self.time -= time

    def spend_on_logprobs(self, num_tokens: int) -> None:
        """Set time aside for a prompt's logprobs, which cost about as much again as its tokens."""
        self.time -= min(num_tokens, self.time / 2)

    def take(self, wanted: int, position: int) -> int:
        """Spend the budget on a prompt's tokens from `position` on, and return how many fit.

        At least one does. Later tokens cost more, because they attend to more.
        """
        count = min(wanted, self.tokens)
        if self.time < math.inf:
            # Solve n * (1 + (position + n / 2) / context) = time for n.
            offset = self._context + position
            affordable = math.sqrt(offset**2 + 2 * self.time * self._context) - offset
            count = min(count, max(math.ceil(affordable), 1))  # a sliver of time may round to 0
            self.time -= count * (offset + count / 2) / self._context
        self.tokens -= count
        return count
