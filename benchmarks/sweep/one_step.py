"""Training one step of a family through the public API, and comparing it with plain transformers."""

import functools
import json
import traceback
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

import rollgrove
from sweep import results
from sweep.cases import Case
from sweep.results import Result
from sweep.tiny_models import load_model

LOGPROB_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-5
# Some random models magnify rounding errors. Their gradient may be off by this many times what rounding does to it.
_ROUNDING_FACTOR = 5
_BETA1 = 0.5
_SETTINGS = {
    "rollout.samples_per_prompt": 3,
    "rollout.max_new_tokens": 6,
    "train.steps": 1,
    "train.betas": [_BETA1, 0.999],
    "train.max_grad_norm": None,
    "reward.workers": 0,
    "model.precision": "fp32",
}


def check(case: Case, folder: Path) -> Result:
    stock_error = _save_working_model(case, folder / "model")
    not_built = Result(case.family, case.inputs, results.NOT_BUILT, stock_error)
    if stock_error and (case.inputs == "images" or not (folder / "model/tokenizer.json").exists()):
        return not_built
    result = _check_step(case, folder)
    # A model whose own forward pass fails on text must be refused. That says something about the family only if the
    # model asks for other inputs, since otherwise our tiny config may be at fault.
    if stock_error and result.outcome == results.REFUSED and "forward pass fails" in result.reason:
        return result if "pixel_values" in stock_error else not_built
    return result


def _save_working_model(case: Case, folder: Path) -> str:
    """Save the first of the case's models that plain transformers can train. If there is none, return an error."""
    errors = []
    try:
        for _ in case.attempts(folder):
            try:
                model = load_model(case.family, folder)
                for row_index in (0, 2):
                    _plain_logprobs(model, case.prompt_inputs(row_index), [5, 6]).sum().backward()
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


def _check_step(case: Case, folder: Path) -> Result:
    result = functools.partial(Result, case.family, case.inputs)
    settings = _SETTINGS | {"output": str(folder / "run"), "train.prompts_per_step": len(case.rows)}
    if case.inputs == "images":
        settings["model.train_vision"] = True
    try:
        run = rollgrove.train(None, settings, model=str(folder / "model"), data=case.rows, reward=_reward)
    except rollgrove.InputError as error:
        return result(results.REFUSED, " ".join(str(error).split()).replace(str(folder / "model"), "MODEL"))
    except Exception as error:
        return result(results.CRASH, describe(error))

    model = load_model(case.family, folder / "model")
    samples = [json.loads(line) for line in (run.path / "rollouts/step-000001.jsonl").read_text().splitlines()]
    inputs = [case.prompt_inputs(row_index) for row_index in range(len(case.rows))]
    if any(inputs[each["row_index"]]["input_ids"][0].tolist() != each["prompt_tokens"] for each in samples):
        return result(results.WRONG, "its prompts have other tokens")
    logprob_error = max(_plain_step(model, inputs, samples), run.metrics[-1]["logprob_gap"])
    gradient = _gradient_of(model)
    gradient_error = _relative_error(_gradient_of_run(model, run.path), gradient)
    is_gradient_right = gradient_error < GRADIENT_TOLERANCE or gradient_error < _ROUNDING_FACTOR * _relative_error(
        _gradient_after_rounding(model, inputs, samples), gradient
    )
    fallback_reason = json.loads((run.path / "run.json").read_text())["plan"]["fallback_reason"]
    outcome = results.FALLBACK if fallback_reason else results.FAST
    if not (logprob_error < LOGPROB_TOLERANCE and is_gradient_right):
        outcome = results.WRONG
    return result(outcome, fallback_reason or "", logprob_error, gradient_error)


def _reward(completion: str) -> float:
    return zlib.crc32(completion.encode()) / 2**32


def _plain_logprobs(model: PreTrainedModel, prompt_inputs: dict, completion: list[int]) -> torch.Tensor:
    inputs = {name: value for name, value in prompt_inputs.items() if name not in ("attention_mask", "labels")}
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([completion])[:, :-1]], 1)
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(completion) - 1))
    logits = model(**inputs, use_cache=False).logits[0, -len(completion) :]
    return logits.float().log_softmax(-1)[range(len(completion)), completion]


def _plain_step(model: PreTrainedModel, inputs: list[dict], samples: list[dict]) -> float:
    """Compute GRPO's gradient, one sample at a time. Return the largest error of the sampler's log-probs."""
    num_tokens = sum(len(sample["tokens"]) for sample in samples)
    errors = []
    for sample in samples:
        logprobs = _plain_logprobs(model, inputs[sample["row_index"]], sample["tokens"])
        (-sample["advantage"] * logprobs.sum() / num_tokens).backward()
        errors.append(logprobs.detach() - torch.tensor(sample["logprobs"]))
    return float(torch.cat(errors).abs().max())


def _gradient_after_rounding(model: PreTrainedModel, inputs: list[dict], samples: list[dict]) -> torch.Tensor:
    """Return the plain gradient after changing each weight by about its last bit."""
    model.zero_grad()
    for weight in model.parameters():
        weight.detach().mul_(1 + torch.finfo(torch.float32).eps * torch.randn_like(weight))
    _plain_step(model, inputs, samples)
    return _gradient_of(model)


def _gradient_of(model: PreTrainedModel) -> torch.Tensor:
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()]
    return torch.cat([gradient.flatten() for gradient in gradients])


def _gradient_of_run(model: PreTrainedModel, run_folder: Path) -> torch.Tensor:
    """Return the gradient of the run's only step. AdamW's first moment in its checkpoint is a multiple of it."""
    checkpoint = {}
    for file in (run_folder / "checkpoints/step-000001").glob("*.safetensors"):
        checkpoint |= load_file(file)
    moments = [checkpoint.get(f"exp_avg/{name}", torch.zeros_like(weight)) for name, weight in model.named_parameters()]
    return torch.cat([moment.flatten() for moment in moments]) / (1 - _BETA1)


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())
