"""Measure how long the `code` reward takes to grade a trivial function, with a new sandbox for each completion.

Run it on a quiet machine. It fails if the median for the asserts is over the target.
"""

import argparse
import statistics
import sys
import time

from rollgrove.rewards import code

TARGET_MS = 100
FUNCTION = "```python\ndef add(a, b):\n    return a + b\n```"
SCRIPT = "```python\nprint(sum(map(int, input().split())))\n```"
CASES = {
    "3 asserts": (FUNCTION, [f"assert add({n}, 1) == {n + 1}" for n in range(3)]),
    "100 calls": (FUNCTION, {"fn_name": "add", "inputs": [[n, 0] for n in range(100)], "outputs": list(range(100))}),
    "10 scripts": (SCRIPT, {"inputs": [f"{n} 0" for n in range(10)], "outputs": [str(n) for n in range(10)]}),
}


def milliseconds(completion: str, tests: object) -> float:
    start = time.perf_counter()
    result = code(completion, {"tests": tests})
    elapsed = time.perf_counter() - start
    assert result["score"] == 1, result
    return 1000 * elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=50)
    repeats = parser.parse_args().repeats

    medians = {}
    for name, case in CASES.items():
        times = [milliseconds(*case) for _ in range(repeats)]
        medians[name] = statistics.median(times)
        print(f"{name:<12} median {medians[name]:.0f} ms, from {min(times):.0f} to {max(times):.0f} ms")
    if medians["3 asserts"] >= TARGET_MS:
        sys.exit(f"grading a trivial function should take under {TARGET_MS} ms")


if __name__ == "__main__":
    main()
