"""Finding what differs between the runs of a comparison: their settings, their code and their training data."""

import difflib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from rollgrove.config.keys import FIELDS
from rollgrove.config.tasks import key_within_task
from rollgrove.monitor.report.aligning import AlignedRun, align_runs
from rollgrove.monitor.report.encoding import display_text
from rollgrove.monitor.report.settings import read_plan, task_names
from rollgrove.runs.folder import RunFolder

_NAMING_KEYS = ("output", "log.name")  # these always differ
# The entries of a plan that have a hash for each of the user's functions, with their titles on the page.
_FUNCTION_DIGESTS = {"code_digests": "The code of", "value_digests": "The closure, defaults or attributes of"}
_NOT_SET = "(not set)"
# Values up to this length are shown whole, and nothing in them is marked.
_SHORT_VALUE_CHARS = 60
_CONTEXT_CHARS = 40
_MAX_MARKED_CHARS = 2000
_MAX_MARKS = 30
# Comparing word by word takes quadratic time, so longer differences are marked as a whole.
_MAX_WORDS_COMPARED = 3000
_DIGEST_CHARS = 8
# A word with the space after it, or any other single character.
_WORD = re.compile(r"\w{1,20} ?|.", re.DOTALL)

Piece = tuple[str | None, bool]
"""A part of a value, and whether it is marked as different."""


def find_differences(folders: Sequence[RunFolder]) -> dict[str, Any]:
    """Return the rows and the notes that web/differences.js shows. Runs are named by their index.

    `standsFor` has, for each run without tasks, the task of a mix that it is compared with.
    """
    runs = align_runs(folders)
    settings = [run.settings for run in runs]
    plans = [read_plan(folder) for folder in folders]

    values_by_name: dict[str, Mapping[int, Any]] = {}
    for key in dict.fromkeys(itertools.chain(*settings)):
        if key not in _NAMING_KEYS:
            values_by_name[key] = {
                index: _value_of(key, run.settings) for index, run in enumerate(runs) if run.has_place_for(key)
            }
    rows = [_row(name, values) for name, values in values_by_name.items() if len(_runs_by_value(values)) > 1]

    # The fingerprint also depends on the `data` settings, on whether a reward reads the answer, and on TTRL, which
    # hides the answer. Only if those are the same does another fingerprint mean that the file has changed.
    keys = [key_within_task(row["name"]) for row in rows]
    has_other_data_settings = any(key == "tasks" or (key.startswith("data.") and key != "data.eval") for key in keys)
    uses_of_answers = {
        (bool(plan.get("answer_columns")), "ttrl.votes_per_prompt" in run_settings)
        for plan, run_settings in zip(plans, settings, strict=True)
    }
    if not has_other_data_settings and len(uses_of_answers) == 1:
        fingerprints = {run: plan.get("data_fingerprint") for run, plan in enumerate(plans)}
        rows += _digest_rows("The training rows, or their tokens", fingerprints)

    for key, title in _FUNCTION_DIGESTS.items():
        digests = {
            index: {runs[index].function_name(name): digest for name, digest in plan[key].items()}
            for index, plan in enumerate(plans)
            if isinstance(plan.get(key), dict)
        }
        for function in dict.fromkeys(itertools.chain(*digests.values())):
            rows += _digest_rows(f"{title} {function}", {run: digests[run].get(function) for run in digests})
    notes = [*_notes_on_older_runs(plans), *_notes_on_single_tasks(runs)]
    return {"rows": rows, "notes": notes, "standsFor": [display_text(run.stands_for, max_chars=200) for run in runs]}


def _value_of(key: str, settings: Mapping[str, Any]) -> Any:
    """Return a run's setting. A key that was added after the run's release has its default."""
    field = FIELDS.get(key_within_task(key))
    if key in settings or field is None or field.is_required():
        return settings.get(key)
    section = key.rpartition(".")[0]
    # An algorithm's settings are missing if it does not use them, and so are those of a section that is off.
    if section == "algorithm" or not any(other.startswith(f"{section}.") for other in settings):
        return None
    return to_jsonable_python(field.get_default(call_default_factory=True))


