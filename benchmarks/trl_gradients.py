"""Compare the gradients of the real TRL and of `rollgrove.compat.trl`, on the same samples.

rollgrove trains first. TRL then gets rollgrove's samples, and before each update also rollgrove's weights. Otherwise
Adam would turn rounding differences into different weights.
"""

import contextlib
import io
import os
import sys
import tempfile
from typing import NamedTuple

import torch
import trl
from datasets import Dataset
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback, logging
from workloads import MODEL, text_hash

from rollgrove.compat import trl as rollgrove_trl

TOLERANCE = 1e-4
ROWS = [{"prompt": [{"role": "user", "content": f"What is {a} + {a + 3}? Be brief."}]} for a in range(8)]
COMMON = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_generations": 4,
    "max_completion_length": 14,
    "temperature": 0.9,
    "max_steps": 2,
    "learning_rate": 2e-5,
    "max_grad_norm": 0.0,
    "reward_weights": [1.0, 0.5],
    "shuffle_dataset": False,
    "save_strategy": "no",
    "use_cpu": True,
    "bf16": False,
}
CASES = [{"loss_type": loss, "beta": beta} for loss in ("grpo", "dapo", "dr_grpo") for beta in (0.0, 0.5)]
OFF_POLICY_MASK = {"loss_type": "dapo", "beta": 0.5, "num_iterations": 2, "off_policy_mask_threshold": 0.05}
# These run on a small random model, which has less rounding error. Where clipping leaves little gradient, the rounding
# error is a larger share of it.
SMALL_MODEL_CASES = [
    {"loss_type": "dapo", "beta": 0.5, "num_iterations": 2, "epsilon_high": 0.28, "delta": 1.5},
    {"loss_type": "grpo", "num_iterations": 2, "importance_sampling_level": "sequence", "scale_rewards": "batch"},
    {"loss_type": "cispo", "num_iterations": 2, "epsilon_high": 1.3, "scale_rewards": False},
    {"loss_type": "luspo", "beta": 0.5, "use_bias_correction_kl": False},
    {"loss_type": "sapo", "num_iterations": 2, "sapo_temperature_pos": 2.0, "sapo_temperature_neg": 5.0},
    {"loss_type": "dapo", "beta": 0.5, "multi_objective_aggregation": "normalize_then_sum"},
    OFF_POLICY_MASK,
]


class Update(NamedTuple):
    """The model's weights and gradient just before an optimizer update, each as one flat tensor."""

    weights: torch.Tensor
    gradient: torch.Tensor


def hash_reward(completions, **_):
    return [text_hash(messages[0]["content"]) for messages in completions]


def length_reward(completion_ids, **_):
    """Prefer short completions. Some get None, so that missing rewards are compared too."""
    return [None if len(ids) % 5 == 0 else -len(ids) / 10 for ids in completion_ids]


def train(library, path, arguments, rewards=(hash_reward, length_reward), **trainer_options) -> list[Update]:
    """Train with the `GRPOTrainer` of `library`, and return each update."""
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    updates = []

    def record(optimizer, *_):
        # The optimizer may hold other parameter objects over the same memory, so they are matched by address.
        grads = {weight.data_ptr(): weight.grad for group in optimizer.param_groups for weight in group["params"]}
        weights = [weight.detach() for weight in model.parameters()]
        flat_weights = torch.cat([weight.flatten() for weight in weights])
        flat_gradient = torch.cat([grads[weight.data_ptr()].flatten() for weight in weights])
        updates.append(Update(flat_weights, flat_gradient))

    with tempfile.TemporaryDirectory() as output, register_optimizer_step_pre_hook(record):
        config = library.GRPOConfig(output, **COMMON, **arguments)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            library.GRPOTrainer(model, list(rewards), config, Dataset.from_list(ROWS), **trainer_options).train()
    return updates


def gradient_errors(path, arguments, trl_overrides) -> list[float]:
    """Return the relative difference between the two trainers' gradients, for each update."""
    sampled_ids = {}

    def recording_hash_reward(prompts, completions, completion_ids, **_):
        sampled_ids[prompts[0][0]["content"]] = completion_ids
        return hash_reward(completions)

    our_updates = train(rollgrove_trl, path, arguments, (recording_hash_reward, length_reward))

    def replay(prompts, trainer):
        tokenize = trainer.processing_class.apply_chat_template
        prompt_ids = []
        completion_ids = []
        for prompt in prompts:
            prompt_ids.append(tokenize(prompt, add_generation_prompt=True)["input_ids"])
            completion_ids.append(sampled_ids[prompt[0]["content"]].pop(0))
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    class CopyOurWeights(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            weights = list(model.parameters())
            our_weights = our_updates[state.global_step].weights.split([weight.numel() for weight in weights])
            for weight, values in zip(weights, our_weights, strict=True):
                weight.detach().copy_(values.view_as(weight))

    trl_updates = train(trl, path, arguments | trl_overrides, rollout_func=replay, callbacks=[CopyOurWeights()])
    return [
        float((ours.gradient - theirs.gradient).double().norm() / theirs.gradient.double().norm())
        for ours, theirs in zip(our_updates, trl_updates, strict=True)
    ]


def main() -> None:
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    logging.disable_progress_bar()
    print(f"TRL {trl.__version__}; the gradients' relative difference in each of two updates")
    worst = 0.0
    with tempfile.TemporaryDirectory() as small:
        torch.manual_seed(0)
        config = AutoConfig.from_pretrained(MODEL, num_hidden_layers=2)
        AutoModelForCausalLM.from_config(config).save_pretrained(small)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(small)
        for path, cases in ((small, SMALL_MODEL_CASES), (MODEL, CASES)):
            for arguments in cases:
                errors = gradient_errors(path, arguments, trl_overrides={})
                worst = max(worst, *errors)
                print(" ".join(f"{error:.1e}" for error in errors), arguments, flush=True)
        mask_control = gradient_errors(small, OFF_POLICY_MASK, trl_overrides={"off_policy_mask_threshold": None})
        print(" ".join(f"{error:.1e}" for error in mask_control), "a control, with the mask on one side only")

    # Each control must fail the comparison. That shows that a real difference would be seen.
    control = gradient_errors(MODEL, {"loss_type": "grpo", "beta": 0.5}, trl_overrides={"beta": 0.0})
    print(" ".join(f"{error:.1e}" for error in control), "a control, with beta on one side only")
    sys.exit(worst > TOLERANCE or min(max(control), max(mask_control)) <= TOLERANCE)


if __name__ == "__main__":
    main()
