"""Scripts that were written for TRL, run through rollgrove's GRPOTrainer."""

import asyncio
import dataclasses
import gc
import json
import shutil
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from support.episodes import call, letters
from support.models import save_tiny, tiny_model, tiny_tokenizer
from support.reference import flat_weights
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    EarlyStoppingCallback,
    TrainerCallback,
)

from rollgrove import InputError, RunError
from rollgrove.compat.trl import GRPOConfig, GRPOTrainer
from rollgrove.orchestrator.rollout_scheduler import RolloutScheduler
from rollgrove.types import Trajectory

ROWS = [{"prompt": f"{n}+1=", "truth": n + 1} for n in range(6)]
CHATS = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
SMALL = {"num_generations": 4, "max_completion_length": 6, "max_steps": 2, "learning_rate": 1e-3, "use_cpu": True}


def digits(completions, **kwargs):
    return [sum(map(str.isdigit, str(completion))) for completion in completions]


@pytest.fixture
def make(project, model_folder):
    def make(model=None, rewards=digits, rows=ROWS, output="out", **kwargs):
        names = {field.name for field in dataclasses.fields(GRPOConfig)}
        args = GRPOConfig(output, **SMALL | {name: kwargs.pop(name) for name in names & kwargs.keys()})
        return GRPOTrainer(model or str(model_folder), rewards, args, rows and Dataset.from_list(rows), **kwargs)

    return make


def test_what_trl_rejects_as_not_divisible_trains(make, capsys):
    with pytest.warns(UserWarning, match="log_completions: no effect"):
        trainer = make(
            per_device_train_batch_size=1, max_steps=3, logging_steps=2, report_to="tensorboard", log_completions=True
        )
    result = trainer.train()
    assert "notice  an update of 1 completion is rounded to 1 whole group of 4.\n" in capsys.readouterr().out
    assert list(trainer.run.path.glob("tensorboard/events.*"))
    records, (logged, last) = trainer.run.metrics, trainer.state.log_history
    assert [(record["samples/generated"], record["updates/applied"]) for record in records] == [(4, 1)] * 3
    assert (result.global_step, logged["step"], last["train_loss"]) == (3, 2, result.training_loss)
    assert (
        logged["reward"] == logged["rewards/digits/mean"] == (records[0]["reward/mean"] + records[1]["reward/mean"]) / 2
    )
    assert (logged["learning_rate"], logged["epoch"]) == pytest.approx((2e-3 / 3, 2 / 6))
    assert logged.keys() >= {"loss", "grad_norm", "reward_std", "completions/mean_length", "num_tokens", "entropy"}
    trainer.save_model("final")
    for folder in ("final", "out/checkpoint-3"):
        assert flat_weights(AutoModelForCausalLM.from_pretrained(folder)).equal(flat_weights(trainer.model))
    assert not flat_weights(trainer.model).equal(flat_weights(tiny_model()))


@pytest.mark.parametrize("rows", [ROWS, CHATS])
def test_rewards_are_called_as_trl_calls_them(make, project, rows):
    seen = []

    def plain(prompts, completions, completion_ids, truth, trainer_state, log_metric, log_extra, **rest):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # this works only on the main thread
        seen.append((prompts, completions, completion_ids, truth, trainer_state.global_step, rest))
        log_metric("calls", 3)
        log_extra("size", [len(ids) for ids in completion_ids])
        return torch.tensor([len(ids) for ids in completion_ids])

    async def awaited(completions, **_):
        await asyncio.sleep(0)
        return [None, 1.0, float("nan"), 2.0]

    trainer = make(
        rewards=[plain, awaited], rows=rows, reward_weights=[1.0, 10.0], shuffle_dataset=False, logging_steps=1
    )
    trainer.train()
    samples = project.samples(trainer.run.path.relative_to(project.path))
    prompts, completions, ids, truth, step, rest = next(arguments for arguments in seen if arguments[3][0] == 3)
    assert (prompts, truth, step, rest) == ([rows[2]["prompt"]] * 4, [3] * 4, 1, {})
    assert ids == [record["tokens"] for record in samples[8:12]]
    texts = [record["text"] for record in samples[8:12]]
    assert completions == (texts if rows is ROWS else [[{"role": "assistant", "content": text}] for text in texts])
    assert (samples[0]["prompt_tokens"][0] == 2) == (rows is CHATS)  # text gets no chat template
    assert [record["reward"] - record["reward_fields"]["plain/size"] for record in samples[:4]] == [0, 10, 0, 20]
    assert (trainer.state.log_history[0]["calls"], trainer.state.log_history[0]["rewards/awaited/mean"]) == (3, 1.5)


