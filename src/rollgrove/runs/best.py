"""best.json, which names the step that `checkpoint.keep_best` has selected, and the rules for that selection.

The best step follows from the run's metrics and the checkpoints that its folder has, so it can be selected again after
a kill, a rollback or a change of the metric. best.json is written after the best step's checkpoint, and before the
earlier best is removed. So it always names a complete checkpoint.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from rollgrove.config.best_metric import BestMetric, is_score
from rollgrove.runs import files
from rollgrove.runs.checkpoints import peek_state
from rollgrove.types import JsonRecord

BEST_FORMAT = 1
BEST_FILE = "best.json"
SAVED_AS_BEST = "saved_as_best"
"""The key in a checkpoint's state that has the `BestMetric`, if the step was saved for no other reason."""


@dataclass(frozen=True)
class BestStep:
    step: int
    metric: str
    value: float
    lowest: bool = False
    """Whether the lowest value of the metric is best, and not the highest."""
    test_id: int | None = None
    """The `eval/test_id` of the evaluation that gave the value. It is None for a training metric."""

    @property
    def rule(self) -> BestMetric:
        return BestMetric(self.metric, self.lowest)


def read_best(run: Path) -> BestStep | None:
    """Return the best step of the run in the folder `run`, or None if it has selected none."""
    path = run / BEST_FILE
    if not path.exists():
        return None
    content = files.read_json(path, BEST_FORMAT)
    step = content.get("step")
    metric = content.get("metric")
    value = content.get("value")
    if not (isinstance(step, int) and isinstance(metric, str) and is_score(value)):
        raise files.DamagedFile(path, "lacks the step, the metric or its value")
    return BestStep(step, metric, value, bool(content.get("lowest")), content.get("test_id"))


def read_intact_best(run: Path) -> BestStep | None:
    """Do the same as `read_best`, but return None for a damaged file. A run writes it again from its metrics."""
    try:
        return read_best(run)
    except files.DamagedFile:
        return None


def write_best(run: Path, best: BestStep) -> None:
    files.write_text(run / BEST_FILE, files.to_json({"format": BEST_FORMAT, **asdict(best)}, indent=2))


def remove_best(run: Path) -> None:
    files.remove(run / BEST_FILE)


def records_for(rule: BestMetric, history: Sequence[JsonRecord], parent_step: int) -> list[JsonRecord]:
    """Return the records in which the metric counts. `parent_step` is where a branch began, and 0 for other runs.

    A parent's training metrics don't count, because it may have had other rewards or data. Its evaluations do, since
    `eval/test_id` says whether they can be compared.
    """
    return [record for record in history if rule.is_from_evaluation or record["step"] > parent_step]


def comparable_steps(
    rule: BestMetric, history: Sequence[JsonRecord], stored: BestStep | None, parent_step: int = 0
) -> list[BestStep]:
    """Return the steps that have a value of the metric, in order, without those of other eval data or settings.

    `stored` is the content of best.json. It stands in for its step's record, in case metrics.jsonl has lost that.
    """
    by_step = {}
    if stored and stored.rule == rule:
        by_step[stored.step] = stored
    for record in records_for(rule, history, parent_step):
        value = record.get(rule.name)
        if is_score(value):
            test_id = record.get("eval/test_id") if rule.is_from_evaluation else None
            by_step[record["step"]] = BestStep(record["step"], rule.name, value, rule.lowest, test_id)
    steps = [by_step[step] for step in sorted(by_step)]
    return [each for each in steps if each.test_id == steps[-1].test_id]


def select_best(steps: Sequence[BestStep], among: Collection[int] | None = None) -> BestStep | None:
    """Return the best of `steps`, or of those whose numbers are in `among`. The earliest wins a tie."""
    best = None
    for candidate in steps:
        if among is not None and candidate.step not in among:
            continue
        if best is None or candidate.rule.is_better(candidate.value, best.value):
            best = candidate
    return best


def expired_checkpoints(checkpoints: Mapping[int, Path], keep: int | None, best: BestStep | None) -> list[Path]:
    """Return the checkpoints to remove, so that the newest `keep` and the best step's remain.

    A checkpoint that was saved only as the best does not count toward `keep`, and expires when another step is better.
    So `checkpoint.keep_best` adds one checkpoint to those that the run would have without it.
    """
    steps = sorted(checkpoints)
    kept = set(steps[-1:])
    regular = steps
    if best:
        kept.add(best.step)
        regular = [step for step in steps if peek_state(checkpoints[step]).get(SAVED_AS_BEST) != str(best.rule)]
    kept.update(regular[-keep:] if keep else regular)
    return [checkpoints[step] for step in steps if step not in kept]
