"""The learning check: pretrain a small model on noisy sums, then see whether GRPO makes it answer them right."""

import random
import statistics
import tempfile

import torch
from gpu_models import END_OF_TEXT, model_config
from gpu_rollgrove import plan_summary
from transformers import AutoModelForCausalLM
from workloads import word_tokenizer

import rollgrove

WORDS = ["<end>", "<unknown>", "+", "=", "?", *"0123456789"]
SUMS = [(left, right) for left in range(3, 8) for right in range(3, 8)]
SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
# One of these is added to each answer in pretraining, so the model starts with about one answer in five right.
ERRORS = range(5)
REQUIRED_GAIN = 0.3
# The rewards before and after are means over this many steps.
AVERAGED_STEPS = 3


def _prompt(left: int, right: int) -> str:
    return f"{left} + {right} ?"


def _completion(left: int, right: int, total: int) -> str:
    """Return the target text. It repeats the question, so that every decode step needs the KV cache."""
    return f"{left} + {right} = {total // 10} {total % 10}"


def pretrain(tokenizer, steps: int, device: str):
    """Train a new model with plain torch, so that the starting point does not depend on the code under test."""
    torch.manual_seed(0)
    rng = random.Random(0)
    model = AutoModelForCausalLM.from_config(model_config("tiny", vocab_size=len(WORDS), **SHAPE)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)
    for _ in range(steps):
        texts = []
        for left, right in SUMS * 4:
            total = left + right + rng.choice(ERRORS)
            texts.append(f"{_prompt(left, right)} {_completion(left, right, total)}")
        tokens = torch.tensor([[*ids, END_OF_TEXT] for ids in tokenizer(texts)["input_ids"]], device=device)
        model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.cpu()


def right_answer(completion: str, answer: str, finish_reason: str) -> float:
    return float(completion == answer and finish_reason == "stop")


def check(part, overrides: list[str], pretraining_steps: int, steps: int, prompts: int, judged: bool) -> None:
    """Pretrain, run GRPO, and raise if the reward does not rise enough. With `judged` false, any gain passes."""
    tokenizer = word_tokenizer(WORDS)
    model = pretrain(tokenizer, pretraining_steps, part.device)
    rows = [{"prompt": _prompt(left, right), "answer": _completion(left, right, left + right)} for left, right in SUMS]
    with tempfile.TemporaryDirectory() as output:
        config = {
            "output": output,
            "model": {"device": part.device},
            "data": {"drop_last": True},
            "reward": {"workers": 0},
            "rollout": {"samples_per_prompt": 8, "max_new_tokens": 8},
            "train": {"steps": steps, "prompts_per_step": prompts, "lr": 3e-4, "schedule": "linear"},
            "checkpoint": {"every": 0},
        }
        run = rollgrove.train(config, overrides, model=model, tokenizer=tokenizer, data=rows, reward=right_answer)
        plan = plan_summary(output)
    rewards = [metrics["reward/mean"] for metrics in run.metrics]
    before = statistics.fmean(rewards[:AVERAGED_STEPS])
    after = statistics.fmean(rewards[-AVERAGED_STEPS:])
    part.record(
        "learning",
        reward_before=before,
        reward_after=after,
        required_gain=REQUIRED_GAIN if judged else None,
        rewards=rewards,
        **plan,
    )
    if judged and after - before < REQUIRED_GAIN:
        raise RuntimeError(f"the reward went from {before:.2f} to {after:.2f}, but must rise by {REQUIRED_GAIN}")
