"""Episodes of several turns, with tools or an environment. The built-in ones are here under their config names."""

from rollgrove.episodes.builtin import RunningTotal, calculator

__all__ = ["RunningTotal", "calculator"]
