"""The `Detokenizer`, which the samplers share with the episodes."""

from rollgrove.model.detokenizer import Detokenizer

__all__ = ["Detokenizer"]
