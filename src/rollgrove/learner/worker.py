"""One rank of the learner: its forward and backward passes, and its optimizers."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from rollgrove.algorithms.value_loss import value_loss
from rollgrove.learner.batching import MicroBatch, RankBatch
from rollgrove.learner.fsdp import Sharding, local_shard
from rollgrove.learner.metrics import RankMetrics
from rollgrove.learner.models import FrozenReference, LearnerSpec, LoraReference, RankModel, build_critic
from rollgrove.learner.objective import PolicyObjective
from rollgrove.learner.optimizer import Optimizer
from rollgrove.learner.retry import OutOfMemoryRetry
from rollgrove.learner.reuse import Reuse
from rollgrove.model.activation_checkpointing import checkpoint_layers
from rollgrove.model.lm_head import TokenGradFn
from rollgrove.model.policy import Policy
from rollgrove.model.upload import upload
from rollgrove.model.weights import Dtypes, WeightBucket, checksum
from rollgrove.types import Column, Floats, StepParams

_Known = dict[MicroBatch, dict[str, Tensor]]
_Backward = Callable[[MicroBatch, dict[str, Tensor]], dict[str, Tensor]]


class LearnerWorker:
    def __init__(
        self,
        spec: LearnerSpec,
        sharding: Sharding,
        check_stop: Callable[[], None] = lambda: None,
        on_retry: Callable[[str], None] | None = None,
    ) -> None:
        """`on_retry` gets a notice when a pass is retried after running out of GPU memory. Without it, none is."""
        config = self._config = spec.config
        self._spec, self._sharding, self._check_stop = spec, sharding, check_stop
        self._actor = RankModel(spec.model, spec, sharding)
        self._weights = dict(self._actor.weights)
        self.optimizer = Optimizer(self._actor.trained, config.train, sharding)
        self._optimizers = [self.optimizer]
        self._reference: FrozenReference | LoraReference | None = None
        if spec.algorithm.needs_reference_model:
            lora = config.model.lora is not None
            self._reference = LoraReference(self._actor) if lora else FrozenReference(self._actor, spec, sharding)
        self._critic = build_critic(spec, sharding) if config.algorithm.has_critic else None
        if self._critic:
            trained = {f"critic/{name}": weight for name, weight in self._critic.trained.items()}
            self._weights |= trained
            self._optimizers.append(Optimizer(trained, config.train, sharding))
        self._reuse = Reuse(spec.activation_cache)
        self._retry = OutOfMemoryRetry(on_retry, self._enable_checkpointing)
        self._may_enable_checkpointing = not (
            spec.budgets.activation_checkpointing or config.train.activation_checkpointing is False
        )
        self.mid_step = False
        self.passes = 0

    @property
    def policy(self) -> Policy:
        return self._actor.policy

    @torch.no_grad()
    def compute_columns(self, batches: Sequence[MicroBatch], names: Collection[Column]) -> list[dict[Column, Floats]]:
        """Return the named columns of each micro-batch, from forward passes without a gradient."""
        self._wake()
        results: list[dict[Column, Floats]] = [{} for _ in batches]

        def add_column(name: Column, forward: Callable[[MicroBatch], Tensor]) -> None:
            for batch, columns in zip(batches, results, strict=True):
                columns[name] = self._score(forward, batch).cpu().double().numpy()

        if "reference_logprobs" in names:
            assert self._reference is not None
            with self._reference.policy() as reference:
                add_column("reference_logprobs", partial(self._logprobs, reference))
        if "old_logprobs" in names:
            add_column("old_logprobs", partial(self._logprobs, self.policy))
        if "values" in names:
            add_column("values", self._values)
        return results

    def train(self, share: RankBatch, step_params: StepParams) -> RankMetrics:
        device, trained = self._sharding.device, [batch for update in share.updates for batch in update]
        self._wake()
        known: _Known = {
            batch: {name: upload(column.copy(), device) for name, column in batch.columns.items()}
            for batch in (*share.logprob_check, *trained)
        }
        with torch.no_grad():
            algorithm = self._spec.algorithm
            if (
                "reference_logprobs" in algorithm.loss_columns - algorithm.advantage_columns
                and step_params.trains_policy
            ):
                self._add_reference({batch: known[batch] for batch in trained})
            # Before the weights move. The first update's own forward pass gives its old log-probs for free.
            for batch in (
                *share.logprob_check,
                *(trained[len(share.updates[0]) :] if step_params.trains_policy else ()),
            ):
                if "old_logprobs" not in known[batch]:
                    known[batch]["old_logprobs"] = self._score(partial(self._logprobs, self.policy), batch)

        measures: dict[str, list[Tensor]] = defaultdict(list)

        def learn(network: RankModel, optimizer: Optimizer, backward: _Backward, rates: Sequence[float]) -> list[float]:
            norms = []
            optimizer.move_moments(device)
            try:
                for update, lr in zip(share.updates * self._config.train.passes, rates, strict=False):
                    for sums in self._retry.run(partial(self._accumulate, optimizer, backward, update, known)):
                        for name, value in sums.items():
                            measures[name].append(value)
                    self.mid_step = True
                    self._reuse.end()
                    norms.append(optimizer.step(lr))
                    network.policy.refresh_weights()
            finally:
                optimizer.clear()
            return norms

        norms, critic_norms = [], []
        self._reuse.begin()
        if step_params.trains_policy:
            norms = learn(
                self._actor,
                self.optimizer,
                partial(self._policy_backward, step_params=step_params),
                step_params.learning_rates,
            )
        if self._critic:
            rate = [self._config.critic.lr] * len(step_params.learning_rates)
            critic_norms = learn(self._critic, self._optimizers[1], self._critic_backward, rate)
        for batch, columns in known.items():
            if "old_logprobs" in columns:
                gaps = (columns["old_logprobs"] - columns["sampler_logprobs"]).abs()
                for kind, chosen in enumerate(upload(self._reuse.compared(batch), device)):
                    measures[f"gap/{kind}"].append(torch.where(chosen, gaps, 0).sum())
                    measures[f"compared/{kind}"].append(chosen.sum())
        ratios = measures.pop("max_importance_ratio", None)
        largest = float(torch.stack(ratios).max()) if ratios else 0.0
        sums = {name: float(torch.stack(values).sum()) for name, values in measures.items()}
        self.mid_step = False
        self.release_device()
        return RankMetrics(sums, largest, norms, critic_norms)

    def release_device(self) -> None:
        """Leave the device to a sampler, which may be another process."""
        for optimizer in self._optimizers if self._spec.budgets.offload else ():
            optimizer.move_moments(torch.device("cpu"))
        if self._reference:
            self._reference.offload()
        self._release_memory()

    def sequence_logprobs(self, tokens: Sequence[int]) -> list[float]:
        self._wake()
        scores = self._actor.policy.sequence_logprobs(tokens)
        self._release_memory()
        return scores

    def state_shapes(self) -> dict[str, torch.Size]:
        """The whole shape of each tensor of a checkpoint."""
        return {
            f"{kind}/{name}": torch.Size() if kind == "step" else weight.shape
            for optimizer in self._optimizers
            for name, weight in optimizer.weights.items()
            for kind in ("weight", *Optimizer.STATE)
        }

    def gather_state(self, dtypes: Dtypes, everywhere: bool = False) -> WeightBucket:
        """Whole tensors, by their keys in a checkpoint. Only the first rank keeps them, unless `everywhere`."""
        state, bucket = self._state(), WeightBucket()
        for key, dtype in dtypes.items():
            kind, _, name = key.partition("/")
            shape = torch.Size() if kind == "step" else self._weights[name].shape
            whole = self._sharding.gather(state[key].to(dtype), shape)
            if everywhere or self._sharding.rank == 0:
                bucket[key] = whole
        return bucket

    def gather_weights(self, dtypes: Dtypes, everywhere: bool = False) -> WeightBucket:
        bucket = self.gather_state({f"weight/{name}": dtype for name, dtype in dtypes.items()}, everywhere)
        return WeightBucket(zip(dtypes, bucket.values(), strict=False))

    def load_state(self, bucket: WeightBucket) -> None:
        state = self._state()
        self._reuse.end()
        for key, whole in bucket.items():
            state[key].copy_(self._sharding.shard_of(whole))

    def load_initial_weights(self, bucket: WeightBucket) -> None:
        """Give the models that were built from an outline their starting values."""
        for model in filter(None, (self._actor, self._reference, self._critic)):
            for name in bucket.keys() & model.local_shards.keys():
                model.local_shards[name].copy_(self._sharding.shard_of(bucket[name]))

    def checksums(self, dtypes: Dtypes) -> dict[str, int]:
        """From the shards where they lie, so that they also vouch for the gathering."""
        weights = self._weights
        sums = [
            checksum(local_shard(weights[n]), dtypes[n], self._sharding.row_range(weights[n].shape).start)
            for n in dtypes
        ]
        return dict(zip(dtypes, self._sharding.all_reduce(torch.stack(sums)).tolist(), strict=True))

    def _wake(self) -> None:
        """Prepare for passes after a pause, in which a checkpoint or a callback may have changed the weights."""
        self._release_memory()
        for network in filter(None, (self._actor, self._critic)):
            network.policy.refresh_weights()

    def _release_memory(self) -> None:
        """The KV cache and the activations take turns in the same memory. Cached blocks would fragment it."""
        if self._sharding.device.type == "cuda":
            torch.cuda.empty_cache()

    def _enable_checkpointing(self) -> bool:
        allowed, self._may_enable_checkpointing = self._may_enable_checkpointing, False
        networks = filter(None, (self._actor, self._critic))
        return allowed and sum(checkpoint_layers(network.policy.model) for network in networks) > 0

    def _score(self, compute: Callable[[MicroBatch], Tensor], batch: MicroBatch) -> Tensor:
        """A pass without a gradient, which gives a value for each token."""
        return torch.cat(self._retry.run(lambda: self._retry.map_pieces(lambda piece, _: compute(piece), batch)))

    def _accumulate(
        self, optimizer: Optimizer, backward: _Backward, update: Sequence[MicroBatch], known: _Known
    ) -> list[dict[str, Tensor]]:
        """Compute one update's gradient from zero, and return each pass's sums for the metrics.

        A backward pass that fails has already added a part of its gradient, so a retry repeats the whole update.
        """

        def run_piece(columns: dict[str, Tensor], piece: MicroBatch, rows: slice) -> dict[str, Tensor]:
            return backward(piece, {name: column[rows] for name, column in columns.items()})

        optimizer.begin()
        all_sums = []
        first_logprobs = {}
        for batch in update:
            sums = self._retry.map_pieces(partial(run_piece, known[batch]), batch)
            logprobs = [each.pop("logprobs") for each in sums if "logprobs" in each]
            if logprobs:
                first_logprobs[batch] = torch.cat(logprobs)
            all_sums += sums
        # Only now: a retry in other pieces rounds differently, and its ratios must still be exactly 1.
        for batch, column in first_logprobs.items():
            known[batch].setdefault("old_logprobs", column)
        return all_sums

    def _state(self) -> Mapping[str, Tensor]:
        state = {f"weight/{name}": local_shard(weight) for name, weight in self._weights.items()}
        return state | {key: tensor for optimizer in self._optimizers for key, tensor in optimizer.state()}

    def _add_reference(self, known: _Known) -> None:
        assert self._reference is not None
        with self._reference.policy() as reference:
            for batch, columns in known.items():
                columns["reference_logprobs"] = self._score(partial(self._logprobs, reference), batch)

    @torch.enable_grad()
    def _policy_backward(
        self, batch: MicroBatch, known: dict[str, Tensor], step_params: StepParams
    ) -> dict[str, Tensor]:
        """Returns sums for the metrics, and under `logprobs` the log-probs themselves."""
        objective = PolicyObjective(self._spec.algorithm, self._config.importance, step_params.kl_coef)
        token_grad_fn = None if batch.is_padding else objective.token_grad_fn(known, batch.lengths)
        with self._reuse.playing(batch):
            outputs = self._logprobs(self._actor.policy, batch, objective.needs_entropy, token_grad_fn)
            if batch.is_padding:
                (outputs.sum() * 0).backward()
                return {}
            loss, sums = objective(outputs, known, batch.lengths)
            loss.backward()
        return sums | {"logprobs": torch.atleast_2d(outputs)[0].detach()}

    @torch.enable_grad()
    def _critic_backward(self, batch: MicroBatch, known: dict[str, Tensor]) -> dict[str, Tensor]:
        losses = value_loss(self._values(batch), known["values"], known["returns"], self._config.critic.clip)
        loss = (losses * known["loss_weights"]).sum()
        loss.backward()
        return {"critic_loss": loss.detach()}

    def _logprobs(
        self, policy: Policy, batch: MicroBatch, entropy: bool = False, token_grad_fn: TokenGradFn | None = None
    ) -> Tensor:
        self._before_a_pass()
        return policy.logprobs(batch.sequences, self._config.rollout.temperature, entropy, token_grad_fn)

    def _values(self, batch: MicroBatch) -> Tensor:
        assert self._critic is not None
        self._before_a_pass()
        return self._critic.policy.values(batch.sequences)

    def _before_a_pass(self) -> None:
        if not self.mid_step:  # once the weights have moved, the step must be finished
            self._check_stop()
        self.passes += 1
