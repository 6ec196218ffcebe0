"""Collecting the scores of every eval prompt, for the file that runs/prompt_scores.py describes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import xxhash

from rollgrove.config import Config
from rollgrove.config.tasks import is_task_key
from rollgrove.orchestrator.correctness import judge_correctness
from rollgrove.orchestrator.questions import find_questions
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.runs.prompt_scores import PromptScores, RowScores, scoring_settings, user_code_of
from rollgrove.runs.samples import group_key
from rollgrove.types import Group
from rollgrove.utils.redaction import Redactor


def collect_prompt_scores(
    config: Config, rewards: Sequence[LoadedFunction], groups: Sequence[Group], plan: Mapping[str, Any]
) -> PromptScores:
    """Return the scores of an evaluation's groups. `plan` has the hashes of the user's functions, as in run.json."""
    redact = Redactor(config.flat())
    correctness = judge_correctness(rewards, groups)
    questions = find_questions(config, rewards, groups)
    question_of_group = {index: number for number, indices in enumerate(questions) for index in indices}
    row_keys = _row_keys(config, groups)

    rows = []
    for index, group in enumerate(groups):
        verdicts = correctness.verdicts[index]
        row = RowScores(
            dataset=redact(group.prompt.dataset),
            question=question_of_group[index],
            prompt_key=group_key(group, redact),
            row_key=row_keys[index],
            rewards=group.rewards,
            correct=None if verdicts is None else list(verdicts),
        )
        rows.append(row)

    settings = scoring_settings(config)
    graders = {}
    for reward, entry in zip(rewards, settings["reward.functions"], strict=True):
        if any(f"{decider}/".startswith(f"{reward.name}/") for decider in correctness.deciders):
            graders[reward.name] = {key: value for key, value in entry.items() if key != "weight"}
    return PromptScores(rows, settings, graders, user_code_of(plan))


def join_prompt_scores(scores_by_task: Mapping[str | None, PromptScores]) -> PromptScores:
    """Return the scores of all tasks. A task's own settings and its graders get its name, as in `tasks.NAME.KEY`."""
    if None in scores_by_task:
        return scores_by_task[None]
    rows = []
    settings = {}
    graders: dict[str, Any] = {}
    user_code: dict[str, dict[str, str]] = {}
    for name, scores in scores_by_task.items():
        rows += [replace(row, question=f"{name}/{row.question}") for row in scores.rows]
        for key, value in scores.settings.items():
            settings[f"tasks.{name}.{key}" if is_task_key(key) else key] = value
        graders |= {f"{name}/{grader}": entry for grader, entry in scores.graders.items()}
        user_code = scores.user_code
    return PromptScores(rows, settings, graders, user_code)


def _row_keys(config: Config, groups: Sequence[Group]) -> list[str]:
    """Return a hash of each group's row, which does not depend on the order of the columns."""
    texts = [
        "".join([*sorted(map(ascii, group.prompt.row.items())), *(image.file.digest for image in group.prompt.images)])
        for group in groups
    ]
    if (config.episode.environment or config.episode.agent) and len(set(texts)) == 1:
        # The rows only count the episodes, and the environment or the agent draws the tasks itself.
        texts = [f"{text} {index}" for index, text in enumerate(texts)]
    return [xxhash.xxh3_64_hexdigest(text.encode()) for text in texts]
