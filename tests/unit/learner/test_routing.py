"""The record of the sampler's experts, the metric `routing/mismatch`, and routing replay."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.components import Recording, choose_policy, config_with
from support.expert_models import MOE, experts_for, groups_with_forced_experts, tiny_moe
from support.models import tiny_model, tiny_tokenizer
from support.reference import PlainTrainer, relative_error

from rollgrove import InputError
from rollgrove.learner.routing import with_shared_routing
from rollgrove.model.capabilities import fallback_policy
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.experts.routing import routing_digests
from rollgrove.model.experts.stock import fused_experts
from rollgrove.model.fallback_policy import Decoding
from rollgrove.orchestrator.group_trainer import train_samples_of
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.preflight.routing import check_routing_replay
from rollgrove.rollout.builtin.engines import SamplerContext
from rollgrove.rollout.builtin.sampler import BuiltinSampler
from rollgrove.types import GenerationRequest, Group, Prompt, SamplingParams, Score
from rollgrove.utils.runtime import Runtime, gather

REPLAY = ["train.routing_replay=true"]
PROMPTS = [[4, 5, 6, 7, 8, 9], [4, 5, 6, 10], [11]]


def sampled_groups(model, replay, dtype=torch.float32, fallback=False, previous_turn_tokens=None):
    policy, _ = choose_policy(model, dtype, 30)
    if fallback:
        decoding = Decoding("past_key_values", batches=True, selects_rows=True, padding="masked")
        policy = replace(fallback_policy(model), decoding=decoding)
    workload = Workload(6, 20, 3, len(PROMPTS), multi_turn=previous_turn_tokens is not None)
    detokenizer = Detokenizer(tiny_tokenizer(), frozenset([0, 1]))
    context = SamplerContext(
        detokenizer, MemoryBudgets(20 if fallback else 4, 10_000, False), workload, routing_replay=replay
    )
    runtime = Runtime()
    sampler = BuiltinSampler(policy, context, runtime.compute)
    requests = [
        GenerationRequest(prompt, 3, SamplingParams(20), (number,), previous_turn_tokens=previous_turn_tokens)
        for number, prompt in enumerate(PROMPTS)
    ]
    results = runtime.run(gather(sampler.generate(request) for request in requests))
    scores = [Score(0.0), Score(1.0), Score(0.3)]
    return [Group(Prompt(0, prompt, "", None, {}), each, scores) for prompt, each in zip(PROMPTS, results, strict=True)]


def stock_experts(model, tokens):
    """Return the sorted experts [tokens, layers, experts per token] of the model's own forward pass."""
    chosen = []
    for experts in fused_experts(model := copy.deepcopy(model)).values():
        experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
    model(torch.tensor(tokens, device=model.device)[None])
    return np.sort(torch.stack(chosen, 1).cpu().numpy())


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", {}),
        ("cpu", {"previous_turn_tokens": 0}),
        ("cpu", {"fallback": True}),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
    ],
)
def test_each_engine_records_the_experts_of_every_token(device, options, request):
    model = tiny_moe("qwen3_moe").to(device)
    if device == "cuda":
        request.getfixturevalue("quick_kernels")
        assert choose_policy(model, torch.float32, 30)[0].features.graphs
    groups = sampled_groups(model, replay=True, **options)
    for sample in with_shared_routing([sample for group in groups for sample in train_samples_of(group)]):
        assert sample.routing.positions.tolist() == list(range(len(sample.tokens) - 1))
        assert sample.routing.values.dtype == np.uint8
        assert np.array_equal(np.sort(sample.routing.values), stock_experts(model, sample.tokens[:-1]))


def test_the_mismatch_is_the_share_of_on_policy_tokens_with_other_experts():
    model = tiny_moe("gpt_oss")
    groups = sampled_groups(model, replay=False)
    ours = Recording(model, budget=30)
    assert ours.step([groups], lr=0.0)["routing/mismatch"] == 0

    changed, stale = groups[0].trajectories[:2]
    (digests,) = (span.values for span in changed.routing)
    assert digests.nbytes == 4 * len(changed.tokens)
    digests[-1] += 1
    stale.routing[0].values[:] = 0
    stale.versions = [-1] * len(stale.tokens)
    on_policy = sum(len(each.tokens) for group in groups for each in group.trajectories) - len(stale.tokens)
    assert ours.step([groups[:2], groups[2:]], lr=1e-1)["routing/mismatch"] == pytest.approx(1 / on_policy)


