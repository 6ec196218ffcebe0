"""Whole runs of mixtures of experts."""

import peft
import pytest
import torch
from support import reference
from support.episodes import Chatty
from support.expert_models import save_tiny_moe
from support.reference import flat_weights
from support.scripted_agents import FORKING
from transformers import AutoModelForCausalLM

import rollgrove

TOKENS = torch.tensor([[4, 5, 6, 7, 8, 9, 10]])
LORA = "model.lora={rank: 2, targets: [all-linear, experts]}", "train.lr=0.02"
IN_4_BITS = "model.lora.quantize=true", "model.lora.quantize_experts=true"


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize(("model_type", "settings"), [("qwen2_moe", ()), ("qwen3_moe", IN_4_BITS)])
def test_an_adapter_of_the_experts_is_exported_as_it_was_trained(project, model_type, settings):
    base = save_tiny_moe(project.path / "base", model_type)
    run = project.train(*LORA, *settings, f"model.path={base}", "data.eval=test.jsonl", "eval.temperature=1")
    merged = AutoModelForCausalLM.from_pretrained(run.model_path)
    for record in project.lines("run/eval/step-000002.jsonl"):
        expected = reference.logprobs(merged, [(record["prompt_tokens"], record["tokens"])])[0]
        assert record["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert project.lines("run/metrics.jsonl")[-1]["routing/mismatch"] == 0

    rollgrove.export(f"{run.path}:2", project.path / "exported")
    assert torch.equal(flat_weights(AutoModelForCausalLM.from_pretrained("exported")), flat_weights(merged))
    if not settings:
        adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.adapter_path)
        assert all(weight.any() for name, weight in adapted.named_parameters() if "experts.lora_B" in name)
        assert torch.allclose(merged(TOKENS).logits, adapted(TOKENS).logits, atol=1e-4)


def test_replay_runs_in_bf16_with_stale_samples_a_critic_and_a_reference(project):
    base = save_tiny_moe(project.path / "base", "qwen3_moe")
    settings = "model.precision=bf16", "rollout.max_staleness=1", "algorithm={name: ppo, kl_coef: 0.1}"
    project.train(f"model.path={base}", "train.routing_replay=true", *settings)
    for record in project.lines("run/metrics.jsonl"):
        assert record["routing/replayed_logprob_gap"] <= record["logprob_gap"] < 0.05
        assert record["routing/mismatch"] < 0.2


@pytest.mark.parametrize("kind", ["environment", "agent"])
def test_replay_follows_the_turns_and_the_forks_of_episodes(project, kind):
    base = save_tiny_moe(project.path / "base", "qwen3_moe")
    settings = [f"model.path={base}", "train={routing_replay: true, steps: 1}", "rollout.max_new_tokens=60"]
    if kind == "agent":
        project.train(*settings, *FORKING)
    else:
        project.train(*settings, "episode.max_turn_tokens=4", environment=Chatty)
    (record,) = project.lines("run/metrics.jsonl")
    assert record["episode/turns"] > 1
    assert record["routing/mismatch"] == 0 and record["routing/replayed_logprob_gap"] < 1e-5
