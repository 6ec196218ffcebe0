"""The built-in rewards, under their config names. Each is a plain function, like those that users write."""

from rollgrove.rewards.numbers import last_number

__all__ = ["last_number"]
