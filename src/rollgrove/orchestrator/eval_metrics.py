"""Scores of a set of prompts, from several samples of each."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from rollgrove.orchestrator.metrics import mean
from rollgrove.rewards.voting import VoteTally
from rollgrove.types import Metrics


@dataclass(frozen=True)
class PromptResults:
    """One prompt's samples. None stands where a sample could not be judged."""

    rewards: Sequence[float | None]
    passes: Sequence[bool | None] | None
    tally: VoteTally | None


def pass_at(k: int, passes: Sequence[bool | None]) -> float | None:
    """The chance that k of the samples, drawn without replacement, include a right one. That is unbiased."""
    judged = [passed for passed in passes if passed is not None]
    return 1 - math.comb(judged.count(False), k) / math.comb(len(judged), k) if len(judged) >= k else None


def majority_at(k: int, passes: Sequence[bool | None], tally: VoteTally) -> float | None:
    """How often a vote among k samples is right, over as many separate votes as the samples allow."""
    voters = [voter for voter, failure in enumerate(tally.failures) if failure is None]
    winners = [tally.winner(voters[start : start + k]) for start in range(0, len(voters) - k + 1, k)]
    return mean([False if winner is None else passes[winner] for winner in winners])


def score_metrics(prompts: Sequence[PromptResults]) -> Metrics:
    """Each prompt counts once, and so does it in the standard error: its samples are not independent."""
    means = [value for prompt in prompts if (value := mean(prompt.rewards)) is not None]
    metrics: Metrics = {
        "reward": mean(means),
        "reward_stderr": statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        "prompts": len(prompts),
    }
    samples = len(prompts[0].rewards)
    sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    if graded := [(prompt.passes, prompt.tally) for prompt in prompts if prompt.passes is not None]:
        metrics |= {f"pass@{k}": mean([pass_at(k, passes) for passes, _ in graded]) for k in sizes}
        if voted := [(passes, tally) for passes, tally in graded if tally is not None]:
            metrics |= {f"maj@{k}": mean([majority_at(k, *each) for each in voted]) for k in sizes[1:]}
    return metrics
