"""The pass rate of a training group, which is what the curriculum learns about a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rollgrove.orchestrator.correctness import judge_correctness
from rollgrove.orchestrator.metrics import mean
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.types import Group


class GroupResult(NamedTuple):
    pass_rate: float | None
    """None if no sample of the group has a score."""
    is_by_reward: bool
    """Whether the mean reward stands in for the pass rate, because no reward function says which samples pass."""


@dataclass
class PassRateJudge:
    """The judge of one task's groups. A sample passes if evaluation's pass@k would count it as correct.

    If the rewards don't say that, a group's mean reward is used, on a scale from the lowest to the highest reward so
    far. The scale covers at least 0 to 1, so the best of a few poor rewards is not taken for a solution.
    Under TTRL a group's rewards come from its majority answer, so a sample passes if it agrees with the majority.
    """

    rewards: Sequence[LoadedFunction]
    reward_range: tuple[float, float] = (0.0, 1.0)

    def judge(self, groups: Sequence[Group]) -> list[GroupResult]:
        rewards = [reward for group in groups for reward in group.rewards if reward is not None]
        lowest = min([self.reward_range[0], *rewards])
        highest = max([self.reward_range[1], *rewards])
        self.reward_range = (lowest, highest)

        results = []
        for group, verdicts in zip(groups, judge_correctness(self.rewards, groups).verdicts, strict=True):
            if verdicts is None:
                scaled = [(reward - lowest) / (highest - lowest) for reward in group.rewards if reward is not None]
                results.append(GroupResult(mean(scaled), is_by_reward=True))
            else:
                results.append(GroupResult(mean(verdicts), is_by_reward=False))
        return results
