"""Compare one step of `ttrl-arithmetic` with 64 votes, with and without `ttrl.early_stop`. Use an idle machine."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from workloads import MODEL

import rollgrove


class StepResult(NamedTuple):
    metrics: dict
    samples: list[tuple]
    """The majority-vote label and the tokens of each trained sample."""
    gradient: torch.Tensor


def run_step(model: str, output: Path, early_stop: bool) -> StepResult:
    settings = {"ttrl.votes_per_prompt": 64, "ttrl.early_stop": early_stop, "train.steps": 1, "data.eval": None}
    run = rollgrove.train("ttrl-arithmetic", settings | {"output": str(output)}, model=model)
    samples = map(json.loads, (output / "rollouts/step-000001.jsonl").read_text().splitlines())
    checkpoint = {}
    for file in output.glob("checkpoints/*/*.safetensors"):
        checkpoint |= load_file(file)
    # After one update, Adam's first moment is the gradient times a constant.
    gradient = torch.cat([checkpoint[name].flatten() for name in sorted(checkpoint) if name.startswith("exp_avg/")])
    return StepResult(run.metrics[-1], [(sample["answer"], sample["tokens"]) for sample in samples], gradient)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[MODEL], help="model paths, such as model/ in a finished run")
    rows = []
    all_agree = True
    for model in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            run_step(model, Path(folder, "warm-up"), early_stop=False)
            full = run_step(model, Path(folder, "full"), early_stop=False)
            early = run_step(model, Path(folder, "early"), early_stop=True)
        same_samples = full.samples == early.samples
        error = float((early.gradient - full.gradient).double().norm() / full.gradient.double().norm())
        all_agree &= same_samples and error <= 1e-5
        votes = f"{full.metrics['samples/generated']:.0f} / {early.metrics['samples/generated']:.0f}"
        seconds = f"{full.metrics['time/step']:.1f} / {early.metrics['time/step']:.1f}"
        rows.append(f"| {model} | {same_samples} | {error:.1e} | {votes} | {seconds} |")

    print("\n| Model | Same labels and tokens | Gradient difference | Votes, all / early | Seconds |")
    print("|---|---|---|---|---|", *rows, sep="\n")
    sys.exit(0 if all_agree else 1)


if __name__ == "__main__":
    main()
