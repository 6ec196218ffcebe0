"""Measure the seconds per GRPO step under rollgrove and under TRL, one after the other. Use an idle machine."""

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
from workloads import MODEL, VISION_MODEL, WORKLOADS, save_random_model

# TRL's fastest micro-batch sizes on the machine of docs/performance.md. To find yours, give --trl-micro-batch several.
TRL_MICRO_BATCH = {"short": 4, "reasoning": 2, "long-prompt": 2, "arithmetic": 8, "images": 4}
QWEN_1_5B_SHAPE = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "vocab_size": 151_936,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
}


def run(job: Job, threads: int) -> dict:
    """Run `job` in a new process, and return what `trainers.py` measured."""
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as folder:
        job_file = Path(folder, "job.json")
        job_file.write_text(json.dumps(asdict(job)))
        result_file = Path(folder, "result")
        command = [sys.executable, Path(__file__).with_name("trainers.py"), job_file, result_file]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"{job} failed, with status {process.returncode}:\n{process.stderr[-3000:]}")
        measured = json.loads(result_file.read_text())
    seconds = [round(step["seconds"], 1) for step in measured["steps"]]
    print(job.workload, job.trainer, job.micro_batch or "", seconds, file=sys.stderr)
    return measured


def summarize(workload: str, runs: list[dict]) -> dict:
    """Combine the runs of one trainer into one set of figures.

    Each figure is the median over all steps. If the model learns in this workload, its steps differ, so the figure is
    the sum over a run's steps instead. Peaks are the largest of any run. The reward is the mean of the last 3 steps.
    """
    steps = [step for measured in runs for step in measured["steps"]]
    figures = {}
    for name in steps[0]:
        values = [step[name] for step in steps]
        if WORKLOADS[workload].steps:
            figures[name] = sum(values) / len(runs)
        else:
            figures[name] = statistics.median(values)
    for name in runs[0].keys() - {"steps"}:
        figures[name] = max(measured[name] for measured in runs)
    figures["usual_flops"] = statistics.fmean(measured.get("usual_flops", 0) for measured in runs)
    figures["reward"] = statistics.fmean(step["reward"] for step in steps[-3:])
    return figures


def measure_trainers(job: Job, options: argparse.Namespace) -> tuple[dict, dict | None]:
    """Return the figures of rollgrove, and those of TRL at its fastest micro-batch size (None with --no-trl)."""
    runs = [run(job, options.threads)]
    if not options.trl:
        return summarize(job.workload, runs), None

    trl_figures = []
    for size in options.trl_micro_batch or [TRL_MICRO_BATCH[job.workload]]:
        trl_run = run(replace(job, trainer="trl", micro_batch=size), options.threads)
        trl_figures.append(summarize(job.workload, [trl_run]))
    # rollgrove runs both before and after TRL, because a shared machine's speed drifts and our run is the shorter one.
    runs.append(run(job, options.threads))
    return summarize(job.workload, runs), min(trl_figures, key=lambda figures: figures["seconds"])


def comparison_row(workload: str, ours: dict, trl: dict | None) -> list[str]:
    trainers = [ours]
    ratio = "-"
    if trl:
        trainers.append(trl)
        ratio = f"{trl['seconds'] / ours['seconds']:.1f}×"
    return [
        f"`{workload}`",
        ratio,
        " / ".join(f"{figures['seconds']:.1f}" for figures in trainers),
        " / ".join(f"{figures['tokens']:,.0f}" for figures in trainers),
        " / ".join(f"{figures['reward']:.2f}" for figures in trainers),
        " / ".join(f"{figures['peak_bytes'] / 1e9:.2f}" for figures in trainers),
    ]


def phase_row(workload: str, ours: dict) -> list[str]:
    floor_seconds = ours["floor_flop"] / ours["peak_flops"]
    return [
        f"`{workload}`",
        *(f"{ours[phase]:.1f}" for phase in PHASES),
        f"{floor_seconds:.1f}",
        f"{ours['seconds'] / floor_seconds:.2f}",
        f"{ours['peak_flops'] / 1e9:,.0f} / {ours['usual_flops'] / 1e9:,.0f}",
    ]


def generation_row(workload: str, ours: dict, vllm: dict) -> list[str]:
    return [
        f"`{workload}`",
        f"{vllm['seconds'] / ours['generation']:.1f}×",
        f"{ours['generation']:.1f} / {vllm['seconds']:.1f}",
        f"{ours['tokens']:,.0f} / {vllm['tokens']:,.0f}",
    ]


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


def compare(options: argparse.Namespace, model: str) -> None:
    """Run every workload, and print the tables of docs/performance.md."""
    comparison_rows = []
    phase_rows = []
    generation_rows = []
    for name in options.workloads:
        workload = WORKLOADS[name]
        model_path = VISION_MODEL if workload.has_images else model
        job = Job("rollgrove", name, workload.steps or options.steps, options.device, model_path)
        ours, trl = measure_trainers(job, options)
        comparison_rows.append(comparison_row(name, ours, trl))
        phase_rows.append(phase_row(name, ours))
        if options.vllm and not workload.steps:
            vllm_run = run(replace(job, trainer="vllm", vllm=options.vllm), options.threads)
            generation_rows.append(generation_row(name, ours, summarize(name, [vllm_run])))

    packages = ["torch", "transformers"]
    if options.trl:
        packages.append("trl")
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(
        f"{options.steps} steps on {options.device}, {options.threads} threads; {versions}. Pairs are rollgrove / TRL."
    )
    print_table(["Workload", "Ratio", "Seconds", "Tokens generated", "Reward at the end", "Peak GB"], comparison_rows)
    phase_names = [phase.capitalize() for phase in PHASES]
    print_table(["Workload", *phase_names, "Floor", "Step / floor", "GFLOP/s, peak / median"], phase_rows)
    if generation_rows:
        print_table(["Generation alone", "Ratio", "Seconds, rollgrove / vLLM", "Tokens"], generation_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--random-model", action="store_true", help="use a random model of 1.5B parameters, which needs no download"
    )
    parser.add_argument("--vllm", help="an environment that has vLLM, to compare generation with")
    parser.add_argument("--no-trl", dest="trl", action="store_false")
    parser.add_argument(
        "--trl-micro-batch", nargs="+", type=int, choices=[1, 2, 4, 8, 16], help="sizes to try; the fastest is reported"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_model(folder, **QWEN_1_5B_SHAPE) if options.random_model else MODEL
        compare(options, model)


if __name__ == "__main__":
    main()
