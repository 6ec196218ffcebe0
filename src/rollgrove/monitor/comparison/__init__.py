"""`rollgrove.compare`: the settings and scores of several runs, and their paired differences over eval prompts."""

from rollgrove.monitor.comparison.comparing import Comparison, compare
from rollgrove.monitor.comparison.results import ComparedRun, PairedDifference

__all__ = ["ComparedRun", "Comparison", "PairedDifference", "compare"]
