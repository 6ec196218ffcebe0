"""Whole runs on a tiny model."""

import asyncio
import json
import threading

import pytest
import torch
import uvloop
from support import reference
from support.components import group_of
from support.models import CHAT_TEMPLATE, EOS, TOKENS, save_tiny, tiny_model, tiny_tokenizer
from support.reference import PlainTrainer, flat_weights, relative_error
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import rollgrove
from rollgrove import InputError
from rollgrove.preflight.checks import run_preflight
from rollgrove.preflight.user_objects import UserObjects


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def test_it_learns(project):
    run = project.train(
        "train.steps=25", "train.lr=5e-3", "data.eval=test.jsonl", "eval={temperature: 1, samples_per_prompt: 8}"
    )
    assert run.summary["eval_reward_before"] < 0.6
    assert run.summary["eval_reward_after"] > 0.9


def test_a_run_makes_the_reference_trainers_updates_from_its_logged_samples(project, model_folder):
    run = project.train(
        "train={steps: 3, prompts_per_step: 3, prompts_per_update: 2, schedule: linear}", "algorithm.kl_coef=0.1"
    )
    plain = PlainTrainer(load(model_folder), kl_coef=0.1)
    start = flat_weights(plain.model)
    for record in run.metrics:
        samples = project.lines(f"run/rollouts/step-{record['step']:06}.jsonl")
        rows = [samples[first : first + 4] for first in range(0, 12, 4)]
        groups = [group_of(r[0]["prompt_tokens"], [s["tokens"] for s in r], [s["reward"] for s in r]) for r in rows]
        plain.step([groups[:2], groups[2:]], record["lr"])
        assert record["grad_norm"] == pytest.approx(sum(float(g.norm()) for g in plain.gradients[-2:]) / 2, rel=1e-3)
    assert [record["lr"] for record in run.metrics] == pytest.approx([1e-3, 2e-3 / 3, 1e-3 / 3])
    assert relative_error(flat_weights(load(run.model_path)) - start, flat_weights(plain.model) - start) < 1e-2


