"""How a step's time and memory grow with the size of a group, on a small random model. Run nothing else meanwhile."""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor

from workloads import save_random_model, text_hash

SHAPE = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 1024}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def train(model: str, samples: int, prompt: int, new_tokens: int, steps: int) -> tuple[float, float, int]:
    """Seconds a step, the peak in GB, and the tokens of a step."""
    import rollgrove

    rows = [{"prompt": " ".join(f"w{1000 + 7 * step + place}" for place in range(prompt))} for step in range(steps)]
    with tempfile.TemporaryDirectory() as output:
        config = {
            "output": output,
            "model": {"path": model, "device": "cpu"},
            "rollout": {"samples_per_prompt": samples, "max_new_tokens": new_tokens},
            "train": {"steps": steps, "prompts_per_step": 1},
        }
        lines = rollgrove.train(config, data=rows, reward=text_hash).metrics
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return statistics.median(line["time/step"] for line in lines), peak, lines[-1]["tokens/trained"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true", help="one group of 32 replies of 3,072 tokens, vocabulary 150k")
    cases = [(32, 1024, 3072, 1)] if (long := parser.parse_args().long) else [(n, 256, 64, 3) for n in (8, 80, 800)]
    with tempfile.TemporaryDirectory() as folder:
        model, results = save_random_model(folder, 150_000 if long else 8000, **SHAPE), []
        for case in cases:  # each in a process of its own, for its own peak
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results.append(process.submit(train, model, *case).result())
    print("\n| Samples | Prompt / new tokens | Tokens trained | Seconds | Peak GB |\n|---|---|---|---|---|")
    for (samples, prompt, new_tokens, _), (seconds, peak, tokens) in zip(cases, results, strict=True):
        print(f"| {samples} | {prompt:,} / {new_tokens:,} | {tokens:,} | {seconds:.2f} | {peak:.2f} |")


if __name__ == "__main__":
    main()
