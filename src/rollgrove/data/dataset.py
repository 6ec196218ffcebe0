"""Checked prompts, stored compactly: a million rows as Python objects would take many gigabytes."""

import hashlib
import json
import pickle
from array import array
from collections.abc import Sequence
from typing import Any, overload

from rollgrove.types import Message, Prompt, Row


class PromptDataset(Sequence[Prompt]):
    def __init__(self, name: str) -> None:
        self.name = name
        self.rows = 0
        """All that were read, dropped ones included."""
        self.cut = 0
        self.labelled = 0
        self.longest = 0
        self.prompt_columns: list[str] = []
        self.answer_columns: list[str] = []
        self._digest = hashlib.sha256()
        self._entries: list[bytes] = []

    @property
    def dropped(self) -> int:
        return self.rows - len(self)

    @property
    def fingerprint(self) -> str:
        """Of the content, wherever it was read from."""
        return self._digest.hexdigest()

    def add(
        self, row_index: int, tokens: list[int], text: str, answer: Any, row: Row, messages: list[Message], source: Any
    ) -> int:
        """Returns the size of the entry in bytes."""
        packed = array("i", tokens).tobytes()
        self._entries.append(pickle.dumps((row_index, packed, text, answer, dict(row), messages, source)))
        self._digest.update(packed + json.dumps([row_index, answer, dict(row)], default=str, skipkeys=True).encode())
        self.longest = max(self.longest, len(tokens))
        self.labelled += answer is not None
        return len(self._entries[-1]) - len(packed)

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | Sequence[Prompt]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        row_index, packed, text, answer, row, messages, source = pickle.loads(self._entries[index])
        return Prompt(row_index, array("i", packed).tolist(), text, answer, row, messages, self.name, source)
