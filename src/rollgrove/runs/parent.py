"""The entry `parent` of run.json, which says where a run that began with `train --from` has branched off."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from rollgrove.plan.epochs import BranchPoint


@dataclass(frozen=True)
class Parent:
    """The run that a branch began from. It may have been moved or deleted since."""

    path: str
    branch_point: BranchPoint

    @property
    def step(self) -> int:
        """The parent's last step that the branch shares. The branch has a copy of the metrics up to this step."""
        return self.branch_point.step

    def as_json(self) -> dict[str, Any]:
        entry = {"path": self.path, **asdict(self.branch_point)}
        if not self.branch_point.task_draws:
            del entry["task_draws"], entry["mix_position"]
        return entry


def read_parent(run_info: Mapping[str, Any] | None) -> Parent | None:
    """Return the parent in `run_info`, the content of run.json. Return None if the run is not a branch."""
    entry = dict((run_info or {}).get("parent") or {})
    if not entry:
        return None
    path = entry.pop("path")
    return Parent(path, BranchPoint(**entry))
