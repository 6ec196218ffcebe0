"""An update's groups as micro-batches, without the samples that can't affect the gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollgrove.learner.packing import pack
from rollgrove.model.policy import Scored
from rollgrove.types import Group, Trajectory


@dataclass
class MicroBatch:
    """The tensors have an entry for each token that the policy chose, sample after sample."""

    sequences: list[Scored]
    advantages: Tensor
    sampler_logprobs: Tensor
    old_logprobs: Tensor | None = None
    """Under the weights that the step began with."""


@dataclass(frozen=True)
class Update:
    batches: list[MicroBatch]
    tokens: int
    """The loss's denominator. It includes the skipped samples."""
    skipped: int


def prepare_update(groups: Sequence[Group], budget: int, device: torch.device, *, keep_zeros: bool) -> Update:
    """`keep_zeros` is for a loss, such as KL, that has a gradient where the advantage is 0."""
    samples = [
        (group, trajectory, advantage)
        for group in groups
        for trajectory, advantage in zip(group.trajectories, group.advantages, strict=True)
        if advantage is not None and any(trajectory.loss_mask)
    ]
    live = [sample for sample in samples if keep_zeros or sample[2] != 0]
    tokens = sum(sum(trajectory.loss_mask) for _, trajectory, _ in samples)
    return Update(micro_batches(live, budget, device), tokens, len(samples) - len(live))


def micro_batches(
    samples: Sequence[tuple[Group, Trajectory, float]], budget: int, device: torch.device
) -> list[MicroBatch]:
    sequences = [
        Scored(
            np.concatenate([group.prompt.tokens, trajectory.tokens], dtype=np.int64),
            np.flatnonzero(trajectory.loss_mask) + len(group.prompt.tokens),
        )
        for group, trajectory, _ in samples
    ]
    batches = []
    for members in pack([sequence.inputs for sequence in sequences], budget):
        chosen = [samples[index] for index in members]
        advantages = np.repeat([advantage for *_, advantage in chosen], [len(sequences[i].places) for i in members])
        logprobs = np.concatenate([np.compress(reply.loss_mask, reply.logprobs) for _, reply, _ in chosen])
        columns = torch.tensor(np.stack([advantages, logprobs]), dtype=torch.float32, device=device)
        batches.append(MicroBatch([sequences[index] for index in members], columns[0], columns[1]))
    return batches
