"""Summing up an evaluation as one result for each prompt, under a key that finds the prompt in other evaluations."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollgrove.monitor.report.encoding import display_number, display_text
from rollgrove.monitor.report.eval_rows import read_rows
from rollgrove.monitor.report.evaluations import Evaluation
from rollgrove.monitor.report.samples import standalone_sample
from rollgrove.monitor.report.tasks import with_keys_by_task
from rollgrove.monitor.report.verdicts import SavedGroup
from rollgrove.runs.prompt_scores import RowScores


@dataclass(frozen=True)
class PromptResult:
    """How one prompt did in one evaluation. The copies of a repeated row are one prompt with more samples."""

    datasets: list[str | None]
    num_samples: int
    num_graded: int
    """The number of samples that are known to be correct or wrong. A failed sample is neither."""
    num_correct: int
    mean_reward: float | None
    examples: list[dict[str, Any]]
    """The worst and the best saved sample as the page shows them, or one that is both, or none."""

    @property
    def share_correct(self) -> float | None:
        return self.num_correct / self.num_graded if self.num_graded else None


@dataclass(frozen=True)
class EvaluationResults:
    by_prompt: dict[str, PromptResult]
    num_rows: int
    num_known_rows: int
    """The number of rows whose scores are saved."""
    num_saved_rows: int
    """The number of rows whose samples are saved."""
    inferred_from: list[str]


class _Sample(NamedTuple):
    group: SavedGroup
    position: int
    is_correct: bool | None
    reward: float | None


def read_results(evaluation: Evaluation, keys_by_row: dict[str, str]) -> EvaluationResults | None:
    """Return the result of each prompt, or None if no row can be read.

    `keys_by_row` has the key of each row that was read so far, and is extended. So a row keeps its key in a run that
    has another prompt template.
    """
    content = read_rows(evaluation)
    if not content.rows:
        return None
    all_rows = with_keys_by_task(content.rows)
    keys = _keys_by_question(all_rows, keys_by_row)
    rows_by_key = defaultdict(list)
    for row in all_rows:
        rows_by_key[keys[row.question]].append(row)
        if row.row_key:
            keys_by_row.setdefault(row.row_key, keys[row.question])

    samples_by_key = defaultdict(list)
    for row, group in content.saved:
        for position, reward in enumerate(row.rewards):
            is_correct = row.correct[position] if row.correct else None
            samples_by_key[keys[row.question]].append(_Sample(group, position, is_correct, reward))

    by_prompt = {key: _prompt_result(rows, samples_by_key[key]) for key, rows in rows_by_key.items()}
    return EvaluationResults(
        by_prompt, content.num_evaluated, len(content.rows), len(content.saved), content.inferred_from
    )


def _keys_by_question(rows: Sequence[RowScores], keys_by_row: dict[str, str]) -> dict[int | str, str]:
    """Return each question's `prompt_key`. Questions that share one are told apart by their rows."""
    first_rows = {row.question: row for row in reversed(rows)}
    num_questions = Counter(row.prompt_key for row in first_rows.values())
    keys = {}
    for question, row in first_rows.items():
        is_shared = num_questions[row.prompt_key] > 1
        keys[question] = f"{row.prompt_key}-{row.row_key or question}" if is_shared else row.prompt_key
    return keys | {row.question: keys_by_row[row.row_key] for row in rows if row.row_key and row.row_key in keys_by_row}


def _prompt_result(rows: Sequence[RowScores], saved_samples: Sequence[_Sample]) -> PromptResult:
    verdicts = [verdict for row in rows for verdict in row.correct or () if verdict is not None]
    rewards = [reward for row in rows for reward in row.rewards if reward is not None]
    scored = [sample for sample in saved_samples if (sample.is_correct if verdicts else sample.reward) is not None]
    return PromptResult(
        datasets=list(dict.fromkeys(display_text(row.dataset, max_chars=80) for row in rows)),
        num_samples=sum(len(row.rewards) for row in rows),
        num_graded=len(verdicts),
        num_correct=sum(verdicts),
        mean_reward=display_number(statistics.fmean(rewards)) if rewards else None,
        examples=_examples(scored) if scored else [],
    )


def _examples(samples: Sequence[_Sample]) -> list[dict[str, Any]]:
    def quality(sample: _Sample) -> tuple[bool, float]:
        return bool(sample.is_correct), sample.reward or 0

    worst = min(samples, key=quality)
    best = max(samples, key=quality)
    chosen = [worst] if worst is best else [worst, best]
    return [standalone_sample(each.group, each.position) | {"isCorrect": each.is_correct} for each in chosen]
