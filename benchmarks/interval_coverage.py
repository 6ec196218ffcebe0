"""How often the 95% interval of `rollgrove compare` covers the true difference, in simulated pairs of runs.

    python benchmarks/interval_coverage.py [PAIRS]

Each pair has new prompts, and goes through the product's pairing, pooling of copies and interval. For comparison, the
table also has the coverage of the usual interval: 1.96 standard errors of the rows' differences.
"""

import sys
from pathlib import Path

import numpy as np

from rollgrove.monitor.comparison import ComparedRun
from rollgrove.monitor.comparison.paired import paired_differences
from rollgrove.monitor.comparison.sources import Source
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.prompt_scores import PromptScores, RowScores

# A scenario is a function that draws one prompt, and the true mean difference. The function returns the rewards of the
# baseline and of the other run, each [copies, samples].


def greedy(gained, lost, copies=1, bonus=0.0):
    """Right-or-wrong rewards with one sample. `gained` and `lost` are shares of all prompts."""

    def draw(rng):
        chance = rng.random()
        unchanged = [rng.random() < 0.4] * 2
        outcomes = [0, 1] if chance < gained else [1, 0] if chance < gained + lost else unchanged
        return [np.full((copies, 1), outcome + bonus * rng.random()) for outcome in outcomes]

    return draw, gained - lost


def sampled(samples, max_copies=1, share=0.2):
    """Right-or-wrong rewards. Training moves a prompt's pass rate 80% of the way to 1, in `share` of the prompts."""

    def draw(rng):
        before = rng.beta(0.5, 0.5)
        after = before + 0.8 * (1 - before) * (rng.random() < share)
        shape = (rng.integers(1, max_copies + 1), samples)
        return [(rng.random(shape) < rate).astype(float) for rate in (before, after)]

    return draw, 0.8 * 0.5 * share


def continuous(gain, share=1.0):
    """Rewards without a range. Only `share` of the prompts get another completion, and so another reward."""

    def draw(rng):
        difficulty = rng.normal()
        before, after = (difficulty + shift + rng.normal(0, 0.5, (1, 1)) for shift in (0, gain))
        return before, after if rng.random() < share else before

    return draw, gain * share


# By name: the number of distinct prompts, and the scenario.
SCENARIOS = {
    "200 prompts, greedy: 15% gained, 10% lost": (200, greedy(0.15, 0.10)),
    "30 prompts, greedy: 15% gained, 10% lost": (30, greedy(0.15, 0.10)),
    "30 prompts, greedy, no true difference": (30, greedy(0.12, 0.12)),
    "30 prompts, 8 samples": (30, sampled(8)),
    "30 prompts, each in 8 rows, greedy": (30, greedy(0.15, 0.10, copies=8)),
    "30 prompts, each in 1 to 8 rows, 4 samples": (30, sampled(4, max_copies=8)),
    "30 prompts, continuous rewards": (30, continuous(0.2)),
    "30 prompts, rare: 3% gained": (30, greedy(0.03, 0.0)),
    "200 prompts, rare: 1% gained": (200, greedy(0.01, 0.0)),
    "30 prompts, rare: 5% gained, with a small bonus": (30, greedy(0.05, 0.0, bonus=0.05)),
    "30 prompts, rare: 5% improve, 8 samples": (30, sampled(8, share=0.05)),
    "100 prompts, rare: 5% change, continuous rewards": (100, continuous(1.0, share=0.05)),
    "10 prompts, continuous rewards": (10, continuous(0.2)),
}


def source_of(name, prompts):
    rows = [
        RowScores("test", number, f"prompt {number}", f"row {number} {copy}", rewards, None)
        for number, copies in enumerate(prompts)
        for copy, rewards in enumerate(copies.tolist())
    ]
    run = ComparedRun(name, Path(name), 1, "finished", {"test_id": 0})
    return Source(run, RunFolder(run.path), PromptScores(rows, {}, {}), [])


def coverage(name, num_pairs):
    """Return the shares of pairs in which the product's interval and the usual one cover the true difference."""
    num_prompts, (draw, truth) = SCENARIOS[name]
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(num_pairs):
        before, after = zip(*(draw(rng) for _ in range(num_prompts)), strict=True)
        (result,), _ = paired_differences(source_of("a", before), source_of("b", after))
        by_row = np.concatenate(after).mean(axis=1) - np.concatenate(before).mean(axis=1)
        margin = 1.96 * by_row.std(ddof=1) / np.sqrt(len(by_row))
        covered.append([result.low <= truth <= result.high, abs(by_row.mean() - truth) <= margin])
    return np.mean(covered, axis=0)


if __name__ == "__main__":
    for scenario in SCENARIOS:
        ours, usual = coverage(scenario, int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
        print(f"| {scenario} | {ours:.1%} | {usual:.1%} |", flush=True)
