import pytest
import torch
from support.components import Recording, config_with, group_of
from support.models import tiny_model
from transformers import AutoConfig

from rollgrove import InputError
from rollgrove.model.cpu import linear
from rollgrove.model.hardware import Hardware, _cgroup_headroom
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.plan.placement import Placement
from rollgrove.preflight.fit_budgets import fit_budgets
from rollgrove.preflight.memory_estimate import estimate_memory

SHAPE = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
QWEN_1_5B = AutoConfig.for_model("qwen2", num_hidden_layers=28, vocab_size=151_936, **SHAPE)


def fit(gigabytes, *overrides, saved=None):
    hardware = Hardware(torch.device("cuda", 0), "bf16", int(gigabytes * 1e9), "")
    workload = Workload(1024, 3072, 64, 32)
    memory = estimate_memory(QWEN_1_5B, 1_540_000_000, workload, hardware)
    budgets = fit_budgets(config_with(overrides), memory, hardware, saved)
    assert memory.peak(budgets) <= hardware.free_bytes
    return budgets


def test_budgets_shrink_with_the_memory():
    large, middle, small = fit(140), fit(60), fit(36)
    assert large.cache_tokens > middle.cache_tokens > small.cache_tokens
    assert large.micro_batch_tokens > middle.micro_batch_tokens >= 4096
    assert [budgets.activation_checkpointing for budgets in (large, middle, small)] == [False, False, True]


def test_set_budgets_are_obeyed():
    overrides = "train.micro_batch_tokens=7", "rollout.cache_tokens=5000", "train.activation_checkpointing=true"
    assert fit(80, *overrides) == MemoryBudgets(7, 5000, True)


def test_saved_budgets_are_kept_while_they_fit():
    assert fit(140, saved=fit(60)) == fit(60)
    assert fit(36, saved=fit(140)) == fit(36)
    assert fit(140, "train.micro_batch_tokens=9", saved=fit(60)).micro_batch_tokens == 9


@pytest.mark.parametrize(
    ("gigabytes", "overrides", "advice"),
    [
        (16, [], "Use a smaller model"),
        (30, [], "Lower rollout.max_new_tokens"),
        (36, ["train.activation_checkpointing=false"], "Leave out train.activation_checkpointing"),
        (80, ["rollout.cache_tokens=100"], "4,096 or more"),
    ],
)
def test_what_cannot_fit_is_refused_with_advice(gigabytes, overrides, advice):
    with pytest.raises(InputError, match=advice):
        fit(gigabytes, *overrides)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "mixtral"])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(family, monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", float("inf"))  # as on a GPU, where nothing is recomputed unasked
    widths = {} if family == "gpt2" else {"intermediate_size": 512, "head_dim": 32}
    model = tiny_model(family, hidden_size=128, **widths)
    learner, kept = Recording(model), {}
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        learner.step([[group_of([1] * 100, [[completion] * 51 for completion in range(4)], [0.0, 1.0, 2.0, 4.0])]])
    hardware = Hardware(torch.device("cpu"), "fp32", 0, "")
    memory = estimate_memory(model.config, 0, Workload(100, 51, 4, 1), hardware)
    measured = sum(size for address, size in kept.items() if address not in weights)
    assert 0.8 < 300 * model.config.num_hidden_layers * memory.compute.layer_bytes_per_token / measured < 1.3


def test_a_jobs_memory_limit_counts(tmp_path):
    (tmp_path / "membership").write_text("0::/slurm/job_1/step_0\n")
    for folder, limit in (("slurm/job_1", "8000"), ("slurm/job_1/step_0", "max")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "memory.max").write_text(limit)
        (tmp_path / folder / "memory.stat").write_text("anon 1000\nfile 5000\n")
    assert list(_cgroup_headroom(tmp_path / "membership", tmp_path)) == [7000]


def fit_placed(gigabytes, *overrides):
    config, hardware = config_with(overrides), Hardware(torch.device("cuda", 0), "bf16", int(gigabytes * 1e9), "")
    workload = Workload(1024, 3072, 64, 32)
    memory = estimate_memory(QWEN_1_5B, 1_540_000_000, workload, hardware, placement=Placement(config))
    budgets = fit_budgets(config, memory, hardware)
    assert memory.peak(budgets) <= hardware.free_bytes
    return memory, budgets


def test_ranks_split_the_state_and_each_holds_a_whole_copy_for_sampling():
    with pytest.raises(InputError, match=r"split them with train\.workers"):
        fit_placed(24)
    memory, budgets = fit_placed(24, "train.workers=4")
    assert (memory.weights_and_optimizer, memory.gradients) == (12 * 1_540_000_000 // 4, 1_540_000_000)
    dedicated, _ = fit_placed(24, "train.workers=4", "rollout.workers=1")
    assert memory.learning(budgets) - dedicated.learning(budgets) == memory.sampler_replica > 2 * 1_540_000_000
    assert memory.sampling(budgets) - dedicated.sampling(budgets) == memory.weights_and_optimizer


def test_under_staleness_the_cache_stays_while_a_shared_device_learns():
    (sync, large), (ahead, small) = fit_placed(80), fit_placed(80, "rollout.max_staleness=1")
    assert 100_000 < small.cache_tokens < large.cache_tokens
    assert ahead.learning(small) - sync.learning(small) == ahead.sampler(small)


def test_the_optimizer_is_offloaded_only_if_that_buys_a_much_larger_cache():
    (_, roomy), (_, tight), (_, kept) = fit_placed(80), fit_placed(36), fit_placed(36, "train.offload=false")
    assert (roomy.offload, tight.offload, kept.offload) == (False, True, False)
    assert tight.cache_tokens > 2 * kept.cache_tokens


def test_a_critic_costs_12_bytes_a_parameter_and_lora_saves_most():
    hardware, size = Hardware(torch.device("cuda", 0), "bf16", 0, ""), 1_540_000_000

    def held(*overrides, **options):
        placement, workload = Placement(config_with(overrides)), Workload(8, 8, 2, 1)
        memory = estimate_memory(QWEN_1_5B, size, workload, hardware, placement=placement, **options)
        return (memory.weights_and_optimizer + memory.gradients) / size

    assert (held(), held("algorithm.name=ppo")) == (16, 28)
    assert 2 < held(adapter=18_000_000, reference=True) < 2.6 and 1 < held(adapter=18_000_000, quantized=True) < 1.9
