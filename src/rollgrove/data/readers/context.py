"""What the readers need to know about a run, and what they report back to it."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ReadContext:
    """The settings and the findings for the files of one dataset."""

    is_prompt_column: Callable[[str], bool]
    """Whether a name is that of a prompt column. This finds the header of a table that has a title above it."""
    notify: Callable[[str], None]
    """The function that takes notices for the user. It drops repeated ones."""
    encoding: str | None = None
    """The value of `data.encoding`."""
    version_1_differences: dict[str, int] = field(default_factory=dict)
    """A phrase for each reason why a version 1 run may have got other rows, with the number of additional rows that it
    got. It is complete after the last row."""

    def notify_encoding_unused(self) -> None:
        if self.encoding:
            self.notify("data.encoding: no effect on data that is not a JSONL, JSON, CSV or TSV file.")
