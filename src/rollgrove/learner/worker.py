"""A rank of the learner: its forward and backward passes, and the order of its updates in a step.

A column is an array with one value for each trained token, such as `old_logprobs` or `advantages`. `Policy` is the
wrapper that runs a model and returns log-probs. `spec.budgets` has the memory settings, and `device_tuning` gives
device-specific performance settings.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from rollgrove.algorithms.value_loss import value_loss
from rollgrove.learner.batching import MicroBatch, RankBatch
from rollgrove.learner.frozen import FROZEN_COLUMNS
from rollgrove.learner.fsdp import Sharding
from rollgrove.learner.metrics import RankMetrics
from rollgrove.learner.models import LearnerSpec, RankModel, within_vocabulary
from rollgrove.learner.objective import PolicyObjective
from rollgrove.learner.optimizer import Optimizer
from rollgrove.learner.rank_state import RankState
from rollgrove.learner.retry import OutOfMemoryRetry
from rollgrove.learner.routing import LearnerRouting
from rollgrove.learner.step_state import StepState
from rollgrove.learner.whole_samples import KnownGradient, add_output_gradients
from rollgrove.model.device import device_tuning
from rollgrove.model.lm_head import TokenGradFn
from rollgrove.model.policy import Policy
from rollgrove.types import Column, Floats, StepParams
from rollgrove.utils.images import PromptImages

_Tensors = dict[str, Tensor]
_BackwardFn = Callable[[MicroBatch, _Tensors], _Tensors]
"""A forward and backward pass over a micro-batch with its columns. It returns sums for the metrics."""


class LearnerWorker(RankState):
    """A rank of the learner. Its methods use collectives, so each one must be called on all ranks at once."""

    def __init__(
        self,
        spec: LearnerSpec,
        sharding: Sharding,
        check_stop: Callable[[], None] = lambda: None,
        on_retry: Callable[[str], None] | None = None,
    ) -> None:
        """`check_stop` raises if the run must stop. For `on_retry`, see `OutOfMemoryRetry`."""
        super().__init__(spec, sharding)
        config = spec.config
        self._config = config
        self._tuning = device_tuning(sharding.device)
        self._check_stop = check_stop
        self._routing = LearnerRouting(self.policy, config.train.routing_replay)
        self._retry = OutOfMemoryRetry(on_retry, self._enable_activation_checkpointing)
        self._may_enable_checkpointing = not (
            spec.budgets.activation_checkpointing or config.train.activation_checkpointing is False
        )
        self.mid_step = False
        """True from a step's first optimizer update to its end. The weights are then not the result of any step."""
        self.num_passes = 0
        """The number of forward passes so far, which shows the driver that this rank is making progress."""

    @torch.no_grad()
    def compute_columns(self, batches: Sequence[MicroBatch], names: Collection[Column]) -> list[dict[Column, Floats]]:
        """Return the named columns of each micro-batch, from forward passes without a gradient."""
        self._prepare_for_passes()
        results: list[dict[Column, Tensor]] = [{} for _ in batches]

        def add_column(name: Column, forward: Callable[[MicroBatch], Tensor]) -> None:
            for batch, columns in zip(batches, results, strict=True):
                columns[name] = self._forward_with_retry(forward, batch)

        for name, role in FROZEN_COLUMNS.items():
            if name in names:
                with self._frozen[role].policy() as frozen:
                    add_column(name, partial(self._logprobs, frozen))
        if "old_logprobs" in names:
            add_column("old_logprobs", self._actor_logprobs)
        if "values" in names:
            add_column("values", self._values)
        on_host = [{name: column.cpu().double().numpy() for name, column in columns.items()} for columns in results]
        if self._config.is_sft:  # This was for the held-out loss, and the evaluation may go on to sample.
            self._release_cached_memory()
        return on_host

    def train(self, rank_batch: RankBatch, step_params: StepParams) -> RankMetrics:
        """Run this rank's part of a step: all updates of the policy, and then all updates of the critic."""
        self._prepare_for_passes()
        step = StepState(rank_batch, self._sharding.device)
        trained_batches = step.trained_batches

        self._add_old_logprobs(step, rank_batch.logprob_check)
        if self._config.train.routing_replay:
            self._measure_gap_without_replay(step, rank_batch.logprob_check or trained_batches)
        grad_norms = []
        if step_params.trains_policy:
            algorithm = self._spec.algorithm
            if self._spec.only_loss_needs_reference and self._spec.has_initial_model_as_reference:
                self._add_reference_logprobs(step, trained_batches)
            if not self._config.is_sft:
                # The first update needs no extra pass: the log-probs of its own forward pass are the old ones.
                self._add_old_logprobs(step, trained_batches[len(rank_batch.updates[0]) :])
            objective = PolicyObjective(algorithm, self._config.importance, step_params.kl_coef)
            prepare = partial(self._prepare_policy_update, step, objective)
            grad_norms = self._run_updates(step, self._actor, self.optimizer, prepare, step_params.learning_rates)

        critic_grad_norms = []
        if self._critic:
            learning_rates = [self._config.critic.lr] * len(step_params.learning_rates)
            critic_grad_norms = self._run_updates(
                step, self._critic, self._optimizers[1], lambda _: self._critic_backward, learning_rates
            )

        metrics = step.finish(grad_norms, critic_grad_norms, self._config.is_sft)
        self.mid_step = False
        self.release_device()
        return metrics

    def release_device(self) -> None:
        """Free as much of the device's memory as possible for a sampler, which may be another process."""
        if self._spec.budgets.offload:
            for optimizer in self._optimizers:
                optimizer.move_moments(torch.device("cpu"))
        for model in self._frozen.values():
            model.offload()
        self._release_cached_memory()

    def sequence_logprobs(self, tokens: Sequence[int], images: PromptImages = ()) -> list[float]:
        self._prepare_for_passes()
        logprobs = self.policy.sequence_logprobs(tokens, images)
        self._tuning.release_cached_memory()
        return logprobs

    def _prepare_for_passes(self) -> None:
        """Take the device back from the sampler. Meanwhile a checkpoint or a callback may have changed the weights."""
        self._release_cached_memory()
        for model in self._trained_models:
            model.policy.refresh_weights()

    def _release_cached_memory(self) -> None:
        if self._config.samples_completions:  # Without a sampler, the next step would only allocate it again.
            self._tuning.release_cached_memory()

    @torch.no_grad()
    def _add_old_logprobs(self, step: StepState, batches: Sequence[MicroBatch]) -> None:
        forward = partial(self._actor_logprobs, step=step)
        for batch in batches:
            if "old_logprobs" not in step.columns[batch]:
                step.columns[batch]["old_logprobs"] = self._forward_with_retry(forward, batch)

    @torch.no_grad()
    def _add_reference_logprobs(self, step: StepState, batches: Sequence[MicroBatch]) -> None:
        with self._frozen["reference"].policy() as reference:
            forward = partial(self._logprobs, reference)
            for batch in batches:
                step.columns[batch]["reference_logprobs"] = self._forward_with_retry(forward, batch)

    def _run_updates(
        self,
        step: StepState,
        model: RankModel,
        optimizer: Optimizer,
        prepare: Callable[[int], _BackwardFn],
        learning_rates: Sequence[float],
    ) -> list[float]:
        """Make the step's optimizer updates for one model, and return the gradient norm of each.

        `prepare` gets the index of an update in `step.rank_batch`, and returns the backward pass of that update.
        """
        grad_norms = []
        optimizer.move_moments(self._sharding.device)
        updates = list(enumerate(step.rank_batch.updates)) * self._config.train.passes
        try:
            for (number, update), learning_rate in zip(updates, learning_rates, strict=False):
                backward = prepare(number)
                for sums in self._retry.run(partial(self._accumulate_gradient, step, optimizer, backward, update)):
                    step.add_sums(sums)
                self.mid_step = True
                self.policy.before_weights_change()
                grad_norms.append(optimizer.step(learning_rate))
                model.policy.refresh_weights()
        finally:
            optimizer.clear()
        return grad_norms

    def _prepare_policy_update(self, step: StepState, objective: PolicyObjective, number: int) -> _BackwardFn:
        """Return an update's backward pass. If a loss needs all branches of an episode, compute that loss first."""
        update = step.rank_batch.updates[number]
        layout = step.rank_batch.layouts.get(number)
        is_first_update = not self.mid_step and not any("old_logprobs" in step.columns[batch] for batch in update)
        if layout is None or not objective.needs_whole_samples(is_first_update):
            return partial(self._policy_backward, objective=objective, step=step)

        forward = partial(self._actor_logprobs, entropy=objective.needs_entropy)
        outputs = {}
        for batch in update:
            with torch.no_grad():
                outputs[batch] = torch.atleast_2d(self._forward_with_retry(forward, batch))
            step.columns[batch].setdefault("old_logprobs", outputs[batch][0])
        sums = add_output_gradients(objective, layout, outputs, step.columns, self._sharding.all_reduce)
        if self._sharding.rank == 0:  # All ranks have the same sums.
            step.add_sums(sums)
        return partial(self._policy_backward, objective=KnownGradient(objective.needs_entropy), step=step)

    def _accumulate_gradient(
        self, step: StepState, optimizer: Optimizer, backward: _BackwardFn, update: Sequence[MicroBatch]
    ) -> list[_Tensors]:
        """Compute one update's gradient from zero, and return the sums of each pass.

        A backward pass that fails has already added a part of its gradient, so a retry repeats the whole update.
        """

        def run_piece(columns: _Tensors, piece: MicroBatch, token_slice: slice) -> _Tensors:
            return backward(piece, {name: column[token_slice] for name, column in columns.items()})

        optimizer.begin()
        all_sums = []
        logprobs_by_batch = {}
        for batch in update:
            sums_by_piece = self._retry.map_pieces(partial(run_piece, step.columns[batch]), batch)
            logprobs = []
            for sums in sums_by_piece:
                if "logprobs" in sums:
                    logprobs.append(sums.pop("logprobs"))
            if logprobs:
                logprobs_by_batch[batch] = torch.cat(logprobs)
            all_sums += sums_by_piece
        # These are stored only now: a retry in smaller pieces rounds differently, and its ratios must be exactly 1 too.
        for batch, column in logprobs_by_batch.items():
            step.columns[batch].setdefault("old_logprobs", column)
        return all_sums

    @torch.enable_grad()
    def _policy_backward(
        self, batch: MicroBatch, columns: _Tensors, objective: PolicyObjective | KnownGradient, step: StepState
    ) -> _Tensors:
        """Return the sums for the metrics, and the log-probs themselves under the key `logprobs`."""
        token_grad_fn = None if batch.is_padding else objective.token_grad_fn(columns, batch.lengths)
        routing = self._routing.actor_pass(batch, None if self.mid_step else step.sums)
        with routing, self.policy.training_pass(batch.sequences) as separately_checked:
            if separately_checked:
                step.separately_checked[batch] = separately_checked
            outputs = self._logprobs(self.policy, batch, objective.needs_entropy, token_grad_fn)
            if batch.is_padding:
                (outputs.sum() * 0).backward()
                return {}
            loss, sums = objective(outputs, columns, batch.lengths)
            loss.backward()
        return sums | {"logprobs": torch.atleast_2d(outputs)[0].detach()}

    @torch.enable_grad()
    def _critic_backward(self, batch: MicroBatch, columns: _Tensors) -> _Tensors:
        losses = value_loss(self._values(batch), columns["values"], columns["returns"], self._config.critic.clip)
        loss = (losses * columns["loss_weights"]).sum()
        loss.backward()
        return {"critic_loss": loss.detach()}

    @torch.no_grad()
    def _measure_gap_without_replay(self, step: StepState, batches: Sequence[MicroBatch]) -> None:
        """Compare one micro-batch's log-probs with the sampler's, under the learner's own routing.

        If a faulty sampler chose wrong experts, replay would repeat them, and the usual comparison would find nothing.
        """
        if not batches:
            return
        batch = max(batches, key=lambda batch: batch.on_policy.sum())
        logprobs = self._forward_with_retry(partial(self._logprobs, self.policy), batch)
        step.add_logprob_gaps(batch, logprobs, {"own_routing": batch.on_policy})

    def _enable_activation_checkpointing(self) -> bool:
        """Turn checkpointing on after running out of memory, if the config allows it. Return whether it changed."""
        if not self._may_enable_checkpointing:
            return False
        self._may_enable_checkpointing = False
        has_changed = False
        for model in self._trained_models:
            has_changed |= model.enable_activation_checkpointing()
        return has_changed

    def _forward_with_retry(self, forward: Callable[[MicroBatch], Tensor], batch: MicroBatch) -> Tensor:
        """Return `forward(batch)`, which is [..., trained tokens], computed in smaller pieces if memory runs out."""
        return torch.cat(self._retry.run(lambda: self._retry.map_pieces(lambda piece, _: forward(piece), batch)), -1)

    def _logprobs(
        self, policy: Policy, batch: MicroBatch, entropy: bool = False, token_grad_fn: TokenGradFn | None = None
    ) -> Tensor:
        self._before_forward_pass()
        return policy.logprobs(batch.sequences, self._config.rollout.temperature, entropy, token_grad_fn)

    def _actor_logprobs(self, batch: MicroBatch, entropy: bool = False, step: StepState | None = None) -> Tensor:
        """Run the actor without a backward pass. With `step`, its routing is also compared with the sampler's."""
        with self._routing.actor_pass(batch, step.sums if step else None):
            return self._logprobs(self.policy, batch, entropy)

    def _values(self, batch: MicroBatch) -> Tensor:
        assert self._critic is not None
        self._before_forward_pass()
        critic = self._critic.policy
        return critic.values(within_vocabulary(batch.sequences, critic.model))

    def _before_forward_pass(self) -> None:
        if not self.mid_step:  # once the weights have changed, the step must be finished
            self._check_stop()
        self.num_passes += 1
