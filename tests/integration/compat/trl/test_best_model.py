"""`load_best_model_at_end` and `save_strategy="best"`."""

import shutil
from pathlib import Path

import pytest
from datasets import Dataset
from peft import LoraConfig
from support.reference import flat_weights
from transformers import EarlyStoppingCallback, TrainerCallback

from rollgrove import InputError, RunError
from rollgrove.compat.trl import GRPOConfig, GRPOTrainer

ARGUMENTS = {
    "num_generations": 4,
    "max_completion_length": 6,
    "learning_rate": 1e-2,
    "use_cpu": True,
    "eval_strategy": "steps",
    "eval_steps": 1,
    "save_steps": 1,
    "load_best_model_at_end": True,
    "metric_for_best_model": "reward",
}


class Weights(TrainerCallback):
    """Records the weights after each step, and at the end of training."""

    def __init__(self):
        self.at = {}

    def on_step_end(self, args, state, control, model, **_):
        self.at[state.global_step] = flat_weights(model).clone()

    def on_train_end(self, args, state, control, model, **_):
        self.at["end"] = flat_weights(model).clone()


@pytest.fixture
def make(project, model_folder):
    """A function that returns a trainer with these eval scores, from step 0 on. The score "fail" is an error."""

    def make(scores, output="out", callbacks=(), peft_config=None, **arguments):
        def scripted(completions, is_eval, trainer_state, **_):
            if is_eval[0]:
                return [float(scores[trainer_state.global_step])] * len(completions)
            return [sum(map(ord, completion)) for completion in completions]

        args = GRPOConfig(output, **ARGUMENTS | {"max_steps": len(scores) - 1} | arguments)
        rows = Dataset.from_list([{"prompt": f"{n}+1=", "is_eval": False} for n in range(4)])
        eval_rows = Dataset.from_list([{"prompt": "7+1=", "is_eval": True}])
        return GRPOTrainer(
            str(model_folder), scripted, args, rows, eval_rows, callbacks=callbacks, peft_config=peft_config
        )

    return make


def saved_steps(output="out"):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in Path(output).glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("arguments", "best", "saved"),
    [
        ({"save_total_limit": 2, "eval_on_start": True}, 2, [2, 4]),
        ({"save_total_limit": 1, "save_only_model": True}, 2, [2]),
        ({"save_steps": 4, "greater_is_better": False, "model_init_kwargs": {"dtype": "bfloat16"}}, 3, [1, 3, 4]),
        ({"save_strategy": "best", "peft_config": LoraConfig(r=2, modules_to_save=["lm_head"])}, 2, [1, 2]),
    ],
)
def test_training_ends_with_the_best_weights(make, arguments, best, saved):
    scores = [9, 2, 5, 1, 5]
    weights = Weights()
    trainer = make(scores, callbacks=[weights], **arguments)
    trainer.train()
    assert weights.at["end"].equal(weights.at[best]) and not weights.at["end"].equal(weights.at[4])
    state = trainer.state
    assert (state.best_metric, state.best_global_step, trainer.run.best_step) == (scores[best], best, best)
    assert Path(state.best_model_checkpoint).samefile(f"out/checkpoint-{best}") and saved_steps() == saved


def test_early_stopping_ignores_the_checkpoints_of_an_earlier_run(make):
    make([0, 1, 2], learning_rate=0.1).train()
    weights = Weights()
    trainer = make([0, 3, 1, 2, 9, 9], callbacks=[weights, EarlyStoppingCallback(2)], save_steps=5)
    assert trainer.train().global_step == 3 and weights.at["end"].equal(weights.at[1])


def test_a_resume_finds_the_best_step(make, capsys):
    weights = Weights()
    with pytest.raises(RunError):
        make([0, 1, "fail", 2], callbacks=[weights]).train()

    # The evaluation of step 2 is made up for, also in another folder.
    shutil.copytree("out/checkpoint-2", "moved")
    for output, checkpoint in (("elsewhere", "moved"), ("out", True), ("out", "out/checkpoint-3")):
        trainer = make([0, 1, 5, 2], output)
        trainer.train(checkpoint)
        assert flat_weights(trainer.model).equal(weights.at[2])
        assert Path(trainer.state.best_model_checkpoint).samefile(f"{output}/checkpoint-2")

    shutil.rmtree("out/checkpoint-2")
    trainer = make([0, 1, 5, 2, 1])
    trainer.train(True)
    assert trainer.state.best_global_step == 4 and "checkpoint-2, the best so far, is gone" in capsys.readouterr().err

    trainer = make([0, 1, 5, 2, 1, 3], greater_is_better=False)
    trainer.train(True)
    assert trainer.state.best_metric == 3 and "greater_is_better has changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric_for_best_model": None}, "computes no loss in an evaluation"),
        ({"eval_strategy": "no", "save_strategy": "no"}, "load_best_model_at_end is True, but eval_strategy is 'no'"),
        ({"save_strategy": "best", "load_best_model_at_end": False, "metric_for_best_model": None}, "is not set"),
    ],
)
def test_arguments_that_can_select_nothing_are_refused(make, arguments, message):
    with pytest.raises(InputError, match=message):
        make([0, 1], **arguments)
