"""One trainer on one workload, in a process of its own: `trainers.py JOB RESULT`, both files of JSON."""

import json
import resource
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from workloads import MODEL, WORKLOADS, Workload


@dataclass(frozen=True)
class Job:
    trainer: str
    workload: str
    steps: int
    device: str = "cpu"
    model: str = MODEL
    micro_batch: int | None = None
    """TRL's, in samples."""
    vllm: str | None = None
    """An environment that has it."""


def run_rollgrove(job: Job, workload: Workload, output: str) -> dict:
    from phases import Stopwatch, floor_flop, product_rates

    import rollgrove
    from rollgrove.api.training import train_with_objects
    from rollgrove.config.schema import ModelConfig
    from rollgrove.model.loading.source import find_model
    from rollgrove.model.policy import text_backbone
    from rollgrove.orchestrator.callbacks import TrainerCallback
    from rollgrove.preflight.user_objects import collect_user_objects

    shell, watch, steps = find_model(ModelConfig(path=job.model)).meta_model, Stopwatch(job.device), []
    head = shell.get_output_embeddings().weight.numel()
    body = sum(weight.numel() for weight in text_backbone(shell).parameters()) - head

    class Record(TrainerCallback):
        async def trained(self, line, groups):
            if line["samples/skipped"] and workload.skips_nothing:
                raise RuntimeError("some samples were skipped, so the trainers did not do the same work")
            figures = {"seconds": line["time/step"], "tokens": line["tokens/generated"], "reward": line["reward/mean"]}
            figures["generation"] = line["time/learner_idle"]
            steps.append(figures | {"floor_flop": floor_flop(groups, body, head), **watch.take(line)})

    config = {
        "output": output,
        "model": {"path": job.model, "device": job.device},
        "data": {"shuffle": False},
        "rollout": {"samples_per_prompt": workload.samples, "max_new_tokens": workload.new_tokens},
        "train": {"steps": job.steps, "prompts_per_step": workload.prompts, "lr": workload.lr},
    }
    given = collect_user_objects(None, None, {"data.train": workload.rows(job.steps)}, workload.reward)
    given.callback, before = Record(), product_rates(job.device)
    train_with_objects(rollgrove.load_config(config, given.overrides), given)
    rates = before + product_rates(job.device)
    return {"steps": steps, "peak_flops": max(rates), "usual_flops": statistics.median(rates)}


def run_vllm(job: Job, workload: Workload, output: str) -> dict:
    """Generation alone. With a constant reward nothing is trained."""
    import rollgrove

    config = {
        "output": output,
        "model": {"path": job.model, "device": job.device},
        "data": {"shuffle": False},
        "rollout": {"samples_per_prompt": workload.samples, "max_new_tokens": workload.new_tokens, "engine": "vllm"},
        "vllm": {"python": job.vllm, "args": ["--enforce-eager"] * (job.device == "cpu")},
        "train": {"steps": job.steps, "prompts_per_step": workload.prompts},
    }
    lines = rollgrove.train(config, data=workload.rows(job.steps), reward=lambda completion: 0).metrics
    return {"steps": [{"seconds": s["time/learner_idle"], "tokens": s["tokens/generated"], "reward": 0} for s in lines]}


def run_trl(job: Job, workload: Workload, output: str) -> dict:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    steps, end = [], AutoTokenizer.from_pretrained(job.model).eos_token_id

    def reward(completions, completion_ids, answer, **_):
        scored = zip(completions, answer, completion_ids, strict=True)
        rewards = [workload.reward(m[0]["content"], a, "stop" if ids[-1] == end else "length") for m, a, ids in scored]
        steps[-1] |= {"tokens": sum(map(len, completion_ids)), "reward": statistics.fmean(rewards)}
        return rewards

    class Timer(TrainerCallback):
        def on_step_begin(self, *_, **__):
            steps.append({"seconds": -time.perf_counter()})

        def on_step_end(self, *_, **__):
            if job.device != "cpu":
                torch.cuda.synchronize()
            steps[-1]["seconds"] += time.perf_counter()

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
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    rows = Dataset.from_list(workload.rows(job.steps))
    GRPOTrainer(model=model, reward_funcs=reward, args=arguments, train_dataset=rows, callbacks=[Timer()]).train()
    return {"steps": steps}


def main(job_file: str, result: str) -> None:
    job = Job(**json.loads(Path(job_file).read_text()))
    with tempfile.TemporaryDirectory() as output:
        measured = {"rollgrove": run_rollgrove, "trl": run_trl, "vllm": run_vllm}[job.trainer](
            job, WORKLOADS[job.workload], output
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if job.device != "cpu":
        peak = sys.modules["torch"].cuda.max_memory_allocated()
    Path(result).write_text(json.dumps(measured | {"peak_bytes": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
