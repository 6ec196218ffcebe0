"""The built-in rewards, under their config names. They are ordinary functions, like a user's own rewards."""

from rollgrove.rewards.builtin.classifier import reward_model
from rollgrove.rewards.builtin.coding.reward import code
from rollgrove.rewards.builtin.graders import choice, exact, gsm8k, last_number, math
from rollgrove.rewards.builtin.gym.reward import reasoning_gym
from rollgrove.rewards.builtin.llm_judge import judge
from rollgrove.rewards.builtin.shaping import environment, overlong, regex
from rollgrove.rewards.builtin.structured_output import json_schema

__all__ = [
    "choice",
    "code",
    "environment",
    "exact",
    "gsm8k",
    "json_schema",
    "judge",
    "last_number",
    "math",
    "overlong",
    "reasoning_gym",
    "regex",
    "reward_model",
]
