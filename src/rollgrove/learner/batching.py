"""Splitting the samples of a step into the micro-batches of each rank.

A column is an array with one value for each trained token, such as `old_logprobs` or `advantages`. A weight version is
the number of finished training steps.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rollgrove.algorithms.aggregation import token_weights
from rollgrove.algorithms.algorithm import Algorithm
from rollgrove.learner.packing import pack_micro_batches
from rollgrove.model.policy import TargetSequence
from rollgrove.types import StepParams, TrainSample


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """The samples of one forward and backward pass. Each array is [trained tokens], one sample after another."""

    sequences: list[TargetSequence]
    columns: dict[str, NDArray[np.float32]]
    """The samples' columns, and `loss_weights`: the weight of each token in the loss of the whole update."""
    on_policy: NDArray[np.bool_]
    """True where the sampler's log-prob comes from the step's starting weights, so the learner's must match."""
    sample_indices: list[int]
    """The index of each sample in the list that was split. It is empty in a padding micro-batch."""
    tasks: Sequence[str | None] = ()
    """The task of each sample."""

    @property
    def lengths(self) -> list[int]:
        """The number of trained tokens in each sample."""
        return [len(sequence.target_positions) for sequence in self.sequences]

    @property
    def is_padding(self) -> bool:
        """Whether the micro-batch only exists because FSDP needs the same number of passes on every rank."""
        return not self.sample_indices

    def split(self, max_tokens: int) -> list[tuple["MicroBatch", slice]]:
        """Return smaller micro-batches, each with the slice of this micro-batch's columns that belongs to it."""
        starts = np.cumsum([0, *self.lengths]).tolist()
        pieces = []
        # The sequences are already in packing order, so the indices of each piece are consecutive.
        for indices in pack_micro_batches([sequence.inputs for sequence in self.sequences], max_tokens):
            samples = slice(indices[0], indices[-1] + 1)
            token_slice = slice(starts[samples.start], starts[samples.stop])
            columns = {name: column[token_slice] for name, column in self.columns.items()}
            on_policy = self.on_policy[token_slice]
            piece = MicroBatch(
                self.sequences[samples], columns, on_policy, self.sample_indices[samples], self.tasks[samples]
            )
            pieces.append((piece, token_slice))
        return pieces


@dataclass(frozen=True)
class UpdateLayout:
    """The order of the trained tokens of a whole update, in which some episodes have several branches."""

    sequence_starts: list[int]
    """The position of each sequence's first token, by `MicroBatch.sample_indices`, and then the number of tokens."""
    sample_lengths: list[int]
    """The number of tokens in each episode."""


@dataclass(frozen=True)
class RankBatch:
    """The part of a step that one rank trains on."""

    updates: list[list[MicroBatch]]
    """The micro-batches of each optimizer update."""
    logprob_check: list[MicroBatch]
    """Micro-batches that are not trained. Their log-probs are only compared with the sampler's."""
    layouts: dict[int, UpdateLayout] = field(default_factory=dict)
    """The layout of each update that has an episode with several branches, by its index in `updates`."""


@dataclass(frozen=True)
class StepBatch:
    """A whole step, split across the ranks."""

    rank_batches: list[RankBatch]
    num_tokens: int
    """The number of trained tokens, including those of the skipped samples."""
    num_skipped: int
    """The number of samples that were left out because their gradient is exactly zero."""


