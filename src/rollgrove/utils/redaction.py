"""Hiding secrets, such as passwords and API keys, in everything that is saved, printed or sent to a tracker."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from rollgrove.errors import InputError, RunError

HIDDEN = "<secret>"

# A setting with such a name is always a secret.
_SECRET_NAME = re.compile(
    r"(?i)(?:^|[_.-])(?:(?:api|access|secret|private|auth)[_-]?key|(?:api|access|auth|bearer|hf|hub|write)[_-]?token"
    r"|client[_-]?secret|password|passwd|authorization)$"
)
# A setting with such a name may also hold a column name or a game's solution. It is a secret only if its value looks
# random: at least 16 characters, with both letters and digits.
_POSSIBLE_SECRET_NAME = re.compile(r"(?i)(?:key|token|secret|credentials?)$")
_RANDOM_LOOKING_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-][\w+/=.:-]{15,}")
# The tokens of Hugging Face, OpenAI and GitHub are secrets under any name.
_KNOWN_TOKEN_FORMAT = re.compile(r"(?<![\w-])(?:hf_|sk-|ghp_|github_pat_)(?=[\w-]*[A-Z\d])[\w-]{30,}")
# The `user:password` part of a URL, or the value of a query parameter that ends in `key` or `token`.
_SECRET_IN_URL = re.compile(r"(?i)(?<=://)[^/\s@'\"]+(?=@)|(?:(?<=key=)|(?<=token=))[\w.%+=-]{8,}")
_URL = re.compile(r"[\w+]+://\S+")
# The part after "Bearer " or "user:", which a message may quote without that prefix.
_SECRET_AFTER_PREFIX = re.compile(r"(?:^Bearer |^[^:]*:)(.+)")
# A value that is only the marker, or a URL that contains it.
_HIDDEN_VALUE = re.compile(rf"\s*(?:[\w+]+://\S*{HIDDEN}\S*|{HIDDEN})\s*")
_PLACEHOLDERS = ("", "EMPTY", HIDDEN)
# Shorter secrets are not searched for in free text, because they would also match ordinary words.
_MIN_LENGTH_IN_TEXT = 8


def without_secrets(settings: Any, name: str = "") -> Any:
    """Return a copy of JSON-like settings in which each secret is replaced by `HIDDEN`. `name` is their key.

    Only the settings' own names and values are used, so the result does not depend on environment variables.
    """
    if isinstance(settings, dict):
        return {key: without_secrets(value, str(key)) for key, value in settings.items()}
    if isinstance(settings, list):
        return [without_secrets(value, name) for value in settings]
    for secret in _find_secrets(settings, name):
        settings = str(settings).replace(secret, HIDDEN)
    return settings


def without_url_credentials(text: str) -> str:
    """Return the text with the login and the keys of every URL in it replaced by `HIDDEN`."""
    return _URL.sub(lambda url: _SECRET_IN_URL.sub(HIDDEN, url[0]), text)


def without_credentials(text: str) -> str:
    """Hide the URL logins and the access tokens in an error's text. A traceback quotes code, which may hold them."""
    return _KNOWN_TOKEN_FORMAT.sub(HIDDEN, without_url_credentials(text))


def has_hidden_secrets(settings: Any) -> bool:
    """Return whether `without_secrets` has hidden a value in these settings.

    The marker inside a longer text does not count, because a prompt may contain "<secret>" too.
    """
    if isinstance(settings, dict):
        return any(map(has_hidden_secrets, settings.values()))
    if isinstance(settings, list):
        return any(map(has_hidden_secrets, settings))
    return isinstance(settings, str) and bool(_HIDDEN_VALUE.fullmatch(settings))


class Redactor:
    """A function that hides known secrets in any text. It knows those in `settings` and in environment variables."""

    def __init__(self, settings: Any = None) -> None:
        secrets = {*_find_secrets(settings), *_find_secrets(dict(os.environ))}
        secrets |= {part for secret in secrets for part in _SECRET_AFTER_PREFIX.findall(secret)}
        long_secrets = [secret for secret in secrets if len(secret) >= _MIN_LENGTH_IN_TEXT]
        # The longest come first, because one secret may contain another.
        self._secrets = sorted(long_secrets, key=len, reverse=True)

    def __call__(self, value: Any) -> Any:
        """Return a copy of a string, or of nested dicts and lists, with the secrets replaced by `HIDDEN`."""
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        if isinstance(value, str):
            for secret in self._secrets:
                value = value.replace(secret, HIDDEN)
        return value

    @contextlib.contextmanager
    def hide_in_errors(self) -> Iterator[None]:
        """Hide the secrets in an InputError or RunError that the block raises.

        These messages quote exceptions from the user's code, and often end up in the logs of cluster jobs.
        """
        try:
            yield
        except (InputError, RunError) as error:
            error.args = tuple(self(error.args))
            raise


def _find_secrets(value: Any, name: str = "") -> Iterator[str]:
    """Yield the secrets in a setting whose key is `name`, searching nested dicts and lists."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _find_secrets(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _find_secrets(item, name)
    elif type(value) in (str, int):  # Unlike `isinstance`, this excludes booleans.
        text = str(value).strip()
        if text in _PLACEHOLDERS:
            return
        if _is_secret(name, text):
            yield text
        elif _URL.fullmatch(text):
            yield from _SECRET_IN_URL.findall(text)


def _is_secret(name: str, text: str) -> bool:
    if _SECRET_NAME.search(name) or _KNOWN_TOKEN_FORMAT.fullmatch(text):
        return True
    return bool(_POSSIBLE_SECRET_NAME.search(name) and _RANDOM_LOOKING_VALUE.fullmatch(text))
