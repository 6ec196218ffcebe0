"""A step's groups as each rank's micro-batches, without the samples that can't affect the gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollgrove.learner.packing import pack
from rollgrove.model.policy import Scored
from rollgrove.types import Group, Trajectory

_Sample = tuple[Group, Trajectory, float]


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """The arrays have an entry for each token that the policy chose, sample after sample."""

    sequences: list[Scored]
    advantages: NDArray[np.float32]
    sampler_logprobs: NDArray[np.float32]
    fresh: NDArray[np.bool_]
    """Whether the sampler's log-prob is that of the very weights that the step begins with."""
    filler: bool = False
    """It counts for nothing, and is there because every rank must make the same passes."""


@dataclass(frozen=True)
class Update:
    batches: list[MicroBatch]
    tokens: int
    """The loss's denominator, over all ranks. It includes the skipped samples."""


@dataclass(frozen=True)
class Share:
    """One rank's part of a step."""

    updates: list[Update]
    checked: list[MicroBatch]
    """Not trained, only compared with the sampler."""


@dataclass(frozen=True)
class Step:
    shares: list[Share]
    skipped: int


@dataclass(frozen=True)
class Batcher:
    budget: int
    ranks: int
    keep_zeros: bool
    """For a loss, such as KL, that has a gradient where the advantage is 0."""

    def prepare(self, groups_by_update: Sequence[Sequence[Group]], version: int, probe: Group | None) -> Step:
        updates: list[list[Update]] = []
        skipped = 0
        for groups in groups_by_update:
            samples = [
                (group, trajectory, advantage)
                for group in groups
                for trajectory, advantage in zip(group.trajectories, group.advantages, strict=True)
                if advantage is not None and any(trajectory.loss_mask)
            ]
            live = [sample for sample in samples if self.keep_zeros or sample[2] != 0]
            tokens = sum(sum(trajectory.loss_mask) for _, trajectory, _ in samples)
            updates.append([Update(batches, tokens) for batches in self._deal(live, version)])
            skipped += len(samples) - len(live)
        # The sampler is checked in every step, even if no trained token can show a fault.
        spare: list[_Sample] = []
        if not any(batch.fresh.any() for ranks in updates for update in ranks for batch in update.batches):
            group = probe or groups_by_update[0][0]
            spare = [(group, reply, 0.0) for reply in group.trajectories[: None if probe else 1]]
        checked = self._deal(spare, version)
        return Step([Share([ranks[rank] for ranks in updates], checked[rank]) for rank in range(self.ranks)], skipped)

    def _deal(self, samples: Sequence[_Sample], version: int) -> list[list[MicroBatch]]:
        sequences = [
            Scored(
                np.concatenate([group.prompt.tokens, trajectory.tokens], dtype=np.int64),
                np.flatnonzero(trajectory.loss_mask) + len(group.prompt.tokens),
            )
            for group, trajectory, _ in samples
        ]
        batches = [
            _micro_batch([samples[index] for index in members], [sequences[index] for index in members], version)
            for members in pack([sequence.inputs for sequence in sequences], self.budget, self.ranks)
        ]
        batches += [_filler() for _ in range(-len(batches) % self.ranks)]
        return [batches[rank :: self.ranks] for rank in range(self.ranks)]


def _micro_batch(samples: Sequence[_Sample], sequences: list[Scored], version: int) -> MicroBatch:
    lengths = [len(sequence.places) for sequence in sequences]
    advantages = np.repeat([advantage for *_, advantage in samples], lengths)
    logprobs = np.concatenate([np.compress(reply.loss_mask, reply.logprobs) for _, reply, _ in samples])
    # A sample that began under older weights has their KV, also for its later tokens.
    fresh = np.repeat([reply.versions[0] == version for _, reply, _ in samples], lengths) & ~np.isnan(logprobs)
    return MicroBatch(sequences, advantages.astype(np.float32), logprobs.astype(np.float32), fresh)


def _filler() -> MicroBatch:
    zero = np.zeros(1, np.float32)
    return MicroBatch([Scored(np.zeros(2, np.int64), np.ones(1, np.int64))], zero, zero, zero != 0, filler=True)
