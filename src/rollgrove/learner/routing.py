"""The learner's side of routing in a mixture of experts: comparing its experts with the sampler's, and replaying those.

A prefix tree packs a micro-batch into one row, in which a prefix that samples share appears once. On the fallback path
a micro-batch has one sample, so the row is that sample.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollgrove.errors import RunError
from rollgrove.learner.batching import MicroBatch
from rollgrove.model.attention.prefix_tree import Indices, PrefixTree, build_prefix_tree
from rollgrove.model.experts.replay import RoutingReplay
from rollgrove.model.experts.routing import ChosenExperts, RoutingRecorder, routing_digests
from rollgrove.model.policy import Policy, TargetSequence, predicting_indices
from rollgrove.model.upload import upload
from rollgrove.model.vision.tower import text_backbone
from rollgrove.types import TrainSample
from rollgrove.utils.images import with_image_keys
from rollgrove.utils.routing import Routing, RoutingValues


class LearnerRouting:
    """The routing of the actor on one rank. It does nothing for a dense model, or for samples without a record."""

    def __init__(self, policy: Policy, replay: bool) -> None:
        decoder = text_backbone(policy.model)
        self._device = policy.device
        self._recorder = RoutingRecorder(decoder)
        self._replay = RoutingReplay(decoder) if replay else None

    @contextmanager
    def actor_pass(self, batch: MicroBatch, sums: Mapping[str, list[Tensor]] | None = None) -> Iterator[None]:
        """Return the context for a forward pass of the actor, and for its backward pass, which may recompute layers.

        Pass `sums` only if the actor has the step's starting weights. It gets the numbers of on-policy tokens that were
        compared, and of those for which the learner's routers chose other experts than the sampler's.
        """
        has_record = any(sequence.routing for sequence in batch.sequences)
        if not (has_record and self._recorder.layers) or (sums is None and self._replay is None):
            yield
            return

        tree = build_prefix_tree([sequence.inputs for sequence in batch.sequences])
        with self._choosing(tree, batch.sequences) as own_choice:
            yield
        own_experts = own_choice.tensor()
        if own_experts is None or len(own_choice) != len(self._recorder.layers):
            raise RunError("some routers of the model did not choose as expected. Please report this.")
        if sums is not None and len(own_experts) == len(tree.tokens):  # LongRoPE can take a second, shorter pass
            for name, value in self._compare(own_experts, tree, batch).items():
                sums[name].append(value)

    def _choosing(self, tree: PrefixTree, sequences: Sequence[TargetSequence]) -> AbstractContextManager[ChosenExperts]:
        if self._replay is None:
            return self._recorder.recording()
        records = [(sequence.routing, path) for sequence, path in zip(sequences, tree.paths, strict=True)]
        experts, is_recorded = _experts_in_tree(tree, records)
        return self._replay.replaying(upload(experts, self._device), upload(is_recorded, self._device))

    def _compare(self, own_experts: Tensor, tree: PrefixTree, batch: MicroBatch) -> dict[str, Tensor]:
        """Compare the experts of the tokens that predict the targets. The sums stay on the device."""
        recorded = upload(np.concatenate([_of_predictions(sequence) for sequence in batch.sequences]), self._device)
        expected = recorded if self._replay is None else routing_digests(recorded)
        actual = routing_digests(own_experts[upload(predicting_indices(tree, batch.sequences), self._device)])
        on_policy = upload(batch.on_policy.copy(), self._device)
        return {"routing/compared": on_policy.sum(), "routing/different": (on_policy & (actual != expected)).sum()}


def _experts_in_tree(
    tree: PrefixTree, records: Sequence[tuple[Routing | None, Indices]]
) -> tuple[RoutingValues, NDArray[np.bool_]]:
    """Return the experts of the tree's tokens, and which tokens have any. Each record comes with its sequence's path.

    Where records overlap, the last one counts.
    """
    example = next(routing.values for routing, _ in records if routing)
    experts = np.zeros((len(tree.tokens), *example.shape[1:]), example.dtype)
    is_recorded = np.zeros(len(tree.tokens), np.bool_)
    for routing, path in records:
        if routing:
            count = np.searchsorted(routing.positions, len(path))  # a path may end at the sequence's last target
            indices = path[routing.positions[:count]]
            experts[indices] = routing.values[:count]
            is_recorded[indices] = True
    return experts, is_recorded


def _of_predictions(sequence: TargetSequence) -> RoutingValues:
    """Return the record of the token before each target. The sampler has computed all of those."""
    assert sequence.routing is not None
    positions, values = sequence.routing
    return values[np.searchsorted(positions, sequence.target_positions - 1)]


def with_shared_routing(samples: Sequence[TrainSample]) -> list[TrainSample]:
    """Return the samples with the same experts for each token that they share. Digests are left as they are.

    The learner computes a shared token once, so it can have only one routing. Choosing that for the whole step, and not
    for each micro-batch, keeps the gradient the same for every split. The record of the newest weights counts. A sample
    also gains the record of a prefix that the sampler computed for another sample, and then took from its cache.
    """
    if not any(sample.routing and sample.routing.has_experts for sample in samples):
        return list(samples)
    tree = build_prefix_tree([with_image_keys(sample.tokens, sample.images) for sample in samples])
    oldest_first = sorted(range(len(samples)), key=lambda index: samples[index].weight_version or 0)
    experts, is_recorded = _experts_in_tree(
        tree, [(samples[index].routing, tree.paths[index]) for index in oldest_first]
    )

    shared = []
    for sample, path in zip(samples, tree.paths, strict=True):
        positions = np.flatnonzero(is_recorded[path]).astype(np.int32)
        shared.append(replace(sample, routing=Routing(positions, experts[path[positions]])))
    return shared