def test_a_reward_model(make, project):
    judge = AutoModelForSequenceClassification.from_pretrained(save_tiny(project.path / "judge"), num_labels=1)
    judge.save_pretrained("judge")
    for output, reward in (("named", "judge"), ("object", judge)):
        trainer = make(rewards=reward, output=output, max_steps=1)
        trainer.train()
        for record in project.samples(trainer.run.path.relative_to(project.path)):
            tokens = tiny_tokenizer()(record["prompt"] + record["text"], return_tensors="pt")
            assert record["reward_fields"]["judge"] == pytest.approx(judge(**tokens).logits.item(), abs=1e-5)


def test_bad_scripts_fail_before_the_weights_load(make, monkeypatch, project):
    class CustomTrainer(GRPOTrainer):
        def compute_loss(self): ...

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    for kwargs, message in (
        ({"rewards": lambda completions, answer: 0}, "missing a required argument: 'answer'"),
        ({"rows": [*ROWS, {"prompt": None, "truth": 1}]}, "row 7"),
        ({"rows": [{"question": "1"}]}, "no column prompt"),
        ({"reward_weights": [1.0, 2.0]}, "reward_weights has 2"),
        ({"peft_config": LoraConfig(trainable_token_indices=[3])}, "use modules_to_save"),
        ({"peft_config": LoraConfig(use_dora=True)}, "use_dora"),
        ({"eval_strategy": "steps"}, "no eval_dataset"),
        ({"rollout_func": print}, "rollout_func"),
        ({"model_init_kwargs": {"hiden_size": 3}}, "Did you mean hidden_size"),
    ):
        with pytest.raises(InputError, match=message):
            make(**kwargs)
    with pytest.raises(InputError, match="the method compute_loss"):
        CustomTrainer("model")
    (project.path / "out/checkpoint-5").mkdir(parents=True)
    (project.path / "out/checkpoint-5/trainer_state.json").touch()
    with pytest.raises(InputError, match="checkpoint-5 from another trainer"):
        make().train()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="launched as 2 processes"):
        make()


def test_loading_options_without_effect_are_named(make, capsys):
    make(model_init_kwargs={"device_map": "auto"}, max_steps=1).train()
    assert "ignores them in model_init_kwargs: device_map" in capsys.readouterr().out


def test_a_reward_that_raises_stops_the_run(make):
    with pytest.raises(RunError, match="ZeroDivisionError"):
        make(rewards=lambda completions: 1 / 0).train()


def test_callbacks_see_every_update_and_can_save_and_stop(make, project):
    events = []

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            events.append(state.global_step)
            control.should_save = state.global_step == 1
            (project.path / "out/checkpoint-2").mkdir(exist_ok=True)
            if state.global_step == 1:
                (project.path / "out/checkpoint-2/note").touch()
            control.should_training_stop = state.global_step == 3

        def on_log(self, args, state, control, logs, **_):
            events.append("log" if "reward" in logs else "eval" if "eval_reward" in logs else "summary")

        def on_save(self, args, state, control, **_):
            events.append(f"saved {(project.path / f'out/checkpoint-{state.global_step}/config.json').exists()}")

        def on_train_end(self, *_, **__):
            events.append("end")

    eval_sets = {"a": Dataset.from_list(ROWS[:1]), "b": Dataset.from_list(ROWS[1:])}
    intervals = {"save_strategy": "no", "logging_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
    trainer = make(callbacks=[Watch()], max_steps=20, num_iterations=2, eval_dataset=eval_sets, **intervals)
    assert trainer.train().global_step == 4
    assert events == [1, 2, "saved True", "eval", 3, 4, "log", "eval", "summary", "end"]
    assert trainer.run.summary["stop_reason"] == "callback" and (project.path / "out/checkpoint-2/note").exists()
    during, after = trainer.state.log_history[-2], trainer.evaluate()
    assert after.items() <= during.items()
    assert after["eval_reward"] == pytest.approx((after["eval_a_reward"] + 5 * after["eval_b_reward"]) / 6)


def test_early_stopping(make):
    intervals = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "reward"}
    rewards, callbacks = (lambda completions: [1.0] * len(completions)), [EarlyStoppingCallback(2)]
    trainer = make(rewards=rewards, callbacks=callbacks, max_steps=9, eval_dataset=Dataset.from_list(ROWS), **intervals)
    assert trainer.train().global_step == 3 and trainer.state.best_model_checkpoint.endswith("checkpoint-1")


