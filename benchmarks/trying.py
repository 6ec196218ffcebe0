"""Measure `rollgrove try arithmetic`, which must take under 30 s with its model downloaded. Use an idle machine."""

import os
import statistics
import subprocess
import sys
import time

LIMIT_SECONDS = 30
REPEATS = 3


def measure() -> tuple[float, float]:
    """Return the seconds and the CPU seconds of one command, with its start-up and its reward workers."""
    started = time.perf_counter()
    before = os.times()
    subprocess.run([sys.executable, "-m", "rollgrove", "try", "arithmetic"], stdout=subprocess.DEVNULL, check=True)
    after = os.times()
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return time.perf_counter() - started, cpu_seconds


def main() -> None:
    results = [measure() for _ in range(REPEATS)]
    for seconds, cpu_seconds in results:
        print(f"{seconds:.1f} s, {cpu_seconds:.1f} CPU seconds")
    if statistics.median(seconds for seconds, _ in results) >= LIMIT_SECONDS:
        sys.exit(f"the median is not under {LIMIT_SECONDS} s")


if __name__ == "__main__":
    main()
