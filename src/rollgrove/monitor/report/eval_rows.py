"""Reading the rows of a saved evaluation: the scores of each, and its samples if those were saved too.

The file of prompt scores has every row. An evaluation without that file has only the rows of its saved samples.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rollgrove.errors import InputError
from rollgrove.monitor.report.encoding import exact_number
from rollgrove.monitor.report.evaluations import Evaluation
from rollgrove.monitor.report.groups import read_samples, split_into_groups
from rollgrove.monitor.report.samples import dicts_in
from rollgrove.monitor.report.verdicts import SavedGroup, infer_verdicts
from rollgrove.runs.prompt_keys import prompt_key
from rollgrove.runs.prompt_scores import RowScores, read_prompt_scores
from rollgrove.types import JsonRecord


@dataclass(frozen=True)
class EvalRows:
    rows: list[RowScores]
    saved: Sequence[tuple[RowScores, SavedGroup]]
    """The groups whose samples are saved, each after its scores."""
    num_evaluated: int
    """The number of rows that the run has evaluated, which may be more than `rows` has."""
    inferred_from: list[str]
    """The names of the scores from which verdicts were inferred. It is empty if the run has saved its own."""


def read_rows(evaluation: Evaluation) -> EvalRows:
    """Return an evaluation's rows. If its prompt scores are damaged, or contradict its samples, the samples count."""
    lines = read_samples(evaluation.samples_path) if evaluation.samples_path else []
    groups = split_into_groups(record for record in lines if record is not None)
    try:
        scores = read_prompt_scores(evaluation.scores_path)
    except InputError:
        scores = None
    if scores:
        candidates = _find_rows(groups, scores.rows, evaluation.metrics.get("eval/rows_dropped") or 0)
        if all(candidates):
            # To show no completion is better than to show that of another task.
            saved = [(rows[0], group) for rows, group in zip(candidates, groups, strict=True) if _are_alike(rows)]
            return EvalRows(scores.rows, saved, len(scores.rows), [])
    return _rows_from_samples(groups, evaluation.metrics) if groups else EvalRows([], [], 0, [])


def _find_rows(groups: Sequence[SavedGroup], rows: Sequence[RowScores], num_dropped: int) -> list[list[RowScores]]:
    """Return, for each group, the rows that it may be. Its `row_index` counts dropped rows, which have no scores."""
    rows_by_content = defaultdict(list)
    positions: Counter[str] = Counter()
    for row in rows:
        rows_by_content[row.dataset, row.prompt_key, tuple(row.rewards)].append((positions[row.dataset], row))
        positions[row.dataset] += 1

    candidates = []
    for group in groups:
        equal_rows = rows_by_content[str(group[0].get("dataset")), _group_key(group), tuple(_rewards(group))]
        row_index = exact_number(group[0].get("row_index")) or 0
        candidates.append([row for position, row in equal_rows if 0 <= row_index - position <= num_dropped])
    return candidates


def _are_alike(rows: Sequence[RowScores]) -> bool:
    return all((row.question, row.correct) == (rows[0].question, rows[0].correct) for row in rows)


def _rows_from_samples(groups: Sequence[SavedGroup], metrics: JsonRecord) -> EvalRows:
    # The first release saved neither `step_groups` nor `eval/rows`, and counted each row as a prompt.
    counts = [groups[0][0].get("step_groups"), metrics.get("eval/rows", metrics.get("eval/prompts"))]
    num_evaluated = max([len(groups), *(count for count in counts if isinstance(count, int))])
    keys = [_group_key(group) for group in groups]

    # Rows that read the same may be different tasks, as when an environment takes a secret number from the row. The
    # run has then counted more prompts than there are keys.
    num_prompts = exact_number(metrics.get("eval/prompts")) or 0
    num_distinct = len({(str(group[0].get("task")), key) for key, group in zip(keys, groups, strict=True)})
    may_hide_tasks = "eval/rows" in metrics or "turns" in groups[0][0]
    are_rows_distinct = may_hide_tasks and num_prompts > num_distinct + num_evaluated - len(groups)

    verdicts, inferred_from = infer_verdicts(groups, metrics)
    rows = []
    for key, group, correct in zip(keys, groups, verdicts, strict=True):
        dataset = str(group[0].get("dataset"))
        question = f"{group[0].get('row_index')}-{dataset}" if are_rows_distinct else key
        if group[0].get("task"):
            question = f"{group[0]['task']}/{question}"
        rows.append(RowScores(dataset, question, key, row_key=None, rewards=_rewards(group), correct=correct))
    return EvalRows(rows, list(zip(rows, groups, strict=True)), num_evaluated, inferred_from)


def _group_key(group: SavedGroup) -> str:
    return prompt_key({**group[0], "messages": dicts_in(group[0], "messages")})


def _rewards(group: SavedGroup) -> list[float | None]:
    return [exact_number(record.get("reward")) for record in group]
