"""Multi-turn episodes, with tools or an environment. The built-in ones are exported under their config names."""

from rollgrove.episodes.builtin import RunningTotal, calculator
from rollgrove.episodes.python_tool import python

__all__ = ["RunningTotal", "calculator", "python"]
