"""The order in which tasks take turns, so that each gets its exact share of the prompt draws."""

import math
from collections.abc import Iterable
from fractions import Fraction


class Shares:
    """An endless sequence of task indices. After any `n` draws, a task has `n * share` of them, rounded up or down.

    This is the quota method of Balinski and Young, also known as earliest deadline first. A task's next draw is due
    when it would fall a whole draw behind its share. Each draw goes to the task that is due first, among those that
    would not get a whole draw ahead. All of it is integer arithmetic.
    """

    def __init__(self, weights: Iterable[float]) -> None:
        fractions = [Fraction(str(weight)) for weight in weights]  # The float 0.7 is a little less than 7/10.
        denominator = math.lcm(*(fraction.denominator for fraction in fractions))
        parts = [int(fraction * denominator) for fraction in fractions]
        self.parts = [part // math.gcd(*parts) for part in parts]
        """The weights as the smallest whole numbers, such as 7 and 3."""
        self._total = sum(self.parts)
        self._latest_counts = [0] * len(parts)
        """The last result of `counts_after`. The next call goes on from it, if that is less work."""

    def tasks_of(self, first: int, num_draws: int) -> list[int]:
        """Return the tasks of `num_draws` draws, beginning with the draw `first`. Draws count from 0."""
        counts = self.counts_after(first)
        return [self._add_draw(counts) for _ in range(num_draws)]

    def counts_after(self, num_draws: int) -> list[int]:
        """Return how many of the first `num_draws` draws each task gets.

        There is no need to go through them all. Every draw that is open at `start` is due by `num_draws`, and so comes
        before all that are due later. It only matters how many such draws there are, and not whose they are.
        """
        longest_wait = -(-self._total // min(self.parts))
        start = max(0, num_draws - longest_wait)
        is_near = start <= sum(self._latest_counts) <= num_draws
        counts = list(self._latest_counts) if is_near else self._any_counts_after(start)
        for _ in range(num_draws - sum(counts)):
            self._add_draw(counts)
        self._latest_counts = list(counts)
        return counts

    def _any_counts_after(self, num_draws: int) -> list[int]:
        """Return counts that add up to `num_draws`, each of which is its task's share, rounded up or down."""
        counts = [num_draws * part // self._total for part in self.parts]
        rounded_down = [task for task, part in enumerate(self.parts) if num_draws * part % self._total]
        for task in rounded_down[: num_draws - sum(counts)]:
            counts[task] += 1
        return counts

    def _add_draw(self, counts: list[int]) -> int:
        """Choose the task of the next draw, add the draw to `counts`, and return the task."""
        num_draws = sum(counts) + 1
        candidates = [task for task, part in enumerate(self.parts) if counts[task] * self._total < num_draws * part]
        task = min(candidates, key=lambda task: -(-(counts[task] + 1) * self._total // self.parts[task]))
        counts[task] += 1
        return task
