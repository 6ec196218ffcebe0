"""Train the `arithmetic` recipe with each algorithm and with LoRA. Print a table, and draw docs/algorithms.svg."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from peak_memory import peak_resident_bytes

# With one update a step, the probability ratio is always 1. Algorithms that differ in how they use it need two updates.
TWO_UPDATES = ["train.prompts_per_update=4", "train.lr=1e-5"]
# The overrides of each run, on top of the recipe.
RUNS = {
    "grpo": [],
    "dr_grpo": ["algorithm.name=dr_grpo"],
    "rloo": ["algorithm.name=rloo"],
    "reinforce_pp": ["algorithm.name=reinforce_pp"],
    "remax": ["algorithm.name=remax"],
    "gspo": ["algorithm.name=gspo", *TWO_UPDATES],
    "cispo": ["algorithm.name=cispo", *TWO_UPDATES],
    "dapo": ["algorithm.name=dapo", "algorithm.max_resamples=1", *TWO_UPDATES],
    "ppo": ["algorithm.name=ppo"],
    "lora": ["model.lora.rank=16", "train.lr=3e-4"],
}
STEPS = 12
PANELS_PER_ROW = 5
ROLLGROVE = [sys.executable, "-m", "rollgrove"]


def evaluate(source: str, output: Path) -> float:
    """Return the accuracy on the eval set. `source` is a recipe or a run folder."""
    settings = ["data.eval=builtin:arithmetic/test", "eval={temperature: 1, samples_per_prompt: 4}", f"output={output}"]
    process = subprocess.run([*ROLLGROVE, "eval", source, *settings, "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout)["reward"]


def measure(settings: list[str]) -> dict:
    """Train in a new process. Return each step's reward, the eval accuracy after training, and the peak GB."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        common = [f"train.steps={STEPS}", "data.eval=null", "eval=null", f"output={run}"]
        with subprocess.Popen([*ROLLGROVE, "train", "arithmetic", *common, *settings], stdout=sys.stderr) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"the run with {settings} failed")
        return {
            "rewards": [json.loads(line)["reward/mean"] for line in (run / "metrics.jsonl").read_text().splitlines()],
            "after": evaluate(str(run), Path(folder, "eval")),
            "peak": peak_resident_bytes(usage) / 1e9,
        }


def chart(results: dict[str, dict]) -> str:
    """Return an SVG image with a small panel for each run, which shows the reward of each step from 0 to 1."""
    panels = []
    for number, (name, result) in enumerate(results.items()):
        row, column = divmod(number, PANELS_PER_ROW)
        points = " ".join(
            f"{130 * step / (STEPS - 1):.0f},{80 - 80 * reward:.0f}" for step, reward in enumerate(result["rewards"])
        )
        panels.append(
            f'<g transform="translate({25 + 150 * column} {25 + 115 * row})"><text y="-6">{name}</text>'
            '<text x="-12" y="8">1</text><text x="-12" y="80">0</text>'
            '<rect width="130" height="80" fill="none" stroke="#bbb"/>'
            f'<polyline points="{points}" fill="none" stroke="#2a7a55" stroke-width="2"/></g>\n'
        )
    height = 10 + 115 * math.ceil(len(results) / PANELS_PER_ROW)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="770" height="{height}" font-family="sans-serif" '
        f'font-size="12">\n<rect width="100%" height="100%" fill="white"/>\n{"".join(panels)}</svg>\n'
    )


def print_table(results: dict[str, dict], accuracy_before: float) -> None:
    print(f"Before training: {accuracy_before:.1%}\n")
    print("| Run | Changes to the recipe | Eval accuracy | Gain | Peak GB |\n|---|---|---|---|---|")
    for name, result in results.items():
        changes = " ".join(setting for setting in result["settings"] if not setting.startswith("algorithm.name"))
        if changes:
            changes = f"`{changes}`"
        accuracy = result["after"]
        print(f"| `{name}` | {changes} | {accuracy:.1%} | {accuracy / accuracy_before:.1f}× | {result['peak']:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("runs/algorithms.json"),
        help="a JSON file of results; runs that it already has are skipped",
    )
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()

    options.results.parent.mkdir(parents=True, exist_ok=True)
    saved = json.loads(options.results.read_text()) if options.results.exists() else {}
    if "before" not in saved:
        with tempfile.TemporaryDirectory() as folder:
            saved["before"] = evaluate("arithmetic", Path(folder, "eval"))
    for name in options.only:
        if saved.get(name, {}).get("settings") != RUNS[name]:
            saved[name] = measure(RUNS[name]) | {"settings": RUNS[name]}
            options.results.write_text(json.dumps(saved))

    results = {name: saved[name] for name in RUNS if name in saved}
    (Path(__file__).parent.parent / "docs/algorithms.svg").write_text(chart(results))
    print_table(results, saved["before"])


if __name__ == "__main__":
    main()
