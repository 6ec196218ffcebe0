"""The scorers that verl chooses by a row's `data_source`."""

import re
from collections.abc import Callable
from typing import Any

from rollgrove.rewards.builtin.graders import Math

Scored = tuple[bool, str | None]
"""Whether the reply is right, and its answer."""

_TAIL = 300


def _after_hashes(completion: str, answer: Any) -> Scored:
    numbers = re.findall(r"#### (-?[\d.,]+)", completion[-_TAIL:])
    guess = numbers[-1].replace(",", "") if numbers else None
    return guess == str(answer), guess


def _boxed(completion: str, answer: Any) -> Scored:
    return Math().matches(answer, guess := Math().extract(completion)), guess


def _boxed_or_stated(completion: str, answer: Any) -> Scored:
    return Math().matches(answer, guess := Math(accept_stated=True).extract(completion)), guess


def _answer_line(completion: str, answer: Any) -> Scored:
    if not (lines := re.findall(r"(?i)answer\s*:\s*(.+)", completion[-_TAIL:])):
        return _boxed(completion[-_TAIL:], answer)
    guess = Math().extract(lines[-1]) or lines[-1].strip(" *$.\r")
    return Math().matches(answer, guess or None), guess


SCORERS: dict[str, tuple[Callable[[str, Any], Scored], float]] = {
    "openai/gsm8k": (_after_hashes, 0.0),
    "lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500": (_boxed, 0.0),
    "math|math_dapo|math_dapo_reasoning|aime.*": (_answer_line, -1.0),
    "numina_(aops_forum|synthetic_math|amc_aime|synthetic_amc|cn_k12|olympiads)": (_boxed_or_stated, 0.0),
}
"""By a pattern of sources: the scorer, and what a wrong reply gets."""


def scorer_for(data_source: object) -> tuple[Callable[[str, Any], Scored], float] | None:
    return next((found for pattern, found in SCORERS.items() if re.fullmatch(pattern, str(data_source))), None)


def by_data_source(data_source: str, solution_str: str, ground_truth: Any) -> dict[str, Any]:
    if (found := scorer_for(data_source)) is None:
        raise ValueError(f"there is no built-in scorer for the data source {data_source!r}")
    right, guess = found[0](solution_str, ground_truth)
    return {"score": 1.0 if right else found[1], "acc": right, "pred": guess}
