"""The learner's first forward pass from what the sampler has computed."""

import pytest
from support.models import save_tiny
from support.reference import relative_error

from rollgrove import RunError
from rollgrove.model.cpu import linear
from rollgrove.model.cpu.activation_cache import ActivationCache
from rollgrove.rollout.builtin.cpu.kv_cache import KVCache


@pytest.fixture(autouse=True)
def rows_multiplied(monkeypatch):
    """The number of rows in each forward matrix multiplication of the learner's linear layers."""
    rows, kept = [], linear.saved_across_recompute
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(
        linear,
        "saved_across_recompute",
        lambda compute: kept(lambda: (rows.append((out := compute())[0].shape[1]), out)[1]),
    )
    return rows


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama-tied", []),
        ("qwen3.5", []),
        ("gemma2", ["train={prompts_per_update: 1, passes: 2, micro_batch_tokens: 12}", "algorithm.kl_coef=0.1"]),
        ("qwen3-moe", ["train.activation_checkpointing=true", "rollout.cache_tokens=40"]),
        ("phi", ["model.lora.rank=2", "algorithm={name: ppo, kl_coef: 0.1}"]),
        ("qwen2", ["ttrl.votes_per_prompt=9", "reward.functions=last_number", "data.eval=test.jsonl", "eval.every=1"]),
    ],
)
def test_the_gradient_is_the_same_with_less_work(project, rows_multiplied, family, settings):
    save_tiny(project.path / "model", family)
    work, settings = {}, ["model.path=model", "train.lr=1e-7", "train.prompts_per_step=3", *settings]
    for tokens in (0, 25, 1000):
        rows_multiplied.clear()
        run = project.train(*settings, f"output={tokens}", f"train.reuse_tokens={tokens}")
        work[tokens] = sum(rows_multiplied)
        assert relative_error(project.saved(str(tokens), "exp_avg"), project.saved("0", "exp_avg")) < 1e-5
        assert all(line["logprob_gap"] < 1e-5 for line in run.metrics if line["step"])
    assert work[1000] < work[25] < work[0]


def test_nothing_of_older_weights_is_reused(project):
    for tokens in (0, 1000):
        project.train(
            "train={steps: 4, lr: 0.01, prompts_per_step: 6}", f"output={tokens}", f"train.reuse_tokens={tokens}"
        )
    norms = [[line["grad_norm"] for line in project.lines(f"{tokens}/metrics.jsonl")] for tokens in (0, 1000)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


def test_a_fault_of_the_activation_cache_is_found(project, monkeypatch):
    rows_of = ActivationCache.rows_of
    monkeypatch.setattr(ActivationCache, "rows_of", lambda self, tree: (rows_of(self, tree) - 1).clip(min=0))
    with pytest.raises(RunError, match="log-probs differ"):
        project.train("train.reuse_tokens=1000", "rollout.samples_per_prompt=16")


@pytest.mark.parametrize("slot", range(3))
def test_a_fault_of_the_sampler_in_any_one_group_is_still_found(project, monkeypatch, slot):
    copy_rows = KVCache.copy_rows

    def forgetful(self, *arguments):
        copy_rows(self, *arguments)
        for layer_kv in self.prompts:
            layer_kv.values[slot] = 0

    monkeypatch.setattr(KVCache, "copy_rows", forgetful)
    with pytest.raises(RunError, match="in step 1 the sampler's and the learner's log-probs differ"):
        project.train(
            "train={reuse_tokens: 1000, prompts_per_step: 3}", "rollout={samples_per_prompt: 16, max_new_tokens: 12}"
        )
