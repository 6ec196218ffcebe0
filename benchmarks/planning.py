"""Measure the time and peak memory of `rollgrove plan` on large data files. Use an idle machine."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peak_memory import peak_resident_bytes
from workloads import MODEL, word_problem


def write_rows(path: Path, rows: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(rows):
            prompt = word_problem(number, rng)
            answer = rf"\frac{{{number}}}{{7}}"
            print(json.dumps({"prompt": prompt, "answer": answer, "source": "shop", "id": number}), file=file)


def measure(rows: int) -> tuple[float, float]:
    """Return the seconds and the peak GB that `rollgrove plan` takes for a file of `rows` rows."""
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.jsonl")
        write_rows(data, rows)
        config = Path(folder, "config.yaml")
        settings = {"model": {"path": MODEL}, "data": {"train": str(data)}, "reward": {"functions": ["math"]}}
        config.write_text(json.dumps(settings))

        started = time.perf_counter()
        command = [sys.executable, "-m", "rollgrove", "plan", str(config), "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            plan = json.load(process.stdout)
            _, _, usage = os.wait4(process.pid, 0)
        if plan["prompts"] != rows:
            sys.exit(f"the plan has {plan['prompts']} of {rows} rows")
        return time.perf_counter() - started, peak_resident_bytes(usage) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    sizes = parser.parse_args().rows
    start_up, _ = measure(1)
    results = [(rows, *measure(rows)) for rows in sizes]
    print(f"Start-up, measured with one row: {start_up:.1f} s\n")
    print("| Rows | Seconds | Microseconds per row, after start-up | Peak GB |\n|---|---|---|---|")
    for rows, seconds, gigabytes in results:
        print(f"| {rows:,} | {seconds:.1f} | {(seconds - start_up) / rows * 1e6:.0f} | {gigabytes:.1f} |")


if __name__ == "__main__":
    main()
