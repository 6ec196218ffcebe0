"""Counterparts of verl's default scorers, which it chooses by a row's `data_source`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollgrove.config.sandbox import SandboxConfig
from rollgrove.rewards import code
from rollgrove.rewards.builtin import numerals
from rollgrove.rewards.builtin.graders import Gsm8k, Math, is_heading
from rollgrove.utils.thinking import response_of

Grade = tuple[bool, str | None]
"""A pair: whether the completion is correct, and the answer that was extracted from it."""

# As in verl, some scorers look for the answer only in this many characters at the end of the completion.
_TAIL_CHARACTERS = 300


@dataclass(frozen=True)
class DataSourceScorer:
    """The grading rule of a data source. The best score is always 1."""

    grade: Callable[[str, Any], Grade]
    """The function that compares a completion with the ground truth."""
    wrong_score: float = 0.0
    format_share: float = 0.0
    """The share of the score that a completion gets for `_has_thinking_and_box`, whatever its answer."""


def _grade_gsm8k(completion: str, ground_truth: Any) -> Grade:
    """Compare the value of the last `#### number` with the ground truth. Other text may follow the number."""
    tail = numerals.standardize(completion[-_TAIL_CHARACTERS:])
    lines = re.findall(r"#### +((?:[-+.$]|\\\$)*(?:\d|\\[dt]?frac)[^#\n]*)", tail)
    if not lines or is_heading(lines[-1]):
        return False, None
    grader = Gsm8k()
    found = numerals.find_all(lines[-1])
    prediction = grader.normalize(lines[-1]) or grader.normalize(found[0] if found else "")
    return grader.can_read(ground_truth) and grader.matches(ground_truth, prediction), prediction


def _grade_boxed(completion: str, ground_truth: Any) -> Grade:
    """Grade the last boxed answer."""
    prediction = Math().extract(completion)
    return Math().matches(ground_truth, prediction), prediction


def _grade_boxed_or_stated(completion: str, ground_truth: Any) -> Grade:
    """Grade the last boxed answer, or else an answer that is stated in words."""
    prediction = Math(accept_stated=True).extract(completion)
    return Math().matches(ground_truth, prediction), prediction


def _grade_answer_line(completion: str, ground_truth: Any) -> Grade:
    """Grade the last `Answer:` line near the end of the completion, or else a boxed answer there."""
    tail = completion[-_TAIL_CHARACTERS:]
    answers = re.findall(r"(?i)answer\s*:\s*(.+)", tail)
    if not answers:
        return _grade_boxed(tail, ground_truth)
    prediction = Math().extract(answers[-1]) or answers[-1].lstrip(" *$").rstrip(" *$.\r")
    return Math().matches(ground_truth, prediction or None), prediction


def _has_thinking_and_box(completion: str) -> bool:
    """Return whether the completion begins with `<think>`, and has a boxed answer after `</think>`."""
    after_thinking = completion.partition("</think>")[2]
    return completion.startswith("<think>") and "}" in after_thinking.partition("\\boxed{")[2]


_SCORERS_BY_PATTERN = {
    "hiyouga/geometry3k": DataSourceScorer(_grade_boxed, format_share=0.1),
    "openai/gsm8k": DataSourceScorer(_grade_gsm8k),
    "lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500": DataSourceScorer(_grade_boxed),
    "math|math_dapo|math_dapo_reasoning|aime.*": DataSourceScorer(_grade_answer_line, wrong_score=-1.0),
    "numina_(aops_forum|synthetic_math|amc_aime|synthetic_amc|cn_k12|olympiads)": DataSourceScorer(
        _grade_boxed_or_stated
    ),
}
CODE_SOURCES = ("codecontests", "apps", "codeforces", "taco")
"""The data sources whose ground truth is tests, which run in the sandbox."""


def find_scorer(data_source: object) -> DataSourceScorer | None:
    for pattern, scorer in _SCORERS_BY_PATTERN.items():
        if re.fullmatch(pattern, str(data_source)):
            return scorer
    return None


def by_data_source(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    *,
    response: str | None = None,
    prefill: str = "",
    sandbox: SandboxConfig | None = None,
) -> dict[str, Any]:
    """Score a completion with the scorer for its data source, like verl's `default_compute_score`.

    Unlike in verl, the model's thinking is not searched for the answer. `response` is `solution_str` without it, and
    `prefill` is the text with which the prompt has begun the response.
    """
    if data_source in CODE_SOURCES:
        row = {"ground_truth": ground_truth}
        result = code(solution_str, row, column="ground_truth", sandbox=sandbox, response=response, prefill=prefill)
        return result | {"score": result["passed"], "acc": result["score"] == 1}

    scorer = find_scorer(data_source)
    if scorer is None:
        raise ValueError(f"there is no built-in scorer for the data source {data_source!r}")
    if response is None:
        response = response_of(solution_str)
    is_correct, prediction = scorer.grade(response, ground_truth)
    if prediction is None and prefill:
        completed = scorer.grade(prefill + response, ground_truth)
        if completed != scorer.grade(prefill, ground_truth):  # otherwise it is the prompt's answer
            is_correct, prediction = completed
    score = (1 - scorer.format_share) if is_correct else scorer.wrong_score
    if scorer.format_share and _has_thinking_and_box(solution_str):
        score += scorer.format_share
    return {"score": score, "acc": is_correct, "pred": prediction}
