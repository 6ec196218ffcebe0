"""Keeping passwords and keys out of what is saved or sent."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from rollgrove.errors import InputError, RunError

HIDDEN = "<secret>"

_CERTAIN = re.compile(
    r"(?i)(?:^|[_.-])(?:(?:api|access|secret|private|auth)[_-]?key|(?:api|access|auth|bearer|hf|hub|write)[_-]?token"
    r"|client[_-]?secret|password|passwd|authorization)$"
)
# These may as well be a column's name or a game's solution, so the value has to look the part.
_POSSIBLE = re.compile(r"(?i)(?:key|token|secret|credentials?)$")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-][\w+/=.:-]{15,}")
_KNOWN_FORM = re.compile(r"(?:hf_|sk-|ghp_|github_pat_)(?=.*[A-Z\d])[\w-]{30,}")
_IN_URL = re.compile(r"(?i)(?<=://)[^/\s@'\"]+(?=@)|(?:(?<=key=)|(?<=token=))[\w.%+=-]{8,}")
_PLACEHOLDERS = ("", "EMPTY", HIDDEN)
# A shorter one would also be found in ordinary text.
_SHORTEST_IN_TEXT = 8


def without_secrets(settings: Any, name: str = "") -> Any:
    """Settings as JSON. It goes by their names and values alone, so the result is the same in any environment."""
    if isinstance(settings, dict):
        return {key: without_secrets(value, str(key)) for key, value in settings.items()}
    if isinstance(settings, list):
        return [without_secrets(value, name) for value in settings]
    for secret in _secrets(settings, name):
        settings = str(settings).replace(secret, HIDDEN)
    return settings


def lacks_secrets(settings: Any) -> bool:
    """Whether `without_secrets` has taken some out. A prompt may speak of a <secret> too."""
    if isinstance(settings, dict | list):
        return any(map(lacks_secrets, settings.values() if isinstance(settings, dict) else settings))
    return isinstance(settings, str) and bool(re.fullmatch(rf"\s*(?:[\w+]+://\S*{HIDDEN}\S*|{HIDDEN})\s*", settings))


class Redactor:
    """Takes the secrets of some settings, and those in the environment, out of any text that quotes them."""

    def __init__(self, settings: Any = None) -> None:
        found = {*_secrets(settings), *_secrets(dict(os.environ))}
        found |= {part for secret in found for part in re.findall(r"(?:^Bearer |^[^:]*:)(.+)", secret)}
        self._secrets = sorted((each for each in found if len(each) >= _SHORTEST_IN_TEXT), key=len, reverse=True)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self(inner) for inner in value]
        for secret in self._secrets if isinstance(value, str) else ():
            value = value.replace(secret, HIDDEN)
        return value

    @contextlib.contextmanager
    def in_errors(self) -> Iterator[None]:
        """Ours quote those of the user's code, and end up in the logs of jobs."""
        try:
            yield
        except (InputError, RunError) as error:
            error.args = tuple(self(error.args))
            raise


def _secrets(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _secrets(inner, key)
    elif isinstance(value, list):
        for inner in value:
            yield from _secrets(inner, name)
    elif type(value) in (str, int) and (text := str(value).strip()) not in _PLACEHOLDERS:
        if _CERTAIN.search(name) or (_POSSIBLE.search(name) and _RANDOM.fullmatch(text)) or _KNOWN_FORM.fullmatch(text):
            yield text
        elif re.fullmatch(r"[\w+]+://\S+", text):
            yield from _IN_URL.findall(text)
