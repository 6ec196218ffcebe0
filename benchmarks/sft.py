"""Measure the seconds per SFT step under rollgrove and under TRL's SFTTrainer. Use an idle machine.

Every step trains on the same rows, so all steps do the same work, and the fastest one is reported.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from typing import NamedTuple

import psutil
from step_time import print_table
from workloads import MODEL, short_question, word_problem

ROWS_PER_STEP = 8
LEARNING_RATE = 2e-5
# The relative difference of the losses that rounding explains.
LOSS_TOLERANCE = {"cpu": 1e-3, "cuda": 2e-2}


class TrlSetting(NamedTuple):
    micro_batch: int
    padding_free: bool = False

    def __str__(self) -> str:
        return f"micro-batch {self.micro_batch}{', padding-free' if self.padding_free else ''}"


@dataclass(frozen=True)
class Measurement:
    seconds: list[float]
    losses: list[float]


def _row(system: str, question: str, completion: str) -> dict:
    prompt = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"prompt": prompt, "completion": [{"role": "assistant", "content": completion}]}


def unrelated_rows() -> list[dict]:
    """Each row has its own system prompt, in place of the chat template's. The completions have two lengths."""
    rng = random.Random(0)
    rows = []
    for number in range(ROWS_PER_STEP):
        completion = " ".join(word_problem(number + offset, rng) for offset in range(1, 2 + number % 2))
        rows.append(_row(f"{number}. Write a word problem.", short_question(number, rng), completion))
    return rows


def shared_prompt_rows() -> list[dict]:
    rng = random.Random(0)
    system = "Here are some examples. " + " ".join(word_problem(number, rng) for number in range(11))
    return [_row(system, short_question(number, rng), word_problem(number, rng)) for number in range(ROWS_PER_STEP)]


# The rows of each workload, and the settings that TRL is tried with. `--sweep` tries all of them.
WORKLOADS = {
    "unrelated": (unrelated_rows, [TrlSetting(2), TrlSetting(8), TrlSetting(4, True), TrlSetting(8, True)]),
    "shared-prompt": (shared_prompt_rows, [TrlSetting(8)]),
}
ALL_SETTINGS = [TrlSetting(1), *(TrlSetting(size, packed) for size in (2, 4, 8) for packed in (False, True))]


def tokenize(rows: list[dict], model: str) -> list[dict]:
    """Return TRL's rows. From messages, TRL would also train the line break after the end of the turn."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenized = []
    for row in rows:
        text = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)
        prompt = tokenizer.encode(text, add_special_tokens=False)
        completion = tokenizer.encode(row["completion"][0]["content"] + tokenizer.eos_token, add_special_tokens=False)
        tokenized.append({"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion})
    return tokenized


def run_rollgrove(rows: list[dict], options: argparse.Namespace) -> Measurement:
    import rollgrove

    train = {"steps": options.steps, "prompts_per_step": len(rows), "lr": LEARNING_RATE, "weight_decay": 0}
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(sys.stderr):
        config = {
            "output": output,
            "model": {"path": options.model, "device": options.device},
            "algorithm": {"name": "sft"},
            "train": train,
        }
        records = rollgrove.train(config, data=rows).metrics
    return Measurement([record["time/step"] for record in records], [record["loss"] for record in records])


def run_trl(rows: list[dict], settings: list[TrlSetting], options: argparse.Namespace) -> list[Measurement]:
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(sys.stderr):
        return [_train_with_trl(rows, setting, options, output) for setting in settings]


def _train_with_trl(rows: list[dict], setting: TrlSetting, options: argparse.Namespace, output: str) -> Measurement:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    on_cpu = options.device == "cpu"
    seconds = []

    class Timer(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_step_end(self, *_, **__):
            if not on_cpu:
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - self.started)

    arguments = SFTConfig(
        output_dir=output,
        use_cpu=on_cpu,
        bf16=not on_cpu,
        gradient_checkpointing=False,
        per_device_train_batch_size=setting.micro_batch,
        gradient_accumulation_steps=len(rows) // setting.micro_batch,
        padding_free=setting.padding_free,
        max_length=None,
        max_steps=options.steps,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    trainer = SFTTrainer(model=model, args=arguments, train_dataset=Dataset.from_list(rows), callbacks=[Timer()])
    trainer.train()
    return Measurement(seconds, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def in_new_process(function: Callable, *arguments):
    """A trainer gets a process of its own, so that it does not inherit the other's heap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def compare(workload: str, options: argparse.Namespace) -> list[str]:
    """Return the table's row for a workload. Exit if a setting of TRL has another loss than rollgrove in any step."""
    build_rows, settings = WORKLOADS[workload]
    if options.sweep:
        settings = ALL_SETTINGS
    rows = build_rows()
    tokenized = tokenize(rows, options.model)
    ours = in_new_process(run_rollgrove, rows, options)
    theirs = dict(zip(settings, in_new_process(run_trl, tokenized, settings, options), strict=True))

    print(workload, "rollgrove", ours, file=sys.stderr)
    for setting, measurement in theirs.items():
        print(workload, f"TRL with {setting}", measurement, file=sys.stderr)
        pairs = zip(ours.losses, measurement.losses, strict=True)
        if not all(math.isclose(*pair, rel_tol=LOSS_TOLERANCE[options.device]) for pair in pairs):
            sys.exit(f"{workload}: the losses are {ours.losses}, but under TRL with {setting} {measurement.losses}")

    fastest = min(theirs, key=lambda setting: min(theirs[setting].seconds))
    trl = theirs[fastest]
    num_tokens = sum(len(row["labels"]) for row in tokenized)
    num_trained = sum(label >= 0 for row in tokenized for label in row["labels"])
    return [
        f"`{workload}`",
        f"{num_tokens:,} / {num_trained:,}",
        f"{min(ours.seconds):.2f} / {min(trl.seconds):.2f}",
        f"{min(trl.seconds) / min(ours.seconds):.2f}×",
        f"{ours.losses[-1]:.4f} / {trl.losses[-1]:.4f}",
        str(fastest),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--device", choices=LOSS_TOLERANCE, default="cpu")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--sweep", action="store_true", help="try TRL at every micro-batch size, padded and not")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS=str(options.threads), HF_HUB_DISABLE_TELEMETRY="1")

    rows = [compare(workload, options) for workload in options.workloads]
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers", "trl"))
    print(
        f"{ROWS_PER_STEP} rows on {options.device}, {options.threads} threads; {versions}. Pairs are rollgrove / TRL."
    )
    print_table(["Workload", "Tokens, all / trained", "Seconds", "Ratio", "Last loss", "TRL's fastest setting"], rows)


if __name__ == "__main__":
    main()
