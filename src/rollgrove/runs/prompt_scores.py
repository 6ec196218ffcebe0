"""The scores of every prompt of one evaluation, which `rollgrove compare` pairs. docs/compare.md lists the fields.

The saved samples can't serve for this: above `log.rollout_mb` they are thinned, and what is kept depends on the
rewards. This file has no texts, so it is small and always complete.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rollgrove.config import Config
from rollgrove.runs import files
from rollgrove.runs.identity import eval_sampling, experiment

PROMPT_SCORES_FORMAT = 1
PROMPT_SCORES_FOLDER = "prompt_scores"
"""The subfolder of a run, with one file for each evaluated step."""
PROMPT_SCORES_FILE = "prompt_scores.json"
"""The file in a result folder of `rollgrove eval`."""

# Besides the `eval` section, these settings decide what the model is asked and how it is scored. Each is a prefix.
_SCORING_KEYS = (
    "reward.functions",
    "rollout.max_new_tokens",
    "rollout.stop",
    "rollout.thinking_tags",
    "ttrl.extractor",
    "episode.",
    "data.prompt_column",
    "data.answer_column",
    "data.prompt_template",
    "data.system_prompt",
    "data.chat_template",
)
_DIGEST_KEYS = ("code_digests", "value_digests")


@dataclass(frozen=True)
class RowScores:
    """The scores of one row of an eval set."""

    dataset: str
    question: int | str
    """A value that is equal for the copies of a prompt, within one evaluation."""
    prompt_key: str
    row_key: str | None
    """A hash of all columns of the row. None if the scores were read from saved samples."""
    rewards: list[float | None]
    """[samples], with None for a sample that has no reward."""
    correct: list[bool | None] | None
    """[samples]. The whole field is None if the rewards don't say which samples are correct."""


@dataclass(frozen=True)
class PromptScores:
    """The scores of all rows, and how they were measured. A resume can change that in config.yaml and run.json."""

    rows: list[RowScores]
    settings: dict[str, Any]
    """The result of `scoring_settings`."""
    graders: dict[str, Any]
    """The entries of `reward.functions` that decided which samples are correct, by name and without their weights."""
    user_code: dict[str, dict[str, str]] = field(default_factory=dict)
    """The entries `code_digests` and `value_digests`, as in the plan of run.json."""


def scoring_settings(config: Config) -> dict[str, Any]:
    """Return the settings that change the expected score of a model on a row, by dotted key and without secrets."""
    settings = {key: value for key, value in experiment(config).items() if key.startswith(_SCORING_KEYS)}
    settings |= {f"eval.{key}": value for key, value in eval_sampling(config).items()}
    del settings["eval.samples_per_prompt"]  # More samples measure the same mean, with less noise.
    if config.data.overlong.startswith("cut_"):  # A dropped row is not paired, but a truncated one is.
        settings |= {"data.overlong": config.data.overlong, "data.max_prompt_tokens": config.data.max_prompt_tokens}
    return settings


def user_code_of(plan: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Return the hashes of the user's functions in a plan. The first release wrote none."""
    return {key: plan[key] for key in _DIGEST_KEYS if key in plan}


def prompt_scores_path(run: Path, step: int) -> Path:
    return run / PROMPT_SCORES_FOLDER / f"step-{step:06}.json"


def write_prompt_scores(path: Path, scores: PromptScores) -> None:
    files.write_text(path, files.to_json({"format": PROMPT_SCORES_FORMAT, **asdict(scores)}))


def read_prompt_scores(path: Path) -> PromptScores | None:
    """Return the content of the file, or None if the evaluation was made by a release that wrote no such file."""
    if not path.exists():
        return None
    content = files.read_json(path, PROMPT_SCORES_FORMAT)
    try:
        rows = [RowScores(**row) for row in content["rows"]]
        return PromptScores(rows, content["settings"], content["graders"], content["user_code"])
    except (KeyError, TypeError):
        raise files.DamagedFile(path, "lacks some of its fields") from None
