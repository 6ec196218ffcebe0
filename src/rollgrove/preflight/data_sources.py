"""Opening the training and evaluation data, and checking its answers against the reward functions.

A built-in reward such as `math` has a grader, which compares a completion's final answer with the row's ground-truth
answer. An extractor finds that final answer. A notice is an informational line that is printed before a run.
"""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rollgrove.config import Config
from rollgrove.data.cells import BadRow
from rollgrove.data.columns import is_prompt_column
from rollgrove.data.dataset import PromptDataset
from rollgrove.data.prompts import AnswerUsage, PromptBuilder, PromptSetup
from rollgrove.data.readers.context import ReadContext
from rollgrove.data.readers.sources import read_python_rows, read_source, source_names
from rollgrove.data.records import SourceRow
from rollgrove.preflight.saved_samples import filter_saved_samples, sample_files_in
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.rewards.functions import AnswerExtractor, LoadedFunction
from rollgrove.types import Row
from rollgrove.utils.progress_bar import with_progress
from rollgrove.utils.text import excerpt

logger = logging.getLogger(__name__)

AddNotice = Callable[[str], None]


@dataclass
class DataSource:
    """The rows of one dataset. They are read lazily, and only once."""

    key: str
    """The config key: `data.train` or `data.eval`."""
    name: str
    rows: Iterator[SourceRow]
    version_1_differences: dict[str, int] = field(default_factory=dict)
    """For the training data, `ReadContext.version_1_differences`. It is complete after `build`."""

    def peek_columns(self) -> list[str]:
        """Return the column names of the first row, without consuming it."""
        first_rows = list(itertools.islice(self.rows, 1))
        self.rows = itertools.chain(first_rows, self.rows)
        return [str(column) for source_row in first_rows for column in source_row.row]

    def build(self, setup: PromptSetup, answers: AnswerUsage, add_notice: AddNotice) -> PromptDataset:
        builder = PromptBuilder(setup, answers, self.key, self.name)
        logger.info("reading and tokenizing %s (%s)", self.key, self.name)
        with with_progress(f"checking {self.key}", self.rows, lambda source_row: source_row.fraction_read) as rows:
            dataset = builder.build(rows)
        for phrase, extra_rows in self.version_1_differences.items():
            dataset.note_change(phrase, extra_rows=extra_rows)
        for notice in builder.notices():
            add_notice(notice)
        logger.info("%s (%s) has %d prompts", self.key, self.name, len(dataset))
        return dataset


def open_data_sources(
    config: Config, user_objects: UserObjects, add_notice: AddNotice, *, training: bool
) -> list[DataSource]:
    """Return the training data if `training`, with all its files as one source, and then each eval set."""
    contexts = {
        key: ReadContext(partial(is_prompt_column, config.data), add_notice, config.data.encoding)
        for key in ("data.train", "data.eval")
    }

    def rows_of(key: str, location: str) -> Iterator[SourceRow]:
        if key in user_objects.rows:
            contexts[key].notify_encoding_unused()
            return read_python_rows(key, user_objects.rows[key])
        if config.is_sft and key == "data.train":
            location = sample_files_in(location)
        return read_source(key, location, contexts[key])

    eval_locations = config.data.eval or ()
    sources = [
        DataSource("data.eval", name, rows_of("data.eval", location))
        for name, location in zip(source_names(eval_locations), eval_locations, strict=True)
    ]
    if training:
        files = [rows_of("data.train", location) for location in config.data.train]
        differences = contexts["data.train"].version_1_differences
        rows: Iterator[SourceRow] = itertools.chain(*files)
        if config.is_sft:
            rows = filter_saved_samples(rows, config, add_notice)
        sources.insert(0, DataSource("data.train", "train", rows, differences))
    return sources


def reward_answer_usage(
    rewards: Sequence[LoadedFunction], extractor: AnswerExtractor | None, environment_reads_answer: bool
) -> AnswerUsage:
    """Return how the rewards use each row's answer. An answer that a built-in grader can't read is a fault."""
    graders = []
    for reward in rewards:
        if reward.builtin_info.grader and extractor and reward is extractor.extracts_for:
            graders.append((reward.name, extractor.grader))
        elif reward.builtin_info.grader:
            graders.append((reward.name, reward.builtin_info.grader))

    def check(answer: Any) -> None:
        for name, grader in graders:
            if not grader.can_read(answer):
                raise BadRow(
                    f"has the answer {excerpt(answer, 100)}, which the reward {name} can't read, so no completion "
                    "could match it. Correct it, or choose another reward or data.answer_column."
                )

    is_used = environment_reads_answer or any("answer" in reward.parameters.inputs for reward in rewards)
    is_required = environment_reads_answer or any("answer" in reward.parameters.required for reward in rewards)
    return AnswerUsage(is_used, is_required, check=check, check_row=partial(_check_row, rewards))


def _check_row(rewards: Sequence[LoadedFunction], row: Row) -> None:
    for reward in rewards:
        if reward.builtin_info.check_row:
            try:
                reward.builtin_info.check_row(row)
            except ValueError as error:
                raise BadRow(f"can't be scored by the reward {reward.name}: {error}.") from None


def ttrl_label_usage(extractor: AnswerExtractor) -> AnswerUsage:
    """Return how TTRL (test-time RL) uses each row's ground-truth answer, which it calls the label.

    Labels are hidden from the reward functions and used only for metrics. An unreadable one is thus not an error.
    """

    def check(answer: Any) -> None:
        if not extractor.grader.can_read(answer):
            raise BadRow("has a label that can't be read.")

    return AnswerUsage(read_answers=True, hidden=True, check=check)
