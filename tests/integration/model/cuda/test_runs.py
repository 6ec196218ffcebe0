"""Whole runs on a GPU, and what they report when a part of the fast path can't be used."""

import json

import pytest
import torch
from support import reference
from support.episodes import Chatty
from support.gpu import off_by_a_tenth
from support.models import EOS, save_tiny, tiny_model, tiny_tokenizer
from support.scripted_agents import FORKING
from transformers import AutoModelForCausalLM

import rollgrove
from rollgrove import RunError
from rollgrove.cli.doctor import diagnosis
from rollgrove.learner.worker import LearnerWorker
from rollgrove.model import hardware
from rollgrove.model.attention import tree_attention
from rollgrove.model.cuda import fused_modules
from rollgrove.rollout.builtin.cuda.graphs import DecodeGraphs
from rollgrove.rollout.builtin.cuda.model_runner import ModelRunner

pytestmark = pytest.mark.gpu
CUDA = "model.device=cuda"


@pytest.fixture
def captures(monkeypatch):
    calls = []
    capture = DecodeGraphs._capture
    monkeypatch.setattr(DecodeGraphs, "_capture", lambda *arguments: calls.append(1) or capture(*arguments))
    return calls


def capabilities_of(plan):
    return plan["fast_path"], plan["kernels"], plan["fallback_reason"]


def recorded_capabilities(project, output="run"):
    return capabilities_of(json.loads((project.path / output / "run.json").read_text())["plan"])


def warnings_of(project, kind):
    return [record["message"] for record in project.lines("run/warnings.jsonl") if record["kind"] == kind]


def largest_error(project, model, step):
    """Return the largest log-prob error in a step's saved samples, against the plain forward pass of `model`."""
    errors = []
    for record in project.lines(f"run/rollouts/step-{step:06}.jsonl"):
        with torch.no_grad():
            (expected,) = reference.logprobs(model, [(record["prompt_tokens"], record["tokens"])])
        mask = record.get("loss_mask") or [True] * len(expected)
        errors += [abs(a - b) for a, b, kept in zip(record["logprobs"], expected.tolist(), mask, strict=True) if kept]
    return max(errors)


def test_a_run_and_its_resume_through_the_triton_kernels(project, captures):
    settings = CUDA, "rollout={samples_per_prompt: 2, max_new_tokens: 3}", "train.lr=0.03"
    first = project.train(*settings, "train.steps=1")
    trained = AutoModelForCausalLM.from_pretrained(first.model_path)
    run = project.train(*settings, "train.steps=2")
    assert recorded_capabilities(project) == (True, True, None) and len(captures) == 2
    assert all(record["logprob_gap"] < 0.05 for record in run.metrics) and not project.lines("run/warnings.jsonl")
    assert largest_error(project, tiny_model(), 1) < 0.15 and largest_error(project, trained, 2) < 0.15
    assert largest_error(project, tiny_model(), 2) > 0.5