@pytest.mark.parametrize("lora", [False, True])
def test_resuming_from_any_checkpoint_equals_the_uninterrupted_run(make, project, lora):
    def trained(output, resume=None, **more):
        adapter = {"peft_config": LoraConfig(r=2, target_modules="all-linear")} if lora else {}
        trainer = make(output=output, max_steps=4, save_steps=1, logging_steps=1, beta=0.1, **adapter, **more)
        trainer.train(resume_from_checkpoint=resume)
        history = [(entry["step"], entry["reward"], entry["num_tokens"]) for entry in trainer.state.log_history[:-1]]
        return flat_weights(trainer.model).tolist(), history

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 3

    uninterrupted = trained("uninterrupted")
    assert trained("out", callbacks=[Stop()], save_total_limit=2) != uninterrupted
    assert sorted(path.name for path in project.path.glob("out/checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
    shutil.copytree("out/checkpoint-2", "moved")
    assert trained("out", True) == trained("out", True) == trained("elsewhere", "moved") == uninterrupted
    assert trained("out", "out/checkpoint-2") == uninterrupted


def test_the_same_trainer_resumes_with_its_kl_reference(make):
    trainer = make(beta=0.5, max_steps=4, save_steps=2)
    trainer.train()
    uninterrupted = flat_weights(trainer.model)
    trainer.train("out/checkpoint-2")
    assert flat_weights(trainer.model).equal(uninterrupted)


def test_an_adapter_is_trained_whole_and_saved_with_resized_embeddings(make, model_folder):
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    base.resize_token_embeddings(40)
    trainer = make(base, peft_config=LoraConfig(r=2))
    trainer.train()
    assert any("embed_tokens" in name for name in load_file("out/checkpoint-2/adapter_model.safetensors"))
    trainer.model.requires_grad_(False)
    with pytest.raises(InputError, match="is_trainable=True"):
        trainer.train()


def test_a_peft_model_is_trained_in_place_and_its_base_left_alone(make, model_folder):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), LoraConfig(r=2, use_rslora=True))
    tokens, trainer = torch.arange(9)[None], make(model, learning_rate=0.05)
    trainer.train()
    trainer.save_model("adapter")
    again = PeftModel.from_pretrained(tiny_model(), "adapter")
    assert trainer.model is model and torch.allclose(model(tokens).logits, again(tokens).logits, atol=1e-5)
    assert not torch.allclose(model(tokens).logits, tiny_model()(tokens).logits, atol=1e-2)
    with model.disable_adapter():
        assert torch.allclose(model(tokens).logits, tiny_model()(tokens).logits, atol=1e-5)
    assert trainer.evaluate(Dataset.from_list(ROWS)) != make().evaluate(Dataset.from_list(ROWS))


def test_a_stream_and_a_model_object(make, project):
    model, rows = tiny_model(), Dataset.from_list([{"prompt": str(n)} for n in range(900)]).to_iterable_dataset()
    trainer = GRPOTrainer(
        model, digits, GRPOConfig("out", **SMALL | {"max_steps": 4}), rows, processing_class=tiny_tokenizer()
    )
    assert trainer.train().global_step == 4 and trainer.run.summary["prompt_visits"] == 8
    assert max(int(record["prompt"]) for record in project.samples(trainer.run.path.relative_to(project.path))) > 100
    assert not flat_weights(model).equal(flat_weights(tiny_model()))


@pytest.mark.slow
def test_several_workers_train_the_scripts_model(make, warm_start):
    models = [make(output=f"out{n}", max_steps=1, rollgrove={"train.workers": n}) for n in (1, 2)]
    one, two = (trainer.train() and flat_weights(trainer.model) - flat_weights(tiny_model()) for trainer in models)
    assert torch.cosine_similarity(one, two, dim=0) > 0.999


