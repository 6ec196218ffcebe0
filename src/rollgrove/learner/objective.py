"""The training objective of one micro-batch: policy loss, importance weights, rejection, KL term and entropy bonus.

A column is an array with one value for each trained token, such as `old_logprobs` or `advantages`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rollgrove.algorithms.algorithm import Algorithm
from rollgrove.algorithms.importance import bound_importance_weights, importance_ratios
from rollgrove.algorithms.kl import kl_estimate
from rollgrove.algorithms.rejection import reject_sequences
from rollgrove.model.lm_head import TokenGradFn


@dataclass(frozen=True)
class PolicyObjective:
    algorithm: Algorithm
    importance: str
    """`algorithm.importance`, with `auto` resolved."""
    kl_coef: float

    @property
    def needs_entropy(self) -> bool:
        return "entropy" in self.algorithm.loss_columns

    def __call__(
        self, outputs: Tensor, columns: Mapping[str, Tensor], lengths: Sequence[int]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the micro-batch's part of the update's loss, and sums over its tokens for the metrics.

        `outputs` comes from the policy: the log-probs [tokens], or log-probs and entropy [2, tokens]. Each column is
        [tokens]. The first update of a step has no `old_logprobs` yet, since its own log-probs are the old ones.
        """
        config = self.algorithm.config
        outputs = torch.atleast_2d(outputs)
        logprobs = outputs[0]
        columns = {"old_logprobs": logprobs.detach(), **columns}
        if self.needs_entropy:
            columns["entropy"] = outputs[1]
        learner_old_logprobs = columns["old_logprobs"]
        if self.importance == "bypass":
            columns["old_logprobs"] = columns["sampler_logprobs"]

        policy_loss = self.algorithm.loss
        declared_columns = {name: columns[name] for name in policy_loss.columns}
        losses, clipped = policy_loss.function(config, logprobs, lengths, **declared_columns)
        sums = {"clipped": clipped.sum(), "tokens": torch.tensor(len(losses))}

        if self._has_importance_weights:
            sequence_lengths = lengths if config.importance_level == "sequence" else None
            ratios = importance_ratios(columns["old_logprobs"], columns["sampler_logprobs"], sequence_lengths)
            weights, out_of_bounds = bound_importance_weights(
                ratios, self.importance, config.importance_min, config.importance_max
            )
            losses = losses * weights
            sums["importance"] = weights.sum()
            sums["out_of_bounds"] = out_of_bounds.sum()
            sums["max_importance_ratio"] = ratios.max()
        if config.rejects_sequences:
            rejection = reject_sequences(
                config, logprobs, lengths, learner_old_logprobs, columns["sampler_logprobs"], columns["advantages"]
            )
            losses = losses.masked_fill(rejection.token_mask(lengths), 0)
            sums["judged"] = rejection.judged.sum()
            sums["rejected"] = rejection.rejected.sum()
        if self.algorithm.has_kl_in_loss:
            kl = kl_estimate(config.kl_estimator, logprobs, columns["reference_logprobs"], columns["old_logprobs"])
            losses = losses + self.kl_coef * kl
            sums["kl"] = kl.detach().sum()
        if config.entropy_coef:
            losses = losses - config.entropy_coef * columns["entropy"]
            sums["entropy"] = columns["entropy"].detach().sum()

        loss = (losses * columns["loss_weights"]).sum()
        sums["loss"] = loss.detach()
        return loss, sums

    def token_grad_fn(self, columns: Mapping[str, Tensor], lengths: Sequence[int]) -> TokenGradFn | None:
        """Return a function for the loss's gradient at a subset of the tokens, or None if tokens depend on each other.

        With such a function, the LM head computes the log-probs and their gradient in one pass over the logits.
        """
        if not self._is_per_token(is_first_update="old_logprobs" not in columns):
            return None

        @torch.enable_grad()
        def gradient_at(token_indices: Tensor, outputs: Tensor) -> Tensor:
            # The other tokens don't affect these tokens' gradients, so zeros can take their place.
            all_outputs = outputs.new_zeros(len(outputs), sum(lengths)).index_copy(1, token_indices, outputs)
            loss, _ = self(all_outputs.requires_grad_(), columns, lengths)
            return torch.autograd.grad(loss, all_outputs)[0][:, token_indices]

        return gradient_at

    def needs_whole_samples(self, is_first_update: bool) -> bool:
        """Return whether a token's loss depends on the other tokens of its sample."""
        config = self.algorithm.config
        has_sequence_weights = self._has_importance_weights and config.importance_level == "sequence"
        return config.rejects_sequences or has_sequence_weights or not self._is_per_token(is_first_update)

    @property
    def _has_importance_weights(self) -> bool:
        return self.importance in ("truncate", "mask")

    def _is_per_token(self, is_first_update: bool) -> bool:
        config = self.algorithm.config
        if config.rejects_sequences and (is_first_update or config.reject_by == "opsm"):
            return False  # a sample is rejected by the log-probs of all its tokens in this pass
        if is_first_update and self._has_importance_weights and config.importance_level == "sequence":
            return False  # each weight needs the log-probs of the whole sample, which only this pass computes
        if self.algorithm.loss.is_per_token == "on_policy":
            return is_first_update and self.importance != "bypass"
        return self.algorithm.loss.is_per_token == "always"