def test_a_digest_ignores_the_order_within_a_layer_and_nothing_else():
    experts = torch.tensor([[[0, 3], [1, 2]], [[3, 0], [2, 1]], [[1, 2], [0, 3]], [[0, 3], [0, 3]]], dtype=torch.uint8)
    first, reordered, *others = routing_digests(experts).tolist()
    assert first == reordered and len({first, *others}) == 3


def expected_weights(router, model_type, scores, experts):
    """Return the routing weights of given experts, by each family's formula. `scores` is the router's first output."""
    if model_type == "qwen3_moe":  # without norm_topk_prob
        return scores.softmax(-1).gather(1, experts)
    chosen = scores.gather(1, experts)
    if model_type in ("deepseek_v3", "glm4_moe"):
        return 2.5 * chosen.sigmoid() / chosen.sigmoid().sum(-1, keepdim=True)
    if model_type == "gemma4_text":
        return chosen / chosen.sum(-1, keepdim=True) * router.per_expert_scale[experts]
    return chosen.softmax(-1)


def force_experts(model, model_type):
    """Make the stock model use `experts_for` its tokens."""
    routers = [module for name, module in model.named_modules() if name.endswith((".gate", ".router"))]
    inputs = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: inputs.append(given[0].flatten().cpu()))

    def replace_choice(router, _, outputs):
        all_layers = experts_for(inputs[-1], len(routers), outputs[0].shape[1])
        experts = torch.from_numpy(all_layers[:, routers.index(router)]).long().to(outputs[0].device)
        return outputs[0], expected_weights(router, model_type, outputs[0], experts), experts

    for router in routers:
        router.register_forward_hook(replace_choice)


@pytest.mark.parametrize(
    ("model_type", "device"),
    [*((name, "cpu") for name in MOE if name != "qwen2_moe"), pytest.param("gpt_oss", "cuda", marks=pytest.mark.gpu)],
)
def test_replay_gives_the_gradient_of_the_model_with_the_samplers_experts(model_type, device):
    model = tiny_moe(model_type).to(device)
    check_routing_replay(config_with(REPLAY), model)
    groups = groups_with_forced_experts(model)
    plain = PlainTrainer(model)
    force_experts(plain.model, model_type)
    plain.step([groups], 0.0)
    ours = Recording(model, REPLAY, budget=40, recompute=True)
    metrics = ours.step([groups])
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5
    assert metrics["routing/mismatch"] > 0.5


def test_samples_that_disagree_on_a_shared_token_give_one_gradient_for_every_split():
    groups = groups_with_forced_experts(tiny_moe("mixtral"))
    stale = groups[0].trajectories[3]
    stale.versions = [-1] * len(stale.tokens)
    stale.routing[0].values[: len(groups[0].prompt.tokens)] = [0, 1]
    whole, split, agreeing = (Recording(tiny_moe("mixtral"), REPLAY, budget=budget) for budget in (1000, 1, 1000))
    whole.step([groups])
    split.step([groups])
    stale.routing = groups_with_forced_experts(tiny_moe("mixtral"))[0].trajectories[3].routing
    agreeing.step([groups])
    assert relative_error(split.gradients[0], whole.gradients[0]) < 1e-5
    assert torch.equal(whole.gradients[0], agreeing.gradients[0])


def test_replay_does_not_hide_a_sampler_that_chooses_wrong_experts():
    wrong = tiny_moe("deepseek_v3")
    for name, buffer in wrong.named_buffers():
        if name.endswith("e_score_correction_bias"):  # it changes the choice, but not the weights
            buffer.mul_(-10)
    metrics = Recording(tiny_moe("deepseek_v3"), REPLAY).step([sampled_groups(wrong, replay=True)])
    assert metrics["routing/replayed_logprob_gap"] < 1e-5 and metrics["logprob_gap"] > 0.05


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", [], "has no fused experts"),
        ("phimoe", [], "the router of this phimoe model can't be made to use the sampler's experts"),
        ("mixtral", ["rollout.engine=vllm"], "doesn't read the chosen experts from vLLM"),
    ],
)
def test_replay_is_refused_where_it_cannot_work(family, settings, message):
    with pytest.raises(InputError, match=message):
        check_routing_replay(config_with(REPLAY + settings), tiny_model(family))
