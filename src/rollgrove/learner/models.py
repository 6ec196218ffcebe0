"""The models on one rank: the policy, its frozen reference, and the critic."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel

from rollgrove.algorithms.algorithm import Algorithm
from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.learner.fsdp import Sharding, local_shard
from rollgrove.learner.offload import CPUOffloader
from rollgrove.model.activation_checkpointing import checkpoint_layers
from rollgrove.model.capabilities import ModelCapabilities
from rollgrove.model.cpu.activation_cache import ActivationCache
from rollgrove.model.cpu.linear import tune_for_training
from rollgrove.model.policy import Policy, TreePolicy, text_backbone, trained_names
from rollgrove.model.views import with_weights
from rollgrove.plan.budgets import MemoryBudgets


@dataclass(frozen=True)
class LearnerSpec:
    """All that a process needs to build its part of the run."""

    model: PreTrainedModel
    """In another process than the driver's, an outline, whose weights are sent afterwards."""
    capabilities: ModelCapabilities
    dtype: torch.dtype
    config: Config
    budgets: MemoryBudgets
    algorithm: Algorithm
    activation_cache: ActivationCache | None = None
    """Shared with a sampler that reads these very weights."""


class RankModel:
    """A policy over a model, and this rank's rows of its weights, under the model's own names."""

    def __init__(self, model: PreTrainedModel, spec: LearnerSpec, sharding: Sharding) -> None:
        policy = spec.capabilities.policy(model, spec.dtype)
        if isinstance(policy, TreePolicy) and policy.dtype == torch.float32 and sharding.device.type == "cpu":
            tune_for_training(text_backbone(policy.model))
        if spec.budgets.activation_checkpointing and not checkpoint_layers(policy.model):
            raise InputError(
                f"{model.config.model_type} models don't support activation checkpointing. Set "
                "train.activation_checkpointing=false, with shorter sequences if memory needs that."
            )
        paths = {id(weight): path for path, weight in policy.model.named_parameters()}
        names = {name: paths[id(weight)] for name, weight in model.named_parameters()}
        if model.device.type == "meta":
            policy = sharding.shard_policy(policy)
        if len(list(policy.model.parameters())) != len(names):
            raise InputError("this model's layers share weights, so FSDP2 can't split them. Set train.workers=1.")
        self.policy: Policy = policy
        self.weights = {name: policy.model.get_parameter(path) for name, path in names.items()}
        self.trained = {name: self.weights[name] for name in trained_names(model)}
        self.local_shards = {name: local_shard(weight) for name, weight in self.weights.items()}
        """The ones that take the starting model's values."""


def build_critic(spec: LearnerSpec, sharding: Sharding) -> RankModel:
    """The starting model's body, under an output layer of zeros with one row. Frozen weights are not copied."""
    model = with_weights(spec.model, lambda _, w: w.detach().clone() if w.requires_grad else w, trainable=True)
    width = model.get_output_embeddings().weight.shape[1]
    model.set_output_embeddings(nn.utils.skip_init(nn.Linear, width, 1, device=model.device))
    critic = RankModel(model, spec, sharding)
    head = set(critic.policy.model.get_output_embeddings().parameters())
    for name in [name for name, weight in critic.weights.items() if weight in head]:
        critic.local_shards.pop(name).zero_()
    return critic


class FrozenReference:
    """The policy as it was at the start, for passes without a gradient."""

    def __init__(self, actor: RankModel, spec: LearnerSpec, sharding: Sharding) -> None:
        copy = RankModel(spec.model, spec, sharding) if spec.model.device.type == "meta" else None
        self._policy, self.local_shards = (copy.policy, copy.local_shards) if copy else (actor.policy.snapshot(), {})
        self._offloader = CPUOffloader(
            map(local_shard, self._policy.model.parameters() if spec.budgets.offload else ())
        )

    @contextmanager
    def policy(self) -> Iterator[Policy]:
        self._offloader.reload()
        yield self._policy
        self.offload()

    def offload(self) -> None:
        self._offloader.offload()


class LoraReference:
    """Under LoRA: the very same model, with the adapter's first values swapped in."""

    def __init__(self, actor: RankModel) -> None:
        self._actor = actor
        self.local_shards = {name: actor.local_shards[name].clone() for name in actor.trained}

    @contextmanager
    def policy(self) -> Iterator[Policy]:
        self._swap()
        try:
            yield self._actor.policy
        finally:
            self._swap()

    def offload(self) -> None:
        pass

    def _swap(self) -> None:
        for name, waiting in self.local_shards.items():
            self.local_shards[name] = self._actor.local_shards[name].clone()
            self._actor.local_shards[name].copy_(waiting)
        self._actor.policy.refresh_weights()
