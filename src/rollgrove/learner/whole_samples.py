"""Objectives that judge a whole sample, such as GSPO's, for episodes whose branches are in different micro-batches.

All branches of an episode may not fit into one pass. So the update takes two rounds. The first computes the policy's
outputs without a gradient. From those, every rank computes the loss of the whole update, and its gradient with respect
to the outputs. The second round sends that gradient back through the model, one micro-batch at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollgrove.learner.batching import MicroBatch, UpdateLayout
from rollgrove.learner.objective import PolicyObjective
from rollgrove.model.lm_head import TokenGradFn
from rollgrove.model.upload import upload

_GRADIENTS = ("logprobs_gradient", "entropy_gradient")


@dataclass(frozen=True)
class KnownGradient:
    """The objective of the second round: its gradient is the one that `add_output_gradients` has put in the columns."""

    needs_entropy: bool

    def __call__(
        self, outputs: Tensor, columns: Mapping[str, Tensor], lengths: Sequence[int]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return (outputs * self._gradient(columns)).sum(), {}

    def token_grad_fn(self, columns: Mapping[str, Tensor], lengths: Sequence[int]) -> TokenGradFn:
        gradient = self._gradient(columns)
        return lambda token_indices, _: gradient[:, token_indices]

    def _gradient(self, columns: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([columns[name] for name in _GRADIENTS if name in columns])


def add_output_gradients(
    objective: PolicyObjective,
    layout: UpdateLayout,
    outputs: Mapping[MicroBatch, Tensor],
    columns: Mapping[MicroBatch, dict[str, Tensor]],
    all_reduce: Callable[[Tensor], Tensor],
) -> dict[str, Tensor]:
    """Add the loss's gradient to the columns of this rank's micro-batches. Return the whole update's metric sums.

    `outputs` has the log-probs [1, tokens] of each micro-batch of the update, or its log-probs and entropy [2, tokens].
    """
    first_batch, first_outputs = next(iter(outputs.items()))
    positions = {
        batch: upload(_token_positions(layout, batch), first_outputs.device)
        for batch in outputs
        if not batch.is_padding
    }

    def join(parts: Mapping[MicroBatch, Tensor]) -> Tensor:
        """Return [tokens of the update], from the parts that the micro-batches of all ranks have."""
        joined = first_outputs.new_zeros(sum(layout.sample_lengths))
        for batch, indices in positions.items():
            joined[indices] = parts[batch]
        return all_reduce(joined)

    names = sorted(columns[first_batch].keys() - _GRADIENTS)  # in the same order on all ranks
    all_columns = {name: join({batch: columns[batch][name] for batch in outputs}) for name in names}
    rows = [join({batch: outputs[batch][row] for batch in outputs}) for row in range(len(first_outputs))]
    with torch.enable_grad():
        all_outputs = torch.stack(rows).requires_grad_()
        loss, sums = objective(all_outputs, all_columns, layout.sample_lengths)
        (gradient,) = torch.autograd.grad(loss, all_outputs)

    for batch, indices in positions.items():
        columns[batch].update(zip(_GRADIENTS, gradient[:, indices], strict=False))
    return sums


def _token_positions(layout: UpdateLayout, batch: MicroBatch) -> NDArray[np.int64]:
    """Return the position of each trained token of the micro-batch among those of the update."""
    starts = layout.sequence_starts
    return np.concatenate([np.arange(starts[index], starts[index + 1]) for index in batch.sample_indices])
