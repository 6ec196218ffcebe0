"""Training one step of a family through the public API, and comparing it with plain transformers."""

import functools
import json
import traceback
import zlib
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

import rollgrove
from sweep import results
from sweep.cases import Case
from sweep.family_settings import KNOWN_REFUSALS
from sweep.plain import change_last_bits, plain_step, weights_reached_by
from sweep.results import Result
from sweep.tiny_models import load_model

LOGPROB_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-5
# Some random models, such as Gemma 4, magnify rounding errors. Their gradient may be off by this many times what
# rounding does to it. The limit is for a model in which rounding changes a choice, such as that of an expert.
_ROUNDING_FACTOR = 5
_LARGEST_GRADIENT_TOLERANCE = 3e-4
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
    not_built = results.not_built(case.family, case.inputs, stock_error)
    if stock_error and (case.inputs == "images" or not (folder / "model/tokenizer.json").exists()):
        return not_built

    result = _check_step(case, folder, train_vision=False)
    if case.inputs == "images" and result.has_trained:
        with_tower = _check_step(case, folder, train_vision=True)
        if not with_tower.has_trained:
            result = replace(with_tower, reason=f"with train_vision: {with_tower.reason}")
    if result.outcome != results.REFUSED or case.family in KNOWN_REFUSALS[case.inputs]:
        return result
    # If plain transformers fails too, then our tiny config may be at fault, and the refusal says nothing.
    return not_built if stock_error else replace(result, outcome=results.WRONGLY_REFUSED)


def _save_working_model(case: Case, folder: Path) -> str:
    """Save the first of the case's models that plain transformers can train. If there is none, return an error."""
    errors = []
    try:
        for _ in case.attempts(folder):
            try:
                model = load_model(case.family, folder)
                for row_index in (0, 2):
                    weights_reached_by(model, case.prompt_inputs(row_index))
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


def _check_step(case: Case, folder: Path, *, train_vision: bool) -> Result:
    result = functools.partial(Result, case.family, case.inputs)
    settings = _SETTINGS | {
        "output": str(folder / ("run-with-tower" if train_vision else "run")),
        "train.prompts_per_step": len(case.rows),
        "model.train_vision": train_vision,
    }
    try:
        run = rollgrove.train(None, settings, model=str(folder / "model"), data=case.rows, reward=_reward)
    except rollgrove.InputError as error:
        return result(results.REFUSED, " ".join(str(error).split()).replace(str(folder / "model"), "MODEL"))
    except Exception as error:
        return result(results.CRASH, describe(error))

    differences = _class_and_weights(folder / "model") ^ _class_and_weights(run.path / "model")
    if differences:
        return result(results.WRONG, f"the saved model differs from the published one in {min(differences)}")
    return _compare_with_plain_step(case, load_model(case.family, folder / "model"), run, train_vision)


def _compare_with_plain_step(case: Case, model: PreTrainedModel, run: rollgrove.Run, train_vision: bool) -> Result:
    result = functools.partial(Result, case.family, case.inputs)
    samples = [json.loads(line) for line in (run.path / "rollouts/step-000001.jsonl").read_text().splitlines()]
    inputs = [case.prompt_inputs(row_index) for row_index in range(len(case.rows))]
    if any(inputs[each["row_index"]]["input_ids"][0].tolist() != each["prompt_tokens"] for each in samples):
        return result(results.WRONG, "its prompts have other tokens")

    checkpoint = _read_tensors(run.path / "checkpoints/step-000001")
    if not train_vision:  # The run may freeze only what text does not pass through. The last row has no image.
        text_weights = weights_reached_by(model, inputs[-1])
        for name, weight in model.named_parameters():
            weight.requires_grad_(weight.requires_grad and (name in text_weights or f"exp_avg/{name}" in checkpoint))
    gradient, sampler_error = plain_step(model, inputs, samples)
    logprob_error = max(sampler_error, run.metrics[-1]["logprob_gap"])
    gradient_error = _relative_error(_gradient_of_run(model, checkpoint), gradient)
    tolerance = GRADIENT_TOLERANCE
    if gradient_error >= tolerance:
        change_last_bits(model)
        rounding_error = _relative_error(plain_step(model, inputs, samples)[0], gradient)
        tolerance = min(_ROUNDING_FACTOR * rounding_error, _LARGEST_GRADIENT_TOLERANCE)

    plan = json.loads((run.path / "run.json").read_text())["plan"]
    outcome = results.FAST if plan["fast_path"] else results.FALLBACK
    if not (logprob_error < LOGPROB_TOLERANCE and gradient_error < tolerance):
        outcome = results.WRONG
    return result(outcome, plan["fallback_reason"] or "", logprob_error, gradient_error)


def _reward(completion: str) -> float:
    return zlib.crc32(completion.encode()) / 2**32


def _read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def _class_and_weights(folder: Path) -> set[str]:
    """Return the name of a saved model's class, and the name and the shape of each of its weights."""
    classes = json.loads((folder / "config.json").read_text())["architectures"]
    return {*classes, *(f"{key} {list(tensor.shape)}" for key, tensor in _read_tensors(folder).items())}


def _gradient_of_run(model: PreTrainedModel, checkpoint: dict[str, torch.Tensor]) -> torch.Tensor:
    """Return the gradient of the run's only step. AdamW's first moment in its checkpoint is a multiple of it."""
    moments = [checkpoint.get(f"exp_avg/{name}", torch.zeros_like(weight)) for name, weight in model.named_parameters()]
    return torch.cat([moment.flatten() for moment in moments]) / (1 - _BETA1)


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())
