"""What sampling ahead gains when rewards are slow, and when they are not. Run nothing else meanwhile."""

import argparse
import asyncio
import contextlib
import random
import statistics
import sys
import tempfile

from workloads import MODEL, short_question, text_hash

import rollgrove

PROMPTS, SAMPLES, NEW_TOKENS = 8, 8, 16


async def slow_hash(completions: list[str], row: dict) -> list[float]:
    await asyncio.gather(*map(asyncio.sleep, row["latencies"]))
    return list(map(text_hash, completions))


def draw_latencies(steps: int, wait: float) -> list[list[float]]:
    """For each prompt's samples. Log-normal with sigma 1, scaled so that a step's slowest takes `wait` on average."""
    rng = random.Random(0)
    draws = [[rng.lognormvariate(0, 1) for _ in range(SAMPLES)] for _ in range(steps * PROMPTS)]
    slowest = statistics.fmean(max(map(max, draws[at : at + PROMPTS])) for at in range(0, len(draws), PROMPTS))
    return [[draw * wait / slowest for draw in group] for group in draws]


def seconds_a_step(steps: int, staleness: int, wait: float) -> float:
    rng, latencies = random.Random(0), draw_latencies(steps, wait)
    rows = [{"prompt": short_question(n, rng), "latencies": some} for n, some in enumerate(latencies)]
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(sys.stderr):
        config = {
            "output": output,
            "model": {"path": MODEL},
            "data": {"shuffle": False},
            "reward": {"timeout_s": 600.0},
            "rollout": {"samples_per_prompt": SAMPLES, "max_new_tokens": NEW_TOKENS, "max_staleness": staleness},
            "train": {"steps": steps, "prompts_per_step": PROMPTS, "lr": 1e-6},
            "checkpoint": {"every": 0},
        }
        return rollgrove.train(config, data=rows, reward=slow_hash).summary["seconds"] / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--staleness", type=int, default=2)
    options = parser.parse_args()
    compute = seconds_a_step(options.steps, 0, 0.0)
    rows = [
        ("None", compute, seconds_a_step(options.steps, options.staleness, 0.0)),
        ("Log-normal", *(seconds_a_step(options.steps, bound, compute) for bound in (0, options.staleness))),
    ]
    print(f"| Reward latency | Waiting, of a sync step | Sync, s a step | Staleness {options.staleness} | Ratio |")
    print("|---|---|---|---|---|")
    for name, sync, ahead in rows:
        print(f"| {name} | {1 - compute / sync:.0%} | {sync:.2f} | {ahead:.2f} | {sync / ahead:.2f}× |")


if __name__ == "__main__":
    main()
