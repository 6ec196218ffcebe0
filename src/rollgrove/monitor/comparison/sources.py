"""Finding the evaluation that an argument of `compare` names: a step of a run, or a result of `rollgrove eval`."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.monitor.comparison.results import ComparedRun
from rollgrove.monitor.comparison.saved_samples import rows_from_samples
from rollgrove.monitor.report.figures import training_figures
from rollgrove.monitor.report.outcome import describe_outcome
from rollgrove.monitor.report.settings import read_config, read_plan
from rollgrove.monitor.report.tasks import is_eval_metric
from rollgrove.runs import files
from rollgrove.runs.best import read_best
from rollgrove.runs.evaluations import EVALUATION_FORMAT
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.parent import Parent, read_parent
from rollgrove.runs.prompt_scores import (
    PROMPT_SCORES_FILE,
    PromptScores,
    prompt_scores_path,
    read_prompt_scores,
    scoring_settings,
    user_code_of,
)
from rollgrove.runs.references import find_run


@dataclass(frozen=True)
class Source:
    """Everything that a comparison reads about one argument."""

    run: ComparedRun
    folder: RunFolder
    prompt_scores: PromptScores
    """It has no rows if the prompts can't be paired, and no settings if they are unknown."""
    notes: list[str]


class _EvaluationFolder(RunFolder):
    """A result folder of `rollgrove eval`. It has a config.yaml as a run does, but no run.json with a plan."""

    def __init__(self, path: Path, plan: dict[str, Any]) -> None:
        super().__init__(path)
        self._plan = plan

    def read_run_info(self) -> dict[str, Any]:
        return {"plan": self._plan}


def read_source(name: str) -> Source:
    """Read the evaluation that `name` refers to. For a whole run, that is its last one."""
    reference = find_run(name)
    if reference:
        return _read_run(name, reference.run, reference.step)
    path = Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111 (os.path never raises)
    if os.path.isfile(path / "scores.json"):  # noqa: PTH113
        return _read_evaluation_folder(name, path)
    raise InputError(
        f"{name} is neither a run nor a result of rollgrove eval: there is no run.json or scores.json. Name a run's "
        "output folder, as RUN, RUN:STEP or RUN:best, or a folder that rollgrove eval has written."
    )


def _read_run(name: str, folder: RunFolder, step: int | None) -> Source:
    history = [record for record in folder.history(skip_damaged=True) if type(record.get("step")) is int]
    evaluations = {record["step"]: record for record in history if "eval/reward" in record or "eval/loss" in record}
    if step is not None and step not in evaluations:
        raise _missing_step_error(folder, step, sorted(evaluations))

    status = describe_outcome(folder, verify_checkpoints=False)["status"]
    notes = []
    if "metrics.jsonl" in folder.damaged_logs():
        notes.append(f"{folder.path / 'metrics.jsonl'} has damaged lines, which are left out.")
    if not evaluations:
        run = ComparedRun(name, folder.path, None, status, {})
        return Source(run, folder, PromptScores([], {}, {}), [*notes, _no_evaluation_note(name, folder, history)])

    last_evaluated = max(evaluations)
    last_trained = history[-1]["step"]
    if step is not None:
        notes += _selection_notes(name, folder.path, step)
    else:
        step = last_evaluated
        if last_trained > step:
            notes.append(f"{name} has trained to step {last_trained}, but its last evaluation is of step {step}.")

    # config.yaml has only the newest settings, and a resume or a branch may have changed them since this evaluation.
    config = read_config(folder.path)
    metrics = evaluations[step]
    is_config_current = metrics.get("eval/test_id") == evaluations[last_evaluated].get("eval/test_id")
    parent = read_parent(folder.read_run_info() or {})
    notes += _branch_notes(name, parent, step)
    if parent and step <= parent.step:
        is_config_current = False
    elif not is_config_current:
        notes.append(f"{name} was resumed with other eval data or settings after step {step}. The newest are shown.")

    scores = {key.removeprefix("eval/"): value for key, value in metrics.items() if is_eval_metric(key)}
    run = ComparedRun(name, folder.path, step, status, scores)
    if "reward" not in scores:  # SFT without rewards
        return Source(run, folder, PromptScores([], {}, {}), notes)
    prompt_scores = read_prompt_scores(prompt_scores_path(folder.path, step))
    if prompt_scores is None:
        rows, sample_notes = rows_from_samples(run, folder.samples_path("eval", step))
        settings = _known_settings(config if is_config_current else None)
        prompt_scores = PromptScores(rows, settings, {}, user_code_of(read_plan(folder)))
        notes += sample_notes
    return Source(run, folder, prompt_scores, notes)


