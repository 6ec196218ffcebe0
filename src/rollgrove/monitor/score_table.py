"""The table of scores that `rollgrove eval` prints. `rollgrove compare` formats its scores in the same way."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rollgrove.utils.text import excerpt, pluralize

_MAX_LABEL_CHARACTERS = 60
_SUBSET_SIZE = re.compile("((set|source)/.+|tasks/[^/]+/eval)/prompts", re.DOTALL)
_TASK_ROWS = re.compile("tasks/[^/]+/eval/rows")
_SUBSET_LOSS = re.compile("(set/.+|tasks/[^/]+/eval)/loss", re.DOTALL)


def describe_scores(scores: Mapping[str, Any], deciders: Sequence[str] = (), doubts: Sequence[str] = ()) -> str:
    """Return a table with one row for all prompts, and one for each task, eval set and data source.

    `deciders` names the reward functions that said which samples are correct, and `doubts` says why some could not.
    """
    if "prompts" not in scores:  # SFT or distillation without rewards
        return "\n".join(_loss_lines(scores) or _length_lines(scores))
    # The scores of a subset have a prefix, such as `source/gsm8k/`.
    prefixes = [key.removesuffix("prompts") for key in scores if _SUBSET_SIZE.fullmatch(key)]
    prefixes.insert(0, "")
    names = correctness_columns(scores, prefixes)

    rows = [["", "prompts", "reward", *names]]
    for prefix in prefixes:
        cells = [format_score(scores.get(prefix + name)) for name in names]
        rows.append([_label(prefix), f"{scores[prefix + 'prompts']:,}", format_reward(scores, prefix), *cells])

    notes = [*_loss_lines(scores), *_meaning_notes(scores, deciders, doubts), *_coverage_notes(scores)]
    return "\n".join([*format_table(rows), "", *notes])


def _label(prefix: str) -> str:
    """Return a subset's name, such as `set aime` for `set/aime/`, or `task maths` for `tasks/maths/eval/`."""
    kind, _, name = prefix.rstrip("/").partition("/")
    label = f"task {name.removesuffix('/eval')}" if kind == "tasks" else f"{kind} {name}".strip()
    return excerpt(label or "all", _MAX_LABEL_CHARACTERS)[1:-1]  # escaped, and without the quotes


def _loss_lines(scores: Mapping[str, Any]) -> list[str]:
    """Return SFT's held-out loss, and that of each subset."""
    if "loss" not in scores:
        return []
    subsets = [key.removesuffix("loss") for key in scores if _SUBSET_LOSS.fullmatch(key)]
    lines = [f"  {_label(prefix)}: {scores[prefix + 'loss']:.4f}" for prefix in subsets]
    if not math.isfinite(scores["loss"]):
        lines.append(
            "A loss that is not finite means that the weights have diverged, or that the precision is too low."
        )
    return [f"The held-out loss is {scores['loss']:.4f} per assistant token.", *lines]


def _length_lines(scores: Mapping[str, Any]) -> list[str]:
    return [
        "There are no scores, because there are no reward.functions.",
        f"The mean completion has {scores['length/mean']:.1f} tokens. {_percentage(scores['length/truncated'])} of the "
        "completions reached their length limit.",
    ]


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line for each row, with the columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def format_score(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def format_reward(scores: Mapping[str, Any], prefix: str = "") -> str:
    """Return the mean reward, with its standard error if it has one."""
    reward = format_score(scores.get(f"{prefix}reward"))
    standard_error = scores.get(f"{prefix}reward_stderr")
    return reward if standard_error is None else f"{reward} ± {format_score(standard_error)}"


def correctness_columns(scores: Mapping[str, Any], prefixes: Sequence[str] = ("",)) -> list[str]:
    """Return the names of the columns after `reward`. A subset may have some that the first row lacks."""
    names = {key.removeprefix(prefix) for prefix in prefixes for key in scores if key.startswith(prefix)}
    columns = ["acc"] if "acc" in names else []
    for kind in ("pass@", "maj@"):
        k_texts = [name.removeprefix(kind) for name in names if name.startswith(kind)]
        columns += [f"{kind}{k}" for k in sorted(int(text) for text in k_texts if text.isdecimal())]
    return columns


def _meaning_notes(scores: Mapping[str, Any], deciders: Sequence[str], doubts: Sequence[str]) -> list[str]:
    lines = []
    if scores["reward_stderr"] is not None:
        lines.append("± is one standard error, over the prompts.")
    num_rows = scores.get("rows", scores["prompts"]) - _count_unscored_rows(scores)
    if num_rows != scores["prompts"]:
        lines.append(
            f"The {num_rows:,} rows hold {pluralize(scores['prompts'], 'distinct prompt')}. The copies of a "
            "prompt count as more samples of it."
        )
    has_pass_at_k = any(name.rpartition("/")[2] == "pass@1" for name in scores)
    if has_pass_at_k and deciders:
        lines.append(f"In pass@k, a sample is correct if it got 1 from {' or '.join(deciders)}.")
    if doubts:
        scope = "Some prompts have no pass@k" if has_pass_at_k else "There is no pass@k"
        lines.append(f"{scope}: {'; '.join(doubts)}. A reward function can state correctness in a field acc.")
    return lines


def _count_unscored_rows(scores: Mapping[str, Any]) -> int:
    """Return the number of eval rows in the tasks that have no reward function."""
    prefixes = [key.removesuffix("rows") for key in scores if _TASK_ROWS.fullmatch(key)]
    return sum(scores[f"{prefix}rows"] for prefix in prefixes if f"{prefix}prompts" not in scores)


def _coverage_notes(scores: Mapping[str, Any]) -> list[str]:
    """Return lines about the completions that were cut off, and about the samples and rows that were left out."""
    lines = [f"{_percentage(scores['length/truncated'])} of the completions reached their length limit."]
    if scores.get("length/unfinished_thinking"):
        lines.append(
            f"{_percentage(scores['length/unfinished_thinking'])} of the completions have no response, because their "
            "thinking never ended."
        )
    if scores["rows_dropped"]:
        lines.append(f"Left out: {pluralize(scores['rows_dropped'], 'row')} of the data.")
    num_without_reward = scores["failed"] + scores["unjudged"]
    if num_without_reward:
        lines.append(
            f"Left out: {pluralize(num_without_reward, 'sample')} without a reward, {scores['failed']} of them "
            "because a reward function failed."
        )
    if scores["failed_votes"]:
        lines.append(
            f"Left out of maj@k: {pluralize(scores['failed_votes'], 'vote')} that could not be read or compared."
        )
    return lines


def _percentage(fraction: float) -> str:
    """Return a whole percentage, which is 0% only for none and 100% only for all."""
    if 0 < fraction < 0.01:
        return "Under 1%"
    if 0.99 < fraction < 1:
        return "Over 99%"
    return f"{fraction:.0%}"
