"""What a TRL script changes, reads or calls on its trainer takes effect, or is named."""

import dataclasses
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from support.chat_models import CHATML, HELLO, byte_tokenizer
from support.models import tiny_model, tiny_tokenizer
from support.reference import flat_weights
from transformers import AutoModelForCausalLM, TrainerCallback

from rollgrove import InputError, RunError
from rollgrove.compat.trl import GRPOConfig, GRPOTrainer
from rollgrove.compat.trl.changes import ChangeLog
from rollgrove.compat.trl.model_sync import ModelSync
from rollgrove.compat.trl.models import UserModel
from rollgrove.utils.runtime import Runtime

ROWS = [{"prompt": f"{n}+1=", "truth": n + 1} for n in range(6)]
SMALL = {
    "num_generations": 4,
    "per_device_train_batch_size": 4,
    "max_completion_length": 4,
    "max_steps": 2,
    "learning_rate": 1e-2,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
}


def position(completions, **_):
    return list(range(len(completions)))


def constant(completions, **_):
    return [1.0] * len(completions)


@pytest.fixture
def make(project, model_folder):
    def make(model=None, rewards=position, rows=None, trainer_class=GRPOTrainer, **kwargs):
        names = {field.name for field in dataclasses.fields(GRPOConfig)}
        args = GRPOConfig("out", **SMALL | {name: kwargs.pop(name) for name in names & kwargs.keys()})
        rows = Dataset.from_list(ROWS) if rows is None else rows
        return trainer_class(model or str(model_folder), rewards, args, rows, **kwargs)

    return make


