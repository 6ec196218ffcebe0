"""A run's algorithm: the advantage estimator and the loss that its config names, and the columns that they need.

A column is a per-token array of a training sample, such as `old_logprobs` or `advantages` (not a dataset column).
"""

import math
from dataclasses import dataclass

from rollgrove.algorithms.custom import load_custom_advantage, load_custom_loss
from rollgrove.algorithms.registry import AdvantageEstimator, PolicyLoss, registered_advantages, registered_losses
from rollgrove.config.algorithm import AlgorithmConfig
from rollgrove.config.model import TeacherConfig
from rollgrove.types import Column


@dataclass(frozen=True)
class Algorithm:
    config: AlgorithmConfig
    advantage: AdvantageEstimator
    loss: PolicyLoss
    teacher_weight: float = 0.0
    """The weight of the distillation term in each token's advantage. It is 0 without a teacher."""
    teacher_clip: float = math.inf
    """The largest size of the distillation term's log-ratio."""

    @property
    def has_kl_in_reward(self) -> bool:
        return self.config.kl_coef > 0 and self.config.kl_in == "reward"

    @property
    def has_kl_in_loss(self) -> bool:
        return self.config.kl_coef > 0 and self.config.kl_in == "loss"

    @property
    def advantage_columns(self) -> set[Column]:
        """The columns that are needed before the advantages can be computed."""
        columns = set[Column](self.advantage.columns)
        if self.has_kl_in_reward:
            columns |= {"old_logprobs", "reference_logprobs"}
        if self.teacher_weight:
            columns |= {"old_logprobs", "teacher_logprobs"}
        return columns

    @property
    def loss_columns(self) -> set[Column]:
        """The columns that the policy loss, the KL term and the entropy bonus need together."""
        columns = set[Column](self.loss.columns)
        if self.has_kl_in_loss:
            columns.add("reference_logprobs")
        if self.config.entropy_coef:
            columns.add("entropy")
        return columns

    @property
    def needs_reference_model(self) -> bool:
        return "reference_logprobs" in self.advantage_columns | self.loss_columns

    @property
    def can_skip_zero_advantages(self) -> bool:
        """Whether a sample whose advantages are all 0 adds nothing to any gradient."""
        has_other_terms = self.has_kl_in_loss or self.config.entropy_coef > 0 or self.config.has_critic
        return self.loss.zero_advantage_is_zero_gradient and not has_other_terms


def load_algorithm(config: AlgorithmConfig, teacher: TeacherConfig | None = None) -> Algorithm:
    """Look up the advantage estimator and the loss. A custom one (`file.py:function`) is loaded and test-called."""
    if ":" in config.advantage:
        advantage = load_custom_advantage(config.advantage)
    else:
        advantage = registered_advantages()[config.advantage]
    loss = load_custom_loss(config) if ":" in config.loss else registered_losses()[config.loss]
    if teacher is None:
        return Algorithm(config, advantage, loss)
    return Algorithm(config, advantage, loss, teacher.weight, teacher.clip or math.inf)
