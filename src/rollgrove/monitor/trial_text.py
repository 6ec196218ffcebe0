"""The text that `rollgrove try` prints, made from the JSON values that docs/try.md describes.

Text from a model or a dataset is quoted, or has a bar before each line, so that it can't pass for a line of ours.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from rollgrove.monitor.image_names import describe_image
from rollgrove.types import JsonRecord
from rollgrove.utils.saved_images import saved_images
from rollgrove.utils.text import LabelledLines, excerpt, format_labelled_lines, pluralize

_RENDERED_PROMPT_CHARACTERS = 4000
_COMPLETION_CHARACTERS = 400
_FIELD_CHARACTERS = 60
_MAX_ANSWERS = 5
_MAX_ERRORS = 8
_ENDINGS = {"stop": "", "length": ", cut off", "turns": ", out of turns"}


def describe_groups(groups: Sequence[JsonRecord]) -> str:
    """Return, for each task, the first prompt as the model reads it, and then every group with its completions."""
    by_task = itertools.groupby(groups, key=lambda group: group["task"])
    return "\n".join(_describe_groups_of_task(task, list(of_task)) for task, of_task in by_task)


def describe_demonstrations(rows: Sequence[JsonRecord]) -> str:
    """Return rows of SFT data, each as the spans that are context and those that are trained."""
    lines = []
    for row in rows:
        for number, spans in enumerate(row["sequences"], 1):
            part = f", sequence {number} of {len(row['sequences'])}" if len(row["sequences"]) > 1 else ""
            lines.append(f"Row {row['row_index']}{_of_task(row['task'])}{part}")
            lines += _image_lines(row)
            for span in spans:
                label = "trained" if span["trained"] else "context"
                lines.append(f"  {label} {span['length']:>6,}  {excerpt(span['text'], _COMPLETION_CHARACTERS)}")
    return "\n".join([*lines, "", "The loss covers the trained tokens. The numbers are lengths in tokens."])


def _of_task(task: str | None) -> str:
    return f" of the task {task}" if task else ""


def _describe_groups_of_task(task: str | None, groups: Sequence[JsonRecord]) -> str:
    prompt = groups[0]["rendered_prompt"]
    if len(prompt) > _RENDERED_PROMPT_CHARACTERS:
        half = _RENDERED_PROMPT_CHARACTERS // 2
        prompt = f"{prompt[:half]}\n[{len(prompt) - 2 * half:,} characters left out; --json has all]\n{prompt[-half:]}"
    placeholders = ", with each run of image tokens shown as one" if groups[0].get("images") else ""
    lines = [
        f"The first prompt{_of_task(task)}, as the model reads it{placeholders}:",
        *(f"  | {line}" for line in prompt.split("\n")),
    ]
    for number, group in enumerate(groups, 1):
        signal = "signal" if group["has_signal"] else "no signal"
        lines += ["", f"Group {number} (row {group['row_index']}, {signal}): {excerpt(group['prompt'])}"]
        lines += _image_lines(group)
        lines += _answer_lines(group)
        for sample in group["samples"]:
            lines += _sample_lines(sample)
        if "greedy" in group:
            lines += ["  the greedy completion, which is the baseline:", *_sample_lines(group["greedy"])]
    return "\n".join(lines) + "\n"


def _image_lines(record: JsonRecord) -> list[str]:
    return [
        f"  image {describe_image(image)}, as {pluralize(len(image.positions), 'token')}"
        for image in saved_images(record)
    ]


def _answer_lines(group: JsonRecord) -> list[str]:
    if "tally" not in group:
        return [] if group["answer"] is None else [f"  answer {excerpt(group['answer'])}"]
    answers = [f"{excerpt(each['answer'], _FIELD_CHARACTERS)} × {each['votes']}" for each in group["tally"]]
    if len(answers) > _MAX_ANSWERS:
        answers[_MAX_ANSWERS:] = [f"and {len(answers) - _MAX_ANSWERS} more"]
    text = f"  {pluralize(group['samples'][0]['votes_cast'], 'vote')}: {', '.join(answers) or 'none has an answer'}"
    if group["label"] is not None:
        text += f"; the label is {excerpt(group['label'], _FIELD_CHARACTERS)}"
    return [text]


def _sample_lines(sample: JsonRecord) -> list[str]:
    total = "failed" if sample["reward_error"] else _value(sample["reward"])
    if sample["reward"] is None and not (sample["reward_error"] or sample["reward_fields"] or "vote" in sample):
        total = ""  # Distillation may have no rewards.
    parts = [f"{name} {_value(value)}" for name, value in sample["reward_fields"].items()]
    if "vote" in sample:
        parts.append(f"vote {_value(sample['vote'])}")
    if sample.get("penalized"):
        parts.append("from episode.exception_rewards")
    parts.append(pluralize(sample["length"], "token") + _ending(sample))
    head = f"  {total:>6}  [{', '.join(parts)}]"

    if "turns" in sample:
        return [head, *(f"          {line}" for line in _episode_lines(sample))]
    return [f"{head}  {excerpt(sample['text'], _COMPLETION_CHARACTERS)}"]


def _ending(sample: JsonRecord) -> str:
    if sample["finish_reason"] == "error":
        return ", agent failed" if "branch" in sample else ", environment failed"
    return _ENDINGS[sample["finish_reason"]]


def _episode_lines(sample: JsonRecord) -> list[str]:
    """Return an episode's turns. With several branches, each begins with the last of its opening messages."""
    turns = sample["turns"]
    if "forks" in sample:
        branches = [*sample["forks"], sample]
        lines = []
        for number, branch in enumerate(branches, 1):
            lines.append(f"branch {number} of {len(branches)}")
            lines += [f"  {_message_line(message)}" for message in [*branch["messages"][-1:], *branch["turns"]]]
    else:
        lines = list(map(_message_line, turns))
    if "branch" in sample and sample["text"] and not (turns and sample["text"] == turns[-1]["content"]):
        lines.append(f"the agent returned {excerpt(sample['text'], _COMPLETION_CHARACTERS)}")
    return lines


