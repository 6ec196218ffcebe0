"""One rank of the learner: the passes, the loss and the optimizer. Every method is called on all ranks at once."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollgrove.algorithms.importance import bounded, importance_ratios
from rollgrove.algorithms.losses import clipped_policy_loss, k3
from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.learner.batches import MicroBatch, Share
from rollgrove.learner.offload import Parking
from rollgrove.learner.optimizer import Optimizer
from rollgrove.learner.shards import Shards, local
from rollgrove.model.linear import tune_for_training
from rollgrove.model.memory import Budgets
from rollgrove.model.policy import Policy, TreePolicy, text_body, trained_names
from rollgrove.model.probe import Route
from rollgrove.model.views import recompute_activations
from rollgrove.model.weights import Bucket, Dtypes, checksum


@dataclass(frozen=True)
class Blueprint:
    """All that a process needs to build its part of the run."""

    model: PreTrainedModel
    """In another process than the driver's, an outline, whose weights are sent afterwards."""
    route: Route
    dtype: torch.dtype
    config: Config
    budgets: Budgets


@dataclass(frozen=True)
class Report:
    """Of one rank's share of a step."""

    sums: dict[str, float]
    largest_ratio: float
    norms: list[float]


class Trainer:
    def __init__(self, blueprint: Blueprint, shards: Shards, check_stop: Callable[[], None] = lambda: None) -> None:
        model, config = blueprint.model, blueprint.config
        self._config, self._shards, self._check_stop = config, shards, check_stop
        self._offload = blueprint.budgets.offload
        self._shapes = {name: weight.shape for name, weight in model.named_parameters()}
        trained = trained_names(model)
        self._reference: Policy | None = None
        self._frozen: dict[str, nn.Parameter] = {}
        if config.algorithm.kl_coef and model.device.type == "meta":
            self._reference, self._frozen = self._build(blueprint)
        self._policy, self._weights = self._build(blueprint)
        if config.algorithm.kl_coef and self._reference is None:
            self._reference = self._policy.snapshot()
        self._parking = Parking(map(local, self._reference.model.parameters() if self._reference else ()))
        self.optimizer = Optimizer({name: self._weights[name] for name in trained}, config.train, shards)
        self.mid_step = False
        self.passes = 0

    def _build(self, blueprint: Blueprint) -> tuple[Policy, dict[str, nn.Parameter]]:
        """A policy, and its weights under the model's own names."""
        model = blueprint.model
        policy = blueprint.route.policy(model, blueprint.dtype)
        if isinstance(policy, TreePolicy) and policy.dtype == torch.float32 and self._shards.device.type == "cpu":
            tune_for_training(text_body(policy.model))
        if blueprint.budgets.activation_checkpointing and not recompute_activations(policy.model):
            raise InputError(
                f"{model.config.model_type} models don't support activation checkpointing. Set "
                "train.activation_checkpointing=false, with shorter sequences if memory needs that."
            )
        paths = {id(weight): path for path, weight in policy.model.named_parameters()}
        names = {name: paths[id(weight)] for name, weight in model.named_parameters()}
        if model.device.type == "meta":
            policy = self._shards.spread(policy)
        if len(list(policy.model.parameters())) != len(names):
            raise InputError("this model's layers share weights, so FSDP2 can't split them. Set train.workers=1.")
        return policy, {name: policy.model.get_parameter(path) for name, path in names.items()}

    def train(self, share: Share, lr: float) -> Report:
        self._parking.fetch()
        self.optimizer.move_moments(self._shards.device)
        # Under the weights that the step begins with. The first update's own forward pass gives them for free.
        old: dict[MicroBatch, Tensor] = {}
        for batch in (*share.checked, *(batch for update in share.updates[1:] for batch in update.batches)):
            with torch.no_grad():
                old[batch] = self._logprobs(self._policy, batch)

        measures: dict[str, list[Tensor]] = defaultdict(list)
        norms: list[float] = []
        try:
            for update in share.updates:
                self.optimizer.begin()
                for batch in update.batches:
                    for name, value in self._backward(batch, old, update.tokens).items():
                        measures[name].append(value)
                self.mid_step = True
                norms.append(self.optimizer.step(lr))
        finally:
            self.optimizer.clear()
        for batch, logprobs in old.items():
            gaps = (logprobs.cpu() - torch.from_numpy(batch.sampler_logprobs.copy()))[batch.fresh.nonzero()[0]].abs()
            measures["gap"].append(gaps.sum())
            measures["fresh"].append(torch.tensor(len(gaps)))
        largest = max(map(float, measures.pop("largest_ratio", [])), default=0.0)
        report = Report({name: float(torch.stack(values).sum()) for name, values in measures.items()}, largest, norms)
        self.mid_step = False
        self.rest()
        return report

    def rest(self) -> None:
        """Leave the device to a sampler, which may be another process."""
        if self._offload:
            self.optimizer.move_moments(torch.device("cpu"))
            self._parking.park()
        if self._shards.device.type == "cuda" and self._config.rollout.engine == "vllm":
            torch.cuda.empty_cache()

    def score(self, tokens: Sequence[int]) -> list[float]:
        return self._policy.score(tokens)

    def read(self, dtypes: Dtypes, everywhere: bool = False) -> Bucket:
        """Whole tensors, by their keys in a checkpoint. Only the first rank keeps them, unless `everywhere`."""
        state, bucket = self._state(), Bucket()
        for key, dtype in dtypes.items():
            kind, _, name = key.partition("/")
            whole = self._shards.whole(state[key].to(dtype), torch.Size() if kind == "step" else self._shapes[name])
            if everywhere or self._shards.rank == 0:
                bucket[key] = whole
        return bucket

    def weights(self, dtypes: Dtypes, everywhere: bool = False) -> Bucket:
        bucket = self.read({f"weight/{name}": dtype for name, dtype in dtypes.items()}, everywhere)
        return Bucket(zip(dtypes, bucket.values(), strict=False))

    def write(self, bucket: Bucket) -> None:
        state = self._state()
        for key, whole in bucket.items():
            state[key].copy_(self._shards.part(whole))

    def fill(self, bucket: Bucket) -> None:
        """Give an outline's weights, and its reference, their starting values."""
        for weights in filter(None, (self._weights, self._frozen)):
            for name, whole in bucket.items():
                local(weights[name]).copy_(self._shards.part(whole))

    def checksums(self, dtypes: Dtypes) -> dict[str, int]:
        """From the shards where they lie, so that they also vouch for the gathering."""
        sums = [
            checksum(local(self._weights[name]), dtype, self._shards.rows(self._shapes[name]).start)
            for name, dtype in dtypes.items()
        ]
        return dict(zip(dtypes, self._shards.sum(torch.stack(sums)).tolist(), strict=True))

    def _state(self) -> Mapping[str, Tensor]:
        return {f"weight/{name}": local(weight) for name, weight in self._weights.items()} | dict(
            self.optimizer.state()
        )

    @torch.enable_grad()
    def _backward(self, batch: MicroBatch, old: dict[MicroBatch, Tensor], tokens: int) -> dict[str, Tensor]:
        """Add this micro-batch's share to the gradient of an update of `tokens` tokens."""
        algorithm, importance = self._config.algorithm, self._config.importance
        with torch.no_grad():
            reference = None if self._reference is None else self._logprobs(self._reference, batch)
        logprobs = self._logprobs(self._policy, batch)
        if batch.filler:
            (logprobs.sum() * 0).backward()
            return {}
        old_logprobs, advantages = old.setdefault(batch, logprobs.detach()), logprobs.new_tensor(batch.advantages)
        losses, clipped = clipped_policy_loss(
            logprobs, old_logprobs, advantages, algorithm.clip_low, algorithm.clip_high
        )
        measures = {"clipped": clipped.sum(), "tokens": torch.tensor(len(losses))}
        if importance != "none":
            lengths = [len(s.places) for s in batch.sequences] if algorithm.importance_level == "sequence" else None
            ratios = importance_ratios(old_logprobs, logprobs.new_tensor(batch.sampler_logprobs), lengths)
            weights, outside = bounded(ratios, importance, algorithm.importance_min, algorithm.importance_max)
            losses = losses * weights
            measures |= {"weight": weights.sum(), "outside": outside.sum(), "largest_ratio": ratios.max()}
        if reference is not None:
            kl = k3(logprobs, reference)
            losses = losses + algorithm.kl_coef * kl
            measures["kl"] = kl.detach().sum()
        loss = losses.sum() / tokens
        loss.backward()
        return measures | {"loss": loss.detach()}

    def _logprobs(self, policy: Policy, batch: MicroBatch) -> Tensor:
        if not self.mid_step:  # once the weights have moved, the step must be finished
            self._check_stop()
        self.passes += 1
        return policy.logprobs(batch.sequences, self._config.rollout.temperature)
