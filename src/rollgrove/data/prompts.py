"""Checking every row as the model will see it, once, before any weights load."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollgrove.config.schema import DataConfig
from rollgrove.data.cells import BadRow, Template, cell, last_user, read_prompt, with_question
from rollgrove.data.columns import ColumnFinder, value_at, without_labels
from rollgrove.data.dataset import PromptDataset
from rollgrove.data.records import MAX_ROW_BYTES, RowLocation, SourceRow, too_large
from rollgrove.data.rendering import PromptRenderer
from rollgrove.errors import InputError
from rollgrove.types import Message, Row
from rollgrove.utils.text import error_summary, pluralize

# The tokenizer works on a batch in parallel, and needs about a hundred bytes for each character.
_BATCH_ROWS, _BATCH_CHARACTERS = 1024, 2_000_000


@dataclass(frozen=True)
class AnswerUsage:
    """What the run does with the answer column."""

    wanted: bool = False
    required: bool = False
    hidden: bool = False
    """They are labels for metrics, which no reward may see."""
    check: Callable[[RowLocation, Any], None] = lambda place, answer: None


class _Pending(NamedTuple):
    place: RowLocation
    rendered: str
    answer: Any
    row: Row
    messages: list[Message]
    source: str | None


class PromptBuilder:
    def __init__(self, config: DataConfig, renderer: PromptRenderer, vocabulary: int, answers: AnswerUsage) -> None:
        self._config, self._renderer, self._vocabulary, self._answers = config, renderer, vocabulary, answers
        self._template = None if config.prompt_template is None else Template(config.prompt_template)
        self._wants_prompt = self._template is None or "prompt" in self._template.fields

    def build(self, key: str, name: str, records: Iterable[SourceRow]) -> PromptDataset:
        config, dataset = self._config, PromptDataset(name)
        wants_answer = self._answers.wanted or config.answer_column is not None
        finder = ColumnFinder(config, wants_prompt=self._wants_prompt, wants_answer=wants_answer)
        shortest = None
        for batch in self._batches(records, finder):
            for pending, tokens in zip(batch, self._renderer.tokens([each.rendered for each in batch]), strict=True):
                shortest = min(len(tokens), shortest or len(tokens))
                try:
                    self._add(dataset, pending, tokens)
                except BadRow as problem:
                    raise InputError(f"{pending.place} {problem}") from None
        dataset.prompt_columns, dataset.answer_columns = finder.taken("prompt"), finder.taken("answer")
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

    def _batches(self, records: Iterable[SourceRow], finder: ColumnFinder) -> Iterator[list[_Pending]]:
        batch, characters = [], 0
        for record in records:
            try:
                batch.append(self._read(record, finder))
            except BadRow as problem:
                raise InputError(f"{record.place} {problem}") from None
            characters += len(batch[-1].rendered)
            if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        if batch:
            yield batch

    def _read(self, record: SourceRow, finder: ColumnFinder) -> _Pending:
        row, columns = record.row, finder.columns(record)
        prompt, answer = cell(value_at(row, columns.prompt)), cell(value_at(row, columns.answer))
        if prompt is None and self._wants_prompt:
            raise InputError(finder.missing(record, "prompt"))
        if answer is None and self._answers.required:
            raise InputError(finder.missing(record, "answer"))
        if answer is not None:
            answer = answer.strip() if isinstance(answer, str) else answer
            self._answers.check(record.place, answer)
        messages = self._renderer.messages("" if prompt is None else read_prompt(prompt))
        if self._template is not None:
            question = messages[last_user(messages)]["content"]
            messages = with_question(messages, self._template.fill(question, row, columns.answer))
        if len(rendered := self._renderer.text(messages)) > MAX_ROW_BYTES:
            raise too_large(record.place)
        source = cell(value_at(row, columns.source))
        row = without_labels(row, columns.answer) if self._answers.hidden else row
        return _Pending(record.place, rendered, answer, row, messages, source if isinstance(source, str) else None)

    def _add(self, dataset: PromptDataset, pending: _Pending, tokens: list[int]) -> None:
        limit, overlong, messages = self._config.max_prompt_tokens, self._config.overlong, pending.messages
        dataset.rows += 1
        if not tokens:
            raise BadRow("has a prompt that comes to no tokens. Fill it, or remove the row.")
        if len(tokens) > limit:
            if overlong == "drop":
                return
            if overlong == "refuse":
                raise BadRow(
                    f"has a prompt of {len(tokens):,} tokens, more than data.max_prompt_tokens ({limit:,}). Raise "
                    "that, or set data.overlong to drop or cut such prompts."
                )
            tokens = self._renderer.cut(tokens, messages)
            dataset.cut += 1
        if max(tokens) >= self._vocabulary:
            raise BadRow(f"has the token {max(tokens)}, which the model lacks. Use the model's own tokenizer.")
        text = messages[last_user(messages)]["content"]
        try:
            size = dataset.add(dataset.rows - 1, tokens, text, pending.answer, pending.row, messages, pending.source)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
            raise BadRow(f"holds a value that can't be stored ({error_summary(error)}). Use plain data.") from None
        if size > 2 * MAX_ROW_BYTES:  # a templated prompt is held twice
            raise too_large(pending.place)
