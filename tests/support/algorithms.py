"""Mixtures of algorithm settings, and a batch on which to compare their gradients."""

import torch

from rollgrove.config.algorithm import PRESETS
from rollgrove.types import Score, Trajectory
from support.components import Recording, stale_groups
from support.models import tiny_model

OWN_PARTS = """
def ranks(rewards, lengths):
    return [sorted(rewards).index(reward) / length for reward, length in zip(rewards, lengths)]

def reinforce(logprobs, advantages):
    return -advantages * logprobs + logprobs.mean() ** 2

def short(rewards):
    return rewards[1:]

def summed(logprobs):
    return logprobs.sum()

def greedy(rewards, values):
    return rewards
"""


def uneven_batch():
    groups = stale_groups()
    for group in groups:
        group.greedy = Trajectory(), Score(0.4)
        for completion in group.trajectories:
            completion.finish_reason = "length" if len(completion.tokens) == 16 else "stop"
    return groups


RL_PRESETS = [name for name in PRESETS if name not in ("sft", "distill")]
MIXTURES = {
    **{name: [f"algorithm.name={name}"] for name in RL_PRESETS},
    "sequence rejection": ["algorithm={reject_above: 0.1, reject_below: -0.2, kl_coef: 0.3}"],
    "opsm, dppo_kl": ["algorithm={name: dppo, loss: dppo_kl, clip_low: 0.001, reject_by: opsm, reject_above: 0.05}"],
    "reinforce_pp_baseline, token-sum": ["algorithm={advantage: reinforce_pp_baseline, aggregation: token-sum}"],
    "batch scale, entropy, masking": ["algorithm={advantage_scale: batch, entropy_coef: 0.2, mask_truncated: true}"],
    "k1 in the loss": ["algorithm={kl_coef: 0.3, kl_estimator: k1, aggregation: seq-mean-token-sum}"],
    "k2 in the loss": ["algorithm={kl_coef: 0.3, kl_estimator: k2}"],
    "weighted k3, bypass": ["algorithm={kl_coef: 0.3, kl_estimator: k3_weighted, importance: bypass}"],
    "k3 in the reward": ["algorithm={name: ppo, kl_coef: 0.3, kl_estimator: k3, lam: 0.9}"],
    "k1 in the reward": ["algorithm={name: remax, kl_coef: 0.3}"],
    "own parts": ["algorithm={advantage: 'own.py:ranks', loss: 'own.py:reinforce'}"],
}
# With an update this small, Adam can't turn rounding into different weights.
STILL = 1e-9


def disturb(trainer, seed=0):
    """Move policy and critic away from where the reference and a zero head would hide a term."""
    stream = torch.Generator().manual_seed(seed)
    shapes = {key: shape for key, shape in trainer.state_shapes().items() if key.startswith("weight/")}
    weights = trainer.gather_state(dict.fromkeys(shapes, torch.float32), on_all_ranks=True)
    trainer.load_state(
        {key: weights[key] + 0.02 * torch.randn(shape, generator=stream) for key, shape in shapes.items()}
    )


def gradients(settings, budget):
    learner = Recording(tiny_model(), [*settings, "train.max_grad_norm=null"], budget=budget)
    disturb(learner.trainer)
    learner.step([uneven_batch()], STILL)
    keys = [key for key in learner.trainer.state_shapes() if key.startswith("exp_avg/")]
    return torch.cat(
        [each.flatten() for each in learner.trainer.gather_state(dict.fromkeys(keys, torch.float32)).values()]
    )
