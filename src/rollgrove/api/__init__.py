"""From a config to parts to the loop. This is the one place that picks back ends."""

from rollgrove.api.evaluating import Evaluation, evaluate
from rollgrove.api.training import Run, train

__all__ = ["Evaluation", "Run", "evaluate", "train"]
