"""Training one step of a family through the public API, and comparing it with plain transformers."""

import json
import traceback
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

import rollgrove
from sweep import results
from sweep.results import Result
from sweep.tiny_configs import tiny_configs
from sweep.tiny_models import byte_tokenizer, load_model, save_model

LOGPROB_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-4
# The prompts share a prefix, and their lengths differ.
_PROMPTS = ["Count: one, two, three", "Count: ten", "Hi"]
_BETA1 = 0.5
_SETTINGS = {
    "rollout.samples_per_prompt": 3,
    "rollout.max_new_tokens": 6,
    "train.prompts_per_step": len(_PROMPTS),
    "train.steps": 1,
    "train.betas": [_BETA1, 0.999],
    "train.max_grad_norm": None,
    "reward.workers": 0,
    "model.precision": "fp32",
}


def check_text(family: str, folder: Path) -> Result:
    stock_error = _save_working_model(family, folder / "model")
    if not (folder / "model").exists():
        return Result(family, "text", results.NOT_BUILT, stock_error)
    result = _check_step(family, folder)
    # A model whose own forward pass fails must be refused. But if our tiny config is at fault, that says nothing
    # about the family.
    if stock_error and result.outcome == results.REFUSED and stock_error.partition(": ")[2][:40] in result.reason:
        return result if "pixel_values" in stock_error else Result(family, "text", results.NOT_BUILT, stock_error)
    return result


def _save_working_model(family: str, folder: Path) -> str:
    """Save the smallest model that plain transformers can train. If there is none, return the error."""
    tokenizer = byte_tokenizer()
    token_ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "eos", "bos")}
    errors = []
    try:
        for _, settings in tiny_configs(family, token_ids):
            try:
                save_model(family, settings, folder)
                tokenizer.save_pretrained(folder)
                errors.clear()
                _plain_logprobs(load_model(family, folder), list(range(3, 20)), [5, 6]).sum().backward()
                return ""
            except Exception as error:
                errors.append(describe(error))
    except Exception as error:
        errors.append(describe(error))
    return errors[0]


def describe(error: BaseException) -> str:
    """Print the traceback into the family's log, and return the error in one line."""
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _check_step(family: str, folder: Path) -> Result:
    rows = [{"prompt": prompt} for prompt in _PROMPTS]
    settings = _SETTINGS | {"output": str(folder / "run")}
    try:
        run = rollgrove.train(None, settings, model=str(folder / "model"), data=rows, reward=_reward)
    except rollgrove.InputError as error:
        reason = " ".join(str(error).split()).replace(str(folder / "model"), "MODEL")
        return Result(family, "text", results.REFUSED, reason)
    except Exception as error:
        return Result(family, "text", results.CRASH, describe(error))

    model = load_model(family, folder / "model")
    samples = [json.loads(line) for line in (run.path / "rollouts/step-000001.jsonl").read_text().splitlines()]
    logprob_error = max(_plain_step(model, samples), run.metrics[-1]["logprob_gap"])
    gradient_error = _gradient_error(model, run.path)
    fallback_reason = json.loads((run.path / "run.json").read_text())["plan"]["fallback_reason"]
    outcome = results.FALLBACK if fallback_reason else results.FAST
    if not (logprob_error < LOGPROB_TOLERANCE and gradient_error < GRADIENT_TOLERANCE):
        outcome = results.WRONG
    return Result(family, "text", outcome, fallback_reason or "", logprob_error, gradient_error)


def _reward(completion: str) -> float:
    return zlib.crc32(completion.encode()) / 2**32


def _plain_logprobs(model: PreTrainedModel, prompt: list[int], completion: list[int]) -> torch.Tensor:
    logits = model(input_ids=torch.tensor([prompt + completion[:-1]]), use_cache=False).logits[0, -len(completion) :]
    return logits.float().log_softmax(-1)[range(len(completion)), completion]


def _plain_step(model: PreTrainedModel, samples: list[dict]) -> float:
    """Compute GRPO's gradient, one sample at a time. Return the largest error of the sampler's log-probs."""
    num_tokens = sum(len(sample["tokens"]) for sample in samples)
    errors = []
    for sample in samples:
        logprobs = _plain_logprobs(model, sample["prompt_tokens"], sample["tokens"])
        (-sample["advantage"] * logprobs.sum() / num_tokens).backward()
        errors.append(logprobs.detach() - torch.tensor(sample["logprobs"]))
    return float(torch.cat(errors).abs().max())


def _gradient_error(model: PreTrainedModel, run_folder: Path) -> float:
    """Return the relative error of the run's gradient. After one step, AdamW's first moment is a multiple of it."""
    checkpoint = {}
    for file in (run_folder / "checkpoints/step-000001").glob("*.safetensors"):
        checkpoint |= load_file(file)
    actual = []
    expected = []
    for name, weight in model.named_parameters():
        zeros = torch.zeros_like(weight)
        actual.append(checkpoint.get(f"exp_avg/{name}", zeros).flatten() / (1 - _BETA1))
        expected.append((zeros if weight.grad is None else weight.grad).flatten())
    return float((torch.cat(actual) - torch.cat(expected)).norm() / torch.cat(expected).norm())