def after_step(trainer, step, action):
    """Make the trainer call `action` with the callback's keyword arguments, at the end of `step`."""

    class Act(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == step:
                action(SimpleNamespace(**kwargs))

    trainer.add_callback(Act)


def named_changes(error):
    return set(re.search("has changed (.*) during training", str(error.value))[1].split(", "))


def test_changed_settings_stop_the_run_after_it_has_saved(make):
    def change(given):
        trainer.beta = 0.5
        trainer.args.learning_rate = 1.0
        trainer.generation_config.temperature = 0.5
        trainer.reward_weights[0] = 2
        trainer.reward_funcs[0] = constant
        trainer.train_dataset = Dataset.from_list(ROWS[:2])
        given.optimizer.param_groups[0]["lr"] = 0.0
        given.processing_class.chat_template = "{{ messages }}"

    trainer = make(save_strategy="steps")
    after_step(trainer, 1, change)
    with pytest.raises(RunError) as error:
        trainer.train()
    assert named_changes(error) == {
        "trainer.beta",
        "args.learning_rate",
        "trainer.generation_config.temperature",
        "trainer.reward_weights",
        "trainer.reward_funcs",
        "trainer.train_dataset",
        "the learning rate optimizer.param_groups[0]['lr']",
        "processing_class.chat_template",
    }
    assert Path("out/checkpoint-1/trainer_state.json").exists() and not trainer.is_in_train


def test_changes_in_place_and_by_a_reward_are_found(make):
    rows = [dict(row) for row in ROWS]
    eval_rows = Dataset.from_list(ROWS)

    def meddle(completions, trainer_state):
        rows[3]["prompt"] = "harder"
        eval_rows.set_transform(dict)
        trainer.compute_loss = print
        trainer.chat_template_kwargs["enable_thinking"] = False
        trainer_state.max_steps += 5
        trainer.model.lm_head.weight.data = trainer.model.lm_head.weight.detach().clone()
        trainer.model.model.norm.requires_grad_(False)
        trainer.my_own_counter = 1
        return position(completions)

    trainer = make(rewards=meddle, rows=rows, eval_dataset=eval_rows, eval_strategy="steps", eval_steps=9)
    with pytest.raises(RunError) as error:
        trainer.train()
    for name in ("train_dataset", "eval_dataset", "compute_loss", "chat_template_kwargs"):
        assert f"trainer.{name}" in named_changes(error)
    assert {"state.max_steps", "requires_grad of the model's model.norm.weight"} <= named_changes(error)
    assert "device or dtype of the model's weight" in str(error.value) and "my_own" not in str(error.value)


def test_changes_that_take_effect_or_do_no_harm(make, capsys):
    seen = []

    class Late(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, lr_scheduler, train_dataloader, **_):
            seen.append((optimizer.param_groups[0]["lr"], *lr_scheduler.get_last_lr(), len(train_dataloader.dataset)))
            with pytest.raises(AttributeError, match=r"optimizer\.state is not supported"):
                optimizer.state  # noqa: B018

        def on_step_end(self, args, state, control, **_):
            trainer.control.should_training_stop = True
            trainer.temperature = 0.5

        def on_pre_optimizer_step(self, *_, **__):
            raise AssertionError

    def change(given):
        trainer.add_callback(Late)
        trainer.args.logging_first_step = True
        trainer.args.save_strategy = "epoch"
        trainer.args.save_steps = 7
        given.model.model.norm.weight.data.fill_(5.0)

    trainer = make(max_steps=4)

    class First(TrainerCallback):
        def on_log(self, *_, **kwargs):
            if trainer.state.global_step == 1:
                change(SimpleNamespace(**kwargs))

    trainer.args.logging_steps = 1
    trainer.add_callback(First)
    assert trainer.train().global_step == 2
    assert seen == [pytest.approx((0.0075, 0.0075, 6))] and trainer.run.metrics[1]["lr"] == pytest.approx(0.0075)
    saved = AutoModelForCausalLM.from_pretrained("out/checkpoint-2").model.norm.weight
    assert 0 < (saved - 5).abs().max() < 0.1
    told = capsys.readouterr().err
    assert "args.save_steps during training, which has no effect" in told and "save_strategy" not in told
    assert "Late.on_pre_optimizer_step is never called" in told and "trainer.temperature in the last step" in told


def test_a_reward_reads_the_present_adapter_but_can_not_change_it(make):
    seen = []

    def confidence(completions):
        seen.append(flat_weights(trainer.model).clone())
        trainer.model.merge_adapter()
        trainer.model.unmerge_adapter()
        if len(seen) == 3:
            next(weight for weight in trainer.model.parameters() if weight.requires_grad).data.mul_(0.5)
            for layer in trainer.model.base_model.model.model.layers:
                layer.self_attn.q_proj.set_scale("default", 2.0)
        return position(completions)

    settings = {"peft_config": LoraConfig(r=2), "lr_scheduler_type": "constant"}
    trainer = make(rewards=confidence, max_steps=4, **settings)
    with pytest.raises(
        RunError, match=r"changed the model's weight \S+lora_A\S+, the LoRA scaling .* \(and 1 more\) during"
    ):
        trainer.train()
    reference = make(**settings)
    reference.train()
    assert torch.allclose(seen[2], flat_weights(reference.model), atol=1e-6)
    assert not torch.allclose(seen[2], seen[1], atol=1e-3)


@pytest.mark.parametrize("first_read", [1, 3])
def test_a_model_on_workers_is_copied_back_once_the_script_uses_it(capsys, first_read):
    model = tiny_model()
    user_model = UserModel(model, tiny_tokenizer(), GRPOConfig("out", use_cpu=True), None, None)
    sync = ModelSync(user_model, ChangeLog(), on_ray=True)
    seen = []

    async def gather_weights(dtypes):
        return {name: torch.full_like(model.get_parameter(name), len(seen)) for name in dtypes}

    async def run():
        await sync.start(SimpleNamespace(gather_weights=gather_weights), 0)
        for step in range(1, 5):
            if step >= first_read:
                model(torch.tensor([[3]]))
            seen.append(model.model.norm.weight[0].item())
            await sync.after_step(step, has_callbacks=False)

    initial = model.model.norm.weight[0].item()
    Runtime().run(run())
    sync.close()
    assert seen == ([initial, 1, 2, 3] if first_read == 1 else [initial, initial, initial, 3])
    assert ("reads trainer.model, which has the weights of" in capsys.readouterr().err) == (first_read == 3)
    assert not model.get_input_embeddings()._forward_pre_hooks


def test_changes_before_train_take_effect(make):
    trainer = make(max_steps=1, epsilon=0.3)
    assert (trainer.beta, trainer.epsilon_high, trainer.reward_weights.tolist()) == (0, 0.3, [1])
    given_args = trainer.args
    trainer.args = dataclasses.replace(given_args, learning_rate=0.5)
    trainer.beta = 0.25
    trainer.epsilon_low = 0.1
    trainer.generation_config.temperature = 0.5
    trainer.reward_funcs.append(constant)
    trainer.reward_weights = torch.tensor([2.0, 10.0])
    trainer.train()
    expected = {"train.lr": 0.5, "algorithm.kl_coef": 0.25, "rollout.temperature": 0.5}
    expected |= {"algorithm.clip_low": 0.1, "algorithm.clip_high": 0.3}
    assert {key: trainer.run.config.flat()[key] for key in expected} == expected
    assert trainer.run.metrics[0]["reward/mean"] == 2 * 1.5 + 10 and trainer.args.beta == given_args.beta == 0


def test_changes_before_train_that_would_be_ignored_are_refused(make, monkeypatch):
    class Sampling(GRPOTrainer):
        def get_eval_dataloader(self): ...

        def predict(self): ...

        def helper(self): ...

    with pytest.raises(InputError, match=r"can't use the method get_eval_dataloader\. Remove"):
        make(trainer_class=Sampling)
    trainer = make()
    for owner, name, value in (
        (trainer, "optimizer", torch.optim.SGD([torch.zeros(1)])),
        (trainer, "ref_model", object()),
        (trainer, "processing_class", tiny_tokenizer()),
        (trainer, "_generate", print),
        (trainer.generation_config, "num_beams", 2),
        (trainer, "min_p", 0.1),
        (GRPOTrainer, "evaluate", print),
    ):
        with monkeypatch.context() as patch, pytest.raises(InputError, match=name):
            patch.setattr(owner, name, value, raising=False)
            trainer.train()


def test_generators_lose_no_rows_and_streams_get_a_notice(make, capsys):
    seen = []

    def record(prompts):
        seen.append(prompts[0])
        return position(prompts)

    eval_sets = {"a": iter(ROWS[:1]), "b": (row for row in ROWS[1:3])}
    trainer = make(rewards=record, rows=iter(ROWS), shuffle_dataset=False, eval_dataset=eval_sets)
    trainer.train()
    assert seen == ["0+1=", "1+1="]
    assert re.search("train_dataset is a stream.*no effect", capsys.readouterr().out)
    assert trainer.evaluate().keys() >= {"eval_a_reward", "eval_b_reward"}
    trainer.evaluate("b")
    assert sorted(seen[2:5]) == ["0+1=", "1+1=", "2+1="] and sorted(seen[5:]) == ["1+1=", "2+1="]

    @dataclasses.dataclass
    class Counting:
        calls: int = 0

        def __call__(self, batch):
            self.calls += 1
            return batch

    make(rows=Dataset.from_list(ROWS).with_transform(Counting()), max_steps=1).train()
    assert "train_dataset computes its rows on demand" in capsys.readouterr().out


def test_the_calls_that_scripts_make_after_training(make):
    trainer = make(peft_config=LoraConfig(r=2), max_steps=1)
    result = trainer.train(None, None, ["past_key_values"])
    with pytest.warns(UserWarning, match="create_model_card has no effect"):
        trainer.create_model_card("model", "dataset", ["tag"])
    trainer.log({"mine": 1.0}, 0.0)
    trainer.save_metrics("train", result.metrics)
    trainer.save_metrics("eval", {"eval_x": 1}, True)
    trainer.save_metrics("test", {"test_x": 1}, False)
    assert json.loads(Path("out/all_results.json").read_text()) == result.metrics | {"eval_x": 1}
    assert trainer.is_local_process_zero() and not trainer.is_fsdp_enabled and trainer.get_learning_rates()
    assert trainer.get_num_trainable_parameters() == trainer.model.get_nb_trainable_parameters()[0]

    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model("merged", True)
    assert flat_weights(AutoModelForCausalLM.from_pretrained("merged")).equal(flat_weights(trainer.model))
    del trainer.model
    with pytest.raises(InputError, match=r"has removed trainer\.model"):
        trainer.train()


def test_an_environment_is_evaluated_with_parsed_messages_and_content_parts(make):
    seen = []

    class Quiz:
        def reset(self, **_):
            return "!"

        def get_reward(self):
            return 2.0

    def record(prompts, completions, truth):
        seen.append((prompts[0], completions[0]))
        return constant(completions)

    tokenizer = byte_tokenizer(CHATML + "<think>")
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {"close": "<|im_end|>"}},
    }
    parts = [{"type": "text", "text": "hi"}]
    rows = [{"prompt": [HELLO[0] | {"content": parts}], "truth": 1}]
    objects = {"processing_class": tokenizer, "environment_factory": Quiz}
    trainer = make(tiny_model(vocab_size=len(tokenizer)), record, rows, max_steps=-1, reward_weights=[3.0], **objects)
    assert trainer.reward_weights.tolist() == [3, 1] and trainer.evaluate(rows)["eval_reward"] == 5
    ((prompt,), (message,)) = seen[0]
    assert prompt["content"] == [*parts, {"type": "text", "text": "!"}]
    assert message["content"] == "" and message["reasoning_content"]


