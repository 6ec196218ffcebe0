"""The same samples through the real TRL and through `rollgrove.compat.trl`: how far apart are the gradients?

rollgrove trains first. TRL then gets its samples, and before each update its weights, since Adam would otherwise turn
rounding into different weights.
"""

import contextlib
import io
import os
import sys
import tempfile

import torch
import trl
from datasets import Dataset
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback, logging
from workloads import MODEL, text_hash

from rollgrove.compat import trl as ours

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
# On a small random model, which rounds less: where a clip leaves little gradient, rounding is a larger share of it.
FURTHER_CASES = [
    {"loss_type": "dapo", "beta": 0.5, "num_iterations": 2, "epsilon_high": 0.28, "delta": 1.5},
    {"loss_type": "grpo", "num_iterations": 2, "importance_sampling_level": "sequence", "scale_rewards": "batch"},
    {"loss_type": "cispo", "num_iterations": 2, "epsilon_high": 1.3, "scale_rewards": False},
    {"loss_type": "luspo", "beta": 0.5, "use_bias_correction_kl": False},
]


def hashed(completions, **_):
    return [text_hash(messages[0]["content"]) for messages in completions]


def brief(completion_ids, **_):
    return [None if len(ids) % 5 == 0 else -len(ids) / 10 for ids in completion_ids]


def train(library, path, arguments, rewards=(hashed, brief), **objects):
    """The weights and the gradient before each update."""
    model, updates = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32), []

    def record(optimizer, *_):
        grads = {each.data_ptr(): each.grad for group in optimizer.param_groups for each in group["params"]}
        weights = [each.detach() for each in model.parameters()]
        updates.append(
            (torch.cat([w.flatten() for w in weights]), torch.cat([grads[w.data_ptr()].flatten() for w in weights]))
        )

    with tempfile.TemporaryDirectory() as output, register_optimizer_step_pre_hook(record):
        config = library.GRPOConfig(output, **COMMON, **arguments)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            library.GRPOTrainer(model, list(rewards), config, Dataset.from_list(ROWS), **objects).train()
    return updates


def errors(path, arguments, for_trl):
    sampled_ids = {}

    def hashed_and_kept(prompts, completions, completion_ids, **_):
        sampled_ids[prompts[0][0]["content"]] = completion_ids
        return hashed(completions)

    updates = train(ours, path, arguments, (hashed_and_kept, brief))

    def replay(prompts, trainer):
        tokenize = trainer.processing_class.apply_chat_template
        return {
            "prompt_ids": [tokenize(prompt, add_generation_prompt=True)["input_ids"] for prompt in prompts],
            "completion_ids": [sampled_ids[prompt[0]["content"]].pop(0) for prompt in prompts],
            "logprobs": None,
        }

    class SameWeights(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            weights = list(model.parameters())
            for weight, values in zip(
                weights, updates[state.global_step][0].split([w.numel() for w in weights]), strict=True
            ):
                weight.detach().copy_(values.view_as(weight))

    theirs = train(trl, path, arguments | for_trl, rollout_func=replay, callbacks=[SameWeights()])
    return [float((a - b).double().norm() / b.double().norm()) for (_, a), (_, b) in zip(updates, theirs, strict=True)]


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
        for path, arguments in [*((small, each) for each in FURTHER_CASES), *((MODEL, each) for each in CASES)]:
            worst = max(worst, *(found := errors(path, arguments, {})))
            print(" ".join(f"{error:.1e}" for error in found), arguments, flush=True)
    control = errors(MODEL, {"loss_type": "grpo", "beta": 0.5}, {"beta": 0.0})
    print(" ".join(f"{error:.1e}" for error in control), "a control, with beta on one side only")
    sys.exit(worst > TOLERANCE or max(control) <= TOLERANCE)


if __name__ == "__main__":
    main()