@pytest.mark.parametrize(("prompts", "samples", "budget"), [(1, 4, 1), (3, 7, 1), (3, 7, 25)])
def test_batch_sizes_need_not_divide_each_other(project, prompts, samples, budget):
    sizes = f"train.prompts_per_step={prompts}", f"rollout.samples_per_prompt={samples}", "train.steps=1"
    (split,) = project.train(*sizes, f"train.micro_batch_tokens={budget}", "rollout.cache_tokens=30").metrics
    (whole,) = project.train(*sizes, "output=whole").metrics
    assert split["samples/generated"] == prompts * samples and split["updates/applied"] == 1
    assert split["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-5) and split["grad_norm"] > 0


def test_six_prompts_for_fifty_epochs(project, capsys):
    run = project.train(
        "train.epochs=50", "train.prompts_per_step=8", "rollout={samples_per_prompt: 2, max_new_tokens: 2}"
    )
    assert (run.summary["steps"], run.summary["prompt_visits"]) == (50, 300)
    assert run.summary["stop_reason"] == "train.epochs=50"
    assert "train.epochs=50 was reached" in capsys.readouterr().out


def test_the_run_folder(project):
    run = project.train("train.steps=5", "data.eval=test.jsonl", "eval.every=2", "checkpoint={every: 1, keep: 2}")
    metrics = project.lines("run/metrics.jsonl")
    assert metrics == run.metrics and [record["step"] for record in metrics] == [0, 1, 2, 3, 4, 5]
    assert [record["step"] for record in metrics if "eval/reward" in record] == [0, 2, 4, 5]
    assert {"reward/mean", "grad_norm", "lr", "logprob_gap", "staleness/max", "time/step"} <= metrics[1].keys()
    assert all(record["logprob_gap"] < 1e-5 and record["staleness/max"] == 0 for record in metrics[1:])
    assert sorted(path.name for path in (run.path / "checkpoints").iterdir()) == ["step-000004", "step-000005"]
    assert json.loads((run.path / "summary.json").read_text()) == run.summary
    assert rollgrove.load_config(run.path / "config.yaml") == run.config
    assert [sample["row_index"] for sample in project.lines("run/eval/step-000000.jsonl")] == [0, 1, 2, 3, 4]

    samples, rows = project.lines("run/rollouts/step-000003.jsonl"), project.lines("train.jsonl")
    assert [sample["sample"] for sample in samples] == [0, 1, 2, 3] * 2
    assert sum(sample["reward"] for sample in samples) / 8 == pytest.approx(metrics[3]["reward/mean"])
    for sample in samples:
        prompt = "".join(TOKENS[token] for token in sample["prompt_tokens"])
        assert prompt == f"<user>{rows[sample['row_index']]['prompt']}<eos><assistant>"
        assert sample["versions"] == [2] * len(sample["tokens"]) and len(sample["logprobs"]) == len(sample["loss_mask"])
        assert {"step", "text", "finish_reason", "advantage"} <= sample.keys()


def test_the_rollout_log_keeps_whole_groups_within_its_size(project):
    project.train("log.rollout_mb=0.0001", "train.prompts_per_step=6")
    assert len(project.lines("run/rollouts/step-000001.jsonl")) in (4, 8)  # the groups of the worst and the best
    assert not (project.train("log.rollout_mb=0", "output=none").path / "rollouts").exists()


def test_evaluation_does_not_change_training(project):
    project.train("output=with", "data.eval=test.jsonl", "eval={every: 1, temperature: 1}")
    project.train("output=without")
    project.train("output=other", "seed=1")
    assert torch.equal(project.weights("with"), project.weights("without"))
    assert not torch.equal(project.weights("other"), project.weights("without"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_after_a_large_update_the_sampler_has_the_new_weights(project, precision):
    model = load(project.train("train.steps=1", "train.lr=0.05", f"model.precision={precision}").model_path)
    project.train("train.steps=2", "train.lr=0.05", f"model.precision={precision}", "output=longer")
    samples = project.lines("longer/rollouts/step-000002.jsonl")
    recomputed = torch.cat(
        reference.logprobs(model, [(sample["prompt_tokens"], sample["tokens"]) for sample in samples])
    )
    logged = torch.tensor([logprob for sample in samples for logprob in sample["logprobs"]])
    assert (logged - recomputed).abs().max() < (1e-4 if precision == "fp32" else 0.1)


def test_sampling_settings_are_not_inherited_from_the_model(project):
    folder = save_tiny(project.path / "opinionated")
    settings = {"temperature": 0.1, "top_k": 2, "repetition_penalty": 5.0, "max_new_tokens": 2, "eos_token_id": EOS}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    project.train("model.path=opinionated")
    project.train("output=neutral")
    assert project.lines("run/rollouts/step-000002.jsonl") == project.lines("neutral/rollouts/step-000002.jsonl")


@pytest.mark.parametrize("family", ["llama", "llama-tied", "gpt2", "mixtral"])
def test_the_saved_model_loads_in_plain_transformers(project, family):
    model = tiny_model(family).train()
    model.generation_config = GenerationConfig(eos_token_id=[EOS, 3])
    start = flat_weights(model)
    run = project.train("train.activation_checkpointing=true", model=model, tokenizer=tiny_tokenizer())
    assert model.training and model.config._attn_implementation == "eager"
    assert not torch.equal(start, flat_weights(model))
    loaded, ids = load(run.model_path), torch.tensor([[4, 5, 6, 7]])
    torch.testing.assert_close(loaded(ids).logits, model.eval()(ids).logits)
    assert loaded.generation_config.eos_token_id == [EOS, 3]
    assert AutoTokenizer.from_pretrained(run.model_path).chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize("family", ["olmo-hybrid", "bloom"])
def test_other_models_train_on_the_fallback_path_with_a_notice(project, family, capsys):
    run = project.train(f"model.path={save_tiny(project.path / family, family)}")
    assert capsys.readouterr().out.count("uses the fallback path") == 1
    assert all(record["grad_norm"] > 0 and record["logprob_gap"] < 1e-5 for record in run.metrics)


def test_everything_can_be_an_object(project):
    target = "1"
    with torch.no_grad():
        run = rollgrove.train(
            {"rollout": {"max_new_tokens": 8}, "model": {"device": "cpu"}},
            data=({"prompt": [{"role": "user", "content": str(number)}]} for number in range(3)),
            eval_data=[{"prompt": "4"}],
            reward=[
                lambda completion: completion.count(target),
                {"function": lambda tokens: len(tokens), "weight": 0.5},
            ],
            model=tiny_model(),
            tokenizer=tiny_tokenizer(),
        )
    record = run.metrics[1]
    assert record["reward/mean"] == pytest.approx(record["reward/parts/lambda"] + 0.5 * record["reward/parts/lambda_2"])
    assert run.path.parent.name == "runs" and record["grad_norm"] > 0
    with pytest.raises(InputError, match="was a Python object"):
        rollgrove.train(run.path / "config.yaml")


def after_a_finished_loop(train):
    asyncio.run(asyncio.sleep(0))
    return train()


def inside_a_running_loop(train):
    async def main():
        loop, run = asyncio.get_running_loop(), train()
        assert asyncio.get_running_loop() is loop
        return run

    return asyncio.run(main())


def from_a_thread(train):
    runs = []
    thread = threading.Thread(target=lambda: runs.append(train()))
    thread.start()
    thread.join()
    return runs[0]


def under_uvloops_policy(train):
    usual, policy = asyncio.get_event_loop_policy(), uvloop.EventLoopPolicy()
    asyncio.set_event_loop_policy(policy)
    try:
        run = after_a_finished_loop(train)
        assert asyncio.get_event_loop_policy() is policy
        return run
    finally:
        asyncio.set_event_loop_policy(usual)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("caller", [after_a_finished_loop, inside_a_running_loop, from_a_thread, under_uvloops_policy])
@pytest.mark.slow
def test_the_callers_event_loop_does_not_matter(project, caller, workers):
    async def length(completion):
        await asyncio.sleep(0)
        return len(completion)

    run = caller(lambda: project.train(f"reward.workers={workers}", reward=[length, "rewards.py:digits"]))
    assert run.summary["steps"] == 2 and run.summary["failed_rewards"] == 0


@pytest.mark.gpu
def test_it_learns_on_a_gpu(project, quick_kernels):
    run = project.train("model.device=cuda", "train.steps=25", "train.lr=5e-3")
    assert run.summary["train_reward_after"] > 0.9


@pytest.mark.real_model
def test_a_real_model(project):
    overrides = ["train.steps=2", "train.prompts_per_step=4", "data.eval=null", "model.device=cpu", "output=run"]
    run = rollgrove.train("arithmetic", overrides)
    assert all(record["logprob_gap"] < 1e-4 for record in run.metrics)
    model = AutoModelForCausalLM.from_pretrained(run.config.model.path, dtype=torch.float32)
    samples = project.lines("run/rollouts/step-000001.jsonl")[::4]
    with torch.no_grad():
        expected = reference.logprobs(model, [(sample["prompt_tokens"], sample["tokens"]) for sample in samples])
    for sample, expected_logprobs in zip(samples, expected, strict=True):
        assert sample["logprobs"] == pytest.approx(expected_logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize(("family", "fast_path"), [("llama", True), ("olmo-hybrid", False)])
def test_the_plan_on_a_cpu_names_its_path_and_has_no_kernels(project, family, fast_path):
    model = save_tiny(project.path / "other", family)
    config = rollgrove.load_config("config.yaml", [f"model.path={model}", "rollout.cuda_graphs=false"])
    plan = run_preflight(config, UserObjects()).as_json()
    assert (plan["fast_path"], plan["kernels"], plan["fallback_reason"] is None) == (fast_path, False, fast_path)
    assert any(notice.startswith("rollout.cuda_graphs: no effect") for notice in plan["notices"])
