"""Time rollgrove's steps on a `Work`."""

import contextlib
import json
import tempfile
from pathlib import Path

import torch
from gpu_lengths import force_lengths, skip_sampling
from gpu_profile import StepProfiler
from gpu_work import WARM_UP_STEPS, Work
from workloads import text_hash

import rollgrove


class _Measured(BaseException):
    """The signal to end the run. After an `Exception` or a normal end, rollgrove would save tens of GB."""


def plan_summary(output: str | Path) -> dict:
    plan = json.loads(Path(output, "run.json").read_text())["plan"]
    return {key: plan[key] for key in ("fast_path", "kernels", "fallback_reason", "memory_needed", "budgets")}


def peak_memory(device: str) -> dict:
    if device == "cpu":
        return {"peak_allocated": 0, "peak_reserved": 0}
    return {"peak_allocated": torch.cuda.max_memory_allocated(), "peak_reserved": torch.cuda.max_memory_reserved()}


def _config(work: Work, steps: int, device: str, output: str) -> dict:
    return {
        "output": output,
        "model": {"device": device},
        "data": {"shuffle": False, "max_prompt_tokens": work.prompt_tokens},
        "reward": {"workers": 0},
        "rollout": {"samples_per_prompt": work.samples, "max_new_tokens": work.longest},
        # The last step is always saved, so the run is planned one step longer than it goes.
        "train": {"steps": steps + 1, "prompts_per_step": work.prompts},
        "checkpoint": {"every": 0, "minutes": None},
    }


def measure(part, work: dict, overrides: list[str], learner_only: bool = False, profile: bool = False) -> None:
    """Record each step. With `profile`, one more step follows the timed ones, since profiling slows it."""
    work = Work(**work)
    steps = work.steps + 1 if profile else work.steps
    profiler = StepProfiler(part, work.prompts * work.samples)
    if learner_only:
        skip_sampling(work, work.lengths_by_first_token(steps))
        overrides = [*overrides, "train.reuse_tokens=0"]  # the sampler computes nothing for these tokens
    else:
        force_lengths(work.lengths_by_first_token(steps), profiler.sample_ended)
    # A forced token keeps the log-prob of the one that it replaced. Where many are forced, the gap means nothing.
    if learner_only or work.tokens(1) < 32 * work.prompts * work.samples:
        overrides = [*overrides, "train.max_logprob_gap=100"]

    model, tokenizer = work.build_model(part.device, torch.float32)
    # The plan must see the device as empty as it is when a model is loaded from files.
    model.cpu()
    if part.device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def after_step(metrics: dict) -> None:
        step = metrics["step"]
        if step > work.steps:
            profiler.end_step()
        else:
            _record_step(part, work, metrics, output)
        if step == steps:
            raise _Measured
        if step == work.steps:
            profiler.begin_step()

    with tempfile.TemporaryDirectory() as output, contextlib.suppress(_Measured):
        rollgrove.train(
            _config(work, steps, part.device, output),
            overrides,
            model=model,
            tokenizer=tokenizer,
            data=work.rows(steps),
            reward=text_hash,
            callback=after_step,
        )


def _record_step(part, work: Work, metrics: dict, output: str) -> None:
    step = metrics["step"]
    work.check_tokens(step, metrics["tokens/generated"])
    if metrics["tokens/trained"] != metrics["tokens/generated"]:
        raise RuntimeError(f"step {step} trained {metrics['tokens/trained']} of {metrics['tokens/generated']} tokens")
    part.record(
        "warm-up" if step <= WARM_UP_STEPS else "step",
        step=step,
        seconds=metrics["time/step"],
        sampling_seconds=metrics["time/learner_idle"],
        learning_seconds=metrics["time/learn"],
        sync_seconds=metrics["time/sync"],
        tokens=metrics["tokens/generated"],
        logprob_gap=metrics["logprob_gap"],
        **peak_memory(part.device),
        **plan_summary(output),
        work=vars(work),
    )
