"""Count the tokens that the recipe `curriculum-arithmetic` samples to reach a held-out score.

Each seed is trained with the curriculum and without it. Nothing else differs, and the learning rate is constant.
"""

import argparse
import json
import math
import statistics
import tempfile
from pathlib import Path

import rollgrove

TARGET = 0.7
SETTINGS = ["train.steps=120", "eval.every=5", "log.rollout_mb=0"]
RUNS = {"uniform": ["curriculum=null"], "curriculum": []}


def train_to_target(settings: list[str]) -> list[dict]:
    """Train until an evaluation reaches the target. Return the step, the tokens so far and the score of each one."""

    def has_reached_target(record: dict) -> bool:
        return record.get("eval/reward", 0) >= TARGET

    with tempfile.TemporaryDirectory() as folder:
        overrides = [*settings, f"output={folder}/run"]
        run = rollgrove.train("curriculum-arithmetic", overrides, callback=has_reached_target)
        records = [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]

    curve = []
    tokens = 0
    for record in records:
        tokens += record.get("tokens/generated", 0)
        if "eval/reward" in record:
            curve.append({"step": record["step"], "tokens": tokens, "score": record["eval/reward"]})
    return curve


def tokens_to_target(curve: list[dict]) -> float:
    """Interpolate between the last two evaluations. A run that has missed the target gives infinity."""
    before, last = curve[-2:]
    if last["score"] < TARGET:
        return math.inf
    fraction = (TARGET - before["score"]) / (last["score"] - before["score"])
    return before["tokens"] + fraction * (last["tokens"] - before["tokens"])


def print_table(curves: dict[str, dict[int, list[dict]]]) -> None:
    print(f"| Draws | Seed | Score | Steps | Sampled tokens to {TARGET:.0%} |\n|---|---|---|---|---|")
    for name, by_seed in curves.items():
        for seed, curve in by_seed.items():
            scores = f"{curve[0]['score']:.0%} to {curve[-1]['score']:.0%}"
            print(f"| {name} | {seed} | {scores} | {curve[-1]['step']} | {tokens_to_target(curve):,.0f} |")
    means = {name: statistics.fmean(map(tokens_to_target, curves[name].values())) for name in RUNS}
    print(f"\nThe curriculum sampled {means['curriculum'] / means['uniform']:.0%} of the tokens.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("runs/curriculum.json"),
        help="a JSON file of results; runs that it already has are skipped",
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("overrides", nargs="*", help="settings for all runs, as key=value")
    options = parser.parse_args()

    options.results.parent.mkdir(parents=True, exist_ok=True)
    saved = json.loads(options.results.read_text()) if options.results.exists() else {}
    curves: dict[str, dict[int, list[dict]]] = {name: {} for name in RUNS}
    for seed in options.seeds:
        for name, changes in RUNS.items():
            settings = [*SETTINGS, *options.overrides, *changes, f"seed={seed}"]
            key = " ".join(settings)
            if key not in saved:
                saved[key] = train_to_target(settings)
                options.results.write_text(json.dumps(saved))
            curves[name][seed] = saved[key]
    print_table(curves)


if __name__ == "__main__":
    main()
