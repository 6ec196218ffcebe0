"""What one rank collects during a training step: per-token columns, and the sums from which the metrics are made.

A column is an array with one value for each trained token, such as `old_logprobs` or `advantages`. `metrics.py`
combines the sums of all ranks.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollgrove.learner.batching import MicroBatch, RankBatch
from rollgrove.learner.metrics import RankMetrics, TaskLoss
from rollgrove.model.policy import TokenMasks
from rollgrove.model.upload import upload

_Mask = NDArray[np.bool_]


class StepState:
    """The state of the training step in progress."""

    def __init__(self, rank_batch: RankBatch, device: torch.device) -> None:
        self._device = device
        self.rank_batch = rank_batch
        self.trained_batches = [batch for update in rank_batch.updates for batch in update]
        self.columns = {batch: self._upload_columns(batch) for batch in rank_batch.logprob_check + self.trained_batches}
        """The columns of each micro-batch, on the device. The step adds the log-probs that it computes."""
        self.separately_checked: dict[MicroBatch, TokenMasks] = {}
        """Subsets of tokens whose log-probs are also compared separately. See `Policy.training_pass`."""
        self.sums: dict[str, list[Tensor]] = defaultdict(list)
        """The sums of each pass. They stay on the device until the step ends, so that the host never waits for them."""

    def add_sums(self, sums: Mapping[str, Tensor]) -> None:
        for name, value in sums.items():
            self.sums[name].append(value)

    def add_logprob_gaps(self, batch: MicroBatch, logprobs: Tensor, token_sets: Mapping[str, _Mask]) -> None:
        """Sum |`logprobs` − the sampler's log-probs| over the on-policy tokens of each named set."""
        gaps = (logprobs - self.columns[batch]["sampler_logprobs"]).abs()
        masks = upload(np.vstack(list(token_sets.values())) & batch.on_policy, self._device)
        for name, mask in zip(token_sets, masks, strict=True):
            self.add_sums({f"gap/{name}": torch.where(mask, gaps, 0).sum(), f"compared/{name}": mask.sum()})

    def finish(self, grad_norms: list[float], critic_grad_norms: list[float], is_sft: bool) -> RankMetrics:
        """Make the last measurements, and bring all sums to the host."""
        task_losses = []
        if is_sft:
            task_losses = self._cross_entropies()
        else:
            self._compare_old_logprobs()
        ratios = self.sums.pop("max_importance_ratio", None)
        max_importance_ratio = float(torch.stack(ratios).max()) if ratios else 0.0
        sums = {name: float(torch.stack(values).sum()) for name, values in self.sums.items()}
        return RankMetrics(sums, max_importance_ratio, grad_norms, critic_grad_norms, task_losses)

    def _upload_columns(self, batch: MicroBatch) -> dict[str, Tensor]:
        return {name: upload(column.copy(), self._device) for name, column in batch.columns.items()}

    def _compare_old_logprobs(self) -> None:
        """Add the gaps of all on-policy tokens as set 0, and those of each separately checked subset."""
        for batch, columns in self.columns.items():
            if "old_logprobs" in columns:
                masks = [batch.on_policy, *self.separately_checked.get(batch, ())]
                token_sets = {str(number): mask for number, mask in enumerate(masks)}
                self.add_logprob_gaps(batch, columns["old_logprobs"], token_sets)

    def _cross_entropies(self) -> list[TaskLoss]:
        """Return the loss of each sample, from the log-probs of the first pass that has trained on it."""
        losses = []
        for batch, columns in self.columns.items():
            if not batch.is_padding:
                logprobs = columns["old_logprobs"].cpu().double().split(batch.lengths)
                for task, of_sample in zip(batch.tasks, logprobs, strict=True):
                    losses.append(TaskLoss(task, -float(of_sample.sum()), len(of_sample)))
        return losses
