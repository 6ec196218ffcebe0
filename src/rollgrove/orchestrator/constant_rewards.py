"""Finding a reward function that teaches nothing, in a run whose other reward functions hide that.

Only differences between the samples of a prompt are trained on. The metric `reward/varies/NAME` is the fraction of
groups in which a function's scores differ. Like the other health checks, this one reads the run's metrics records and
keeps no state. `records` always ends with the current step's.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rollgrove.model.detokenizer import Detokenizer
from rollgrove.orchestrator.metrics import part_means, variation_metrics
from rollgrove.orchestrator.reward_causes import RewardCauses
from rollgrove.plan.training_plan import Plan
from rollgrove.rewards.builtin.setup import built_in_name
from rollgrove.rewards.functions import LoadedFunction, without_partials
from rollgrove.types import Group, JsonRecord

# The number of steps without variation before a warning. A function that has varied before gets more time.
_NEVER_VARIED_STEPS = 5
_STOPPED_VARYING_STEPS = 20
_REPEAT_EVERY_STEPS = 50
# A function may be meant for a few of the rows. It gets this many prompts, or one epoch, to return its first score.
_PROMPTS_WITHOUT_SCORE = 200

_NAMES_A_PENALTY = re.compile(r"(?i)penal|punish|overlong")


@dataclass(frozen=True)
class ConstantRewards:
    """The check for reward functions that don't vary, and the explanation of why they don't."""

    plan: Plan
    rewards: Sequence[LoadedFunction]
    detokenizer: Detokenizer

    def warnings(self, records: Sequence[JsonRecord], groups: Sequence[Group]) -> Iterator[str]:
        """Yield a message for each function whose warning is due in this step."""
        for reward in self._weighted_rewards:
            metric = f"reward/varies/{reward.name}"
            if metric not in records[-1]:
                continue
            measured = [record for record in records if metric in record]
            scored = [record for record in measured if record[metric] is not None]
            finding = None
            if not scored:
                finding = self._never_scored(measured)
            elif records[-1][metric] is not None:
                finding = self._constant(reward, scored)
            if finding:
                causes = self._causes(reward, groups)
                yield f"the reward {reward.name} {finding}, so it teaches the model nothing. {causes}"

    def explain_all(self, groups: Sequence[Group]) -> str:
        """Return the likely reasons why the total reward is equal within each of the groups."""
        rewards = self._weighted_rewards
        constant = [reward for reward in rewards if not _varies_in_a_group(reward, groups)]
        if not constant:  # The functions cancel each other, or dynamic sampling looks at a field.
            return "The task may be too easy or too hard."
        if len(rewards) == 1:
            return self._causes(rewards[0], groups)
        suspects = [reward for reward in constant if not _is_idle_penalty(reward, groups)] or constant
        return "".join(f"\n  The reward {reward.name}: {self._causes(reward, groups)}" for reward in suspects)

    def explain_useless_parts(self, groups: Sequence[Group]) -> Iterator[str]:
        """Yield a message for each function that neither varies in these groups nor gives them a good score."""
        variation = variation_metrics(groups)
        means = part_means(groups)
        for reward in self._weighted_rewards:
            is_good = reward.weight * (means.get(reward.name) or 0) > 0
            if not (variation.get(f"reward/varies/{reward.name}") or is_good or _is_idle_penalty(reward, groups)):
                yield f"the reward {reward.name} teaches nothing in these groups. {self._causes(reward, groups)}"

    @property
    def _weighted_rewards(self) -> list[LoadedFunction]:
        return [reward for reward in self.rewards if reward.weight]

    def _causes(self, reward: LoadedFunction, groups: Sequence[Group]) -> str:
        return RewardCauses(self.plan.config, self.detokenizer, reward, groups).explain()

    def _never_scored(self, records: Sequence[JsonRecord]) -> str | None:
        """Return the finding about a function that has returned only None, in the one step in which it is due."""

        def is_enough(steps: Sequence[JsonRecord]) -> bool:
            num_prompts = sum(record["prompts"] for record in steps)
            enough_prompts = min(self.plan.prompts_per_epoch, _PROMPTS_WITHOUT_SCORE)
            return len(steps) >= _NEVER_VARIED_STEPS and num_prompts >= enough_prompts

        if is_enough(records) and not is_enough(records[:-1]):
            return f"has returned None for every sample of {len(records)} steps"
        return None

    def _constant(self, reward: LoadedFunction, records: Sequence[JsonRecord]) -> str | None:
        """Return the finding about a function that doesn't vary, if it is due. It has scored in all `records`."""
        means = [record.get(f"reward/parts/{reward.name}") for record in records]
        num_steps = self._count_steps_without_variation(reward, records, means)
        if not num_steps or means[-1] is None:
            return None
        is_one_value = len(set(means[-num_steps:])) == 1
        if is_one_value and means[-1] == 0 and _is_penalty(reward):
            return None

        if num_steps == len(records):
            # A function that gives all samples a good score is worth one warning, but it doesn't spoil the run.
            is_due = _is_due(num_steps, _NEVER_VARIED_STEPS, repeats=reward.weight * means[-1] <= 0)
        else:
            # A function that has settled anywhere but at its worst has been learned.
            weighted_means = [reward.weight * value for value in means if value is not None]
            is_at_worst = is_one_value and weighted_means[-1] == min(weighted_means) < max(weighted_means)
            is_due = is_at_worst and _is_due(num_steps, _STOPPED_VARYING_STEPS, repeats=True)
        if not is_due:
            return None
        return f"has given the same score to all samples of each prompt for {num_steps} steps"

    def _count_steps_without_variation(
        self, reward: LoadedFunction, records: Sequence[JsonRecord], means: Sequence[float | None]
    ) -> int:
        # A step with a single sample has no difference in it, so its score is compared with those of other steps.
        is_single_sample = self.plan.generated_per_step == 1
        for count, (record, value) in enumerate(zip(reversed(records), reversed(means), strict=True)):
            if record[f"reward/varies/{reward.name}"] or (is_single_sample and value != means[-1]):
                return count
        return len(records)


def _is_due(num_steps: int, min_steps: int, *, repeats: bool) -> bool:
    if not repeats:
        return num_steps == min_steps
    return num_steps >= min_steps and (num_steps - min_steps) % _REPEAT_EVERY_STEPS == 0


def _is_penalty(reward: LoadedFunction) -> bool:
    """Return whether a score of 0 from this function means that all is well."""
    name = f"{reward.name} {built_in_name(without_partials(reward.function))}"
    return reward.weight < 0 or _NAMES_A_PENALTY.search(name) is not None


def _is_idle_penalty(reward: LoadedFunction, groups: Sequence[Group]) -> bool:
    return _is_penalty(reward) and not any(score.fields.get(reward.name) for group in groups for score in group.scores)


def _varies_in_a_group(reward: LoadedFunction, groups: Sequence[Group]) -> bool:
    return any(len({score.fields.get(reward.name) for score in group.scores} - {None}) > 1 for group in groups)
