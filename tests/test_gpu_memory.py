"""`plan`'s memory for full-size models, against a trace of the real sampler and learner."""

import emulated_gpu
import numpy as np
import pytest
import torch
from parts import config_with, group_of
from simulation import VOCABULARY
from transformers import AutoConfig, AutoModelForCausalLM

from rollgrove import InputError
from rollgrove.learner.batches import Batcher, Share, samples_of
from rollgrove.learner.networks import Blueprint
from rollgrove.learner.shards import Shards
from rollgrove.learner.trainer import Trainer
from rollgrove.model.fitting import fit_budgets
from rollgrove.model.hardware import Hardware
from rollgrove.model.lora import adapted, find_adapter
from rollgrove.model.memory import Workload, estimate_footprint
from rollgrove.model.outline import allocate
from rollgrove.model.route import expected_route
from rollgrove.model.views import sampling_dtypes, with_weights
from rollgrove.placement import Placement
from rollgrove.rollout.builtin.engine import EngineState, PagedEngine
from rollgrove.rollout.jobs import Job
from rollgrove.types import Lesson, Request, Sampling

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not emulated_gpu.active, reason="on a real GPU, benchmarks/gpu.py measures this"),
]
PROMPT_TOKENS, PROMPTS, SAMPLES = 200, 64, 8


def shell_of(name):
    """The published shapes of Qwen models, without weights."""
    kind, hidden, intermediate, heads, key_heads, vocabulary, tied = {
        "0.6B": ("qwen3", 1024, 3072, 16, 8, 151_936, True),
        "1.5B": ("qwen2", 1536, 8960, 12, 2, 151_936, True),
        "1.7B": ("qwen3", 2048, 6144, 16, 8, 151_936, True),
        "7B": ("qwen2", 3584, 18_944, 28, 4, 152_064, False),
    }[name]
    widths = {"hidden_size": hidden, "intermediate_size": intermediate, "head_dim": 128, "vocab_size": vocabulary}
    counts = {"num_hidden_layers": 28, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(kind, tie_word_embeddings=tied, **widths, **counts)
        )


def planned(shell, new_tokens, gigabytes, settings=()):
    config = config_with([f"rollout.max_new_tokens={new_tokens}", *settings])
    hardware = Hardware(torch.device("cuda", 0), "bf16", int(gigabytes * 1e9), "")
    work = Workload(PROMPT_TOKENS, new_tokens, SAMPLES, PROMPTS)
    adapter = config.model.lora and find_adapter(config.model.lora, shell, "")
    footprint = estimate_footprint(
        shell.config,
        sum(weight.numel() for weight in shell.parameters()),
        work,
        hardware,
        reference=config.algorithm.kl_coef > 0,
        route=expected_route(shell, hardware, work.longest_sequence),
        placement=Placement(config),
        adapter=adapter.parameters if adapter else 0,
    )
    return config, adapter, footprint, fit_budgets(config, footprint, hardware)


def on_gpu(shell, adapter):
    """With the types that a run gives its weights, and without values."""
    model = adapted(shell, adapter.config) if adapter else shell
    dtypes = sampling_dtypes(model, torch.bfloat16 if adapter else torch.float32)
    dtypes |= dict.fromkeys(adapter.shapes if adapter else (), torch.float32)
    model = with_weights(model, lambda name, weight: weight.to(dtypes[name]), trainable=True)
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.ones(buffer.shape))
    allocate(model, torch.device("cuda", 0))
    return model


def fullest_share(config, budgets, work):
    """One update of two micro-batches: one with the fewest samples that fill it, and one with a whole group."""
    room = max(budgets.micro_batch_tokens, work.longest_sequence) - PROMPT_TOKENS
    batches = []
    for count in (-(-room // work.max_new_tokens), SAMPLES):
        replies = [[number + 1] * (room // count) for number in range(count)]
        group = group_of([9] * PROMPT_TOKENS, replies, [0.0] * count)
        for credit in group.credits:
            credit.advantages = credit.values = credit.returns = np.ones(room // count)
        batches += Batcher(config, 10**9, 1).deal(samples_of([group]), 0)[0]
    return Share([batches], [])


def traced(shell, config, adapter, footprint, budgets):
    """The peaks while sampling and while learning."""
    from emulated_gpu.tracing import MemoryTrace

    work = footprint.workload
    with MemoryTrace().tracing() as trace:
        blueprint = Blueprint(on_gpu(shell, adapter), footprint.route, torch.bfloat16, config, budgets)
        trainer = Trainer(blueprint, Shards(torch.device("cuda", 0)))
        if budgets.offload:  # these copies would touch all the memory
            trainer.optimizer.move_moments = move_without_values(trainer.optimizer)
        trainer.rest()
        trace.take_peak()
        state = EngineState.create(trainer.policy.for_sampling(), budgets, work, frozenset())
        requests = [Request([n] * PROMPT_TOKENS, SAMPLES, Sampling(work.max_new_tokens), (n,)) for n in range(PROMPTS)]
        # Short completions have been seen, so all samples start at once: the largest prefill and the largest graph.
        for _ in range(1000):
            state.lengths.record(1)
        PagedEngine(state, None).step([Job(request, VOCABULARY) for request in requests], 0)
        sampling = trace.take_peak()
        trainer.train(fullest_share(config, budgets, work), Lesson(0, [1e-6], config.algorithm.kl_coef))
        return sampling, trace.take_peak()


def move_without_values(optimizer):
    def move(device):
        for state in optimizer._adamw.state.values():
            state |= {kind: torch.empty(state[kind].shape, device=device) for kind in ("exp_avg", "exp_avg_sq")}

    return move


LORA = ["model.lora.rank=16"]


@pytest.mark.parametrize("gigabytes", [24, 48, 80])
@pytest.mark.parametrize(
    ("name", "new_tokens", "settings"), [("0.6B", 30_000, []), ("1.5B", 4096, []), ("7B", 4096, LORA)]
)
def test_the_plan_is_never_below_the_traced_peak_and_at_most_15_percent_above(name, new_tokens, settings, gigabytes):
    if (name, gigabytes) == ("1.5B", 24):
        with pytest.raises(InputError, match="does not fit in memory"):
            planned(shell_of(name), new_tokens, gigabytes, settings)
        return
    assert_plan_matches_trace(name, new_tokens, gigabytes, settings)


@pytest.mark.parametrize("setting", ["algorithm.kl_coef=0.1", "algorithm.name=ppo"])
def test_the_plan_counts_a_reference_and_a_critic(setting):
    assert_plan_matches_trace("1.5B", 4096, 80, [setting, "train.offload=false"])


def assert_plan_matches_trace(name, new_tokens, gigabytes, settings):
    shell = shell_of(name)
    config, adapter, footprint, budgets = planned(shell, new_tokens, gigabytes, settings)
    sampling, learning = traced(shell, config, adapter, footprint, budgets)
    print(
        f"{name} on {gigabytes} GB, planned / traced GB: sampling {footprint.sampling(budgets) / 1e9:.1f} / "
        f"{sampling / 1e9:.1f}, learning {footprint.learning(budgets) / 1e9:.1f} / {learning / 1e9:.1f}; {budgets}"
    )
    assert 1 <= footprint.sampling(budgets) / sampling <= 1.15
    assert 1 <= footprint.learning(budgets) / learning <= 1.15
