"""Measure how a step's time and memory grow with the group size, on a small random model. Use an idle machine."""

import argparse
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from peak_memory import peak_resident_bytes
from workloads import save_random_model, text_hash

SHAPE = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


class Case(NamedTuple):
    """The sizes of one run, which trains on one group in each step."""

    samples: int
    prompt_tokens: int
    new_tokens: int
    steps: int


def train(model: str, case: Case) -> tuple[float, float, int]:
    """Return the median seconds per step, this process's peak memory in GB, and the tokens trained in a step."""
    import rollgrove

    rows = []
    for step in range(case.steps):
        words = [f"w{1000 + 7 * step + position}" for position in range(case.prompt_tokens)]
        rows.append({"prompt": " ".join(words)})
    with tempfile.TemporaryDirectory() as output:
        config = {
            "output": output,
            "model": {"path": model, "device": "cpu"},
            "rollout": {"samples_per_prompt": case.samples, "max_new_tokens": case.new_tokens},
            "train": {"steps": case.steps, "prompts_per_step": 1},
        }
        records = rollgrove.train(config, data=rows, reward=text_hash).metrics
    seconds = statistics.median(record["time/step"] for record in records)
    return seconds, peak_resident_bytes() / 1e9, records[-1]["tokens/trained"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--long", action="store_true", help="one group of 32 completions of 3,072 tokens, with a vocabulary of 150,000"
    )
    if parser.parse_args().long:
        vocab_size = 150_000
        cases = [Case(samples=32, prompt_tokens=1024, new_tokens=3072, steps=1)]
    else:
        vocab_size = 8000
        cases = [Case(samples, prompt_tokens=256, new_tokens=64, steps=3) for samples in (8, 80, 800)]

    results = []
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_model(folder, vocab_size, **SHAPE)
        for case in cases:
            # Each case runs in a new process, so that the peak memory is its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                results.append(executor.submit(train, model, case).result())

    print("\n| Samples | Prompt / new tokens | Tokens trained | Seconds | Peak GB |\n|---|---|---|---|---|")
    for case, (seconds, peak_gb, tokens) in zip(cases, results, strict=True):
        lengths = f"{case.prompt_tokens:,} / {case.new_tokens:,}"
        print(f"| {case.samples} | {lengths} | {tokens:,} | {seconds:.2f} | {peak_gb:.2f} |")


if __name__ == "__main__":
    main()
