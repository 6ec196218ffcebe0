"""Matching the prompts of two evaluations by their content."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from rollgrove.runs.prompt_scores import RowScores


@dataclass
class PromptPair:
    """One distinct prompt, with the rows of its copies in each evaluation. A list is empty if that one lacks it."""

    baseline: list[RowScores] = field(default_factory=list)
    run: list[RowScores] = field(default_factory=list)


def pair_prompts(baseline: Sequence[RowScores], run: Sequence[RowScores]) -> list[PromptPair]:
    """Return every distinct prompt of the two evaluations.

    Rows match if all their columns are equal, which holds under another prompt template too. Otherwise they match by
    `prompt_key`. That key alone is not enough, since an environment can hide different tasks behind one text.
    """
    has_row_keys = all(row.row_key for row in (*baseline, *run))
    question_by_row: dict[str | None, Hashable] = {row.row_key: row.question for row in baseline if has_row_keys}
    pairs: dict[Hashable, PromptPair] = defaultdict(PromptPair)
    questions_by_key = defaultdict(set)
    for row in baseline:
        question = question_by_row.get(row.row_key, row.prompt_key)
        questions_by_key[row.prompt_key].add(question)
        pairs[question].baseline.append(row)

    for row in run:
        candidates = questions_by_key[row.prompt_key]
        if row.row_key in question_by_row:
            question = question_by_row[row.row_key]
        elif len(candidates) == 1:
            (question,) = candidates
        else:
            question = ("not in the baseline", row.question)
        pairs[question].run.append(row)
    return list(pairs.values())


def prompt_score(copies: Sequence[RowScores], metric: str) -> float | None:
    """Return a prompt's `reward` or `pass@1`: the mean over the samples of its copies that have a score, if any."""
    values: list[float | None] = []
    for row in copies:
        values += row.rewards if metric == "reward" else row.correct or []
    scored = [value for value in values if value is not None]
    # This mean is exact, so equal rewards give equal scores whatever the number of samples.
    return float(statistics.mean(scored)) if scored else None
