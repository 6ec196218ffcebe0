"""Compare synchronous and asynchronous training, with slow rewards and with instant ones. Use an idle machine."""

import argparse
import asyncio
import contextlib
import random
import statistics
import sys
import tempfile

from workloads import MODEL, short_question, text_hash

import rollgrove

PROMPTS = 8
SAMPLES = 8
NEW_TOKENS = 16


async def slow_hash(completions: list[str], row: dict) -> list[float]:
    """Return the hash rewards of a group, after waiting for the latency of its slowest sample."""
    await asyncio.gather(*map(asyncio.sleep, row["latencies"]))
    return list(map(text_hash, completions))


def draw_latencies(steps: int, wait_seconds: float) -> list[list[float]]:
    """Return the reward latencies, as [prompts][samples].

    They are log-normal with sigma 1, and are scaled so that a step's slowest reward takes `wait_seconds` on average.
    """
    rng = random.Random(0)
    groups = [[rng.lognormvariate(0, 1) for _ in range(SAMPLES)] for _ in range(steps * PROMPTS)]
    slowest_per_group = [max(group) for group in groups]
    slowest_per_step = [max(slowest_per_group[start : start + PROMPTS]) for start in range(0, len(groups), PROMPTS)]
    mean_slowest = statistics.fmean(slowest_per_step)
    return [[latency * wait_seconds / mean_slowest for latency in group] for group in groups]


def seconds_per_step(steps: int, staleness: int, wait_seconds: float) -> float:
    rng = random.Random(0)
    rows = [
        {"prompt": short_question(number, rng), "latencies": latencies}
        for number, latencies in enumerate(draw_latencies(steps, wait_seconds))
    ]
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

    compute_seconds = seconds_per_step(options.steps, staleness=0, wait_seconds=0.0)
    async_without_wait = seconds_per_step(options.steps, options.staleness, wait_seconds=0.0)
    sync_with_wait = seconds_per_step(options.steps, staleness=0, wait_seconds=compute_seconds)
    async_with_wait = seconds_per_step(options.steps, options.staleness, wait_seconds=compute_seconds)
    rows = [("None", compute_seconds, async_without_wait), ("Log-normal", sync_with_wait, async_with_wait)]

    print(
        f"| Reward latency | Share of a sync step spent waiting | Sync, s | Staleness {options.staleness}, s | Ratio |"
    )
    print("|---|---|---|---|---|")
    for name, sync_seconds, async_seconds in rows:
        waiting = 1 - compute_seconds / sync_seconds
        speedup = sync_seconds / async_seconds
        print(f"| {name} | {waiting:.0%} | {sync_seconds:.2f} | {async_seconds:.2f} | {speedup:.2f}× |")


if __name__ == "__main__":
    main()
