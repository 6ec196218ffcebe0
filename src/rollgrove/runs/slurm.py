"""The default run folder under SLURM, where a requeued job must find its earlier folder to resume.

The folder's name is a hash of the settings, the model, the data and the functions that were passed as Python objects,
because one job may train several runs. But the hash can change while the run stays the same: a reward may read the time
at which the program started, or rollgrove may have been upgraded. So if no folder has the name, the job's other folders
are searched, by what their run.json stores.
"""

import hashlib
import json
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.identity import default_output

# A process id is not enough, since a container gets the same one at each start.
_PROCESS_TOKEN = secrets.token_hex(4)
# The environment variables that can differ between two starts of the same run.
_VARYING_NAME = re.compile("SLURM|PYTHON")
_IF_ANOTHER_RUN = "If this is another run, stop it and set output."


@dataclass(frozen=True)
class RunIdentity:
    """What tells a run from the other runs of its job."""

    config: Config
    model_path: str
    data_fingerprint: str
    functions: str | None
    """A hash of the functions that were passed as Python objects: their source text and the values bound to them."""
    functions_state: str | None
    """A hash of the globals and other changeable values that those functions read."""

    def folder_name(self, data_fingerprint: str, functions: str | None) -> Path:
        return default_output(self.config, [self.model_path, data_fingerprint, functions])

    def as_json(self) -> dict[str, Any] | None:
        """Return the entry `slurm` of the run's plan, or None outside SLURM."""
        if not os.environ.get("SLURM_JOB_ID"):
            return None
        restarts = os.environ.get("SLURM_RESTART_COUNT", "")
        return {
            "inputs": self.folder_name(self.data_fingerprint, None).name,
            "functions": self.functions,
            "functions_state": self.functions_state,
            "restarts": int(restarts) if restarts.isdecimal() else 0,
            "command": _digest(sys.argv),
            "environment": _digest(sorted(item for item in os.environ.items() if not _VARYING_NAME.match(item[0]))),
            "process": f"{os.getpid()}-{_PROCESS_TOKEN}",
        }


@dataclass(frozen=True)
class _StoredRun:
    folder: RunFolder
    plan: Mapping[str, Any]
    summary: Mapping[str, Any] | None


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def find_default_folder(run: RunIdentity, steps: int, check: Callable[[RunFolder], object]) -> tuple[Path, list[str]]:
    """Return the folder for a run of `steps` steps that has no `output`, and notices about the choice.

    `check` raises `InputError` for a folder that the run may not resume.
    """
    functions = run.functions and f"{run.functions}-{run.functions_state}"
    named = run.folder_name(run.data_fingerprint, functions)
    now = run.as_json()
    if now is None or RunFolder(named).has_run:
        return named, []

    stored_runs = list(_runs_of_job(named))
    alike = [stored for stored in stored_runs if (stored.plan.get("slurm") or {}).get("inputs") == now["inputs"]]
    same_functions = [stored for stored in alike if stored.plan["slurm"]["functions"] == now["functions"]]
    for stored in same_functions:
        if stored.plan["slurm"]["functions_state"] == now["functions_state"]:
            return stored.folder.path, []
    for stored in same_functions:
        if not _is_another_run(stored, now, steps):
            return stored.folder.path, [
                f"this run continues in {stored.folder.path}, although its functions read other values than they did "
                f"there, such as a global. {_IF_ANOTHER_RUN}"
            ]

    first_release = [stored for stored in stored_runs if _is_from_first_release(stored, run)]
    # That release may have read the same data differently, so another fingerprint is only the second choice.
    for stored in sorted(first_release, key=lambda stored: stored.plan["data_fingerprint"] != run.data_fingerprint):
        try:
            check(stored.folder)
        except InputError:
            if stored.plan["data_fingerprint"] != run.data_fingerprint:
                continue
        if run.functions and len(first_release) > 1:
            return stored.folder.path, [
                "an earlier release has left several runs of this job that may differ only in their functions. They "
                f"are resumed in the order of their starts, and this one in {stored.folder.path}. {_IF_ANOTHER_RUN}"
            ]
        return stored.folder.path, []

    # The function's code or closure differs. That is the same run only if the job has no other that it could be.
    waiting = [stored for stored in alike if stored.plan["slurm"]["restarts"] < now["restarts"]]
    unfinished = [stored for stored in waiting if stored.summary is None or _has_stopped_early(stored, steps)]
    if len(alike) == 1 and unfinished and unfinished[0].plan["slurm"]["command"] == now["command"]:
        return unfinished[0].folder.path, []
    return named, [
        f"this job has left an unfinished run in {stored.folder.path}, with the same settings but other functions. It "
        "is not resumed. To resume it, set output to that folder."
        for stored in unfinished
    ]


def _runs_of_job(named: Path) -> Iterator[_StoredRun]:
    """Yield the runs of the job that `named` belongs to, in the order in which they last started."""
    prefix = named.name.rpartition("-")[0]
    for path in sorted(named.parent.glob(f"{prefix}-*/run.json"), key=lambda path: path.stat().st_mtime_ns):
        folder = RunFolder(path.parent)
        run_info = folder.read_run_info()  # this raises if it is damaged, since it may be the run to resume
        assert run_info is not None
        try:
            summary = folder.summary()
        except InputError:
            summary = None
        yield _StoredRun(folder, run_info["plan"], summary)


def _is_another_run(stored: _StoredRun, now: Mapping[str, Any], steps: int) -> bool:
    """Decide about a run that differs from this one only in what its functions read, such as a global.

    The global may be the time of the start, and then the run is the same. It may also be what a loop over several runs
    varies. Then no requeue is between the runs, and they start in one process, or from different commands or
    environment variables.
    """
    then = stored.plan["slurm"]
    if then["restarts"] < now["restarts"]:
        return False
    is_next_in_loop = bool(then["process"] == now["process"] or then["command"] != now["command"])
    if stored.summary is None or stored.summary["stop_reason"] == "failed":
        return is_next_in_loop
    if _has_stopped_early(stored, steps):
        return False
    return is_next_in_loop or then["environment"] != now["environment"]


def _has_stopped_early(stored: _StoredRun, steps: int) -> bool:
    """Return whether the run has ended before `steps` steps, other than by the decision of a callback."""
    summary = stored.summary
    return summary is not None and summary["steps"] < steps and summary["stop_reason"] != "callback"


def _is_from_first_release(stored: _StoredRun, run: RunIdentity) -> bool:
    """Return whether the first release wrote this folder, for the same settings and model.

    Its name has hashes of bytecode and of the data. They can't be computed any more, but its run.json has both.
    """
    plan = stored.plan
    if "code_digests" in plan:
        return False
    functions = plan["reward_code"] if run.functions else None
    return run.folder_name(plan["data_fingerprint"], functions).name == stored.folder.path.name
