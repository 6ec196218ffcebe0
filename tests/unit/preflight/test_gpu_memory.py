"""`plan`'s memory for full-size models, against a trace of the real sampler and learner."""

import emulated_gpu
import pytest
import torch
from support.components import group_of, micro_batches_of
from support.memory_plans import PROMPT_TOKENS, PROMPTS, SAMPLES, planned, qwen_meta_model, qwen_moe_meta_model
from support.scheduler_simulation import DETOKENIZER

from rollgrove import InputError
from rollgrove.algorithms.algorithm import load_algorithm
from rollgrove.learner.batching import RankBatch
from rollgrove.learner.fsdp import Sharding
from rollgrove.learner.models import LearnerSpec
from rollgrove.learner.worker import LearnerWorker
from rollgrove.model.loading.meta_model import materialize
from rollgrove.model.lora import with_lora_layers
from rollgrove.model.views import sampling_dtypes, with_weights
from rollgrove.rollout.builtin.cuda.engine import CudaEngine, EngineState
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams, StepParams

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not emulated_gpu.active, reason="on a real GPU, benchmarks/gpu.py measures this"),
]


def on_gpu(meta_model, adapter):
    """Return the model with the dtypes that a run gives its weights, and without their values."""
    model = with_lora_layers(meta_model, adapter.config) if adapter else meta_model
    dtypes = sampling_dtypes(model, torch.bfloat16 if adapter else torch.float32)
    dtypes |= dict.fromkeys(adapter.shapes if adapter else (), torch.float32)
    model = with_weights(model, lambda name, weight: weight.to(dtypes[name]), trainable=True)
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.ones(buffer.shape))
    materialize(model, torch.device("cuda", 0))
    return model


def fullest_share(budgets, workload):
    """One update of two micro-batches: one with the fewest samples that fill it, and one with a whole group."""
    room = max(budgets.micro_batch_tokens, workload.longest_sequence) - PROMPT_TOKENS
    batches = []
    for count in (-(-room // workload.max_new_tokens), SAMPLES):
        completions = [[number + 1] * (room // count) for number in range(count)]
        group = group_of([9] * PROMPT_TOKENS, completions, [0.0] * count)
        batches += micro_batches_of([group], 10**9, columns=["advantages", "values", "returns"])[0]
    return RankBatch([batches], [])


def traced(meta_model, config, adapter, memory, budgets):
    """The peaks while sampling and while learning."""
    from emulated_gpu.tracing import MemoryTrace

    workload = memory.workload
    with MemoryTrace().tracing() as trace:
        spec = LearnerSpec(
            on_gpu(meta_model, adapter),
            memory.capabilities,
            torch.bfloat16,
            config,
            budgets,
            load_algorithm(config.algorithm),
        )
        trainer = LearnerWorker(spec, Sharding(torch.device("cuda", 0)))
        if budgets.offload:  # these copies would touch all the memory
            trainer.optimizer.move_moments = move_without_values(trainer.optimizer)
        trainer.release_device()
        trace.take_peak()
        state = EngineState.create(trainer.policy.for_sampling(), budgets, workload, frozenset())
        requests = [
            GenerationRequest([n] * PROMPT_TOKENS, SAMPLES, SamplingParams(workload.max_new_tokens), (n,))
            for n in range(PROMPTS)
        ]
        # Short completions have been seen, so all samples start at once: the largest prefill and the largest graph.
        for _ in range(1000):
            state.lengths.record(1)
        CudaEngine(state, None).step([RequestState(request, DETOKENIZER) for request in requests], 0)
        sampling = trace.take_peak()
        trainer.train(fullest_share(budgets, workload), StepParams(0, [1e-6], config.algorithm.kl_coef))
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
            planned(qwen_meta_model(name), new_tokens, gigabytes, settings)
        return
    assert_plan_matches_trace(name, new_tokens, gigabytes, settings)


@pytest.mark.parametrize("setting", ["algorithm.kl_coef=0.1", "algorithm.name=ppo"])
def test_the_plan_counts_a_reference_and_a_critic(setting):
    assert_plan_matches_trace("1.5B", 4096, 80, [setting, "train.offload=false"])


def test_the_plan_counts_the_experts_of_qwen3_30b_a3b_under_lora():
    assert_plan_matches_trace("30B-A3B", 4096, 80, LORA, qwen_moe_meta_model())


def assert_plan_matches_trace(name, new_tokens, gigabytes, settings, meta_model=None):
    meta_model = meta_model or qwen_meta_model(name)
    config, adapter, memory, budgets = planned(meta_model, new_tokens, gigabytes, settings)
    sampling, learning = traced(meta_model, config, adapter, memory, budgets)
    print(
        f"{name} on {gigabytes} GB, planned / traced GB: sampling {memory.sampling(budgets) / 1e9:.1f} / "
        f"{sampling / 1e9:.1f}, learning {memory.learning(budgets) / 1e9:.1f} / {learning / 1e9:.1f}; {budgets}"
    )
    assert 1 <= memory.sampling(budgets) / sampling <= 1.15
    assert 1 <= memory.learning(budgets) / learning <= 1.15
