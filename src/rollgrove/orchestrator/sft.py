"""Supervised fine-tuning (SFT) in the training loop: its batches, its trainer and its held-out loss.

A row of the data becomes a group, and each of its demonstrations a trajectory. So a step of SFT is logged, split into
updates and sent to the learner in the same way as a step of RL.
"""

import asyncio
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from rollgrove.data.dataset import PromptDataset
from rollgrove.data.rendering import common_prefix_length
from rollgrove.orchestrator.group_trainer import train_samples_of
from rollgrove.plan.training_plan import Plan
from rollgrove.runs.samples import DecodeFn
from rollgrove.types import (
    Column,
    GenerationRequest,
    Group,
    JsonRecord,
    Learner,
    Metrics,
    Prompt,
    RolloutBatch,
    Sampler,
    Score,
    StepParams,
    TrainSample,
    Trajectory,
)
from rollgrove.utils.runtime import ComputeFn

# The held-out loss is computed for this many rows at a time, which bounds the host memory for a large eval set.
_EVAL_ROWS_AT_ONCE = 1024


def demonstration_group(prompt: Prompt, weight_version: int = 0, decode: DecodeFn | None = None) -> Group:
    """Return a row's demonstrations as a group. Its prompt is the untrained beginning that all of them share."""
    first = prompt.demonstrations[0]
    num_shared = min(demonstration.loss_mask.index(True) for demonstration in prompt.demonstrations)
    for demonstration in prompt.demonstrations[1:]:
        num_shared = common_prefix_length(first.tokens[:num_shared], demonstration.tokens)

    trajectories = []
    for demonstration in prompt.demonstrations:
        tokens = list(demonstration.tokens[num_shared:])
        trajectory = Trajectory(
            tokens=tokens,
            logprobs=[math.nan] * len(tokens),
            loss_mask=list(demonstration.loss_mask[num_shared:]),
            versions=[weight_version] * len(tokens),
            text=str(decode(tokens)) if decode else "",
            finish_reason="stop",
        )
        if demonstration.images != first.images:  # later turns have brought more images
            trajectory.own_images = demonstration.images
        trajectories.append(trajectory)
    shared = replace(prompt, tokens=first.tokens[:num_shared], images=first.images)
    return Group(shared, trajectories, [Score(None)] * len(trajectories))


def _train_samples(groups: Sequence[Group]) -> list[TrainSample]:
    return [sample for index, group in enumerate(groups) for sample in train_samples_of(group, index)]


@dataclass(frozen=True)
class DemonstrationBatches:
    """Implements `BatchSource` with the rows of the data. Nothing is sampled, and nothing runs ahead of its step."""

    plan: Plan
    prompts: Sequence[Prompt]
    decode: DecodeFn
    compute: ComputeFn
    idle_seconds: float = 0.0

    async def next_batch(self, step: int, history: Sequence[JsonRecord]) -> RolloutBatch:
        return await self.compute(self._batch, step)

    def finish_step(self, step: int) -> Metrics:
        return {}

    def state(self, step: int) -> dict[str, Any]:
        return {"pending_visits": []}

    async def cancel_pending(self) -> None:
        """Do nothing, since no work is ever pending."""

    def _batch(self, step: int) -> RolloutBatch:
        prompts = [self.prompts[draw.prompt_index] for draw in self.plan.prompt_draws(step)]
        return RolloutBatch([demonstration_group(prompt, step - 1, self.decode) for prompt in prompts])


@dataclass(frozen=True)
class SftTrainer:
    """Implements `StepTrainer`. There are no advantages to compute, and no sampler to compare log-probs with."""

    learner: Learner
    compute: ComputeFn

    async def train(
        self, updates: Sequence[Sequence[Group]], step_params: StepParams, logprob_check_group: Group | None = None
    ) -> Metrics:
        samples_by_update = [await self.compute(_train_samples, groups) for groups in updates]
        return await self.learner.train(samples_by_update, step_params, check_samples=[])


class DatasetLoss(NamedTuple):
    task: str | None
    name: str
    total: float
    """The sum of the negative log-probs of the assistant's tokens."""
    tokens: int


class ColumnSource(Protocol):
    """The part of `Learner` that the held-out loss needs."""

    async def compute_columns(self, samples: Sequence[TrainSample], names: Collection[Column]) -> None: ...


@dataclass(frozen=True)
class HeldOutLoss:
    """The cross-entropy of the eval sets' demonstrations, from forward passes of the learner."""

    learner: ColumnSource
    compute: ComputeFn

    async def measure(self, datasets: Sequence[PromptDataset]) -> list[DatasetLoss]:
        """Return the loss of each dataset that has demonstrations."""
        return [await self._measure(dataset) for dataset in datasets if dataset.num_demonstrations]

    async def _measure(self, dataset: PromptDataset) -> DatasetLoss:
        groups = (demonstration_group(prompt) for prompt in dataset if prompt.demonstrations)
        total = 0.0
        num_tokens = 0
        while samples := await self.compute(lambda: _train_samples(list(itertools.islice(groups, _EVAL_ROWS_AT_ONCE)))):
            await self.learner.compute_columns(samples, {"old_logprobs"})
            total -= sum(float(sample.columns["old_logprobs"].sum()) for sample in samples)
            num_tokens += sum(sample.num_trained_tokens for sample in samples)
        return DatasetLoss(dataset.task, dataset.name, total, num_tokens)


def loss_metrics(losses: Sequence[DatasetLoss]) -> Metrics:
    """Return the mean loss per token of all datasets, and of each one if a task has several."""
    if not losses:
        return {}
    metrics: Metrics = {"eval/loss": sum(loss.total for loss in losses) / sum(loss.tokens for loss in losses)}
    if len(losses) > len({loss.task for loss in losses}):
        metrics |= {f"eval/set/{loss.name}/loss": loss.total / loss.tokens for loss in losses}
    return metrics


@dataclass
class OnDemandSampler:
    """A `Sampler` that syncs the weights only when it is asked to generate. Under SFT, only an evaluation does that."""

    sampler: Sampler
    _wanted_version: int = 0
    _synced_version: int | None = None
    _holds_memory: bool = False
    _sync_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def tokens_generated(self) -> int:
        return self.sampler.tokens_generated

    async def generate(self, request: GenerationRequest) -> list[Trajectory]:
        async with self._sync_lock:
            if self._synced_version != self._wanted_version:
                await self.sampler.update_weights(self._wanted_version)
                self._synced_version = self._wanted_version
                self._holds_memory = True
        return await self.sampler.generate(request)

    async def release_memory(self) -> None:
        if self._holds_memory:
            await self.sampler.release_memory()
            self._holds_memory = False

    async def update_weights(self, version: int) -> None:
        self._wanted_version = version
