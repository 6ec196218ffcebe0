"""One trainer on one workload, in a process of its own: `trainers.py TRAINER WORKLOAD STEPS RESULT [MICRO_BATCH]`."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from workloads import LR, MODEL, WORKLOADS, Workload, text_hash


def run_rollgrove(workload: Workload, steps: int, output: str) -> list[dict]:
    import rollgrove

    config = {
        "output": output,
        "model": {"path": MODEL, "device": "cpu", "precision": "fp32"},
        "data": {"shuffle": False},
        "rollout": {"samples_per_prompt": workload.samples, "max_new_tokens": workload.new_tokens},
        "train": {"steps": steps, "prompts_per_step": workload.prompts, "lr": LR},
    }
    run = rollgrove.train(config, data=workload.rows(steps), reward=text_hash)
    if any(line["samples/skipped"] for line in run.metrics):
        sys.exit("some samples were skipped, so the trainers did not do the same work")
    return [{"seconds": line["time/step"], "tokens": line["tokens/generated"]} for line in run.metrics]


def run_trl(workload: Workload, steps: int, output: str, micro_batch: int) -> list[dict]:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    measured: list[dict] = []

    def reward(completions, completion_ids, **_):
        measured[-1]["tokens"] += sum(map(len, completion_ids))
        return [text_hash(messages[0]["content"]) for messages in completions]

    class Timer(TrainerCallback):
        def on_step_begin(self, *_, **__):
            measured.append({"seconds": -time.perf_counter(), "tokens": 0})

        def on_step_end(self, *_, **__):
            measured[-1]["seconds"] += time.perf_counter()

    arguments = GRPOConfig(
        output_dir=output,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.prompts * workload.samples // micro_batch,
        num_generations=workload.samples,
        max_completion_length=workload.new_tokens,
        max_steps=steps,
        learning_rate=LR,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    rows = Dataset.from_list(workload.rows(steps))
    GRPOTrainer(model=model, reward_funcs=reward, args=arguments, train_dataset=rows, callbacks=[Timer()]).train()
    return measured


def main(trainer: str, workload: str, steps: str, result: str, *options: str) -> None:
    run = {"rollgrove": run_rollgrove, "trl": run_trl}[trainer]
    with tempfile.TemporaryDirectory() as output:
        measured = run(WORKLOADS[workload], int(steps), output, *map(int, options))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    Path(result).write_text(json.dumps({"steps": measured, "peak_bytes": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
