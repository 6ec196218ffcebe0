"""Finding out how a run ended, for the top of its report."""

import os
from typing import Any

from rollgrove.errors import InputError
from rollgrove.monitor.report.encoding import display_text, exact_number
from rollgrove.monitor.report.settings import read_plan
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.lock import is_in_use
from rollgrove.utils.logs import LOG_FILE_NAME

_MAX_ERROR_CHARS = 4000
_MAX_TRACEBACK_CHARS = 30_000
_LOG_TAIL_BYTES = 4000
_LOG_TAIL_LINES = 8


def describe_outcome(folder: RunFolder, verify_checkpoints: bool) -> dict[str, Any]:
    """Return the run's status and its cause, in the form that web/overview.js reads.

    The status is `running`, `killed`, `failed`, `interrupted`, `callback` or `finished`. Without
    `verify_checkpoints`, the summary says which checkpoint there is.
    """
    summary = folder.summary() or {}
    stop_reason = summary.get("stop_reason")
    if stop_reason is None:
        status = "running" if is_in_use(folder.path) else "killed"
    elif stop_reason in ("failed", "interrupted", "callback"):
        status = stop_reason
    else:
        status = "finished"

    has_ended_early = status in ("killed", "failed", "interrupted")
    checkpoint_step = exact_number(summary.get("checkpoint_step"))
    damage = None
    if has_ended_early and verify_checkpoints:
        checkpoint_step, damage = _find_intact_checkpoint(folder)

    # A killed run can't save a cause, and the first release didn't.
    lacks_cause = has_ended_early and not (summary.get("error") or summary.get("signal"))
    return {
        "status": status,
        "step": exact_number(summary.get("stopped_at_step")),
        "phase": display_text(summary.get("phase"), max_chars=100),
        "signal": display_text(summary.get("signal"), max_chars=20),
        "error": display_text(summary.get("error"), _MAX_ERROR_CHARS),
        "traceback": display_text(summary.get("traceback"), _MAX_TRACEBACK_CHARS),
        "checkpointStep": checkpoint_step,
        "checkpointDamage": display_text(damage, _MAX_ERROR_CHARS),
        "howToResume": display_text(read_plan(folder).get("how_to_resume"), max_chars=400),
        "logTail": _log_tail(folder) if lacks_cause else None,
    }


def _find_intact_checkpoint(folder: RunFolder) -> tuple[int | None, str | None]:
    """Return the step from which the run would resume, and what is wrong with any newer checkpoints."""
    try:
        checkpoint = folder.latest_checkpoint()
    except InputError as error:
        return None, str(error)
    if checkpoint is None:
        return None, None
    return checkpoint.step, " ".join(f"{damage}." for _, damage in checkpoint.skipped) or None


def _log_tail(folder: RunFolder) -> str | None:
    """Return the last lines of the run's log, which name the phase that was running."""
    try:
        with (folder.logs / LOG_FILE_NAME).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _LOG_TAIL_BYTES))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return None
    return display_text("\n".join(lines[-_LOG_TAIL_LINES:]), _LOG_TAIL_BYTES)