def _read_evaluation_folder(name: str, path: Path) -> Source:
    scores = files.read_json(path / "scores.json", EVALUATION_FORMAT)
    del scores["format"]
    run = ComparedRun(name, path, scores.pop("step", None), None, scores)
    config = read_config(path)
    notes = []
    if path.parent.name == "evaluations":
        trained_run = RunFolder(path.parent.parent)
        notes += _selection_notes(name, trained_run.path, run.step)
        notes += _branch_notes(name, read_parent(trained_run.read_run_info()), run.step)

    prompt_scores = read_prompt_scores(path / PROMPT_SCORES_FILE)
    if "reward" not in scores:  # SFT or distillation without rewards
        prompt_scores = PromptScores([], {}, {})
        if "loss" not in scores:
            notes.append(f"{name} has no scores. Run rollgrove eval again, with reward.functions.")
    elif prompt_scores is None:
        rows, sample_notes = rows_from_samples(run, path / "samples.jsonl")
        prompt_scores = PromptScores(rows, _known_settings(config), {})
        notes += sample_notes
        notes.append(f"An older rollgrove wrote {name}, so the code of its reward functions can't be compared.")
    plan = {"algorithm": config.algorithm.in_use() if config else {}, "code_digests": {}, **prompt_scores.user_code}
    return Source(run, _EvaluationFolder(path, plan), prompt_scores, notes)


def _known_settings(config: Config | None) -> dict[str, Any]:
    """Return the settings of an evaluation that has no file of prompt scores. Only that file has those of a mix."""
    return scoring_settings(config) if config and not config.tasks else {}


def _missing_step_error(folder: RunFolder, step: int, evaluated_steps: list[int]) -> InputError:
    steps = ", ".join(map(str, evaluated_steps)) or "none"
    advice = "data.eval and eval.every decide which steps a run evaluates."
    if step in dict(folder.list_steps("checkpoints")):
        command = shlex.join(["rollgrove", "eval", f"{folder.path}:{step}"])
        advice = f"That step has a checkpoint, so you can run `{command}` and compare the folder that it writes."
    return InputError(f"{folder.path} has no evaluation of step {step}. Evaluated steps: {steps}. {advice}")


def _no_evaluation_note(name: str, folder: RunFolder, history: list[Any]) -> str:
    note = f"{name} has no evaluation in its metrics, so it has no paired difference."
    config = read_config(folder.path)
    measures = {"reward/mean": "training reward", "teacher/kl": "KL divergence from the teacher"}
    if config and config.is_sft:
        measures = {"loss": "training loss"}
    elif config and config.curriculum:
        measures["reward/mean"] = "training reward, which the curriculum biases,"
    for metric, words in measures.items():
        for figure in training_figures(history, metric)[-1:]:
            note += f" Its mean {words} in steps {figure['firstStep']} to {figure['lastStep']} is {figure['value']}."
    if config and not config.is_sft and not any(task.reward.functions for task in config.task_configs()):
        return f"{note} Score it with rollgrove eval and reward.functions, and compare the folder that this writes."
    results = sorted(folder.path.glob("evaluations/*/scores.json"))
    if results:
        return f"{note} You can compare its result of rollgrove eval: {results[-1].parent}"
    return f"{note} Score it with rollgrove eval, and compare the folder that this writes."


def _branch_notes(name: str, parent: Parent | None, step: int | None) -> list[str]:
    """Return a note on the steps to which the settings of a branch apply."""
    if parent is None or step is None:
        return []
    origin = f"{name} branched from {parent.path} after step {parent.step}"
    if step <= parent.step:
        return [
            f"{origin}, so step {step} has the parent's weights. The training settings shown are the branch's, and had "
            "no effect on its scores."
        ]
    return [
        f"{origin}. The settings shown apply from step {parent.step + 1}. The earlier steps may have been trained with "
        "others."
    ]


def _selection_notes(name: str, run: Path, step: int | None) -> list[str]:
    best = read_best(run)
    if best is None or best.step != step or not is_eval_metric(best.metric):
        return []
    return [
        f"{name} is step {step}, which was selected as the best by {best.metric} on that run's eval set. On that set "
        "its score is optimistic, and the interval does not allow for this. Confirm it on prompts that had no part in "
        "the selection."
    ]
