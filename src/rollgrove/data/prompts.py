"""Building a PromptDataset. Every row is validated and tokenized once, before any weights are loaded."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollgrove.config.schema import DataConfig
from rollgrove.data.cells import (
    BadRow,
    PromptTemplate,
    last_user_index,
    normalize_cell,
    read_prompt,
    replace_last_user_message,
)
from rollgrove.data.columns import ColumnFinder, value_at, without_labels
from rollgrove.data.dataset import PromptDataset
from rollgrove.data.records import MAX_ROW_BYTES, RowLocation, SourceRow, too_large
from rollgrove.data.rendering import PromptRenderer
from rollgrove.errors import InputError
from rollgrove.types import Message, Row
from rollgrove.utils.text import error_summary, pluralize

# The tokenizer processes a batch in parallel, but needs about 100 bytes of memory per character.
_BATCH_ROWS = 1024
_BATCH_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class AnswerUsage:
    """The way in which a run uses the answer column."""

    read_answers: bool = False
    """Whether to read the answer column at all."""
    required: bool = False
    """Whether a row without an answer is an error."""
    hidden: bool = False
    """Whether to remove all ground-truth answers from the row. Under TTRL only metrics may see them, not rewards."""
    check: Callable[[RowLocation, Any], None] = lambda location, answer: None
    """A function that is called with each answer, to validate it."""


class _RenderedRow(NamedTuple):
    """A validated row that is not tokenized yet."""

    location: RowLocation
    rendered: str
    """The prompt after the chat template was applied."""
    answer: Any
    row: Row
    messages: list[Message]
    source: str | None


class PromptBuilder:
    """The pipeline from rows to prompts: find the columns, apply the templates, tokenize and check the length."""

    def __init__(self, config: DataConfig, renderer: PromptRenderer, vocab_size: int, answers: AnswerUsage) -> None:
        self._config = config
        self._renderer = renderer
        self._vocab_size = vocab_size
        self._answers = answers
        self._template = None if config.prompt_template is None else PromptTemplate(config.prompt_template)
        self._reads_prompt = self._template is None or "prompt" in self._template.fields

    def build(self, key: str, name: str, records: Iterable[SourceRow]) -> PromptDataset:
        """Return the dataset called `name`. `key` is `data.train` or `data.eval`, for error messages."""
        config = self._config
        dataset = PromptDataset(name)
        reads_answer = self._answers.read_answers or config.answer_column is not None
        finder = ColumnFinder(config, reads_prompt=self._reads_prompt, reads_answer=reads_answer)

        shortest = None
        for batch in self._render_batches(records, finder):
            batch_tokens = self._renderer.tokens([row.rendered for row in batch])
            for row, tokens in zip(batch, batch_tokens, strict=True):
                if shortest is None or len(tokens) < shortest:
                    shortest = len(tokens)
                try:
                    self._add(dataset, row, tokens)
                except BadRow as problem:
                    raise InputError(f"{row.location} {problem}") from None
        dataset.prompt_columns = finder.names_used("prompt")
        dataset.answer_columns = finder.names_used("answer")

        if not dataset.rows:
            raise InputError(f"{key} has no rows.")
        if not dataset:
            raise InputError(
                f"{key} has {pluralize(dataset.rows, 'row')}, and all are longer than data.max_prompt_tokens "
                f"({config.max_prompt_tokens:,}). The shortest has {shortest:,} tokens: raise the limit."
            )
        if config.answer_column is not None and not dataset.answer_columns:
            raise InputError(f"data.answer_column is {config.answer_column}, but no row of {key} has that column.")
        return dataset

    def _render_batches(self, records: Iterable[SourceRow], finder: ColumnFinder) -> Iterator[list[_RenderedRow]]:
        """Yield the rendered rows, in batches of a size that suits the tokenizer."""
        batch = []
        num_characters = 0
        for record in records:
            try:
                row = self._render(record, finder)
            except BadRow as problem:
                raise InputError(f"{record.location} {problem}") from None
            batch.append(row)
            num_characters += len(row.rendered)
            if len(batch) == _BATCH_ROWS or num_characters > _BATCH_CHARACTERS:
                yield batch
                batch = []
                num_characters = 0
        if batch:
            yield batch

    def _render(self, record: SourceRow, finder: ColumnFinder) -> _RenderedRow:
        row = record.row
        columns = finder.columns(record)
        prompt = normalize_cell(value_at(row, columns.prompt))
        answer = normalize_cell(value_at(row, columns.answer))
        if prompt is None and self._reads_prompt:
            raise InputError(finder.describe_missing(record, "prompt"))
        if answer is None and self._answers.required:
            raise InputError(finder.describe_missing(record, "answer"))
        if isinstance(answer, str):
            answer = answer.strip()
        if answer is not None:
            self._answers.check(record.location, answer)

        messages = self._renderer.messages("" if prompt is None else read_prompt(prompt))
        if self._template is not None:
            question = messages[last_user_index(messages)]["content"]
            messages = replace_last_user_message(messages, self._template.fill(question, row, columns.answer))
        rendered = self._renderer.text(messages)
        if len(rendered) > MAX_ROW_BYTES:
            raise too_large(record.location)

        source = normalize_cell(value_at(row, columns.source))
        if not isinstance(source, str):
            source = None
        if self._answers.hidden:
            row = without_labels(row, columns.answer)
        return _RenderedRow(record.location, rendered, answer, row, messages, source)

    def _add(self, dataset: PromptDataset, row: _RenderedRow, tokens: list[int]) -> None:
        """Apply `data.overlong` to a tokenized row, and add the row to the dataset unless it is dropped."""
        row_index = dataset.rows
        dataset.rows += 1
        if not tokens:
            raise BadRow("has a prompt that is empty after tokenization. Fill it, or remove the row.")

        limit = self._config.max_prompt_tokens
        if len(tokens) > limit:
            if self._config.overlong == "drop":
                return
            if self._config.overlong == "refuse":
                raise BadRow(
                    f"has a prompt of {len(tokens):,} tokens, more than data.max_prompt_tokens ({limit:,}). Raise "
                    "that, or set data.overlong to drop or cut such prompts."
                )
            tokens = self._renderer.truncate(tokens, row.messages)
            dataset.cut += 1
        if max(tokens) >= self._vocab_size:
            raise BadRow(
                f"has the token {max(tokens)}, which is outside the model's vocabulary. Use the model's own tokenizer."
            )

        text = row.messages[last_user_index(row.messages)]["content"]
        try:
            size = dataset.add(row_index, tokens, text, row.answer, row.row, row.messages, row.source)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
            raise BadRow(f"holds a value that can't be stored ({error_summary(error)}). Use plain data.") from None
        if size > 2 * MAX_ROW_BYTES:  # a templated prompt is stored twice: in the row and in the messages
            raise too_large(row.location)
