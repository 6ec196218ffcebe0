"""Time one trainer on one workload. `step_time.py` runs this as `trainers.py JOB RESULT`, where both are JSON files."""

import json
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from peak_memory import peak_resident_bytes
from workloads import MODEL, PROCESSOR_KWARGS, WORKLOADS, Workload


@dataclass(frozen=True)
class Job:
    """One measurement."""

    trainer: str
    """A key of `TRAINERS`."""
    workload: str
    steps: int
    device: str = "cpu"
    model: str = MODEL
    micro_batch: int | None = None
    """TRL's micro-batch size, in samples."""
    vllm: str | None = None
    """The path of a Python environment that has vLLM."""


def run_rollgrove(job: Job, workload: Workload, output: str) -> dict:
    from phases import PhaseTimer, floor_flop, matmul_flop_per_s

    import rollgrove
    from rollgrove.api.training import train_with_objects
    from rollgrove.config.model import ModelConfig
    from rollgrove.model.loading.find import find_model
    from rollgrove.model.vision.tower import text_backbone
    from rollgrove.orchestrator.callbacks import TrainerCallback
    from rollgrove.preflight.user_objects import collect_user_objects

    meta_model = find_model(ModelConfig(path=job.model)).meta_model
    head_weights = meta_model.get_output_embeddings().weight.numel()
    # The input embeddings have the size of the LM head, and cost no FLOPs.
    body_weights = sum(weight.numel() for weight in text_backbone(meta_model).parameters()) - head_weights
    timer = PhaseTimer(job.device)
    steps = []

    class StepRecorder(TrainerCallback):
        async def on_step_end(self, record, groups):
            if record["samples/skipped"] and workload.skips_nothing:
                raise RuntimeError("some samples were skipped, so the trainers did not do the same work")
            figures = {
                "seconds": record["time/step"],
                "tokens": record["tokens/generated"],
                "reward": record["reward/mean"],
                "generation": record["time/learner_idle"],
                "floor_flop": floor_flop(groups, body_weights, head_weights),
            }
            steps.append(figures | timer.end_step(record))

    config = {
        "output": output,
        "model": {"path": job.model, "device": job.device},
        "data": {"shuffle": False},
        "rollout": {"samples_per_prompt": workload.samples, "max_new_tokens": workload.new_tokens},
        "train": {"steps": job.steps, "prompts_per_step": workload.prompts, "lr": workload.lr},
    }
    if workload.has_images:
        config["model"]["processor_kwargs"] = PROCESSOR_KWARGS
    data = {"data.train": workload.rows(job.steps)}
    user_objects = collect_user_objects(model=None, tokenizer=None, data=data, reward=workload.reward)
    user_objects.callback = StepRecorder()

    speeds = matmul_flop_per_s(job.device)
    train_with_objects(rollgrove.load_config(config, user_objects.overrides), user_objects)
    speeds += matmul_flop_per_s(job.device)
    return {"steps": steps, "peak_flops": max(speeds), "usual_flops": statistics.median(speeds)}


def run_vllm(job: Job, workload: Workload, output: str) -> dict:
    """Time generation alone. The reward is constant, so nothing is trained."""
    import rollgrove

    vllm_args = ["--enforce-eager"] if job.device == "cpu" else []
    config = {
        "output": output,
        "model": {"path": job.model, "device": job.device},
        "data": {"shuffle": False},
        "rollout": {"samples_per_prompt": workload.samples, "max_new_tokens": workload.new_tokens, "engine": "vllm"},
        "vllm": {"python": job.vllm, "args": vllm_args},
        "train": {"steps": job.steps, "prompts_per_step": workload.prompts},
    }
    records = rollgrove.train(config, data=workload.rows(job.steps), reward=lambda completion: 0).metrics
    steps = [
        {"seconds": record["time/learner_idle"], "tokens": record["tokens/generated"], "reward": 0}
        for record in records
    ]
    return {"steps": steps}


def run_trl(job: Job, workload: Workload, output: str) -> dict:
    import torch
    from datasets import Dataset
    from transformers import (
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
        AutoProcessor,
        AutoTokenizer,
        TrainerCallback,
    )
    from trl import GRPOConfig, GRPOTrainer

    from rollgrove.model.vision.tower import vision_weights

    steps = []
    eos_token_id = AutoTokenizer.from_pretrained(job.model).eos_token_id

    def reward(completions, completion_ids, answer, **_):
        rewards = []
        for messages, expected, tokens in zip(completions, answer, completion_ids, strict=True):
            finish_reason = "stop" if tokens[-1] == eos_token_id else "length"
            rewards.append(workload.reward(messages[0]["content"], expected, finish_reason))
        steps[-1] |= {"tokens": sum(map(len, completion_ids)), "reward": statistics.fmean(rewards)}
        return rewards

    class Timer(TrainerCallback):
        def on_step_begin(self, *_, **__):
            steps.append({})
            self.started = time.perf_counter()

        def on_step_end(self, *_, **__):
            if job.device != "cpu":
                torch.cuda.synchronize()
            steps[-1]["seconds"] = time.perf_counter() - self.started

    arguments = GRPOConfig(
        output_dir=output,
        use_cpu=job.device == "cpu",
        bf16=job.device != "cpu",
        gradient_checkpointing=False,
        per_device_train_batch_size=job.micro_batch,
        gradient_accumulation_steps=workload.prompts * workload.samples // job.micro_batch,
        num_generations=workload.samples,
        max_completion_length=workload.new_tokens,
        max_steps=job.steps,
        learning_rate=workload.lr,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    processor = None
    if workload.has_images:
        processor = AutoProcessor.from_pretrained(job.model, padding_side="left", **PROCESSOR_KWARGS)
        model = AutoModelForImageTextToText.from_pretrained(job.model, dtype=torch.float32)
        for weight in vision_weights(model).values():  # as in rollgrove, so that both compute the same gradient
            weight.requires_grad_(False)
    else:
        model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    rows = Dataset.from_list(workload.rows(job.steps))
    GRPOTrainer(model, reward, arguments, rows, processing_class=processor, callbacks=[Timer()]).train()
    return {"steps": steps}


TRAINERS = {"rollgrove": run_rollgrove, "trl": run_trl, "vllm": run_vllm}


def main(job_file: str, result_file: str) -> None:
    job = Job(**json.loads(Path(job_file).read_text()))
    run_trainer = TRAINERS[job.trainer]
    with tempfile.TemporaryDirectory() as output:
        measured = run_trainer(job, WORKLOADS[job.workload], output)
    if job.device == "cpu":
        measured["peak_bytes"] = peak_resident_bytes()
    else:
        import torch

        measured["peak_bytes"] = torch.cuda.max_memory_allocated()
    Path(result_file).write_text(json.dumps(measured))


if __name__ == "__main__":
    main(*sys.argv[1:])
