"""best.json, which names the step that `checkpoint.keep_best` has selected."""

from dataclasses import dataclass
from pathlib import Path

from rollgrove.runs import files

BEST_FORMAT = 1


@dataclass(frozen=True)
class BestStep:
    step: int
    metric: str
    value: float


def read_best(run: Path) -> BestStep | None:
    """Return the best step of the run in the folder `run`, or None if it has selected none."""
    path = run / "best.json"
    if not path.exists():
        return None
    content = files.read_json(path, BEST_FORMAT)
    return BestStep(content["step"], content["metric"], content["value"])
