"""The models and optimizers of one rank, and the ways in which their tensors are read and written from outside.

Checkpoints, weight syncs and exports all deal in unsharded tensors. A checkpoint key is `kind/weight name`, where the
kind is `weight` or a part of AdamW's state. A meta model is on torch's meta device, and has no weights yet.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from rollgrove.learner.frozen import build_frozen_models
from rollgrove.learner.fsdp import Sharding, local_shard
from rollgrove.learner.models import LearnerSpec, RankModel, build_critic
from rollgrove.learner.optimizer import Optimizer
from rollgrove.model.loading.other_models import Role
from rollgrove.model.policy import Policy
from rollgrove.model.weights import Dtypes, WeightBucket, checksum


class RankState:
    """What a `LearnerWorker` holds between steps. The methods use collectives, so all ranks must call them at once."""

    def __init__(self, spec: LearnerSpec, sharding: Sharding) -> None:
        config = spec.config
        self._spec = spec
        self._sharding = sharding

        self._actor = RankModel(spec.model, spec.capabilities, spec, sharding, spec.budgets.reuse_tokens)
        self._trained_models = [self._actor]
        self._weights = dict(self._actor.weights)
        self.optimizer = Optimizer(self._actor.trained_weights, config.train, sharding, self._actor.tower_weights)
        self._optimizers = [self.optimizer]

        self._frozen = build_frozen_models(self._actor, spec, sharding)

        self._critic: RankModel | None = None
        if config.algorithm.has_critic:
            self._critic = build_critic(spec, sharding)
            self._trained_models.append(self._critic)
            critic_weights = {f"critic/{name}": weight for name, weight in self._critic.trained_weights.items()}
            self._weights |= critic_weights
            self._optimizers.append(Optimizer(critic_weights, config.train, sharding, self._critic.tower_weights))

    @property
    def policy(self) -> Policy:
        return self._actor.policy

    def state_shapes(self) -> dict[str, torch.Size]:
        """Return the unsharded shape of each tensor of a checkpoint, by its checkpoint key."""
        shapes = {}
        for optimizer in self._optimizers:
            for name in optimizer.weights:
                for kind in ("weight", *Optimizer.STATE):
                    shapes[f"{kind}/{name}"] = self._full_shape(f"{kind}/{name}")
        return shapes

    def gather_state(self, dtypes: Dtypes, on_all_ranks: bool = False) -> WeightBucket:
        """Return unsharded tensors by their checkpoint keys. Unless `on_all_ranks`, only rank 0 gets them."""
        state = self._local_state()
        bucket = WeightBucket()
        for key, dtype in dtypes.items():
            full_tensor = self._sharding.gather(state[key].to(dtype), self._full_shape(key))
            if on_all_ranks or self._sharding.rank == 0:
                bucket[key] = full_tensor
        return bucket

    def gather_weights(self, dtypes: Dtypes, on_all_ranks: bool = False) -> WeightBucket:
        """Do the same as `gather_state`, for the policy's weights by their own names."""
        bucket = self.gather_state({f"weight/{name}": dtype for name, dtype in dtypes.items()}, on_all_ranks)
        return WeightBucket(zip(dtypes, bucket.values(), strict=False))

    def load_state(self, bucket: WeightBucket) -> None:
        """Load unsharded tensors by their checkpoint keys."""
        state = self._local_state()
        self.policy.before_weights_change()
        for key, full_tensor in bucket.items():
            state[key].copy_(self._sharding.shard_of(full_tensor))

    def load_initial_weights(self, bucket: WeightBucket, role: Role | None = None) -> None:
        """Fill in the weights of a meta model: that of `role`, or else all that start as the initial model."""
        shards_by_role = {each: model.local_shards for each, model in self._frozen.items()}
        if self._critic:
            shards_by_role["critic"] = self._critic.local_shards
        if role:
            targets = [shards_by_role[role]]
        else:
            copies = [shards for each, shards in shards_by_role.items() if each not in self._spec.other_models]
            targets = [self._actor.local_shards, *copies]
        for shards in targets:
            for name in bucket.keys() & shards.keys():
                shards[name].copy_(self._sharding.shard_of(bucket[name]))

    def checksums(self, dtypes: Dtypes) -> dict[str, int]:
        """Return each weight's checksum. It is computed from the shards, so it also verifies the gather."""
        partial_sums = []
        for name, dtype in dtypes.items():
            weight = self._weights[name]
            first_row = self._sharding.row_range(weight.shape).start
            partial_sums.append(checksum(local_shard(weight), dtype, first_row))
        return dict(zip(dtypes, self._sharding.all_reduce(torch.stack(partial_sums)).tolist(), strict=True))

    def _full_shape(self, key: str) -> torch.Size:
        kind, _, name = key.partition("/")
        return torch.Size() if kind == "step" else self._weights[name].shape

    def _local_state(self) -> Mapping[str, Tensor]:
        state = {f"weight/{name}": local_shard(weight) for name, weight in self._weights.items()}
        for optimizer in self._optimizers:
            state.update(optimizer.state())
        return state
