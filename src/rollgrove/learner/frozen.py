"""The frozen models on one rank: the reference model of the KL term, and the teacher of distillation.

`Policy` is the wrapper that runs a model and returns log-probs. A meta model is on torch's meta device, and has no
weights yet.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rollgrove.learner.fsdp import Sharding, local_shard
from rollgrove.learner.models import LearnerSpec, RankModel, within_vocabulary
from rollgrove.learner.offload import CPUOffloader
from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.lm_head import TokenGradFn
from rollgrove.model.loading.other_models import Role
from rollgrove.model.policy import Policy, TargetSequence
from rollgrove.model.upload import upload
from rollgrove.types import Column

FROZEN_COLUMNS: dict[Column, Role] = {"reference_logprobs": "reference", "teacher_logprobs": "teacher"}
"""The per-token arrays that frozen models compute, each with its model."""

# The log-prob of a padding id that the policy has sampled, and for which a frozen model has no row. It is finite, and
# lower than that of any token that is sampled in practice, so the policy learns to avoid the id.
MISSING_TOKEN_LOGPROB = -30.0


class FrozenModel:
    """A model with weights of its own, which are in host memory between its passes if the run offloads."""

    def __init__(self, policy: Policy, local_shards: dict[str, Tensor], offload: bool) -> None:
        self._policy = policy
        self.local_shards = local_shards
        """This rank's shard of each weight that has yet to be filled in."""
        offloaded_weights = list(policy.model.parameters()) if offload else []
        self._offloader = CPUOffloader(local_shard(weight) for weight in offloaded_weights)

    @contextmanager
    def policy(self) -> Iterator[Policy]:
        """Yield the model's policy, with its weights on the device."""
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


def build_frozen_models(
    actor: RankModel, spec: LearnerSpec, sharding: Sharding
) -> dict[Role, FrozenModel | LoraReference]:
    """Return the reference model and the teacher, as far as the run has them."""
    models: dict[Role, FrozenModel | LoraReference] = {}
    if spec.has_initial_model_as_reference:
        models["reference"] = _initial_model_as_reference(actor, spec, sharding)
    for role, other in spec.other_models.items():
        if role != "critic":
            model = RankModel(other.model, other.capabilities, spec, sharding)
            policy = _AnyTokenPolicy(model.policy.model, spec.dtype, model.policy)
            models[role] = FrozenModel(policy, model.local_shards, spec.budgets.offload)
    return models


def _initial_model_as_reference(actor: RankModel, spec: LearnerSpec, sharding: Sharding) -> FrozenModel | LoraReference:
    if spec.config.model.lora is not None:
        return LoraReference(actor)
    if spec.model.device.type == "meta":  # the actor has no weights to copy yet
        copy = RankModel(spec.model, spec.capabilities, spec, sharding)
        return FrozenModel(copy.policy, copy.local_shards, spec.budgets.offload)
    return FrozenModel(actor.policy.snapshot(), {}, spec.budgets.offload)


@dataclass(frozen=True)
class _AnyTokenPolicy(Policy):
    """A policy that also scores the ids beyond its embedding table. The actor's table may have more padding rows."""

    inner: Policy

    def logprobs(
        self,
        sequences: Sequence[TargetSequence],
        temperature: float,
        entropy: bool = False,
        token_grad_fn: TokenGradFn | None = None,
    ) -> Tensor:
        readable = within_vocabulary(sequences, self.model)
        logprobs = self.inner.logprobs(readable, temperature, entropy, token_grad_fn)
        is_missing = _targets(readable) != _targets(sequences)
        return logprobs.masked_fill(upload(is_missing, self.device), MISSING_TOKEN_LOGPROB)


def _targets(sequences: Sequence[TargetSequence]) -> Indices:
    return np.concatenate([sequence.tokens[sequence.target_positions] for sequence in sequences])