def _notes_on_older_runs(plans: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return a note about the runs without `code_digests`. Their `reward_code` is a hash of another kind."""
    older_runs = [run for run, plan in enumerate(plans) if "code_digests" not in plan]
    if not older_runs:
        return []
    text = "An older rollgrove wrote these runs, so their code can't be compared by function."
    if len({str(plans[run].get("reward_code")) for run in older_runs}) > 1:
        text += " Their hashes of the reward code differ, which may or may not come from a change to that code."
    return [{"text": text, "runs": older_runs}]


def _notes_on_single_tasks(runs: Sequence[AlignedRun]) -> list[dict[str, Any]]:
    """Return a note on how each run without `tasks` is compared with the mixes, if there are any."""
    if not any(task_names(run.settings) for run in runs):
        return []
    runs_by_text = defaultdict(list)
    for index, run in enumerate(runs):
        if run.stands_for:
            text = f"so the data, reward and episode settings are compared with those of the task {run.stands_for}."
        else:
            text = "and no task of a mix has this data. So the data, reward and episode settings are not compared."
        if not run.settings.get("tasks"):
            runs_by_text[f"There are no tasks here, {text}"].append(index)
    return [{"text": text, "runs": indices} for text, indices in runs_by_text.items()]


def _digest_rows(name: str, digests: Mapping[int, Any]) -> list[dict[str, Any]]:
    """Return one row if the runs that have a digest don't all have the same."""
    runs_by_digest = _runs_by_value({run: digest for run, digest in digests.items() if digest is not None})
    if len(runs_by_digest) < 2:
        return []
    values = [
        {"runs": runs, "pieces": [(f"hash {str(digests[runs[0]])[:_DIGEST_CHARS]}", False)]}
        for runs in runs_by_digest.values()
    ]
    return [{"name": display_text(name, max_chars=200), "values": values}]


def _runs_by_value(values: Mapping[int, Any]) -> dict[str, list[int]]:
    """Return the runs that have each value. Values are compared whole, as JSON."""
    runs_by_value = defaultdict(list)
    for run, value in values.items():
        runs_by_value[json.dumps(value, ensure_ascii=False, default=str)].append(run)
    return runs_by_value


def _row(name: str, values: Mapping[int, Any]) -> dict[str, Any]:
    runs_by_value = _runs_by_value(values)
    texts = [_value_text(values[runs[0]], as_json) for as_json, runs in runs_by_value.items()]
    if len(set(map(str.strip, texts))) < len(texts):  # such as 1 and "1", or a space at the end
        texts = list(runs_by_value)

    pieces: list[list[Piece]]
    if max(map(len, texts)) <= _SHORT_VALUE_CHARS:
        pieces = [[(display_text(text, _SHORT_VALUE_CHARS), False)] for text in texts]
    else:
        pieces = _mark_differences(texts)
    cells = [{"runs": runs, "pieces": cell} for runs, cell in zip(runs_by_value.values(), pieces, strict=True)]
    return {"name": display_text(name, max_chars=200), "values": cells}


def _value_text(value: Any, as_json: str) -> str:
    if value is None:
        return _NOT_SET
    return value if isinstance(value, str) and value else as_json


def _mark_differences(texts: Sequence[str]) -> list[list[Piece]]:
    """Compare each text with the first. In the first, mark what any other text has changed."""
    words = [_WORD.findall(text) for text in texts]
    changed_in_first: list[range] = []
    pieces = []
    for other_words in words[1:]:
        changes = _changed_ranges(words[0], other_words)
        changed_in_first += [in_first for in_first, _ in changes]
        pieces.append(_split_into_pieces(other_words, [in_other for _, in_other in changes]))
    return [_split_into_pieces(words[0], _merge_ranges(changed_in_first)), *pieces]


def _changed_ranges(first: Sequence[str], second: Sequence[str]) -> list[tuple[range, range]]:
    """Return the ranges of words in `first` and in `second` that differ. A range is empty where words are missing."""
    start = _common_length(first, second)
    suffix_length = _common_length(first[start:][::-1], second[start:][::-1])
    first_rest = first[start : len(first) - suffix_length]
    second_rest = second[start : len(second) - suffix_length]

    changes = [(0, len(first_rest), 0, len(second_rest))]
    if max(len(first_rest), len(second_rest)) <= _MAX_WORDS_COMPARED:
        opcodes = difflib.SequenceMatcher(a=first_rest, b=second_rest, autojunk=False).get_opcodes()
        changes = [opcode[1:] for opcode in opcodes if opcode[0] != "equal"]
    return [(range(start + a, start + b), range(start + c, start + d)) for a, b, c, d in changes]


def _merge_ranges(ranges: Sequence[range]) -> list[range]:
    """Return the ranges in order, with those that overlap or touch joined into one."""
    merged: list[range] = []
    for item in sorted(ranges, key=lambda item: item.start):
        if merged and item.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, item.stop))
        else:
            merged.append(item)
    return merged


def _common_length(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _split_into_pieces(words: Sequence[str], changed: Sequence[range]) -> list[Piece]:
    """Return the changed ranges as marked pieces, with a little of the unchanged text around them."""
    pieces: list[Piece] = []
    position = 0
    for change in changed[:_MAX_MARKS]:
        pieces.append((display_text("".join(words[position : change.start]), 2 * _CONTEXT_CHARS), False))
        pieces.append((display_text("".join(words[change.start : change.stop]), _MAX_MARKED_CHARS), True))
        position = change.stop
    has_more_changes = len(changed) > _MAX_MARKS
    pieces.append((display_text("".join(words[position:]), 2 * _CONTEXT_CHARS), has_more_changes))
    return pieces
