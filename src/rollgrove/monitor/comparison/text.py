"""The text that `rollgrove compare` prints."""

import math
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rollgrove.monitor.comparison.results import ComparedRun, PairedDifference
from rollgrove.monitor.report.tasks import metrics_of_task, tasks_in
from rollgrove.monitor.score_table import correctness_columns, format_reward, format_score, format_table
from rollgrove.utils.text import escape_control_characters

_MAX_NOTE_WIDTH = 120


def describe_comparison(
    runs: Sequence[ComparedRun],
    settings: Mapping[str, Sequence[str]],
    differences: Sequence[PairedDifference],
    notes: Sequence[str],
) -> str:
    sections = [_scores_section(runs), _settings_section(settings)]
    if differences:
        sections.append(_differences_section(differences))
    if notes:
        width = max(60, min(_MAX_NOTE_WIDTH, shutil.get_terminal_size((_MAX_NOTE_WIDTH, 0)).columns))
        wrapper = textwrap.TextWrapper(width, "  - ", "    ", break_long_words=False, break_on_hyphens=False)
        sections.append(["Notes", *(wrapper.fill(_one_line(note)) for note in notes)])
    return "\n\n".join("\n".join(lines) for lines in sections)


def _settings_section(settings: Mapping[str, Sequence[str]]) -> list[str]:
    """Return each value next to the runs that have it. These go by their numbers, since paths can be long."""
    if not settings:
        return ["No setting differs."]
    rows = []
    for name, texts in settings.items():
        runs_by_text = defaultdict(list)
        for number, text in enumerate(texts, 1):
            runs_by_text[text].append(f"[{number}]")
        for index, (text, labels) in enumerate(runs_by_text.items()):
            rows.append(["" if index else name, " ".join(labels), text])
    return ["Settings that differ", *_table(rows)]


def _scores_section(runs: Sequence[ComparedRun]) -> list[str]:
    """Return a row for each run, and below it one for each of its tasks."""
    labelled_scores = []
    for number, run in enumerate(runs, 1):
        step = "-" if run.step is None else str(run.step)
        labelled_scores.append(([f"[{number}] {run.name}", run.status or "-", step], run.scores))
        for task in tasks_in(run.scores):
            scores = {key.removeprefix("eval/"): value for key, value in metrics_of_task(run.scores, task).items()}
            labelled_scores.append(([f"    task {task}", "", ""], scores))

    names = {name: None for _, scores in labelled_scores for name in scores}
    columns: list[str] = [name for name in ("loss", "reward") if name in names] or ["reward"]
    columns += correctness_columns(names)
    rows = [["run", "status", "step", "prompts", *columns]]
    for labels, scores in labelled_scores:
        num_prompts = scores.get("prompts", scores.get("rows"))  # Without rewards, only the rows are counted.
        cells = [format_reward(scores) if name == "reward" else format_score(scores.get(name)) for name in columns]
        rows.append([*labels, "-" if num_prompts is None else f"{num_prompts:,}", *cells])
    return ["Eval scores (± is one standard error)" if "reward" in columns else "Eval scores", *_table(rows)]


def _differences_section(differences: Sequence[PairedDifference]) -> list[str]:
    rows = [["run", "score", "prompts", "higher", "lower", "difference", "95% interval", ""]]
    previous = None
    for difference in differences:
        decimals = _decimals(difference)
        figures = [
            f"{difference.prompts:,}",
            f"{difference.prompts_higher:,}",
            f"{difference.prompts_lower:,}",
            f"{difference.difference:+.{decimals}f}",
            f"[{difference.low:+.{decimals}f}, {difference.high:+.{decimals}f}]",
            _verdict(difference),
        ]
        # With a right-or-wrong reward, pass@1 only repeats the row above it.
        if difference.metric == "reward" or figures != previous:
            rows.append([difference.run, _score_name(difference), *figures])
        previous = figures
    return [f"Paired difference from {_one_line(differences[0].baseline)}", *_table(rows)]


def _score_name(difference: PairedDifference) -> str:
    """Return a name such as `reward`, `reward in task maths` or `pass@1 on aime`."""
    name = difference.metric
    if difference.task is not None:
        name += f" in task {difference.task}"
    if difference.dataset is not None:
        name += f" on {difference.dataset}"
    return name


def _decimals(difference: PairedDifference) -> int:
    """Return enough decimals that neither end of the interval is printed as zero, up to a limit."""
    nearest_to_zero = max(1e-8, min(abs(difference.low), abs(difference.high)))
    return max(3, -math.floor(math.log10(nearest_to_zero)))


def _verdict(difference: PairedDifference) -> str:
    if difference.includes_zero:
        verdict = "includes zero: this may be noise"
    else:
        verdict = f"{'higher' if difference.difference > 0 else 'lower'}: the interval excludes zero"
    if difference.comparable:
        return verdict
    return "not comparable, see the notes" + (" (includes zero)" if difference.includes_zero else "")


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"  {line}" for line in format_table([list(map(_one_line, row)) for row in rows])]


def _one_line(text: str) -> str:
    return escape_control_characters(text).replace("\n", "\\n").replace("\t", "\\t")
