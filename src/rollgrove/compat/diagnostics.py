"""Collecting the notices and errors that arise while verl's or TRL's settings are translated."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rollgrove.config import Config, Overrides, load_config
from rollgrove.errors import InputError

_DOTTED_KEY = re.compile(r"(?<![\w./])[a-z]+(?:\.[a-z_]+)+")


@dataclass
class Diagnostics:
    """The messages of one translation."""

    origins: Mapping[str, str]
    """For each translated verl or TRL setting, a text that names in backticks the rollgrove keys that it sets."""
    notices: list[str] = field(default_factory=list)
    """Informational lines that are printed before the run, and don't stop it."""
    refusals: list[str] = field(default_factory=list)
    """Errors about settings that can't be translated. They are raised together, so the user can fix all at once."""

    def build_config(self, settings: Mapping[str, Any], *overrides: Overrides) -> Config:
        """Return the Config for `settings`, which are by dotted key, with `overrides` applied after them.

        Raise one InputError with all refusals and all validation errors, if there are any.
        """
        sections: dict[str, Any] = {}
        for key, value in settings.items():
            section, _, name = key.rpartition(".")
            if section:
                sections.setdefault(section, {})[name] = value
            else:
                sections[name] = value

        try:
            with self.explain_translated_keys():
                config = load_config(sections, *overrides)
        except InputError as error:
            self.refusals.append(str(error))
        if self.refusals:
            raise InputError("\n".join(dict.fromkeys(self.refusals)))
        return config

    @contextmanager
    def explain_translated_keys(self) -> Iterator[None]:
        """If the `with` block raises an InputError that names rollgrove keys, add the verl or TRL setting of each.

        The user wrote those settings and not rollgrove's keys, so the original message would not say what to change.
        """
        try:
            yield
        except InputError as error:
            lines = [str(error)]
            for key in dict.fromkeys(_DOTTED_KEY.findall(str(error))):
                sources = [name for name, description in self.origins.items() if f"`{key}`" in description]
                if sources:
                    lines.append(f"  {key} comes from {' or '.join(sources)}")

            missing_module = re.search(r"No module named '(verl|trl)\b", str(error))
            if missing_module:
                lines.append(
                    f"  Install {missing_module[1]} in rollgrove's environment, or copy the code that your file needs."
                )
            raise InputError("\n".join(lines)) from error.__cause__