@pytest.mark.parametrize("peft_config", [None, LoraConfig(r=2)])
def test_a_callback_can_evaluate_save_and_generate(make, capsys, peft_config):
    def use(given):
        trainer.temperature = 0.5
        trainer.evaluate(ROWS[:1], metric_key_prefix="probe")
        trainer.temperature = 1.0
        trainer.save_model("snapshot")
        given.model.eval().generate(torch.tensor([[3]]), max_new_tokens=1)

    trainer = make(peft_config=peft_config)
    after_step(trainer, 1, use)
    assert trainer.train().global_step == 2 and "probe_reward" in trainer.state.log_history[0]
    assert "the script has changed" not in capsys.readouterr().err


def test_a_script_can_replace_log_and_save_model(make):
    class Noting(GRPOTrainer):
        def log(self, logs, start_time=None):
            super().log(logs | {"mine": 7}, start_time)

        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            Path(output_dir, "notes.txt").write_text(str(self.state.global_step))

        def _set_signature_columns_if_needed(self): ...

    def counting(completions):
        trainer._metrics["train"]["count"].append(len(completions))
        return position(completions)

    evaluation = {"eval_dataset": ROWS[:1], "eval_strategy": "steps"}
    trainer = make(None, counting, None, Noting, max_steps=1, logging_steps=1, save_strategy="steps", **evaluation)
    trainer.model_wrapped = trainer.model
    trainer.train()
    history = trainer.state.log_history
    assert [entry["mine"] for entry in history] == [7, 7, 7] and history[0]["count"] == history[1]["eval_count"] == 4
    assert Path("out/checkpoint-1/notes.txt").read_text() == "1"

    logged = []
    trainer.log = logged.append
    assert [trainer.evaluate()] == logged and len(history) == 3


def test_notes_in_the_rows_of_a_list_do_not_stop_the_run(make, capsys):
    rows = [dict(row) for row in ROWS]

    def note(completions, truth):
        rows[truth[0] - 1]["was_seen"] = True
        return position(completions)

    assert make(rewards=note, rows=rows).train().global_step == 2
    assert "a column of trainer.train_dataset during training, which has no effect" in capsys.readouterr().err