@pytest.mark.parametrize("rows", [CHATS, None])
def test_tools_and_an_environment(make, project, monkeypatch, request, rows):
    gc.disable()  # environment instances must be reused without the garbage collector's help
    request.addfinalizer(gc.enable)
    instances = []
    reward_calls = []
    tokenizer = letters()

    class Counter:
        def __init__(self):
            instances.append(self)

        def reset(self, **row):
            self.total = 0
            return f" to {row.get('truth', 'any')}"

        def add(self, amount: int) -> int:
            """Add to the total."""
            self.total += amount
            return self.total

        def get_reward(self):
            return self.total

    async def double(number: int) -> list:
        """Doubles."""
        return [2 * number]

    async def scripted(self, request):
        sample, turn = request.seed_key[-2:]
        text = ["So " + call("add", amount=sample), call("double", number=4), "done"][turn]
        size = len(tokens := [*tokenizer.encode(text), tokenizer.eos_token_id])
        return [Trajectory(tokens, [float("nan")] * size, [True] * size, [0] * size, text, "stop")]

    def watch(prompts, completions, environments, **_):
        reward_calls.append((prompts[3], completions[3], [environment.total for environment in environments]))
        return [0.0] * 4

    monkeypatch.setattr(RolloutScheduler, "_generate", scripted)
    model = tiny_model(vocab_size=len(tokenizer))
    objects = {"processing_class": tokenizer, "tools": [double], "environment_factory": Counter}
    settings = {
        "max_completion_length": 300,
        "max_steps": 8,
        "per_device_train_batch_size": 4,
        "shuffle_dataset": False,
    }
    trainer = make(model, watch, rows, logging_steps=1, **objects, **settings)
    trainer.train()
    prompt, completion, totals = reward_calls[0]
    opening = "0+1= to 1" if rows else " to any"
    assert prompt == [{"role": "user", "content": opening}] and all(seen[2] == [0, 1, 2, 3] for seen in reward_calls)
    assert [message["content"] for message in completion] == ["So", str(totals[3]), "", "[8]", "done"]
    assert completion[0]["tool_calls"] == [
        {"type": "function", "function": {"name": "add", "arguments": {"amount": 3}}}
    ]
    first = project.samples(trainer.run.path.relative_to(project.path))[0]
    assert tokenizer.decode(first["prompt_tokens"]).endswith(f"<s>user {opening}<eos>\n<s>assistant ")
    logged = trainer.state.log_history[0]
    assert (logged["rewards/Counter/mean"], logged["tools/call_frequency"]) == (1.5, 2) and len(instances) <= 8


def test_pushing_to_a_hub(make, monkeypatch):
    commits = []

    class Hub(BaseHTTPRequestHandler):
        def do_POST(self):
            body, base = self.rfile.read(int(self.headers["Content-Length"])), f"http://{self.headers['Host']}"
            if "/preupload/" in self.path:
                files = json.loads(body)["files"]
                answer = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            elif "/commit/" in self.path:
                header, *files = (json.loads(text)["value"] for text in body.splitlines())
                commits.append(
                    (self.path, self.headers["Authorization"], header["summary"], {f["path"] for f in files})
                )
                answer = {"commitUrl": f"{base}/me/mine/commit/abc", "commitOid": "abc"}
            else:
                answer = {"url": f"{base}/me/mine"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        trainer = make(push_to_hub=True, hub_model_id="mine", hub_token="hf_secret")
        trainer.train()
        trainer.push_to_hub()
        server.shutdown()
    assert [commit[:3] for commit in commits] == [
        ("/api/models/me/mine/commit/main", "Bearer hf_secret", message)
        for message in ("Training in progress, step 2", "End of training")
    ]
    assert commits[1][3] >= {"model.safetensors", "config.json", "tokenizer.json"}
    assert subprocess.run(["grep", "-rq", "hf_secret", "out"]).returncode == 1


def test_four_bits(make):
    def trainer(**options):
        quantization = BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4"} | options)
        return make(peft_config=LoraConfig(r=2, target_modules="all-linear"), quantization_config=quantization)

    with pytest.raises(InputError, match="nf4"):
        trainer(bnb_4bit_quant_type="fp4")
    for name, value in (("bnb_4bit_use_double_quant", True), ("bnb_4bit_compute_dtype", torch.float16)):
        with pytest.warns(UserWarning, match=f"{name}: no effect") as caught:
            trainer(**{name: value})
        assert __file__ in [warning.filename for warning in caught]
    trained = trainer()
    trained.train()
    assert next(Path("out").rglob("config.yaml")).read_text().count("quantize: true") == 1
    assert all(weight.any() for name, weight in trained.model.named_parameters() if "lora_B" in name)