@dataclass(frozen=True)
class MicroBatcher:
    algorithm: Algorithm
    max_new_tokens: int
    micro_batch_tokens: int
    num_ranks: int

    def prepare(
        self, updates: Sequence[Sequence[TrainSample]], step_params: StepParams, check_samples: Sequence[TrainSample]
    ) -> StepBatch:
        layouts: dict[int, UpdateLayout] = {}
        rank_batches = [RankBatch(updates=[], logprob_check=[], layouts=layouts) for _ in range(self.num_ranks)]
        num_tokens = 0
        num_skipped = 0
        has_on_policy_token = False
        for number, samples in enumerate(updates):
            episodes = [list(branches) for _, branches in itertools.groupby(samples, lambda each: each.episode_id)]
            lengths = [sum(branch.num_trained_tokens for branch in branches) for branches in episodes]
            # A skipped sample still counts in the denominator, so skipping it does not change the gradient.
            weights = token_weights(self.algorithm.config.aggregation, lengths, self.max_new_tokens)
            kept = [index for index, branches in enumerate(episodes) if any(map(self._has_gradient, branches))]
            sequences = [branch for index in kept for branch in episodes[index]]
            sequence_weights = [weights[index] for index in kept for _ in episodes[index]]
            batches_by_rank = self.split_across_ranks(sequences, sequence_weights, step_params.weight_version)
            for rank_batch, batches in zip(rank_batches, batches_by_rank, strict=True):
                rank_batch.updates.append(batches)
                has_on_policy_token |= any(batch.on_policy.any() for batch in batches)
            if len(sequences) > len(kept):
                starts = np.cumsum([0, *(sequence.num_trained_tokens for sequence in sequences)]).tolist()
                layouts[number] = UpdateLayout(starts, [lengths[index] for index in kept])
            num_tokens += sum(lengths)
            num_skipped += len(episodes) - len(kept)

        # The sampler's log-probs are compared with the learner's in every step, even if no trained token is on-policy.
        if not (step_params.trains_policy and has_on_policy_token):
            batches_by_rank = self.split_across_ranks(check_samples, weight_version=step_params.weight_version)
            for rank_batch, batches in zip(rank_batches, batches_by_rank, strict=True):
                rank_batch.logprob_check.extend(batches)
        return StepBatch(rank_batches, num_tokens, num_skipped)

    def split_across_ranks(
        self, samples: Sequence[TrainSample], loss_weights: Sequence[float] | None = None, weight_version: int = 0
    ) -> list[list[MicroBatch]]:
        """Return the micro-batches of each rank. All ranks get the same number of them."""
        if loss_weights is None:
            loss_weights = [0.0] * len(samples)
        sequences = [TargetSequence.from_sample(sample) for sample in samples]
        inputs = [sequence.inputs for sequence in sequences]

        batches = []
        for indices in pack_micro_batches(inputs, self.micro_batch_tokens, self.num_ranks):
            batch_samples = [samples[index] for index in indices]
            lengths = [sample.num_trained_tokens for sample in batch_samples]
            columns = {"loss_weights": np.repeat([loss_weights[index] for index in indices], lengths)}
            for name in batch_samples[0].columns:
                columns[name] = np.concatenate([sample.columns[name] for sample in batch_samples])
            on_policy = np.repeat([sample.weight_version == weight_version for sample in batch_samples], lengths)
            on_policy &= ~np.isnan(columns["sampler_logprobs"])
            fp32_columns = {name: column.astype(np.float32) for name, column in columns.items()}
            tasks = [sample.task for sample in batch_samples]
            batches.append(MicroBatch([sequences[index] for index in indices], fp32_columns, on_policy, indices, tasks))

        while len(batches) % self.num_ranks:
            batches.append(_padding_like(batches[0]))
        return [batches[rank :: self.num_ranks] for rank in range(self.num_ranks)]

    def _has_gradient(self, sample: TrainSample) -> bool:
        return not self.algorithm.can_skip_zero_advantages or bool(sample.columns["advantages"].any())


def _padding_like(batch: MicroBatch) -> MicroBatch:
    """Return a micro-batch of one dummy token. Its columns match, since they decide which passes a rank runs."""
    sequence = TargetSequence(np.zeros(2, np.int64), np.ones(1, np.int64))
    columns = dict.fromkeys(batch.columns, np.zeros(1, np.float32))
    return MicroBatch([sequence], columns, on_policy=np.zeros(1, np.bool_), sample_indices=[])