def _message_line(message: JsonRecord) -> str:
    return f"{message['role']}: {excerpt(message.get('content', ''), _COMPLETION_CHARACTERS)}"


def _value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, int | float) else excerpt(value, _FIELD_CHARACTERS)


def describe_errors(errors: Sequence[JsonRecord]) -> str:
    """Return each kind of error with its traceback."""
    lines = []
    for error in errors[:_MAX_ERRORS]:
        label = "error" if error["is_fatal"] else "notice"
        verb = "failed" if error["is_fatal"] else "refused a call of the model"
        lines.append(
            f"{label}: {error['source']}{_of_task(error['task'])} {verb} {pluralize(error['count'], 'time')}, as on "
            f"{error['example']}:"
        )
        lines += [f"    {line}" for line in error["error"].split("\n")]
        lines.append("")
    if len(errors) > _MAX_ERRORS:
        lines += [f"--json lists {pluralize(len(errors) - _MAX_ERRORS, 'more error')}.", ""]
    return "\n".join(lines)


def describe_verdict(verdict: JsonRecord) -> str:
    by_task = verdict.get("tasks", {None: verdict})
    return "\n\n".join(_describe_verdict_of_task(task, of_task) for task, of_task in by_task.items())


def _describe_verdict_of_task(task: str | None, verdict: JsonRecord) -> str:
    metrics = verdict["metrics"]
    groups = _share(verdict["signal"], verdict["groups"], "group")
    samples = _share(verdict["truncated"], verdict["samples"], "sample")
    times = [
        f"{name} takes {_duration(time['seconds_per_completion'])} per completion, at most "
        f"{_duration(time['longest_call_seconds'])} per call"
        for name, time in verdict["reward_times"].items()
    ]
    lines = [
        ("signal", f"in {groups}. A group has one if {verdict['signal_rule']}"),
        ("cut off", f"{samples}; the mean length is {metrics['length/mean']:.1f} tokens"),
        ("reward", "none" if verdict["reward"] is None else f"{verdict['reward']:.3f} on average"),
        *_episode_and_vote_lines(metrics),
        ("time", f"sampling took {_duration(verdict['sampling_seconds'])}"),
        *(("", text) for text in times),
    ]
    for problem in verdict["problems"]:
        first, *others = filter(None, map(str.strip, problem["message"].split("\n")))
        lines += [("error" if problem["is_fatal"] else "warning", first), *(("", text) for text in others)]
    if not verdict["problems"]:
        lines.append(("ok", "these samples show no problem."))
    return f"Verdict{_of_task(task)}\n" + format_labelled_lines(lines, indent=9)


def _episode_and_vote_lines(metrics: Mapping[str, Any]) -> LabelledLines:
    lines = []
    if "episode/turns" in metrics:
        text = f"{metrics['episode/turns']:.1f} turns on average"
        if metrics.get("episode/forks"):
            text += f", and {metrics['episode/forks']:.1f} forks"
        if metrics.get("episode/penalized"):
            text += f"; {metrics['episode/penalized']:,} with one of episode.exception_rewards"
        if metrics["episode/tool_calls"]:
            calls = pluralize(metrics["episode/tool_calls"], "tool call")
            text += f"; {calls}, {metrics['episode/tool_errors']:,} with an error"
        lines.append(("episode", text))
    if "ttrl/majority_ratio" in metrics:
        text = f"{metrics['ttrl/majority_ratio']:.0%} are for the majority answer"
        if "ttrl/label_accuracy" in metrics:
            text += f", which equals the label in {metrics['ttrl/label_accuracy']:.0%} of the groups"
        lines.append(("votes", text))
    return lines


def _share(fraction: float, total: int, noun: str) -> str:
    return f"{round(fraction * total):,} of {pluralize(total, noun)} ({fraction:.0%})"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
