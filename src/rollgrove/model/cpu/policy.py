"""The `Policy` (the wrapper that runs a model and returns log-probs) for a CPU. It computes shared prefixes once."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from rollgrove.model.attention.interface import AttentionLayout
from rollgrove.model.attention.prefix_tree import PrefixTree
from rollgrove.model.cpu.activation_reuse import ActivationReuse
from rollgrove.model.cpu.linear import tune_for_training
from rollgrove.model.cpu.lm_head import CpuLMHead
from rollgrove.model.cpu.tree_attention import CpuTreeLayout
from rollgrove.model.policy import TargetSequence, TokenMasks, TreePolicy
from rollgrove.model.vision.tower import text_backbone


@dataclass(frozen=True)
class CpuPolicy(TreePolicy):
    activation_reuse: ActivationReuse = field(default_factory=ActivationReuse)
    """Shared between the learner's policy and that of a sampler which reads the same weights."""

    def for_training(self, reuse_tokens: int = 0) -> Self:
        if self.dtype == torch.float32:
            tune_for_training(text_backbone(self.model))
        return replace(self, activation_reuse=ActivationReuse(reuse_tokens))

    def training_pass(self, sequences: Sequence[TargetSequence]) -> AbstractContextManager[TokenMasks]:
        return self.activation_reuse.training_pass(sequences)

    def before_weights_change(self) -> None:
        self.activation_reuse.clear()

    def tree_layout(self, tree: PrefixTree) -> AttentionLayout:
        return CpuTreeLayout(tree, self.device)

    def head(self) -> CpuLMHead:
        head = super().head()
        return CpuLMHead(head.weight, head.bias, head.scale, head.softcap, head.dtype)
