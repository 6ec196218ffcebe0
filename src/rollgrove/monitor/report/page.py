"""Putting the page together. All text reaches it as JSON, and its policy lets only our own script run."""

import base64
import hashlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from string import Template

from rollgrove.errors import InputError, RunError
from rollgrove.monitor.report.content import run_content
from rollgrove.monitor.report.encoding import embedded
from rollgrove.runs import files

_HERE = Path(__file__).parent
_SCRIPTS = ("uplot/uPlot.iife.min.js", "web/dom.js", "web/charts.js", "web/samples.js", "web/main.js")
_STYLES = ("uplot/uPlot.min.css", "web/style.css")
_MARK = b'<meta name="generator" content="rollgrove">'
_CONTENT_BYTES = 16e6


def write_report(runs: Sequence[Path], output: Path) -> None:
    contents = [run_content(path, _CONTENT_BYTES / len(runs)) for path in runs]
    script, style = ("\n".join((_HERE / name).read_text("utf-8") for name in names) for names in (_SCRIPTS, _STYLES))
    page = Template((_HERE / "web/page.html").read_text("utf-8")).substitute(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=style,
        script=script,
        content=embedded({"written": time.strftime("%Y-%m-%d %H:%M %Z"), "runs": contents}),
    )
    if os.path.lexists(output) and not _is_report(output):
        raise InputError(f"{output} exists, and is not a report. Nothing was changed. Choose another --output.")
    try:
        files.write_text(output, page)
    except RunError as error:
        raise InputError(f"{output} can't be written ({error.__cause__}). Choose another --output.") from None


def remove_report(path: Path) -> None:
    if _is_report(path):
        files.remove(path)


def _is_report(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return _MARK in file.read(400)
