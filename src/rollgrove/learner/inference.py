"""Log-probs from a model that is not being trained, for the held-out loss of `rollgrove eval`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from rollgrove.learner.packing import pack_micro_batches
from rollgrove.model.policy import Policy, TargetSequence
from rollgrove.types import Column, TrainSample
from rollgrove.utils.runtime import Runtime


@dataclass(frozen=True)
class PolicyColumns:
    """Does the learner's `compute_columns` with a policy in this process, and with no optimizer."""

    policy: Policy
    micro_batch_tokens: int
    runtime: Runtime

    async def compute_columns(self, samples: Sequence[TrainSample], names: Collection[Column]) -> None:
        assert set(names) == {"old_logprobs"}, "the other columns need other models"
        await self.runtime.compute(self._add_logprobs, samples)

    @torch.no_grad()
    def _add_logprobs(self, samples: Sequence[TrainSample]) -> None:
        self.policy.refresh_weights()
        sequences = [TargetSequence.from_sample(sample) for sample in samples]
        for indices in pack_micro_batches([sequence.inputs for sequence in sequences], self.micro_batch_tokens):
            self.runtime.check_stop()
            logprobs = self.policy.logprobs([sequences[index] for index in indices], temperature=1.0).cpu().double()
            lengths = [samples[index].num_trained_tokens for index in indices]
            for index, of_sample in zip(indices, logprobs.split(lengths), strict=True):
                samples[index].columns["old_logprobs"] = of_sample.numpy()
