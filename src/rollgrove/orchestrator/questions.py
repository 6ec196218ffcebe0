"""Finding the eval rows that are copies of one question.

Some test sets repeat each question to get several samples of it: DAPO's AIME file has each one 32 times, each copy with
its own index. The copies are not independent, so an evaluation counts them as one prompt with more samples.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from rollgrove.config import Config
from rollgrove.data.columns import LABEL_KEYS
from rollgrove.data.dataset import PromptDataset
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.types import Group, Prompt
from rollgrove.utils.images import PromptImages

# The columns in which a reward function that reads the row itself usually finds the gold answer.
_GOLD_COLUMNS = LABEL_KEYS | {"gold", "expected", "reference"}


def gold_answers(prompt: Prompt) -> list[Any]:
    """Return the row's gold answer, or else the values of all its columns that may hold one."""
    if prompt.answer is not None:
        return [prompt.answer]
    columns = dict(prompt.row)
    if isinstance(columns.get("reward_model"), Mapping):  # verl's place for `ground_truth`
        columns.update(columns["reward_model"])
    return [value for name, value in columns.items() if str(name).lower() in _GOLD_COLUMNS and value is not None]


def count_questions(config: Config, rewards: Sequence[LoadedFunction], datasets: Sequence[PromptDataset]) -> int:
    """Return the number of distinct questions in the eval sets, as far as it can be known before sampling."""
    prompts = [prompt for dataset in datasets for prompt in dataset]
    return len(set(_question_keys(config, rewards, prompts)))


def find_questions(config: Config, rewards: Sequence[LoadedFunction], groups: Sequence[Group]) -> list[list[int]]:
    """Return, for each distinct question, the indices of its groups."""
    keys = _question_keys(config, rewards, [group.prompt for group in groups])
    indices_by_key = defaultdict(list)
    for index, (key, group) in enumerate(zip(keys, groups, strict=True)):
        # An environment's `reset` may turn equal rows into different prompts. An agent's messages are no guide: they
        # may hold the time, or a summary that the model has written.
        openings = frozenset(
            (tuple(each.prompt_tokens(group.prompt)), _digests(each.images(group.prompt)))
            for each in group.trajectories
            if not each.by_agent
        )
        indices_by_key[key, openings].append(index)
    return list(indices_by_key.values())


def _question_keys(config: Config, rewards: Sequence[LoadedFunction], prompts: Sequence[Prompt]) -> Sequence[Hashable]:
    """Return a value for each prompt, which is equal for the copies of a question."""
    if config.episode.environment or config.episode.agent:
        return _environment_keys(prompts)
    reads_row = any("row" in reward.parameters.inputs for reward in rewards)
    keys: list[Hashable] = []
    for prompt in prompts:
        asked = (tuple(prompt.tokens), _digests(prompt.images))
        if reads_row:  # Such a function may grade the same prompt by another rule in another set or data source.
            keys.append((asked, repr(gold_answers(prompt)), prompt.dataset, prompt.source))
        else:
            keys.append((asked, repr(prompt.answer)))
    return keys


def _environment_keys(prompts: Sequence[Prompt]) -> Sequence[Hashable]:
    """Return the keys of whole rows, since an environment or an agent may choose its task by any column."""
    rows = [(repr(prompt.row), _digests(prompt.images)) for prompt in prompts]
    if len(set(rows)) == 1:  # The rows only count the episodes, and the environment draws the tasks itself.
        return range(len(rows))
    return rows


def _digests(images: PromptImages) -> tuple[str, ...]:
    return tuple(image.file.digest for image in images)
