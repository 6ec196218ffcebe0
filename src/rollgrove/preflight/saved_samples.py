"""Rejection sampling: finding the samples that a run or an evaluation has saved, and filtering them by reward."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rollgrove.config import Config
from rollgrove.data.records import SourceRow
from rollgrove.data.sft.stored_samples import is_stored_sample
from rollgrove.errors import InputError
from rollgrove.runs import files
from rollgrove.runs.evaluations import EVALUATION_FORMAT
from rollgrove.runs.folder import RunFolder
from rollgrove.utils.text import pluralize

_STEP_FILES = "step-*.jsonl"
_MAX_LISTED_REWARDS = 6
_RENDERING_KEYS = (
    "data.prompt_column",
    "data.completion_column",
    "data.prompt_template",
    "data.system_prompt",
    "data.chat_template",
)


def sample_files_in(location: str) -> str:
    """Return a glob of the sample files if `location` is the folder of a run or an evaluation, or else `location`."""
    if not os.path.isdir(location):  # noqa: PTH112 (os.path never raises)
        return location
    folder = Path(location)
    if (folder / "samples.jsonl").is_file() and (folder / "scores.json").is_file():
        files.read_json(folder / "scores.json", EVALUATION_FORMAT)
        return str(folder / "samples.jsonl")
    if RunFolder(folder).read_run_info() is not None:
        folder = folder / "rollouts"
        if not any(folder.glob(_STEP_FILES)):
            raise InputError(
                f"data.train is the run {location}, which has no samples in rollouts/. It has sampled none, or its "
                "log.rollout_mb was 0. To sample from it, use rollgrove eval, and give that evaluation's folder."
            )
    return str(Path(glob.escape(str(folder)), _STEP_FILES)) if any(folder.glob(_STEP_FILES)) else location


@dataclass
class _Tally:
    """The counts of the saved samples that were read."""

    rewards: Counter[float | None] = field(default_factory=Counter)
    passed: int = 0
    saved_groups: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The number of groups in each file and step."""
    sampled_groups: dict[tuple[str, str], int] = field(default_factory=dict)
    """The number of groups that each of those steps had. The first release did not save it."""

    def add(self, record: SourceRow, reward: float | None, has_passed: bool) -> None:
        sample = record.row
        step = (record.location.file, str(sample.get("step")))
        if sample.get("sample") == 0:
            self.saved_groups[step] += 1
        if isinstance(sample.get("step_groups"), int):
            self.sampled_groups[step] = sample["step_groups"]
        self.rewards[reward] += 1
        self.passed += has_passed


def filter_saved_samples(
    records: Iterable[SourceRow], config: Config, add_notice: Callable[[str], None]
) -> Iterator[SourceRow]:
    """Yield the rows of `data.train`, without the saved samples whose reward is below `data.min_reward`."""
    min_reward = config.data.min_reward
    tally = _Tally()
    for record in records:
        if is_stored_sample(record.row):
            sample = record.row
            reward = sample["reward"] if isinstance(sample.get("reward"), int | float) else None
            has_passed = min_reward is None or (reward is not None and reward >= min_reward)
            if not sample.get("branch"):  # Each branch of an agent's episode is a row, but the episode counts once.
                tally.add(record, reward, has_passed)
            is_empty_episode = sample.get("branch") is not None and not sample["tokens"]  # The agent made no request.
            if has_passed and not is_empty_episode:
                yield record
        elif min_reward is None:
            yield record
        else:
            raise InputError(
                f"data.min_reward is set, but {record.location} is not a sample that a run or an evaluation has "
                "saved. Remove it, or set data.train to the folder of a run or an evaluation."
            )

    if not tally.rewards:
        return
    if not tally.passed:
        raise InputError(
            f"data.min_reward is {min_reward:g}, which none of the {pluralize(tally.rewards.total(), 'saved sample')} "
            f"in data.train reaches ({_describe_rewards(tally.rewards)}). Lower it, or sample more."
        )
    for notice in (_reward_notice(tally, min_reward), *_thinning_notices(tally)):
        add_notice(notice)
    unused = config.changed(*_RENDERING_KEYS)
    if unused:
        add_notice(f"{unused}: no effect on the saved samples in data.train, whose token ids are trained as they are.")


def _reward_notice(tally: _Tally, min_reward: float | None) -> str:
    samples = f"{pluralize(tally.rewards.total(), 'saved sample')} ({_describe_rewards(tally.rewards)})"
    if min_reward is None:
        return f"data.train has {samples}, and all are used. To use only the good ones, set data.min_reward."
    return f"data.train has {samples}, and data.min_reward={min_reward:g} keeps {tally.passed:,} of them."


def _describe_rewards(counts: Counter[float | None]) -> str:
    rewards = sorted(reward for reward in counts if reward is not None)
    if len(rewards) > _MAX_LISTED_REWARDS:
        phrases = [f"rewards from {rewards[0]:g} to {rewards[-1]:g}"]
    else:
        phrases = [f"{counts[reward]:,} with reward {reward:g}" for reward in rewards]
    if counts[None]:
        phrases.append(f"{counts[None]:,} without a reward")
    return ", ".join(phrases)


def _thinning_notices(tally: _Tally) -> list[str]:
    notices = []
    saved = sum(tally.saved_groups[step] for step in tally.sampled_groups)
    sampled = sum(tally.sampled_groups.values())
    if saved < sampled:
        notices.append(
            f"the saved samples were thinned by log.rollout_mb, or by hand: they hold {saved:,} of "
            f"{pluralize(sampled, 'group')}. A run prefers to save its best and worst groups. rollgrove eval saves all."
        )
    elif sampled:
        notices.append(f"the saved samples were not thinned: they hold all of their {pluralize(sampled, 'group')}.")
    if any(Path(file).match(_STEP_FILES) for file, _ in tally.saved_groups.keys() - tally.sampled_groups.keys()):
        notices.append("the first release saved these samples, and did not record whether log.rollout_mb thinned them.")
    return notices
