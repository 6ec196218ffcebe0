"""Building a PromptDataset. Every row is validated and tokenized once, before any weights are loaded."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from rollgrove.config.data import DataConfig
from rollgrove.data.cells import (
    BadRow,
    PromptTemplate,
    last_user_index,
    normalize_cell,
    read_prompt,
    replace_last_user_message,
)
from rollgrove.data.chat_columns import ChatColumns
from rollgrove.data.columns import Column, ColumnFinder, Columns, value_at, with_value, without_labels
from rollgrove.data.dataset import PromptDataset, TemplateDates
from rollgrove.data.images.markers import with_plain_markers
from rollgrove.data.images.reading import ImageReader, ImageSetup
from rollgrove.data.images.rows import RowWithImages
from rollgrove.data.overlong import RenderedPrompt
from rollgrove.data.records import MAX_ROW_BYTES, RowLocation, SourceRow, too_large
from rollgrove.data.rendering import PromptRenderer
from rollgrove.data.row_reports import RowFaults, RowNotes, RowSet
from rollgrove.data.sft.conversations import (
    Conversation,
    context_messages,
    describe_missing_completion,
    read_conversation,
    with_calls_as_text,
)
from rollgrove.data.sft.demonstrations import DemonstrationSetup, OverlongSequence
from rollgrove.data.sft.stored_images import with_stored_images
from rollgrove.data.sft.stored_samples import is_stored_sample, read_stored_sample
from rollgrove.data.version_1_prompts import Version1Comparison
from rollgrove.errors import InputError
from rollgrove.types import Demonstration, Message, Prompt, Row
from rollgrove.utils.text import error_summary, pluralize

# The tokenizer processes a batch in parallel, but needs about 100 bytes of memory per character.
_BATCH_ROWS = 1024
_BATCH_CHARACTERS = 2_000_000
# If this many rows at the start all have the same fault, a setting is wrong, and reading on would only take time.
_MAX_EQUAL_FAULTS_AT_START = 10_000


@dataclass(frozen=True)
class AnswerUsage:
    """The way in which a run uses the answer column."""

    read_answers: bool = False
    """Whether to read the answer column at all."""
    required: bool = False
    """Whether a row without an answer is an error."""
    hidden: bool = False
    """Whether to remove all ground-truth answers from the row. Under TTRL only metrics may see them, not rewards."""
    check: Callable[[Any], None] = lambda answer: None
    """A function that raises BadRow for an answer that can't be read. If answers are hidden, the row is still used."""
    check_row: Callable[[Row], None] = lambda row: None
    """A function that raises BadRow if a reward can't use the row's other columns, such as its JSON schema."""


@dataclass(frozen=True)
class PromptSetup:
    """The objects that all datasets of a run are built with."""

    config: DataConfig
    renderer: PromptRenderer
    vocab_size: int
    dates: TemplateDates | None = None
    version_1_renderer: PromptRenderer | None = None
    """The renderer of the first release, if a run of that release may be resumed."""
    version_1_changes: list[str] = field(default_factory=list)
    """The phrases for `PromptDataset.note_change` that apply to every dataset."""
    demonstrations: DemonstrationSetup | None = None
    """Set under SFT. Each prompt then gets `Prompt.demonstrations`."""
    images: ImageSetup = field(default_factory=ImageSetup)


class _MissingValue(BadRow):
    """A row has no prompt or no answer. Unlike that of other faults, the message names the row itself."""


class _RenderedRow(NamedTuple):
    """A validated row that is not tokenized yet."""

    location: RowLocation
    prompt: Prompt
    """The prompt without its tokens."""
    rendered: RenderedPrompt
    for_fingerprint: RenderedPrompt
    """The same as `rendered`, unless the chat template writes the date."""
    continuation: list[Message]
    """Under SFT, the messages from the first trained turn on."""
    image_column: Column | None


