"""The in-memory dataset of validated, tokenized prompts."""

import hashlib
import json
import pickle
from array import array
from collections.abc import Sequence
from typing import Any, overload

from rollgrove.types import Message, Prompt, Row


class PromptDataset(Sequence[Prompt]):
    """A sequence of prompts, each stored as pickled bytes: a million rows as Python objects would take many GB."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.rows = 0
        """The number of rows that were read, including the dropped ones."""
        self.cut = 0
        """The number of prompts that were truncated."""
        self.labelled = 0
        """The number of prompts that have an answer."""
        self.longest = 0
        """The length of the longest prompt, in tokens."""
        self.prompt_columns: list[str] = []
        self.answer_columns: list[str] = []
        self._digest = hashlib.sha256()
        self._entries: list[bytes] = []

    @property
    def dropped(self) -> int:
        """The number of rows that were dropped because their prompts are too long."""
        return self.rows - len(self)

    @property
    def fingerprint(self) -> str:
        """A hash of the rows and their tokens, which does not depend on file paths. It is stored in run.json."""
        return self._digest.hexdigest()

    def add(
        self, row_index: int, tokens: list[int], text: str, answer: Any, row: Row, messages: list[Message], source: Any
    ) -> int:
        """Append a prompt. Return the size of its entry in bytes, without the tokens."""
        token_bytes = array("i", tokens).tobytes()
        entry = pickle.dumps((row_index, token_bytes, text, answer, dict(row), messages, source))
        self._entries.append(entry)

        row_json = json.dumps([row_index, answer, dict(row)], default=str, skipkeys=True)
        self._digest.update(token_bytes + row_json.encode())
        self.longest = max(self.longest, len(tokens))
        if answer is not None:
            self.labelled += 1
        return len(entry) - len(token_bytes)

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | Sequence[Prompt]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        row_index, token_bytes, text, answer, row, messages, source = pickle.loads(self._entries[index])
        return Prompt(row_index, array("i", token_bytes).tolist(), text, answer, row, messages, self.name, source)
