"""The models on one rank: the actor, the reference model, and the critic.

`Policy` is the wrapper that runs a model and returns log-probs. All three models use it. A meta model is on torch's
meta device, and has no weights yet.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollgrove.algorithms.algorithm import Algorithm
from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.learner.fsdp import Sharding, local_shard
from rollgrove.learner.offload import CPUOffloader
from rollgrove.model.activation_checkpointing import checkpoint_layers
from rollgrove.model.capabilities import ModelCapabilities
from rollgrove.model.device import device_tuning
from rollgrove.model.policy import Policy, trained_names
from rollgrove.model.views import with_weights
from rollgrove.plan.budgets import MemoryBudgets


@dataclass(frozen=True)
class LearnerSpec:
    """Everything that a process needs to build its rank of the learner."""

    model: PreTrainedModel
    """The initial model. A Ray worker gets a meta model, and the weights are sent to it afterwards."""
    capabilities: ModelCapabilities
    dtype: torch.dtype
    config: Config
    budgets: MemoryBudgets
    """The memory settings, such as the micro-batch size, activation checkpointing and offloading."""
    algorithm: Algorithm


class RankModel:
    """A model on one rank: its `Policy`, and its weights under the names that `transformers` gives them."""

    def __init__(self, model: PreTrainedModel, spec: LearnerSpec, sharding: Sharding, reuse_tokens: int = 0) -> None:
        self._tuning = device_tuning(sharding.device)
        self.policy: Policy = spec.capabilities.policy(model, spec.dtype).for_training(reuse_tokens)
        if spec.budgets.activation_checkpointing and not self.enable_activation_checkpointing():
            raise InputError(
                f"{model.config.model_type} models don't support activation checkpointing. Set "
                "train.activation_checkpointing=false, and use shorter sequences if memory is short."
            )

        # `policy.model` is a second module tree that shares the weights of `model`. It wraps some modules, so a
        # weight's path in it can differ from the weight's name in `model`.
        path_by_id = {id(weight): path for path, weight in self.policy.model.named_parameters()}
        path_by_name = {name: path_by_id[id(weight)] for name, weight in model.named_parameters()}
        if model.device.type == "meta":
            self.policy = sharding.shard_policy(self.policy)
        if len(list(self.policy.model.parameters())) != len(path_by_name):
            raise InputError("this model's layers share weights, so FSDP2 can't split them. Set train.workers=1.")

        self.weights = {name: self.policy.model.get_parameter(path) for name, path in path_by_name.items()}
        self.trained_weights = {name: self.weights[name] for name in trained_names(model)}
        self.local_shards = {name: local_shard(weight) for name, weight in self.weights.items()}
        """This rank's shard of each weight that starts with the initial model's value."""

    def enable_activation_checkpointing(self) -> bool:
        """Checkpoint every decoder layer. Return False if the model has no layer that supports it."""
        return checkpoint_layers(self.policy.model, self._tuning.before_checkpointed_layer) > 0


def build_critic(spec: LearnerSpec, sharding: Sharding) -> RankModel:
    """Return a copy of the initial model's backbone with a value head of zeros. Frozen weights are not copied."""

    def copy_if_trained(_name: str, weight: Tensor) -> Tensor:
        return weight.detach().clone() if weight.requires_grad else weight

    model = with_weights(spec.model, copy_if_trained, trainable=True)
    hidden_size = model.get_output_embeddings().weight.shape[1]
    model.set_output_embeddings(nn.utils.skip_init(nn.Linear, hidden_size, 1, device=model.device))
    critic = RankModel(model, spec, sharding)
    value_head = set(critic.policy.model.get_output_embeddings().parameters())
    for name, weight in critic.weights.items():
        if weight in value_head:
            critic.local_shards.pop(name).zero_()
    return critic


class FrozenReference:
    """The reference model of full fine-tuning: a frozen copy of the initial policy."""

    def __init__(self, actor: RankModel, spec: LearnerSpec, sharding: Sharding) -> None:
        self.local_shards: dict[str, Tensor] = {}
        if spec.model.device.type == "meta":  # the actor has no weights to copy yet
            copy = RankModel(spec.model, spec, sharding)
            self._policy = copy.policy
            self.local_shards = copy.local_shards
        else:
            self._policy = actor.policy.snapshot()
        offloaded_weights = list(self._policy.model.parameters()) if spec.budgets.offload else []
        self._offloader = CPUOffloader(local_shard(weight) for weight in offloaded_weights)

    @contextmanager
    def policy(self) -> Iterator[Policy]:
        """Yield the reference policy, with its weights on the device."""
        self._offloader.reload()
        yield self._policy
        self.offload()

    def offload(self) -> None:
        self._offloader.offload()


class LoraReference:
    """The reference model under LoRA: the actor itself, with the adapter's initial weights swapped in."""

    def __init__(self, actor: RankModel) -> None:
        self._actor = actor
        self.local_shards = {name: actor.local_shards[name].clone() for name in actor.trained_weights}

    @contextmanager
    def policy(self) -> Iterator[Policy]:
        self._swap_adapters()
        try:
            yield self._actor.policy
        finally:
            self._swap_adapters()

    def offload(self) -> None:
        """Do nothing, since the adapter's initial weights are small."""

    def _swap_adapters(self) -> None:
        for name, inactive in self.local_shards.items():
            self.local_shards[name] = self._actor.local_shards[name].clone()
            self._actor.local_shards[name].copy_(inactive)
        self._actor.policy.refresh_weights()
