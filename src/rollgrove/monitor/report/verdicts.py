"""Inferring which eval samples are correct, for an evaluation that has no file of prompt scores.

That file has the verdicts of orchestrator/correctness.py, but the first release did not write it. The same rules are
applied here as far as the saved scores allow: they don't tell which parameters a reward function has.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from rollgrove.monitor.plotted_metrics import is_number
from rollgrove.monitor.report.encoding import display_text
from rollgrove.monitor.report.samples import get_or_empty
from rollgrove.monitor.report.tasks import metrics_of_task
from rollgrove.rewards.builtin.graders import GRADERS
from rollgrove.types import JsonRecord

SavedGroup = Sequence[JsonRecord]
Verdicts = list[bool | None]
"""Whether each sample of a group is correct, with None if it has failed, or if its rewards don't say."""

_ACCURACY_FIELDS = ("/acc", "/accuracy", "/correct", "/is_correct")
_BINARY_SCORES = {-1, 0, 1, None}
_TOTAL_REWARD = "the reward"


def infer_verdicts(groups: Sequence[SavedGroup], metrics: JsonRecord) -> tuple[list[Verdicts], list[str]]:
    """Return the verdicts of one evaluation's groups, and the names of the scores that gave them.

    In a mix, each task is judged by its own rewards.
    """
    indices_by_task = defaultdict(list)
    for index, group in enumerate(groups):
        indices_by_task[display_text(group[0].get("task"), max_chars=200)].append(index)

    verdicts: dict[int, Verdicts] = {}
    names = []
    for task, indices in indices_by_task.items():
        of_task = [groups[index] for index in indices]
        deciders = _trusted_deciders(of_task, metrics_of_task(metrics, task), "eval/version" in metrics)
        verdicts |= {index: _agreed_verdicts(groups[index], deciders) for index in indices}
        names += [f"{name} in the task {task}" if task else name for name in deciders]
    return [verdicts[index] for index in range(len(groups))], names


def _trusted_deciders(groups: Sequence[SavedGroup], metrics: JsonRecord, has_judged_itself: bool) -> list[str]:
    """Return no deciders if their scores are not binary, or if the run itself has found none."""
    deciders = _choose_deciders(groups, metrics)
    scores = {_score(record, name) for group in groups for record in group for name in deciders}
    has_run_declined = has_judged_itself and not any(name.endswith("/pass@1") for name in metrics)
    if has_run_declined or not scores <= _BINARY_SCORES:
        return []
    return deciders


def _choose_deciders(groups: Sequence[SavedGroup], metrics: JsonRecord) -> list[str]:
    """Return a built-in grader, or the accuracy fields, or the functions that give the logged pass@1, or else all."""
    fields = dict.fromkeys(
        name for group in groups for record in group for name in get_or_empty(record, "reward_fields", dict)
    )
    functions = [name for name in fields if "/" not in name]
    graders = [name for name in functions if name in GRADERS]
    accuracies = [name for name in fields if name.endswith(_ACCURACY_FIELDS)]
    matching = [name for name in functions if _gives_logged_pass_rate(name, groups, metrics)]
    return graders[:1] or accuracies or matching or functions or [_TOTAL_REWARD]


def _gives_logged_pass_rate(function: str, groups: Sequence[SavedGroup], metrics: JsonRecord) -> bool:
    graded = [[verdict for verdict in _verdicts_by(function, group) if verdict is not None] for group in groups]
    rates = [statistics.fmean(verdicts) for verdicts in graded if verdicts]
    if not rates or not is_number(metrics.get("eval/pass@1")):
        return False
    return math.isclose(statistics.fmean(rates), metrics["eval/pass@1"])


def _agreed_verdicts(group: SavedGroup, deciders: Sequence[str]) -> Verdicts:
    """Return the verdicts of the deciders that have scored the group. If they disagree, there are none."""
    unknown: Verdicts = [None] * len(group)
    opinions = {tuple(_verdicts_by(name, group)) for name in deciders} - {tuple(unknown)}
    return list(opinions.pop()) if len(opinions) == 1 else unknown


def _verdicts_by(name: str, group: SavedGroup) -> Verdicts:
    scores = [_score(record, name) for record in group]
    return [None if score is None else score == 1 for score in scores]


def _score(record: JsonRecord, name: str) -> float | None:
    """Return a function's score, or one of its fields. A function that has left the field out has found no answer."""
    if record.get("reward_error") is not None:
        return None
    if record.get("penalized"):
        return 0.0
    fields = {_TOTAL_REWARD: record.get("reward"), **get_or_empty(record, "reward_fields", dict)}
    if is_number(fields.get(name)):
        return float(fields[name])
    function = name.partition("/")[0]
    return 0.0 if is_number(fields.get(function)) else None
