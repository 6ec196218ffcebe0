"""Finding out how a run ended, for the top of its report."""

import os
from typing import Any

from rollgrove.monitor.report.encoding import display_text, exact_number
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.lock import is_in_use
from rollgrove.utils.logs import LOG_FILE_NAME

_MAX_ERROR_CHARS = 4000
_MAX_TRACEBACK_CHARS = 30_000
_LOG_TAIL_BYTES = 4000
_LOG_TAIL_LINES = 8


def describe_outcome(folder: RunFolder) -> dict[str, Any]:
    """Return the run's status and its cause, in the form that web/overview.js reads.

    The status is `running`, `killed`, `failed`, `interrupted`, `callback` or `finished`.
    """
    summary = folder.summary() or {}
    stop_reason = summary.get("stop_reason")
    if stop_reason is None:
        status = "running" if is_in_use(folder.path) else "killed"
    elif stop_reason in ("failed", "interrupted", "callback"):
        status = stop_reason
    else:
        status = "finished"

    # A killed run can't save a cause, and the first release didn't.
    lacks_cause = status in ("killed", "failed", "interrupted") and not (summary.get("error") or summary.get("signal"))
    return {
        "status": status,
        "step": exact_number(summary.get("stopped_at_step")),
        "phase": display_text(summary.get("phase"), max_chars=100),
        "signal": display_text(summary.get("signal"), max_chars=20),
        "error": display_text(summary.get("error"), _MAX_ERROR_CHARS),
        "traceback": display_text(summary.get("traceback"), _MAX_TRACEBACK_CHARS),
        # The folder knows this better than the summary, since checkpoints are often deleted to make room.
        "checkpointStep": max((step for step, _ in folder.list_steps("checkpoints")), default=None),
        "logTail": _log_tail(folder) if lacks_cause else None,
    }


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
