"""Writing the report's HTML file.

Prompts and completions are untrusted text. They reach the page only as JSON, and the page's Content Security Policy
allows no script but the report's own.
"""

import base64
import hashlib
import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from string import Template

from rollgrove.errors import InputError, RunError
from rollgrove.monitor.report.changes import changes_content
from rollgrove.monitor.report.content import run_content
from rollgrove.monitor.report.differences import find_differences
from rollgrove.monitor.report.encoding import embedded_size, to_script_json
from rollgrove.monitor.report.images import select_thumbnails
from rollgrove.monitor.report.reported_run import open_run
from rollgrove.monitor.thumbnails import THUMBNAILS_FOLDER
from rollgrove.runs import files

_PACKAGE_FOLDER = Path(__file__).parent
# The scripts are joined in this order, and each one uses the globals of the earlier ones.
_SCRIPTS = (
    "uplot/uPlot.iife.min.js",
    "web/dom.js",
    "web/view.js",
    "web/images.js",
    "web/tasks.js",
    "web/branches.js",
    "web/overview.js",
    "web/differences.js",
    "web/plot.js",
    "web/charts.js",
    "web/list.js",
    "web/groups.js",
    "web/filters.js",
    "web/cards.js",
    "web/group-panel.js",
    "web/group-list.js",
    "web/samples.js",
    "web/changes.js",
    "web/change-panel.js",
    "web/change-browser.js",
    "web/main.js",
)
_STYLES = ("uplot/uPlot.min.css", "web/style.css")
# A file is a report, and may be overwritten, only if this tag is among its first bytes.
_GENERATOR_TAG = b'<meta name="generator" content="rollgrove">'
_HEADER_BYTES = 400
_MAX_CONTENT_BYTES = 16e6
# "What was learned and lost" may use this fraction. The runs share what it leaves.
_CHANGES_FRACTION = 0.35
# If a run has images, this fraction is set aside for thumbnails first.
_THUMBNAILS_FRACTION = 0.4


def write_report(runs: Sequence[Path], output: Path, *, verify_checkpoints: bool = True) -> None:
    """Write one report of the run folders. An existing `output` is replaced only if it is a report.

    With `verify_checkpoints`, the checkpoint of a run that ended early is read, since it may be damaged or gone by now.
    """
    opened = [open_run(path) for path in runs]
    has_images = any((path / THUMBNAILS_FOLDER).is_dir() for path in runs)
    max_thumbnail_bytes = _MAX_CONTENT_BYTES * _THUMBNAILS_FRACTION if has_images else 0
    max_bytes = _MAX_CONTENT_BYTES - max_thumbnail_bytes
    changes = changes_content(opened, max_bytes * _CHANGES_FRACTION)
    max_run_bytes = (max_bytes - embedded_size(changes)) / len(runs)
    contents = [run_content(run, opened, max_run_bytes, verify_checkpoints) for run in opened]
    content = {
        "written": time.strftime("%Y-%m-%d %H:%M %Z"),
        "runs": contents,
        "differences": find_differences([run.folder for run in opened]) if len(runs) > 1 else None,
        "changes": changes,
        "thumbnails": select_thumbnails(runs, contents, changes, max_thumbnail_bytes) if has_images else {},
    }
    script = _read_assets(_SCRIPTS)
    page = Template(_read_assets(["web/page.html"])).substitute(
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=_read_assets(_STYLES),
        script=script,
        content=to_script_json(content),
    )

    # Training writes a report too, and has no option for its place. So the advice is a whole command.
    advice = f"To write it elsewhere: rollgrove report {shlex.join(map(str, runs))} --output FILE"
    if os.path.lexists(output) and not _is_report(output):
        raise InputError(f"{output} exists, and is not a report. Nothing was changed. {advice}")
    try:
        files.write_text(output, page)
    except RunError as error:
        raise InputError(f"{output} can't be written ({error.__cause__}). {advice}") from None


def remove_report(path: Path) -> None:
    """Remove the file if it is a report. Leave any other file alone."""
    if _is_report(path):
        files.remove(path)


def _read_assets(names: Sequence[str]) -> str:
    return "\n".join((_PACKAGE_FOLDER / name).read_text("utf-8") for name in names)


def _is_report(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return _GENERATOR_TAG in file.read(_HEADER_BYTES)
