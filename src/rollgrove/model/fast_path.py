"""The fast path: running a model on prefix trees, so that a shared prefix is computed only once.

A prefix tree packs sequences into one row, in which each shared prefix appears once. `FastPath` records which of a
device's optimizations are in use, and builds the `Policy`: the wrapper that runs the model and returns log-probs.
"""

from dataclasses import dataclass
from typing import Self

import torch
from transformers import PreTrainedModel

from rollgrove.config import Config
from rollgrove.model.attention.interface import IMPLEMENTATION
from rollgrove.model.memory import ComputeMemory, RunShape
from rollgrove.model.policy import Policy, TreePolicy
from rollgrove.model.recurrent.delta_rule import chunked_scan
from rollgrove.model.recurrent.interface import DeltaScan
from rollgrove.model.recurrent.modules import replace_recurrent_modules
from rollgrove.model.views import model_view


def fast_path_view(model: PreTrainedModel, scan: DeltaScan = chunked_scan) -> PreTrainedModel:
    """Return a view of the model (a second module tree over its weights) with our attention and recurrent modules."""
    view = model_view(model, IMPLEMENTATION)
    replace_recurrent_modules(view, scan)
    return view


@dataclass(frozen=True)
class FastPath:
    """The fast path with torch's own operators. Each device's subclass adds its kernels.

    The fast path is chosen once, when the model is loaded, and is then sent to every worker.
    """

    @property
    def unused_optimizations(self) -> tuple[str, ...]:
        """A line for the user about each optimization that this model can't use: what runs instead, and why."""
        return ()

    @property
    def uses_gpu_kernels(self) -> bool:
        """The value of `kernels` in `rollgrove plan --json`, which is true only for GPU kernels."""
        return False

    def for_config(self, config: Config) -> Self:
        """Return this fast path without the optimizations that the config turns off."""
        return self

    def describe(self, config: Config) -> str:
        """Return the names of the optimizations in use, for `rollgrove plan` to print. The string can be empty."""
        return ""

    def policy(self, model: PreTrainedModel, dtype: torch.dtype) -> TreePolicy:
        return TreePolicy(fast_path_view(model), dtype)

    def colocated_sampler_policy(self, model: PreTrainedModel, learner_policy: Policy) -> Policy:
        """Return the policy for a sampler that reads the learner's own weights, in the learner's process."""
        return self.policy(model, learner_policy.dtype)

    def memory(self, run: RunShape) -> ComputeMemory:
        return ComputeMemory(run)
