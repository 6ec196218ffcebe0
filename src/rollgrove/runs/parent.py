"""The entry `parent` of run.json, which says where a run that began with `train --from` has branched off."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Parent:
    """The run that a branch began from. It may have been moved or deleted since."""

    path: str
    step: int
    """The parent's last step that the branch shares. The branch has a copy of the metrics up to this step."""


def read_parent(run_info: Mapping[str, Any]) -> Parent | None:
    """Return the parent in `run_info`, the content of run.json. Return None if the run is not a branch."""
    entry = run_info.get("parent")
    return Parent(entry["path"], entry["step"]) if entry else None
