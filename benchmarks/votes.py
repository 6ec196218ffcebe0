"""One step of `ttrl-arithmetic` with 64 votes, with and without `ttrl.early_stop`. Run nothing else meanwhile."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from workloads import MODEL

import rollgrove


def step(model: str, early: bool, output: Path) -> tuple[dict, list, torch.Tensor]:
    settings = {"ttrl.votes_per_prompt": 64, "ttrl.early_stop": early, "train.steps": 1, "data.eval": None}
    run = rollgrove.train("ttrl-arithmetic", settings | {"output": str(output)}, model=model)
    samples = map(json.loads, (output / "rollouts/step-000001.jsonl").read_text().splitlines())
    saved = {
        name: each for file in output.glob("checkpoints/*/*.safetensors") for name, each in load_file(file).items()
    }
    # After one update, Adam's first moment is the gradient times a constant.
    gradient = torch.cat([saved[name].flatten() for name in sorted(saved) if name.startswith("exp_avg/")])
    return run.metrics[-1], [(each["answer"], each["tokens"]) for each in samples], gradient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[MODEL], help="such as the model/ of a finished run")
    rows, agree = [], True
    for model in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            step(model, False, Path(folder, "warm-up"))
            full, early = (step(model, stops, Path(folder, str(stops))) for stops in (False, True))
        error = float((early[2] - full[2]).double().norm() / full[2].double().norm())
        agree &= full[1] == early[1] and error <= 1e-5
        pairs = (
            f"{full[0][key]:.{digits}f} / {early[0][key]:.{digits}f}"
            for key, digits in (("samples/generated", 0), ("time/step", 1))
        )
        rows.append(f"| {model} | {full[1] == early[1]} | {error:.1e} | {' | '.join(pairs)} |")
    print("\n| Model | Same labels and tokens | Gradient's difference | Votes, all / early | Seconds |")
    print("|---|---|---|---|---|", *rows, sep="\n")
    sys.exit(not agree)


if __name__ == "__main__":
    main()
