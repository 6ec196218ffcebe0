"""TRL's GRPO trainer, for programs that change only their import. docs/trl.md describes what they mean here."""

from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.compat.trl.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
