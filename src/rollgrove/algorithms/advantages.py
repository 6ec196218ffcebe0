"""How much better a sample did than its group."""

import statistics
from collections.abc import Sequence


def grpo(rewards: Sequence[float | None]) -> list[float | None]:
    """(R − mean) / (std + 1e-6), with divisor n − 1. A missing reward is left out, and has no advantage."""
    known = [reward for reward in rewards if reward is not None]
    # Exact zeros let the learner skip the group; the mean of equal floats need not equal them.
    if len(set(known)) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    mean, scale = statistics.mean(known), statistics.stdev(known) + 1e-6
    return [None if reward is None else (reward - mean) / scale for reward in rewards]
