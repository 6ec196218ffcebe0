"""A step's groups as each rank's micro-batches, without the samples that can't affect the gradient."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollgrove.algorithms.losses import token_weights
from rollgrove.config import Config
from rollgrove.learner.packing import pack_micro_batches
from rollgrove.model.policy import TargetSequence
from rollgrove.types import Group, StepParams, TokenTargets, Trajectory


class Sample(NamedTuple):
    prompt: Sequence[int]
    completion: Trajectory
    credit: TokenTargets
    weight: float = 0.0


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """The arrays have an entry for each token that the policy chose, sample after sample."""

    sequences: list[TargetSequence]
    columns: dict[str, NDArray[np.float32]]
    """`weights` in the update's loss, `sampler_logprobs`, and what the samples have of a Credit's fields."""
    on_policy: NDArray[np.bool_]
    """Whether the sampler's log-prob is that of the very weights that the step begins with."""
    sample_indices: list[int]
    """Which of the samples that were dealt. A filler has none: it is there since all ranks make the same passes."""

    @property
    def lengths(self) -> list[int]:
        return [len(sequence.target_positions) for sequence in self.sequences]

    def split(self, max_tokens: int) -> list[tuple["MicroBatch", slice]]:
        """Cut it into smaller micro-batches. Each comes with its rows of the columns."""
        starts = np.cumsum([0, *self.lengths]).tolist()
        pieces = []
        # The sequences are already in the order in which `pack` puts them, so each piece is a run of them.
        for run in pack_micro_batches([sequence.inputs for sequence in self.sequences], max_tokens):
            samples = slice(run[0], run[-1] + 1)
            rows = slice(starts[samples.start], starts[samples.stop])
            columns = {name: column[rows] for name, column in self.columns.items()}
            pieces.append(
                (MicroBatch(self.sequences[samples], columns, self.on_policy[rows], self.sample_indices[samples]), rows)
            )
        return pieces


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a step."""

    updates: list[list[MicroBatch]]
    logprob_check: list[MicroBatch]
    """Not trained, only compared with the sampler."""


@dataclass(frozen=True)
class StepBatch:
    rank_batches: list[RankBatch]
    tokens: int
    """Those of the skipped samples included."""
    skipped: int


def samples_of(groups: Sequence[Group]) -> list[Sample]:
    """Those that have a reward, and a token to train."""
    return [
        Sample(completion.context(group.prompt), completion, credit)
        for group in groups
        for completion, credit, reward in zip(group.trajectories, group.targets, group.rewards, strict=True)
        if reward is not None and any(completion.loss_mask)
    ]


@dataclass(frozen=True)
class MicroBatcher:
    config: Config
    budget: int
    ranks: int

    def prepare(
        self, groups_by_update: Sequence[Sequence[Group]], step_params: StepParams, probe: Group | None
    ) -> StepBatch:
        algorithm = self.config.algorithm
        # These have a gradient where the advantage is 0, or may have.
        kl_loss = algorithm.kl_coef and algorithm.kl_in == "loss"
        keep_zeros = kl_loss or algorithm.entropy_coef or algorithm.has_critic or ":" in algorithm.loss
        updates, tokens, skipped = [], 0, 0
        for groups in groups_by_update:
            samples = [
                sample
                for sample in samples_of(groups)
                if sample.credit.advantages is not None
                and not (algorithm.mask_truncated and sample.completion.finish_reason == "length")
            ]
            lengths = [sum(sample.completion.loss_mask) for sample in samples]
            weights = token_weights(algorithm.aggregation, lengths, self.config.rollout.max_new_tokens)
            weighed = (sample._replace(weight=weight) for sample, weight in zip(samples, weights, strict=True))
            live = [sample for sample in weighed if keep_zeros or np.any(sample.credit.advantages)]
            updates.append(self.split_across_ranks(live, step_params.weight_version))
            tokens, skipped = tokens + sum(lengths), skipped + len(samples) - len(live)
        # The sampler is checked in every step, even if no trained token can show a fault.
        spare = []
        if not (
            step_params.trains_policy and any(b.on_policy.any() for ranks in updates for some in ranks for b in some)
        ):
            group = probe or groups_by_update[0][0]
            completions = group.trajectories[: None if probe else 1]
            spare = [
                Sample(completion.context(group.prompt), completion, TokenTargets())
                for completion in completions
                if any(completion.loss_mask)
            ]
        checked = self.split_across_ranks(spare, step_params.weight_version)
        shares = [RankBatch([ranks[rank] for ranks in updates], checked[rank]) for rank in range(self.ranks)]
        return StepBatch(shares, tokens, skipped)

    def split_across_ranks(self, samples: Sequence[Sample], version: int) -> list[list[MicroBatch]]:
        """For each rank, equally many."""
        sequences = [
            TargetSequence(
                np.concatenate([prompt, completion.tokens], dtype=np.int64),
                np.flatnonzero(completion.loss_mask) + len(prompt),
            )
            for prompt, completion, *_ in samples
        ]
        batches = [
            _micro_batch([samples[at] for at in members], [sequences[at] for at in members], members, version)
            for members in pack_micro_batches([sequence.inputs for sequence in sequences], self.budget, self.ranks)
        ]
        batches += [_filler(batches[0]) for _ in range(-len(batches) % self.ranks)]
        return [batches[rank :: self.ranks] for rank in range(self.ranks)]


def _micro_batch(
    samples: Sequence[Sample], sequences: list[TargetSequence], members: list[int], version: int
) -> MicroBatch:
    lengths = [len(sequence.target_positions) for sequence in sequences]
    columns = {
        "weights": np.repeat([sample.weight for sample in samples], lengths),
        "sampler_logprobs": np.concatenate(
            [np.compress(each.completion.loss_mask, each.completion.logprobs) for each in samples]
        ),
        **{
            name: np.concatenate([getattr(sample.credit, name) for sample in samples])
            for name in (field.name for field in fields(TokenTargets))
            if getattr(samples[0].credit, name) is not None
        },
    }
    # A sample that began under older weights has their KV, also for its later tokens.
    fresh = np.repeat([sample.completion.versions[0] == version for sample in samples], lengths)
    fresh &= ~np.isnan(columns["sampler_logprobs"])
    return MicroBatch(sequences, {name: each.astype(np.float32) for name, each in columns.items()}, fresh, members)


def _filler(like: MicroBatch) -> MicroBatch:
    """It has the same columns, which decide what passes a rank makes."""
    columns = dict.fromkeys(like.columns, np.zeros(1, np.float32))
    return MicroBatch([TargetSequence(np.zeros(2, np.int64), np.ones(1, np.int64))], columns, np.zeros(1, np.bool_), [])
