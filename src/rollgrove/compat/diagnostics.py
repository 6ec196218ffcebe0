"""What a translation has to say: notices for the plan, and refusals, which are all given at once."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rollgrove.config import Config, Overrides, load_config
from rollgrove.errors import InputError


@dataclass
class Diagnostics:
    origins: Mapping[str, str]
    """For each of the other trainer's settings, a text that names our keys for it in backticks."""
    notices: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)

    def config(self, settings: Mapping[str, Any], *overrides: Overrides) -> Config:
        """`settings` are by dotted key. Raises what the translation and the schema have against them."""
        tree: dict[str, Any] = {}
        for key, value in settings.items():
            section, _, name = key.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[name] = value
        try:
            with self.in_their_words():
                config = load_config(tree, *overrides)
        except InputError as error:
            self.refusals.append(str(error))
        if self.refusals:
            raise InputError("\n".join(dict.fromkeys(self.refusals)))
        return config

    @contextmanager
    def in_their_words(self) -> Iterator[None]:
        """Our errors name our keys, which the user has not written."""
        try:
            yield
        except InputError as error:
            lines = []
            for key in dict.fromkeys(re.findall(r"(?<![\w./])[a-z]+(?:\.[a-z_]+)+", str(error))):
                if theirs := [name for name, text in self.origins.items() if f"`{key}`" in text]:
                    lines.append(f"\n  {key} comes from {' or '.join(theirs)}")
            if absent := re.search(r"No module named '(verl|trl)\b", str(error)):
                lines.append(f"\n  Install {absent[1]} beside rollgrove, or copy what the file needs of it.")
            raise InputError(f"{error}{''.join(lines)}") from error.__cause__