SETTINGS = {
    "kl": ["algorithm.kl_coef=0.05", "rollout.top_p=0.95", "train.offload=true"],
    "lora": ["model.lora.rank=4", "algorithm.kl_coef=0.05", "train.lr=0.02"],
    "ppo": ["algorithm.name=ppo", "critic.lr=0.003"],
    "4 bits": ["model.lora={rank: 4, quantize: true}", "train.lr=0.02"],
    "staleness": ["rollout.max_staleness=2"],
    "stale lora": ["model.lora.rank=4", "rollout.max_staleness=1", "train.lr=0.02"],
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_run_learns_and_resumes(name, project, quick_kernels, captures):
    settings = CUDA, "train.lr=5e-3", "rollout.samples_per_prompt=8", *SETTINGS[name]
    project.train(*settings, "train.steps=4")
    run = project.train(*settings, "train.steps=16")
    project.assert_each_draw_trained_once("run")
    assert run.summary["train_reward_after"] > run.summary["train_reward_before"] + 0.15
    assert max(record["logprob_gap"] or 0 for record in run.metrics) < 0.05
    assert recorded_capabilities(project) == (True, True, None)
    assert 2 <= len(captures) <= (10 if "stale" in name else 2)  # one for each batch size, and none for each step


@pytest.mark.parametrize("name", ["kl", "lora", "ppo"])
def test_a_resumed_run_is_the_uninterrupted_one(name, project, quick_kernels):
    settings = CUDA, "model.precision=fp32", *SETTINGS[name]
    project.train(*settings, "train.steps=3", "output=whole")
    for steps in (2, 3):
        project.train(*settings, f"train.steps={steps}")
    tokens = [[record["tokens"] for record in project.samples(output)] for output in ("run", "whole")]
    assert tokens[0] == tokens[1]
    assert reference.relative_error(project.saved("run", "exp_avg"), project.saved("whole", "exp_avg")) < 1e-3


@pytest.mark.parametrize("settings", [[], ["rollout.max_staleness=1"]])
def test_episodes(settings, project, quick_kernels, monkeypatch):
    model = tiny_model()
    starts = []
    prefill = ModelRunner.prefill
    model.generation_config.eos_token_id = [EOS, 17, 18, 19]

    def watched(runner, cache, schedule, max_tokens):
        starts.extend(item.start for item in schedule.prefills)
        prefill(runner, cache, schedule, max_tokens)

    monkeypatch.setattr(ModelRunner, "prefill", watched)
    objects = {"environment": {"function": Chatty, "kwargs": {"opening": "abc" * 30}}, "tokenizer": tiny_tokenizer()}
    sizes = "rollout.max_new_tokens=60", "episode.max_turns=3", "reward=null", "model.precision=fp32"
    run = project.train(CUDA, *sizes, *settings, model=model, **objects)
    assert largest_error(project, tiny_model(), 1) < 1e-4 and all(
        record["logprob_gap"] < 1e-4 for record in run.metrics
    )
    assert run.metrics[0]["episode/turns"] > 1.5 and sum(map(bool, starts)) > len(starts) / 2  # from cached pages


def test_an_agent_that_forks(project, quick_kernels):
    (record,) = project.train(CUDA, *FORKING, "train={steps: 1, prompts_per_step: 1}", "model.precision=fp32").metrics
    assert recorded_capabilities(project)[:2] == (True, True)
    assert record["episode/forks"] == 2 and record["grad_norm"] > 0
    assert largest_error(project, tiny_model(), 1) < 1e-4 and record["logprob_gap"] < 1e-4


def test_an_evaluation_scores_as_on_a_cpu(project, quick_kernels, captures):
    settings = "data.eval=test.jsonl", "model.precision=fp32"
    run = project.train("data.eval=test.jsonl")
    scores = rollgrove.evaluate(run.path, [CUDA, *settings]).scores
    assert captures and scores["reward"] == pytest.approx(run.summary["eval_reward_after"])


def test_graphs_can_be_turned_off(project, quick_kernels, captures):
    project.train(CUDA, "model.precision=fp32", "output=graphs")
    captures.clear()
    project.train(CUDA, "model.precision=fp32", "rollout.cuda_graphs=false")
    assert not captures
    assert [record["tokens"] for record in project.samples("run")] == [
        record["tokens"] for record in project.samples("graphs")
    ]


def plan_of(*overrides):
    planned = rollgrove.plan_training("config.yaml", [CUDA, *overrides])
    return capabilities_of(json.loads(json.dumps(planned.as_json()))), str(planned)


@pytest.mark.parametrize(
    ("family", "changes", "fast_path", "reason"),
    [
        ("gemma2", {}, True, "no soft cap"),
        ("llama", {"head_dim": 264}, True, "at most 256"),
        ("gemma4", {"global_head_dim": 264}, True, "blockwise torch attention in 2 of 4 layers"),
        ("cohere", {}, True, "no fused modules for cohere"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            True,
            "dynamic RoPE",
        ),
        ("olmo-hybrid", {}, False, "linear_attention layers"),
    ],
)
def test_the_plan_names_what_a_model_cannot_use(family, changes, fast_path, reason, project, quick_kernels):
    model = f"model.path={save_tiny(project.path / 'other', family, **changes)}"
    capabilities, text = plan_of(model)
    assert (
        capabilities[:2] == (fast_path, fast_path) and reason in capabilities[2] and reason.rpartition("; ")[2] in text
    )
    project.train(CUDA, model, "train.steps=1")
    assert recorded_capabilities(project) == capabilities and not warnings_of(project, "fallback")


@pytest.mark.parametrize(("lacks", "reason"), [("bf16", "has no bf16"), ("triton", "Triton is not installed")])
def test_a_machine_without_kernels_gets_plain_torch_and_says_so(lacks, reason, project, monkeypatch, captures):
    if lacks == "bf16":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    else:
        find_spec = hardware.importlib.util.find_spec
        monkeypatch.setattr("importlib.util.find_spec", lambda name, *a: None if name == lacks else find_spec(name, *a))
    monkeypatch.setattr("rollgrove.model.cuda.operators.import_module", None)  # so no kernel can be used
    capabilities, text = plan_of()
    assert (
        capabilities[:2] == (True, False)
        and reason in capabilities[2]
        and reason in text
        and "Triton kernels" not in text
    )
    assert lacks == "bf16" or f"the GPU kernels can't be used, which slows steps: {reason}" in diagnosis()
    run = project.train(CUDA)
    assert largest_error(project, tiny_model(), 1) < (1e-4 if lacks == "bf16" else 0.15)
    assert run.metrics[-1]["logprob_gap"] < 0.05 and recorded_capabilities(project) == capabilities and not captures


def test_a_model_that_waits_for_the_host_decodes_without_graphs(project, quick_kernels, captures):
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output if output.isfinite().all() else None)
    project.train(CUDA, model=model, tokenizer=tiny_tokenizer())
    assert not captures and "without CUDA graphs" in warnings_of(project, "fallback")[0]


