"""`rollgrove.train` and `rollgrove.evaluate`, which build a run's components from its config and run them.

This is the only package that chooses back ends.
"""

from rollgrove.api.evaluating import Evaluation, evaluate
from rollgrove.api.training import Run, train

__all__ = ["Evaluation", "Run", "evaluate", "train"]
