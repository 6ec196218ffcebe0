"""Evaluation metrics from several samples of each prompt: the mean reward, pass@k and maj@k.

maj@k is the accuracy of a majority vote among k samples. It needs an extractor: a function that finds the final answer
in a completion.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from rollgrove.orchestrator.metrics import mean
from rollgrove.rewards.voting import VoteTally
from rollgrove.types import Metrics


@dataclass(frozen=True)
class PromptResults:
    """The results of one prompt's samples. Each sequence is [samples], with None for a sample that has no score."""

    rewards: Sequence[float | None]
    is_correct: Sequence[bool | None] | None
    """Whether each sample is correct. The whole field is None if the rewards don't say."""
    tally: VoteTally | None
    """The samples' answers, for majority voting. None if there is no answer extractor, or only one sample."""
    accuracies: Sequence[float | None] | None = None
    """The `acc` field of each sample. The whole field is None if the reward functions don't return one."""

    def select(self, indices: Sequence[int]) -> "PromptResults":
        """Return the results of some of the samples."""
        return PromptResults(
            [self.rewards[index] for index in indices],
            None if self.is_correct is None else [self.is_correct[index] for index in indices],
            None if self.tally is None else self.tally.select(indices),
            None if self.accuracies is None else [self.accuracies[index] for index in indices],
        )


def pass_at(k: int, is_correct: Sequence[bool | None]) -> float | None:
    """Return the unbiased estimate of pass@k, or None if fewer than k samples have a score.

    This is the probability that k of the samples, drawn without replacement, include a correct one.
    """
    graded = [correct for correct in is_correct if correct is not None]
    if len(graded) < k:
        return None
    return 1 - math.comb(graded.count(False), k) / math.comb(len(graded), k)


def majority_at(k: int, is_correct: Sequence[bool | None], tally: VoteTally) -> float | None:
    """Return maj@k: split the samples into disjoint sets of k, and average whether each set's majority is correct.

    Samples on which the extractor failed don't vote. A set in which no sample has an answer counts as incorrect.
    """
    voters = [index for index, failure in enumerate(tally.failures) if failure is None]
    winners = [tally.winner(voters[start : start + k]) for start in range(0, len(voters) - k + 1, k)]
    return mean([False if winner is None else is_correct[winner] for winner in winners])


def score_metrics(prompts: Sequence[PromptResults], max_k: int | None = None, extra_k: int = 1) -> Metrics:
    """Return the metrics of a set of prompts, each of which has the same weight.

    The standard error is over prompts, not samples, because the samples of one prompt are not independent. A metric is
    left out if it would cover only some of the prompts. k is `extra_k`, every power of two up to `max_k`, and `max_k`
    itself, which by default is the number of samples that all prompts have.
    """
    all_means = [mean(prompt.rewards) for prompt in prompts]
    prompt_means = [value for value in all_means if value is not None]
    standard_error = None
    if len(prompt_means) > 1:
        standard_error = statistics.stdev(prompt_means) / math.sqrt(len(prompt_means))
    metrics: Metrics = {"reward": mean(prompt_means), "reward_stderr": standard_error, "prompts": len(prompts)}

    accuracies = [prompt.accuracies for prompt in prompts if prompt.accuracies is not None]
    if len(accuracies) == len(prompts):
        metrics["acc"] = mean(map(mean, accuracies))

    max_k = max_k or min(len(prompt.rewards) for prompt in prompts)
    k_values = sorted({max_k, extra_k, *(2**power for power in range(max_k.bit_length()))})

    graded = [(prompt.is_correct, prompt.tally) for prompt in prompts if prompt.is_correct is not None]
    if len(graded) == len(prompts):
        for k in k_values:
            metrics[f"pass@{k}"] = mean([_pass_at_most(k, is_correct) for is_correct, _ in graded])

    voted = [(is_correct, tally) for is_correct, tally in graded if tally is not None]
    if len(voted) == len(prompts):
        for k in k_values[1:]:  # A vote needs at least two samples.
            metrics[f"maj@{k}"] = mean([_majority_at_most(k, is_correct, tally) for is_correct, tally in voted])
    return metrics


def _pass_at_most(k: int, is_correct: Sequence[bool | None]) -> float | None:
    """Return pass@k. A prompt that has fewer than k scores, because of failures, uses all that it has.

    If it were left out, each k would cover other prompts, and pass@8 could be lower than pass@1.
    """
    num_graded = sum(correct is not None for correct in is_correct)
    return pass_at(min(k, num_graded), is_correct) if num_graded else None


def _majority_at_most(k: int, is_correct: Sequence[bool | None], tally: VoteTally) -> float | None:
    """Return maj@k. A prompt that has fewer than k votes, because of failures, uses all that it has."""
    num_voters = tally.failures.count(None)
    return majority_at(min(k, num_voters), is_correct, tally) if num_voters else None