def test_fused_modules_that_differ_from_the_models_own_are_not_used(project, quick_kernels, monkeypatch):
    monkeypatch.setitem(fused_modules._ACTIVATIONS, "silu", "gelu_tanh")
    project.train(CUDA, "model.precision=fp32")
    assert "fused modules differ" in warnings_of(project, "fallback")[0]
    assert largest_error(project, tiny_model(), 1) < 1e-4


def test_a_run_warns_of_a_wrong_kernel_and_goes_on_with_its_reference(project, quick_kernels, monkeypatch, capsys):
    from rollgrove.model.cuda.kernels import paged_attention

    monkeypatch.setattr(paged_attention, "paged_attention", off_by_a_tenth(paged_attention.paged_attention))
    project.train(CUDA, "model.precision=fp32")
    (warning,) = warnings_of(project, "fallback")
    assert "the paged_attention kernel" in warning and warning in capsys.readouterr().err
    assert "paged_attention" in recorded_capabilities(project)[2] and largest_error(project, tiny_model(), 1) < 1e-4


def test_a_tensor_that_we_left_on_the_host_is_an_error_and_no_fallback(project, monkeypatch):
    monkeypatch.setattr(tree_attention, "upload", lambda array, _: torch.from_numpy(array))
    with pytest.raises(RuntimeError, match="same device"):
        project.train(CUDA)


def test_a_run_that_runs_out_of_memory_names_the_setting(project, quick_kernels, monkeypatch):
    backward = LearnerWorker._policy_backward
    limit = 1

    def failing(learner, batch, *arguments, **options):
        if len(batch.sequences) > limit:
            raise torch.OutOfMemoryError("injected")
        return backward(learner, batch, *arguments, **options)

    monkeypatch.setattr(LearnerWorker, "_policy_backward", failing)
    assert project.train(CUDA).summary["steps"] == 2
    assert "train.micro_batch_tokens" in warnings_of(project, "out_of_memory")[0]
    limit = 0
    with pytest.raises(RunError, match=r"ran out of memory\. Lower train\.micro_batch_tokens"):
        project.train(CUDA, "train.steps=3")
