"""Detect reward functions that were written for TRL or verl, by their signatures.

Such a function often has a signature that rollgrove can call, but then silently computes wrong rewards.
`answer_pairing.py` detects the most common case by what the function does.
"""

import inspect

from rollgrove.rewards.answer_pairing import annotated_type, expects_list_message
from rollgrove.rewards.functions import LoadedFunction

# Parameter names that are common in TRL and verl, and rollgrove's name for the same value.
_FOREIGN_NAMES = {
    "ground_truth": "answer",
    "solution": "answer",
    "final_answer": "answer",
    "answers": "answer",
    "prompts": "prompt",
    "completion_ids": "tokens",
    "solution_str": "completion",
    "extra_info": "row",
    "data_source": "row",
}


def signature_notices(reward: LoadedFunction) -> list[str]:
    """Return messages about likely mistakes in a reward's signature."""
    parameters = inspect.signature(reward.function).parameters
    unfilled = parameters.keys() - reward.parameters.sources.keys() - reward.parameters.kwargs.keys()
    notices = [
        f"the reward {reward.name} has a parameter {name}, which keeps its default. rollgrove passes that value as "
        f"{_FOREIGN_NAMES[name]}."
        for name in sorted(_FOREIGN_NAMES.keys() & unfilled)
    ]

    if "completions" in parameters and "answer" in parameters:
        has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        annotation = annotated_type(reward, "answer")
        if annotation is list or (has_var_keyword and annotation is not str):
            notices.append(expects_list_message(reward, "answer"))
    return notices
