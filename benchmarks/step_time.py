"""Seconds per GRPO step under rollgrove and under TRL, back to back. Run nothing else meanwhile."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

import psutil
from phases import PHASES
from trainers import Job
from workloads import MODEL, WORKLOADS, save_random_model

# TRL's fastest on the machine of docs/performance.md. Pass several sizes to find your own machine's.
TRL_MICRO_BATCH = {"short": 4, "reasoning": 2, "long-prompt": 2, "arithmetic": 8}
# Qwen2.5-1.5B's.
LARGE = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151_936}
LARGE |= {"num_attention_heads": 12, "num_key_value_heads": 2}


def run(job: Job, threads: int) -> dict:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as folder:
        (asked := Path(folder, "job.json")).write_text(json.dumps(asdict(job)))
        command = [sys.executable, Path(__file__).with_name("trainers.py"), asked, result := Path(folder, "result")]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{job} failed, with status {done.returncode}:\n{done.stderr[-3000:]}")
        measured = json.loads(result.read_text())
    seconds = [round(step["seconds"], 1) for step in measured["steps"]]
    print(job.workload, job.trainer, job.micro_batch or "", seconds, file=sys.stderr)
    return measured


def summarised(workload: str, *runs: dict) -> dict:
    """Each figure is the median over the steps, or where the model learns, a run's sum. Peaks are the largest."""
    steps = [step for each in runs for step in each["steps"]]
    summary = (lambda values: sum(values) / len(runs)) if WORKLOADS[workload].steps else statistics.median
    figures = {name: summary(step[name] for step in steps) for name in steps[0]}
    figures |= {name: max(each[name] for each in runs) for name in runs[0] if name != "steps"}
    figures["usual_flops"] = statistics.fmean(each.get("usual_flops", 0) for each in runs)
    return figures | {"reward": statistics.fmean(step["reward"] for step in steps[-3:])}


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), sep="\n")


def compare(options: argparse.Namespace, model: str) -> None:
    ratios, profiles, generation = [], [], []
    for name in options.workloads:
        job = Job("rollgrove", name, WORKLOADS[name].steps or options.steps, options.device, model)
        runs, sizes = [run(job, options.threads)], options.trl_micro_batch or [TRL_MICRO_BATCH[name]]
        trl_jobs = [replace(job, trainer="trl", micro_batch=size) for size in sizes * options.trl]
        theirs = [summarised(name, run(each, options.threads)) for each in trl_jobs]
        # Before and after, since a shared machine's speed drifts, and our run is the shorter.
        ours = summarised(name, *runs, *[run(job, options.threads) for _ in theirs[:1]])
        floor = ours["floor_flop"] / ours["peak_flops"]
        rates = f"{ours['peak_flops'] / 1e9:,.0f} / {ours['usual_flops'] / 1e9:,.0f}"
        against_floor = [f"{floor:.1f}", f"{ours['seconds'] / floor:.2f}", rates]
        profiles.append([f"`{name}`", *(f"{ours[phase]:.1f}" for phase in PHASES), *against_floor])
        if options.vllm and not WORKLOADS[name].steps:
            served = summarised(name, run(replace(job, trainer="vllm", vllm=options.vllm), options.threads))
            seconds = f"{ours['generation']:.1f} / {served['seconds']:.1f}"
            tokens = f"{ours['tokens']:,.0f} / {served['tokens']:,.0f}"
            generation.append([f"`{name}`", f"{served['seconds'] / ours['generation']:.1f}×", seconds, tokens])
        both = [ours, *sorted(theirs, key=lambda each: each["seconds"])[:1]]
        shown = {"seconds": (1, ".1f"), "tokens": (1, ",.0f"), "reward": (1, ".2f"), "peak_bytes": (1e9, ".2f")}
        pairs = [" / ".join(f"{each[key] / unit:{form}}" for each in both) for key, (unit, form) in shown.items()]
        ratios.append([f"`{name}`", f"{both[1]['seconds'] / ours['seconds']:.1f}×" if theirs else "-", *pairs])
    versions = ", ".join(
        f"{package} {version(package)}" for package in ("torch", "transformers", "trl")[: 2 + options.trl]
    )
    print(
        f"{options.steps} steps on {options.device}, {options.threads} threads; {versions}. Pairs are rollgrove / TRL."
    )
    print_table(["Workload", "Ratio", "Seconds", "Tokens generated", "Reward at the end", "Peak GB"], ratios)
    print_table(["Workload", *map(str.capitalize, PHASES), "Floor", "Step / floor", "GFLOP/s, peak / median"], profiles)
    if generation:
        print_table(["Generation alone", "Ratio", "Seconds, rollgrove / vLLM", "Tokens"], generation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-model", action="store_true", help="one of 1.5B parameters, which needs no download")
    parser.add_argument("--vllm", help="an environment that has vLLM, to compare generation with")
    parser.add_argument("--no-trl", dest="trl", action="store_false")
    parser.add_argument("--trl-micro-batch", nargs="+", type=int, choices=[1, 2, 4, 8, 16], help="the fastest counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(options, save_random_model(folder, **LARGE) if options.random_model else MODEL)


if __name__ == "__main__":
    main()
