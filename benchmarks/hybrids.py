"""Measure the seconds per GRPO step of a Qwen3.5-shaped model with long prompts. Use an idle machine.

It compares the fast path with the fallback path. With `--baseline COMMIT`, the fallback path is that of an earlier
commit of this repository. Each side trains the same random model on the same prompts, in a process of its own.
"""

import argparse
import contextlib
import io
import json
import os
import random
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from unittest import mock

REPOSITORY = Path(__file__).absolute().parent.parent
VOCABULARY = 8192


def save_model(folder: Path, hidden_size: int, layers: int) -> None:
    """Save a model with the proportions and head sizes of Qwen3.5-0.8B, whose hidden size is 1024 in 24 layers.

    A random model seldom samples its stop token, so nearly all completions have the same length.
    """
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=VOCABULARY,
        hidden_size=hidden_size,
        intermediate_size=hidden_size * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=max(1, hidden_size // 128),
        num_key_value_heads=max(1, hidden_size // 512),
        linear_num_key_heads=hidden_size // 64,
        linear_num_value_heads=hidden_size // 64,
        tie_word_embeddings=True,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0").save_pretrained(folder)


def letters(completion: str) -> float:
    """A reward that differs within every group, so that no sample is skipped."""
    return float(sum(map(ord, completion)))


def train(options: argparse.Namespace) -> dict:
    """Train with the `rollgrove` that this process imports, and return the fastest step."""
    import rollgrove

    rng = random.Random(0)
    rows = [
        {"prompt": " ".join(f"w{rng.randrange(2, VOCABULARY)}" for _ in range(options.prompt_tokens))}
        for _ in range(options.prompts * options.steps)
    ]
    printed = io.StringIO()
    with tempfile.TemporaryDirectory() as output, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(printed))
        if options.force_fallback:
            stack.enter_context(mock.patch("rollgrove.model.capabilities.recurrent_layer_type", return_value=None))
        config = {
            "output": output,
            "model": {"path": options.train, "device": options.device},
            "data": {"shuffle": False, "max_prompt_tokens": options.prompt_tokens},
            "rollout": {"samples_per_prompt": options.samples, "max_new_tokens": options.new_tokens},
            "train": {"steps": options.steps, "prompts_per_step": options.prompts},
        }
        records = rollgrove.train(config, data=rows, reward=letters).metrics
    assert not any(record["samples/skipped"] for record in records), "the two sides would not do the same work"
    fastest = min(records, key=lambda record: record["time/step"])
    return fastest | {"uses_fallback_path": "uses the fallback path" in printed.getvalue()}


def measure(source: Path, model: Path, *flags: str) -> dict:
    command = [sys.executable, __file__, *sys.argv[1:], "--train", str(model), *flags]
    environment = os.environ | {"PYTHONPATH": str(source)}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def source_at(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=REPOSITORY, stdout=subprocess.PIPE, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def compare(options: argparse.Namespace) -> None:
    from step_time import print_table

    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        save_model(model, options.hidden_size, options.layers)
        fast = measure(REPOSITORY / "src", model)
        if options.baseline:
            fallback = measure(source_at(options.baseline, Path(folder)), model)
        else:
            fallback = measure(REPOSITORY / "src", model, "--force-fallback")
    assert fallback["uses_fallback_path"] and not fast["uses_fallback_path"], "a side ran on the wrong path"

    sides = {"fast path": fast, f"fallback path at {options.baseline or 'this commit'}": fallback}
    rows = [
        [name, f"{step['time/step']:.2f}", f"{step['time/learner_idle']:.2f}", f"{step['tokens/generated']:.0f}"]
        for name, step in sides.items()
    ]
    print_table(["Path", "Seconds per step", "Of these, sampling", "Generated tokens"], rows)
    print(f"\nThe fast path is {fallback['time/step'] / fast['time/step']:.1f} times as fast.")
    print(f"The benchmark took {time.perf_counter() - started:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="COMMIT", help="take the fallback path from this commit")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--hidden-size", type=int, default=512)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=768)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    parser.add_argument("--force-fallback", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        print(json.dumps(train(options)))
    else:
        compare(options)


if __name__ == "__main__":
    main()
