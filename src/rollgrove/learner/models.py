"""The models on one rank: the policy, its frozen reference, and the critic."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn
from transformers import PreTrainedModel

from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.learner.custom import OwnParts
from rollgrove.learner.fsdp import Shards, local
from rollgrove.learner.offload import Parking
from rollgrove.model.activation_checkpointing import recompute_activations
from rollgrove.model.capabilities import Route
from rollgrove.model.cpu.activation_cache import Tape
from rollgrove.model.cpu.linear import tune_for_training
from rollgrove.model.policy import Policy, TreePolicy, text_body, trained_names
from rollgrove.model.views import with_weights
from rollgrove.plan.budgets import Budgets


@dataclass(frozen=True)
class Blueprint:
    """All that a process needs to build its part of the run."""

    model: PreTrainedModel
    """In another process than the driver's, an outline, whose weights are sent afterwards."""
    route: Route
    dtype: torch.dtype
    config: Config
    budgets: Budgets
    own: OwnParts = field(default_factory=OwnParts)
    tape: Tape | None = None
    """Shared with a sampler that reads these very weights."""


class Network:
    """A policy over a model, and this rank's rows of its weights, under the model's own names."""

    def __init__(self, model: PreTrainedModel, blueprint: Blueprint, shards: Shards) -> None:
        policy = blueprint.route.policy(model, blueprint.dtype)
        if isinstance(policy, TreePolicy) and policy.dtype == torch.float32 and shards.device.type == "cpu":
            tune_for_training(text_body(policy.model))
        if blueprint.budgets.activation_checkpointing and not recompute_activations(policy.model):
            raise InputError(
                f"{model.config.model_type} models don't support activation checkpointing. Set "
                "train.activation_checkpointing=false, with shorter sequences if memory needs that."
            )
        paths = {id(weight): path for path, weight in policy.model.named_parameters()}
        names = {name: paths[id(weight)] for name, weight in model.named_parameters()}
        if model.device.type == "meta":
            policy = shards.spread(policy)
        if len(list(policy.model.parameters())) != len(names):
            raise InputError("this model's layers share weights, so FSDP2 can't split them. Set train.workers=1.")
        self.policy: Policy = policy
        self.weights = {name: policy.model.get_parameter(path) for name, path in names.items()}
        self.trained = {name: self.weights[name] for name in trained_names(model)}
        self.rows = {name: local(weight) for name, weight in self.weights.items()}
        """The ones that take the starting model's values."""


def build_critic(blueprint: Blueprint, shards: Shards) -> Network:
    """The starting model's body, under an output layer of zeros with one row. Frozen weights are not copied."""
    model = with_weights(blueprint.model, lambda _, w: w.detach().clone() if w.requires_grad else w, trainable=True)
    width = model.get_output_embeddings().weight.shape[1]
    model.set_output_embeddings(nn.utils.skip_init(nn.Linear, width, 1, device=model.device))
    critic = Network(model, blueprint, shards)
    head = set(critic.policy.model.get_output_embeddings().parameters())
    for name in [name for name, weight in critic.weights.items() if weight in head]:
        critic.rows.pop(name).zero_()
    return critic


class FrozenCopy:
    """The policy as it was at the start, for passes without a gradient."""

    def __init__(self, actor: Network, blueprint: Blueprint, shards: Shards) -> None:
        copy = Network(blueprint.model, blueprint, shards) if blueprint.model.device.type == "meta" else None
        self._policy, self.rows = (copy.policy, copy.rows) if copy else (actor.policy.snapshot(), {})
        self._parking = Parking(map(local, self._policy.model.parameters() if blueprint.budgets.offload else ()))

    @contextmanager
    def policy(self) -> Iterator[Policy]:
        self._parking.fetch()
        yield self._policy
        self.rest()

    def rest(self) -> None:
        self._parking.park()


class StartingAdapter:
    """Under LoRA: the very same model, with the adapter's first values swapped in."""

    def __init__(self, actor: Network) -> None:
        self._actor = actor
        self.rows = {name: actor.rows[name].clone() for name in actor.trained}

    @contextmanager
    def policy(self) -> Iterator[Policy]:
        self._swap()
        try:
            yield self._actor.policy
        finally:
            self._swap()

    def rest(self) -> None:
        pass

    def _swap(self) -> None:
        for name, waiting in self.rows.items():
            self.rows[name] = self._actor.rows[name].clone()
            self._actor.rows[name].copy_(waiting)
        self._actor.policy.refresh_weights()
