"""Comparing a new branch's training data with its parent's, task by task. A config without `tasks` has one, None."""

import itertools
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from rollgrove.config import FROM_PYTHON, Config
from rollgrove.config.yaml_text import parse_yaml
from rollgrove.data.dataset import PromptDataset
from rollgrove.preflight.branch_source import BranchSource
from rollgrove.preflight.earlier_runs import DataMatch, EarlierRun
from rollgrove.preflight.inputs import RunInputs
from rollgrove.utils.redaction import HIDDEN
from rollgrove.utils.saved_images import saved_digests

# These settings change the tokens of the prompts, and so the data's fingerprint, but not which rows there are.
_RENDERING_KEYS = (
    "data.prompt_template",
    "data.system_prompt",
    "data.chat_template",
    "data.answer_",
    "model.processor_kwargs",
    "episode.tools",
    "episode.mcp_servers",
)
# The number of the parent's saved samples whose prompts are compared with the branch's data.
_COMPARED_SAMPLES = 1000


class DataChange(Enum):
    NONE = auto()
    """The prompts are the parent's, token for token."""
    RENDERING = auto()
    """The rows are the parent's, but a new setting reads or renders them differently."""
    ROWS = auto()
    """The rows are others, or the parent did not have the task."""


def compare_data(source: BranchSource, inputs: RunInputs, data_match: DataMatch) -> dict[str | None, DataChange]:
    """Return what has changed in the training data of each of the branch's tasks."""
    parent_plan = source.run_info["plan"]
    parent_tasks = {entry["name"]: entry for entry in parent_plan.get("tasks", ())} or {None: parent_plan}
    changes = {}
    for task in inputs.tasks:
        dataset = task.train_dataset
        assert dataset is not None
        stored = parent_tasks.get(task.name)
        fingerprint = dataset.fingerprint if task.name else data_match.stored_fingerprint
        if stored and stored["data_fingerprint"] == fingerprint:
            changes[task.name] = DataChange.NONE
        elif stored and _has_parents_rows(source, stored, inputs.config, task.name, dataset):
            changes[task.name] = DataChange.RENDERING
        else:
            changes[task.name] = DataChange.ROWS
    return changes


def _has_parents_rows(
    source: BranchSource, stored: Mapping[str, Any], config: Config, task: str | None, dataset: PromptDataset
) -> bool:
    """Return whether data with another fingerprint has the parent's rows. `stored` is the task's entry in its plan."""
    # The answers are read only if a reward takes them, and TTRL removes them from the rows.
    parent_answers = stored.get("answer_columns", dataset.answer_columns)
    reads_differently = source.changed(*_RENDERING_KEYS, task=task) or parent_answers != dataset.answer_columns
    if not (reads_differently or "ttrl" in source.changes) or len(dataset) != stored["prompts"]:
        return False

    parent = EarlierRun(source.run, source.run_info["experiment"], source.run_info["plan"])
    samples = itertools.islice((each for each in parent.samples() if each.get("task") == task), _COMPARED_SAMPLES)
    asked = {
        each["row_index"]: (each["prompt"], saved_digests(each)) for each in samples if HIDDEN not in each["prompt"]
    }
    if asked and not source.changed("data.prompt_template", task=task):  # A sample has the template filled in.
        prompts = (prompt for prompt in dataset if prompt.row_index in asked)
        return asked == {each.row_index: (each.text, [image.file.digest for image in each.images]) for each in prompts}
    return _has_parents_files(source, config, task)


def _has_parents_files(source: BranchSource, config: Config, task: str | None) -> bool:
    path = source.run.path / "config.yaml"
    if not path.exists() or FROM_PYTHON in config.for_task(task).data.train:
        return False
    parent_tree = parse_yaml(path.read_text("utf-8"), str(path))
    return _train_files(parent_tree, task) == _train_files(config.for_saving(), task)


def _train_files(tree: Mapping[str, Any], task: str | None) -> list[str]:
    """Return a task's `data.train` in a saved config."""
    sections = next((entry for entry in tree.get("tasks", ()) if entry["name"] == task), tree)
    files = sections["data"]["train"]
    return [files] if isinstance(files, str) else list(files)
