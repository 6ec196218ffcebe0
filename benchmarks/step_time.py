"""Seconds per GRPO step under rollgrove and under TRL, back to back. Run nothing else meanwhile."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil
from workloads import WORKLOADS

# TRL's fastest on the machine of docs/performance.md. Pass several sizes to find your own machine's.
TRL_MICRO_BATCH = {"short": 4, "reasoning": 2, "long-prompt": 2}


def measure(trainer: str, workload: str, steps: int, threads: int, *options: int) -> dict:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.NamedTemporaryFile() as result:
        command = [sys.executable, Path(__file__).with_name("trainers.py"), trainer, workload, steps, result.name]
        done = subprocess.run([*map(str, command + list(options))], env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{trainer} failed on {workload}, with status {done.returncode}:\n{done.stderr[-3000:]}")
        measured = json.load(result)
    times = [step["seconds"] for step in measured["steps"]]
    figures = {
        "seconds": statistics.median(times),
        "tokens": statistics.mean(step["tokens"] for step in measured["steps"]),
        "gigabytes": measured["peak_bytes"] / 1e9,
    }
    print(workload, trainer, *options, [round(seconds, 1) for seconds in times], file=sys.stderr, flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--trl-micro-batch", nargs="+", type=int, choices=[1, 2, 4, 8, 16], help="the fastest counts")
    options = parser.parse_args()

    rows = []
    for name in options.workloads:
        ours = measure("rollgrove", name, options.steps, options.threads)
        sizes = options.trl_micro_batch or [TRL_MICRO_BATCH[name]]
        trl = min(
            (measure("trl", name, options.steps, options.threads, size) for size in sizes), key=lambda m: m["seconds"]
        )
        rows.append(
            f"| `{name}` | {ours['seconds']:.1f} | {trl['seconds']:.1f} | {trl['seconds'] / ours['seconds']:.1f}× "
            f"| {ours['tokens']:,.0f} / {trl['tokens']:,.0f} | {ours['gigabytes']:.1f} / {trl['gigabytes']:.1f} |"
        )
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers", "trl"))
    print(f"Medians of {options.steps} steps, fp32, {options.threads} threads; {versions}\n")
    print("| Workload | rollgrove, s | TRL, s | Ratio | Tokens a step, rollgrove / TRL | Peak GB, rollgrove / TRL |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
