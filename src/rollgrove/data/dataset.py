"""The in-memory dataset of validated, tokenized prompts."""

import copyreg
import io
import pickle
from array import array
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, overload

import cloudpickle

from rollgrove.data.fingerprint import Fingerprint, Version1Fingerprint
from rollgrove.data.images.counts import ImageCounts
from rollgrove.types import Demonstration, Prompt
from rollgrove.utils.images import ImageFile

# An ordinary pickle of an image has the bytes of its file.
_IMAGES_BY_PATH = {ImageFile: lambda file: (ImageFile, (file.digest, file.size, file.source))}


class TemplateDates(NamedTuple):
    """The dates for a chat template that writes today's date."""

    prompt: datetime
    """The date in the prompts: that of the run's start."""
    fingerprint: datetime
    """The date in the tokens that the fingerprint hashes."""


@dataclass
class Version1Data:
    """How a dataset differs from what the first release made of the same rows."""

    fingerprint: Version1Fingerprint = field(default_factory=Version1Fingerprint)
    """The fingerprint that the first release computed, as far as that can be repeated."""
    changes: dict[str, bool] = field(default_factory=dict)
    """A phrase for each difference, and whether `fingerprint` allows for it."""
    extra_rows: int = 0
    """The number of rows that the first release read and this one does not."""


class _Pickler(pickle.Pickler):
    dispatch_table = ChainMap[type, Any](_IMAGES_BY_PATH, copyreg.dispatch_table)  # noqa: RUF012


class _CloudPickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table = ChainMap[type, Any](_IMAGES_BY_PATH, cloudpickle.Pickler.dispatch_table)  # noqa: RUF012


def _dumps(values: Any, pickler_class: type[pickle.Pickler]) -> bytes:
    file = io.BytesIO()
    pickler_class(file).dump(values)
    return file.getvalue()


class PromptDataset(Sequence[Prompt]):
    """A sequence of prompts, each stored as pickled bytes: a million rows as Python objects would take many GB."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.task: str | None = None
        """The name of the task that the prompts belong to, or None in a config without `tasks`."""
        self.rows = 0
        """The number of rows that were read, including the dropped ones."""
        self.bad_rows = 0
        """The number of rows that `data.bad_rows` dropped."""
        self.cut = 0
        """The number of prompts that were truncated."""
        self.labelled = 0
        """The number of prompts that have an answer."""
        self.longest = 0
        """The length of the longest prompt, in tokens."""
        self.num_demonstrations = 0
        """The number of sequences that SFT trains on. A row can have several."""
        self.longest_demonstration = 0
        """The length of the longest of them, in tokens, with its prompt."""
        self.demonstration_tokens = 0
        """The total length of these sequences."""
        self.most_demonstrations = 0
        """The largest number of them in one row."""
        self.longest_target = 0
        """The most tokens in one of them from its first trained token on."""
        self.trained_tokens = 0
        """The number of tokens in them that the loss covers."""
        self.overlong_sequences = 0
        """The number of rows that were dropped because the prompt and the completion together are too long."""
        self.images = ImageCounts()
        self.reads_images = False
        """Whether images are looked for in the rows. run.json stores it, since a resumed run must do the same."""
        self.completion_columns: list[str] = []
        self.prompt_columns: list[str] = []
        self.answer_columns: list[str] = []
        self.dates: TemplateDates | None = None
        """None unless the chat template reads the date."""
        self.digest = Fingerprint()
        self.version_1 = Version1Data()
        """It is filled in only if a run of the first release may be resumed."""
        self._entries: list[bytes] = []

    @property
    def dropped(self) -> int:
        """The number of rows that were dropped, for any reason."""
        return self.rows - len(self)

    @property
    def overlong(self) -> int:
        """The number of rows that were dropped because their prompts are too long."""
        return self.dropped - self.bad_rows - self.overlong_sequences

    @property
    def fingerprint(self) -> str:
        """A hash of the rows and their tokens, which depends on neither file paths nor the date."""
        return self.digest.hexdigest()

    def note_change(self, phrase: str, *, in_fingerprint: bool = False, extra_rows: int = 0) -> None:
        """Record that these rows are now read or rendered differently than by the first release.

        A run of that release then resumes although its fingerprint differs, and the notice quotes `phrase`. Unless
        `version_1.fingerprint` allows for the change, the data is compared only by its size and the saved samples.
        """
        self.version_1.changes[phrase] = in_fingerprint
        self.version_1.extra_rows += extra_rows

    def add(self, prompt: Prompt) -> int:
        """Append a prompt. Return the size of its entry in bytes, without the tokens."""
        token_bytes = array("i", prompt.tokens).tobytes()
        fields = (prompt.text, prompt.answer, dict(prompt.row), prompt.messages)
        sequences = [(array("i", item.tokens).tobytes(), bytes(item.loss_mask)) for item in prompt.demonstrations]
        images = [prompt.images, *(item.images for item in prompt.demonstrations)]
        values = (prompt.row_index, token_bytes, fields, prompt.source, prompt.template_variables, sequences, images)
        try:
            entry = _dumps(values, _Pickler)
        except (pickle.PicklingError, AttributeError):  # a lambda, or an object of a local class
            entry = _dumps(values, _CloudPickler)
        self._entries.append(entry)

        self.images.add(max(images, key=len))
        self.longest = max(self.longest, len(prompt.tokens))
        if prompt.answer is not None:
            self.labelled += 1
        self.most_demonstrations = max(self.most_demonstrations, len(sequences))
        for _, mask in sequences:
            self.demonstration_tokens += len(mask)
            self.longest_target = max(self.longest_target, len(mask) - mask.find(1))
            self.num_demonstrations += 1
            self.longest_demonstration = max(self.longest_demonstration, len(mask))
            self.trained_tokens += mask.count(1)
        return len(entry) - len(token_bytes) - sum(len(ids) + len(mask) for ids, mask in sequences)

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | Sequence[Prompt]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        row_index, token_bytes, fields, source, variables, sequences, images = pickle.loads(self._entries[index])
        text, answer, row, messages = fields
        tokens = array("i", token_bytes).tolist()
        prompt_images, *sequence_images = images
        demonstrations = tuple(
            Demonstration(array("i", ids).tolist(), list(map(bool, mask)), own_images)
            for (ids, mask), own_images in zip(sequences, sequence_images, strict=True)
        )
        origin = (self.name, source, variables, self.task)
        return Prompt(row_index, tokens, text, answer, row, messages, *origin, demonstrations, prompt_images)
