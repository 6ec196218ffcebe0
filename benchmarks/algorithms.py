"""The arithmetic recipe under every preset and with LoRA, each in its own process. It draws docs/algorithms.svg."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# What each run changes of the recipe. With one update a step no ratio leaves 1, so those that differ by it make two.
TWO_UPDATES = ["train.prompts_per_update=4", "train.lr=1e-5"]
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
ROLLGROVE = [sys.executable, "-m", "rollgrove"]


def evaluate(source: str, output: Path) -> float:
    settings = ["data.eval=builtin:arithmetic/test", "eval={temperature: 1, samples_per_prompt: 4}", f"output={output}"]
    done = subprocess.run([*ROLLGROVE, "eval", source, *settings, "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)["reward"]


def measure(settings: list[str]) -> dict:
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
            "peak": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9,
        }


def chart(results: dict[str, dict]) -> str:
    """A small panel for each run: the reward of each step, from 0 to 1."""
    panels = []
    for number, (name, result) in enumerate(results.items()):
        points = " ".join(f"{130 * at / (STEPS - 1):.0f},{80 - 80 * r:.0f}" for at, r in enumerate(result["rewards"]))
        panels.append(
            f'<g transform="translate({25 + 150 * (number % 5)} {25 + 115 * (number // 5)})"><text y="-6">{name}</text>'
            '<text x="-12" y="8">1</text><text x="-12" y="80">0</text>'
            '<rect width="130" height="80" fill="none" stroke="#bbb"/>'
            f'<polyline points="{points}" fill="none" stroke="#2a7a55" stroke-width="2"/></g>\n'
        )
    height = 10 + 115 * -(-len(results) // 5)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="770" height="{height}" font-family="sans-serif" '
        f'font-size="12">\n<rect width="100%" height="100%" fill="white"/>\n{"".join(panels)}</svg>\n'
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("runs/algorithms.json"), help="Runs in it aren't redone.")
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
    results, before = {name: saved[name] for name in RUNS if name in saved}, saved["before"]
    (Path(__file__).parent.parent / "docs/algorithms.svg").write_text(chart(results))
    print(f"Before training: {before:.1%}\n")
    print("| Run | Changes to the recipe | Held out | Gain | Peak GB |\n|---|---|---|---|---|")
    for name, result in results.items():
        changes = " ".join(each for each in result["settings"] if not each.startswith("algorithm.name"))
        after = result["after"]
        print(
            f"| `{name}` | {changes and f'`{changes}`'} | {after:.1%} | {after / before:.1f}× | {result['peak']:.1f} |"
        )


if __name__ == "__main__":
    main()
