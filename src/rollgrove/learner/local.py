"""The learner of a single process."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollgrove.algorithms.losses import clipped_policy_loss, k3
from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.learner.batches import MicroBatch, Update, micro_batches, prepare_update
from rollgrove.learner.optimizer import Optimizer
from rollgrove.learner.storage import read_tensors_into, write_tensors
from rollgrove.model.memory import Budgets
from rollgrove.model.policy import Policy, TreePolicy, text_body
from rollgrove.model.source import ModelSource
from rollgrove.model.views import recompute_activations
from rollgrove.runtime import Runtime
from rollgrove.types import Group, Metrics


class LocalLearner:
    def __init__(
        self,
        source: ModelSource,
        model: PreTrainedModel,
        policy: Policy,
        config: Config,
        budgets: Budgets,
        runtime: Runtime,
    ) -> None:
        self._source, self._model, self._policy = source, model, policy
        self._config, self._runtime = config, runtime
        self._reference = policy.snapshot() if config.algorithm.kl_coef else None
        self._budget = budgets.micro_batch_tokens if isinstance(policy, TreePolicy) else 1
        if budgets.activation_checkpointing and not recompute_activations(policy.model):
            raise InputError(
                f"{model.config.model_type} models don't support activation checkpointing. Set "
                "train.activation_checkpointing=false, with shorter sequences if memory needs that."
            )
        self.optimizer = Optimizer(_trained_weights(model), config.train)
        # A resumed run must show that it has the same model: its name says little, and the KL reference isn't saved.
        self._origin = _fingerprint(model)
        self.mid_step = False

    async def train(self, updates: Sequence[Sequence[Group]], lr: float) -> Metrics:
        return await self._runtime.compute(self.train_now, updates, lr)

    async def save(self, folder: Path) -> None:
        await self._runtime.compute(self._save_now, folder)

    async def restore(self, folder: Path) -> None:
        await self._runtime.compute(self._restore_now, folder)

    async def export(self, folder: Path) -> None:
        await self._runtime.compute(self._source.export, self._model, folder)

    def train_now(self, groups_by_update: Sequence[Sequence[Group]], lr: float) -> Metrics:
        device, keep_zeros = self._policy.device, self._reference is not None
        updates = [prepare_update(groups, self._budget, device, keep_zeros=keep_zeros) for groups in groups_by_update]
        batches = [batch for update in updates for batch in update.batches]
        trained_tokens = sum(len(batch.advantages) for batch in batches)
        # The first update's own forward pass gives its old log-probs. Later ones need a pass before the weights move.
        unscored = [batch for update in updates[1:] for batch in update.batches]
        if not batches:  # nothing to learn from, but the sampler is checked in every step
            group = groups_by_update[0][0]
            batches = unscored = micro_batches([(group, group.trajectories[0], 0.0)], self._budget, device)
        for batch in unscored:
            self._runtime.check_stop()
            with torch.no_grad():
                batch.old_logprobs = self._logprobs(self._policy, batch)

        sums: dict[str, list[Tensor]] = defaultdict(list)
        norms: list[float] = []
        try:
            for update in updates:
                self.optimizer.begin()
                for batch in update.batches:
                    if not self.mid_step:  # once the weights have moved, the step must be finished
                        self._runtime.check_stop()
                    for name, value in self._backward(batch, update).items():
                        sums[name].append(value)
                self.mid_step = True
                norms.append(self.optimizer.step(lr))
        finally:
            self.optimizer.clear()

        gaps = torch.cat([b.old_logprobs - b.sampler_logprobs for b in batches if b.old_logprobs is not None]).abs()
        totals = defaultdict(float, {name: float(torch.stack(values).sum()) for name, values in sums.items()})
        finite = [norm for norm in norms if math.isfinite(norm)]
        tokens = max(1, sum(update.tokens for update in updates))
        metrics: Metrics = {
            "loss": totals["loss"] / len(updates),
            "grad_norm": statistics.fmean(finite) if finite else None,
            "logprob_gap": float(gaps.mean()),
            "clip_fraction": totals["clipped"] / tokens,
            **({"kl": totals["kl"] / tokens} if self._reference is not None else {}),
            "updates/applied": len(finite),
            "updates/not_finite": len(norms) - len(finite),
            "samples/skipped": sum(update.skipped for update in updates),
            "tokens/trained": trained_tokens,
        }
        self.mid_step = False
        return metrics

    def _save_now(self, folder: Path) -> None:
        marks = {"origin": self._origin, "fingerprint": _fingerprint(self._model)}
        write_tensors(folder, [*self.optimizer.tensors(), *marks.items()])

    def _restore_now(self, folder: Path) -> None:
        loaded = self._origin
        marks = {name: torch.empty_like(loaded) for name in ("origin", "fingerprint")}
        read_tensors_into(folder, marks)
        # A model object that this run has trained in place is the same model too, but no reference for KL.
        already_trained = torch.equal(loaded, marks["fingerprint"]) and self._reference is None
        if not (torch.equal(loaded, marks["origin"]) or already_trained):
            raise InputError(
                f"the weights of {self._source.path} are not those that this run started from. Resume with the "
                "original weights, or choose another output."
            )
        self._origin = marks["origin"]
        read_tensors_into(folder, dict(self.optimizer.tensors()))

    @torch.enable_grad()
    def _backward(self, batch: MicroBatch, update: Update) -> dict[str, Tensor]:
        """Add this micro-batch's share to the update's gradient."""
        algorithm = self._config.algorithm
        with torch.no_grad():
            reference = None if self._reference is None else self._logprobs(self._reference, batch)
        logprobs = self._logprobs(self._policy, batch)
        if batch.old_logprobs is None:
            batch.old_logprobs = logprobs.detach()
        losses, clipped = clipped_policy_loss(
            logprobs, batch.old_logprobs, batch.advantages, algorithm.clip_low, algorithm.clip_high
        )
        sums = {"clipped": clipped.sum()}
        if reference is not None:
            kl = k3(logprobs, reference)
            losses = losses + algorithm.kl_coef * kl
            sums["kl"] = kl.detach().sum()
        loss = losses.sum() / update.tokens
        loss.backward()
        return sums | {"loss": loss.detach()}

    def _logprobs(self, policy: Policy, batch: MicroBatch) -> Tensor:
        return policy.logprobs(batch.sequences, self._config.rollout.temperature)


def _trained_weights(model: PreTrainedModel) -> dict[str, torch.nn.Parameter]:
    """All that text passes through, unless the caller has frozen it. An image encoder would only decay."""
    unused = {id(weight) for weight in model.base_model.parameters()}
    unused -= {id(weight) for weight in text_body(model).parameters()}
    return {name: w for name, w in model.named_parameters() if w.requires_grad and id(w) not in unused}


def _fingerprint(model: PreTrainedModel) -> Tensor:
    """A few values from every weight."""
    flat = [weight.detach().flatten() for weight in model.parameters()]
    return torch.cat([values[:: max(1, len(values) // 16)] for values in flat]).cpu()
