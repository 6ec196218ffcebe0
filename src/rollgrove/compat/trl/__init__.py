"""A drop-in replacement for TRL's GRPO trainer: a TRL script only has to change its import. See docs/trl.md."""

from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.compat.trl.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