class PromptBuilder:
    """The pipeline from rows to one dataset: find the columns, apply the templates, tokenize and check the length."""

    def __init__(self, setup: PromptSetup, answers: AnswerUsage, key: str, name: str) -> None:
        """`name` is the dataset's name. `key` is `data.train` or `data.eval`, for messages."""
        config = setup.config
        self._setup = setup
        self._config = config
        self._answers = answers
        self._key = key
        self._template = None if config.prompt_template is None else PromptTemplate(config.prompt_template)
        self._reads_prompt = self._template is None or "prompt" in self._template.fields
        reads_answer = answers.read_answers or config.answer_column is not None
        self._sft = setup.demonstrations
        self._finder = ColumnFinder(
            config, reads_prompt=self._reads_prompt, reads_answer=reads_answer, reads_completion=self._sft is not None
        )
        self._chat_columns = ChatColumns(config, setup.renderer, self._template.fields if self._template else [])

        self._is_sft_training = self._sft is not None and key == "data.train"
        if self._is_sft_training:  # rewards score only the evaluations
            self._answers = AnswerUsage(read_answers=answers.read_answers)

        self._images = ImageReader(config, setup.images)
        self._dataset = PromptDataset(name)
        self._dataset.reads_images = setup.images.tokenizer is not None
        old_renderer = setup.version_1_renderer
        self._version_1 = Version1Comparison(config, old_renderer, self._dataset) if old_renderer else None
        self._faults = RowFaults()
        self._refused_as_overlong = RowFaults()
        self._unreadable_labels = RowSet()
        self._notes = RowNotes()
        self._shortest_overlong: tuple[float, str] = (float("inf"), "")
        self._overlong_sequences = RowFaults()

    def build(self, records: Iterable[SourceRow]) -> PromptDataset:
        """Return the dataset. Raise one InputError for all rows that can't be used."""
        dataset = self._dataset
        for batch in self._render_batches(records):
            texts = list({rendered.text for row in batch for rendered in (row.rendered, row.for_fingerprint)})
            tokens_by_text = dict(zip(texts, self._setup.renderer.tokens(texts), strict=True))
            for row in batch:
                try:
                    self._add(row, tokens_by_text)
                except BadRow as problem:
                    self._add_fault(row.location, problem)
                except OverlongSequence as length:
                    self._record_overlong_sequence(row.location, length)
        dataset.prompt_columns = self._finder.names_used("prompt")
        dataset.answer_columns = self._finder.names_used("answer")
        dataset.completion_columns = self._finder.names_used("completion")
        dataset.overlong_sequences = len(self._overlong_sequences)
        dataset.bad_rows = len(self._faults)
        dataset.dates = self._setup.dates
        self._check_result()

        for phrase in self._setup.version_1_changes:
            dataset.note_change(phrase)
        if dataset.bad_rows:
            dataset.note_change(f"data.bad_rows drops {pluralize(dataset.bad_rows, 'row')}")
        if not dataset.version_1.fingerprint.is_repeatable:
            dataset.note_change("the Python objects in the rows are now compared by their content")
        return dataset

    def notices(self) -> list[str]:
        """Return what the user is told about the rows, after `build`."""
        notices = self._notes.notices(self._key)
        if self._faults:
            notices.append(
                f"data.bad_rows drops {pluralize(len(self._faults), 'row')} of {self._key} ({self._faults.rows}). For "
                f"example, {self._faults.examples[0]}"
            )
        if self._overlong_sequences:
            notices.append(
                f"{self._key} loses {pluralize(len(self._overlong_sequences), 'row')} as too long "
                f"({self._overlong_sequences.rows}). For example, {self._overlong_sequences.examples[0]}"
            )
        if self._unreadable_labels.count:
            notices.append(
                f"{pluralize(self._unreadable_labels.count, 'label')} can't be read ({self._unreadable_labels}), which "
                "makes the ttrl metrics less exact."
            )
        return notices

    def _add_fault(self, location: RowLocation, problem: BadRow) -> None:
        self._faults.add(location, str(problem) if isinstance(problem, _MissingValue) else f"{location} {problem}")
        is_hopeless = len(self._faults) == self._dataset.rows == _MAX_EQUAL_FAULTS_AT_START
        if is_hopeless and len(self._faults.examples) == 1 and self._config.bad_rows == "refuse":
            raise InputError(f"{self._faults.examples[0]}\nThe first {len(self._faults):,} rows all have this fault.")

    def _check_result(self) -> None:
        config = self._config
        dataset = self._dataset
        key = self._key
        if not dataset.rows:
            raise InputError(f"{key} has no rows.")
        errors = []
        if dataset.bad_rows == dataset.rows:
            errors.append(self._faults.describe(key))
        elif dataset.bad_rows and config.bad_rows == "refuse":
            errors.append(f"{self._faults.describe(key)}\nTo leave such rows out, set data.bad_rows=drop.")
        if self._refused_as_overlong:
            errors.append(self._refused_as_overlong.describe(key))
        if self._overlong_sequences and (config.overlong == "refuse" or not dataset):
            errors.append(self._overlong_sequences.describe(key))
        if errors:
            raise InputError("\n".join(errors))

        if not dataset:
            kind = "usable row" if dataset.bad_rows else "row"
            raise InputError(
                f"{key} has {pluralize(dataset.overlong, kind)}, and all are longer than data.max_prompt_tokens "
                f"({config.max_prompt_tokens:,}). The shortest has {self._shortest_overlong[1]}: raise the limit."
            )
        if config.answer_column is not None and not dataset.answer_columns and not self._is_sft_training:
            raise InputError(f"data.answer_column is {config.answer_column}, but no row of {key} has that column.")

    def _render_batches(self, records: Iterable[SourceRow]) -> Iterator[list[_RenderedRow]]:
        """Yield the rendered rows, in batches of a size that suits the tokenizer."""
        batch: list[_RenderedRow] = []
        num_characters = 0
        for row_index, loaded in enumerate(self._images.load(map(self._with_columns, records))):
            record = loaded.record
            self._dataset.rows += 1
            if self._sft and self._is_stored_sample(record):
                if batch:  # the rows keep their order
                    yield batch
                    batch = []
                self._add_stored_sample(self._sft, row_index, record)
                continue
            try:
                row = self._render(row_index, loaded)
            except BadRow as problem:
                self._add_fault(record.location, problem)
                continue
            batch.append(row)
            num_characters += row.rendered.num_characters
            if len(batch) == _BATCH_ROWS or num_characters > _BATCH_CHARACTERS:
                yield batch
                batch = []
                num_characters = 0
        if batch:
            yield batch

    def _is_stored_sample(self, record: SourceRow) -> bool:
        return self._is_sft_training and is_stored_sample(record.row)

    def _with_columns(self, record: SourceRow) -> RowWithImages:
        if self._is_stored_sample(record):
            return RowWithImages(record, Columns(None, None, None, None), is_stored_sample=True)
        return RowWithImages(record, self._finder.columns(record))

    def _render(self, row_index: int, loaded: RowWithImages) -> _RenderedRow:
        if loaded.fault:
            raise loaded.fault
        record = loaded.record
        row = record.row
        columns = loaded.columns
        cell = normalize_cell(loaded.cell(columns.prompt))
        if cell is None and self._reads_prompt:
            raise _MissingValue(self._finder.describe_missing(record, "prompt"))
        answer = self._read_answer(record, value_at(row, columns.answer))
        self._answers.check_row(row)

        renderer = self._setup.renderer
        prompt_cell, continuation = self._read_conversation(loaded, cell)
        messages = renderer.messages(prompt_cell)
        text = messages[last_user_index(messages)]["content"]
        if self._template is not None:
            text = self._template.fill(text, row, columns.answer)
            messages = replace_last_user_message(messages, text)
        add_note = partial(self._notes.add, record.location)
        conversation, files = self._images.place(loaded, [*messages, *continuation], add_note)
        if files:
            assert self._setup.images.tokenizer is not None
            renderer = renderer.with_images(self._setup.images.tokenizer(), files)
            text = with_plain_markers(text)
            continuation = conversation[len(messages) :]
            messages = conversation[: len(messages)]
        variables = self._chat_columns.variables(row, messages, add_note)
        if variables:
            renderer = renderer.with_row_variables(variables)
        if self._sft and renderer.inlines_tools:
            messages = list(map(with_calls_as_text, messages))
            continuation = list(map(with_calls_as_text, continuation))
        rendered = RenderedPrompt(self._config, renderer, messages)
        if rendered.num_characters > MAX_ROW_BYTES:
            raise too_large(record.location)
        self._chat_columns.note_omissions(renderer, [*messages, *context_messages(continuation)], add_note)
        for_fingerprint = rendered
        if self._setup.dates:
            for_fingerprint = RenderedPrompt(self._config, renderer.with_date(self._setup.dates.fingerprint), messages)

        source = normalize_cell(value_at(row, columns.source))
        if not isinstance(source, str):
            source = None
        if self._answers.hidden:
            row = without_labels(row, columns.answer)
        prompt = Prompt(row_index, (), text, answer, row, messages, self._dataset.name, source, variables)
        return _RenderedRow(record.location, prompt, rendered, for_fingerprint, continuation, loaded.column)

    def _read_conversation(self, loaded: RowWithImages, cell: Any) -> Conversation:
        record = loaded.record
        columns = loaded.columns
        if self._sft is None:
            return Conversation("" if cell is None else read_prompt(cell), [])
        completion = normalize_cell(loaded.cell(columns.completion))
        is_optional = self._key in self._sft.optional_in
        conversation = read_conversation(cell, completion, may_be_prompt_only=is_optional or bool(columns.completion))
        if self._config.completion_column and completion is None and not is_optional:
            raise BadRow(describe_missing_completion(self._config, record.row))
        if not conversation.continuation:
            if not is_optional:
                raise BadRow(describe_missing_completion(self._config, record.row))
            self._notes.add(record.location, "there is no completion. Rewards score such rows, but they have no loss.")
        return conversation

    def _read_answer(self, record: SourceRow, cell: Any) -> Any:
        answer = normalize_cell(cell)
        if answer is None:
            if self._answers.required:
                raise _MissingValue(self._finder.describe_missing(record, "answer"))
            return None
        if isinstance(answer, str):
            answer = answer.strip()
        try:
            self._answers.check(answer)
        except BadRow:
            if not self._answers.hidden:
                raise
            self._unreadable_labels.add(record.location)
        return answer

    def _add(self, row: _RenderedRow, tokens_by_text: dict[str, list[int]]) -> None:
        """Apply `data.overlong` to a tokenized row, and add the row to the dataset unless it is dropped."""
        whole_tokens = row.rendered.tokens or tokens_by_text[row.rendered.text]
        tokens = row.rendered.fit(whole_tokens)
        if tokens == []:
            raise BadRow("has a prompt that is empty after tokenization. Fill it, or remove the row.")
        if not row.rendered.renderer.image_files:
            self._images.check_has_no_placeholder(whole_tokens)
        demonstrations = self._demonstrate(row, row.rendered, tokens)
        if len(demonstrations) > 1 and row.rendered.is_overlong(whole_tokens):
            raise BadRow(
                "has a prompt that is longer than data.max_prompt_tokens, and can't be cut because the chat template "
                "writes it anew for each turn. Raise the limit, or set data.overlong=drop."
            )
        largest = max(max(ids, default=0) for ids in (tokens or (), *(item.tokens for item in demonstrations)))
        if largest >= self._setup.vocab_size:
            raise BadRow(
                f"has the token {largest}, which is outside the model's vocabulary. Use the model's own tokenizer."
            )

        hashed_tokens = tokens
        hashed_demonstrations = demonstrations
        if row.for_fingerprint is not row.rendered:
            hashed_tokens = row.for_fingerprint.fit(
                row.for_fingerprint.tokens or tokens_by_text[row.for_fingerprint.text]
            )
            hashed_demonstrations = self._demonstrate(row, row.for_fingerprint, hashed_tokens)

        prompt = replace(row.prompt, images=row.rendered.fitted_images())
        try:
            size = self._dataset.add(replace(prompt, tokens=tokens, demonstrations=demonstrations)) if tokens else 0
            if hashed_tokens:
                self._hash(row, hashed_tokens, hashed_demonstrations)
            if self._version_1:
                self._version_1.add(prompt, row.rendered, tokens)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError) as error:
            raise InputError(
                f"{row.location} holds a value that can't be stored ({error_summary(error)}). Use values that pickle "
                "can save."
            ) from None
        if size > 2 * MAX_ROW_BYTES:  # a templated prompt is stored twice: in the row and in the messages
            raise too_large(row.location)
        if row.rendered.is_overlong(whole_tokens):
            self._record_overlong(row, whole_tokens, is_cut=tokens is not None)

    def _hash(self, row: _RenderedRow, tokens: list[int], demonstrations: list[Demonstration]) -> None:
        prompt = row.prompt
        values = prompt.row
        if row.image_column:  # An image counts by its content, so its file may move.
            values = with_value(values, row.image_column, None)
            self._dataset.images.columns[".".join(row.image_column)] = None
        digest = self._dataset.digest
        digest.add(prompt.row_index, tokens, prompt.answer, values)
        digest.add_demonstrations(demonstrations)
        digest.add_images(row.rendered.renderer.image_files)

    def _demonstrate(
        self, row: _RenderedRow, rendered: RenderedPrompt, tokens: list[int] | None
    ) -> list[Demonstration]:
        if not (self._sft and row.continuation and tokens):
            return []
        notes: dict[str, None] = {}  # a row counts once for a note, however many of its turns give it
        demonstrations = self._sft.demonstrations(
            rendered.renderer, row.prompt.messages, tokens, row.continuation, notes.setdefault, rendered.fitted_images()
        )
        for note in notes if rendered is row.rendered else ():
            self._notes.add(row.location, note)
        return demonstrations

    def _add_stored_sample(self, sft: DemonstrationSetup, row_index: int, record: SourceRow) -> None:
        """Add a saved sample with its own token ids. It is never cut: the model did not sample it from a cut prompt."""
        add_note = partial(self._notes.add, record.location)
        try:
            prompt = read_stored_sample(record, row_index, sft.tokenizer, self._setup.vocab_size, add_note)
            prompt = with_stored_images(prompt, record, self._setup.images)
            sft.check_length(prompt.demonstrations[0])
        except BadRow as problem:
            self._add_fault(record.location, problem)
        except OverlongSequence as length:
            self._record_overlong_sequence(record.location, length)
        else:
            if len(prompt.tokens) > self._config.max_prompt_tokens:
                self._record_unused_prompt(record.location, len(prompt.tokens), f"{len(prompt.tokens):,} tokens")
                return
            self._dataset.add(prompt)
            self._dataset.digest.add(row_index, list(prompt.tokens), prompt.answer, prompt.row)
            self._dataset.digest.add_demonstrations(prompt.demonstrations)
            self._dataset.digest.add_images([image.file for image in prompt.images])

    def _record_overlong_sequence(self, location: RowLocation, length: OverlongSequence) -> None:
        assert self._sft is not None
        self._overlong_sequences.add(
            location,
            f"{location} has {length} with its completion, more than {self._sft.limit_name} "
            f"({self._sft.max_tokens:,}) allows. A completion is never cut: shorten the row, or raise the limit.",
        )

    def _record_overlong(self, row: _RenderedRow, tokens: list[int], *, is_cut: bool) -> None:
        length = row.rendered.describe_length(tokens)
        if row.prompt.template_variables:
            names = " and ".join(sorted(row.prompt.template_variables))
            length += f" (including the row's {names}, which data.chat_columns can leave out)"
        if is_cut:
            self._dataset.cut += 1
            self._notes.add(
                row.location,
                f"data.overlong={self._config.overlong} hides a part of the prompt from the model. The rewards still "
                "see the whole text, and expect the answer to all of it. data.overlong=drop leaves such rows out.",
            )
        else:
            size = row.rendered.num_characters if row.rendered.is_huge else len(tokens)
            self._record_unused_prompt(row.location, size, length)

    def _record_unused_prompt(self, location: RowLocation, size: int, length: str) -> None:
        if self._config.overlong == "refuse":
            self._refused_as_overlong.add(
                location,
                f"{location} has a prompt of {length}, more than data.max_prompt_tokens "
                f"({self._config.max_prompt_tokens:,}) allows. Raise that, or set data.overlong to drop or cut such "
                "prompts.",
            )
        else:
            self._shortest_overlong = min(self._shortest_overlong, (size, length))
