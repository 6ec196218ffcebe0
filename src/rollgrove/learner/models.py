"""The trained models on one rank: the actor and the critic.

`Policy` is the wrapper that runs a model and returns log-probs. A meta model is on torch's meta device, and has no
weights yet.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollgrove.algorithms.algorithm import Algorithm
from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.learner.fsdp import Sharding, local_shard
from rollgrove.model.activation_checkpointing import checkpoint_layers
from rollgrove.model.capabilities import ModelCapabilities
from rollgrove.model.device import device_tuning
from rollgrove.model.loading.other_models import Role
from rollgrove.model.loading.value_head import add_value_head
from rollgrove.model.policy import Policy, TargetSequence, trained_names
from rollgrove.model.views import with_weights
from rollgrove.model.vision.tower import vision_weights
from rollgrove.plan.budgets import MemoryBudgets


class OtherModelSpec(NamedTuple):
    """A model that is not the actor's. It is always a meta model, and its weights are sent afterwards."""

    model: PreTrainedModel
    capabilities: ModelCapabilities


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
    other_models: Mapping[Role, OtherModelSpec] = field(default_factory=dict)
    """The models of `teacher.path`, `algorithm.kl_reference` and `critic.path`."""

    @property
    def only_loss_needs_reference(self) -> bool:
        """Whether the reference's log-probs are needed for training, but were not yet needed for the advantages."""
        return "reference_logprobs" in self.algorithm.loss_columns - self.algorithm.advantage_columns

    @property
    def has_initial_model_as_reference(self) -> bool:
        return self.algorithm.needs_reference_model and "reference" not in self.other_models


class RankModel:
    """A model on one rank: its `Policy`, and its weights under the names that `transformers` gives them."""

    def __init__(
        self,
        model: PreTrainedModel,
        capabilities: ModelCapabilities,
        spec: LearnerSpec,
        sharding: Sharding,
        reuse_tokens: int = 0,
    ) -> None:
        self._tuning = device_tuning(sharding.device)
        self.policy: Policy = capabilities.policy(model, spec.dtype).for_training(reuse_tokens)
        needs_checkpointing = spec.budgets.activation_checkpointing and trained_names(model)
        if needs_checkpointing and not self.enable_activation_checkpointing():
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
        self.trained_weights = {
            name: self.weights[name] for name in trained_names(model, spec.config.model.train_vision)
        }
        self.tower_weights = {self.weights[name] for name in vision_weights(model)}
        """The weights of the vision tower. Many models leave some of them unused, such as its last layer."""
        self.local_shards = {name: local_shard(weight) for name, weight in self.weights.items()}
        """This rank's shard of each weight that starts with the initial model's value."""

    def enable_activation_checkpointing(self) -> bool:
        """Checkpoint every decoder layer. Return False if the model has no layer that supports it."""
        return checkpoint_layers(self.policy.model, self._tuning.before_checkpointed_layer) > 0


def build_critic(spec: LearnerSpec, sharding: Sharding) -> RankModel:
    """Return the model of `critic.path`, or else a copy of the initial model's backbone with a value head of zeros."""
    if "critic" in spec.other_models:
        other = spec.other_models["critic"]
        return RankModel(other.model, other.capabilities, spec, sharding)

    def copy_if_trained(_name: str, weight: Tensor) -> Tensor:
        return weight.detach().clone() if weight.requires_grad else weight

    model = with_weights(spec.model, copy_if_trained, trainable=True)
    value_head = add_value_head(model)
    critic = RankModel(model, spec.capabilities, spec, sharding)
    for name in value_head:
        critic.local_shards.pop(name).zero_()
    return critic


def within_vocabulary(sequences: Sequence[TargetSequence], model: PreTrainedModel) -> list[TargetSequence]:
    """Return the sequences with id 0 in place of each padding id that the actor has a row for, and `model` has not."""
    num_rows = model.config.get_text_config().vocab_size
    return [each._replace(tokens=np.where(each.tokens < num_rows, each.tokens, 0)) for each in sequences]
