"""An entry of `episode.mcp_servers`: a server that offers tools through the Model Context Protocol (MCP)."""

import re
import shlex
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from rollgrove.config.base import NonEmptyStr, OneOrMore, PositiveFloat, Section
from rollgrove.utils.redaction import without_credentials

_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".ts", ".sh")
# A host with a port is a URL too, so that the error asks for its scheme.
_URL_START = re.compile(r"\S*://|[\w.-]+:\d+(/|$)")
_COMMAND_KEYS = ("env", "pass_env")
_URL_KEYS = ("headers", "api_key_env", "api_key_header")


class McpServerConfig(Section):
    """One MCP server. The run either starts it from a command, or connects to its URL."""

    command: tuple[str, ...] = ()
    """The command that starts the server (stdio transport), as one string or as a list of words. No shell runs it. The
    program `python` is the run's own Python."""
    url: NonEmptyStr | None = None
    """The URL of a running server (Streamable HTTP transport), such as `http://localhost:8000/mcp`."""
    tools: Annotated[tuple[NonEmptyStr, ...], OneOrMore] = ()
    """The names of the tools that the model may call. Default: all tools of the server."""
    env: dict[NonEmptyStr, str] = Field(default_factory=dict)
    """Environment variables for the command. They are saved with the run, so use `pass_env` for secrets."""
    pass_env: Annotated[tuple[NonEmptyStr, ...], OneOrMore] = ()
    """The names of your environment variables that the command gets too. Their values are not saved."""
    headers: dict[NonEmptyStr, str] = Field(default_factory=dict)
    """HTTP headers for the URL. They are saved with the run, so use `api_key_env` for a secret."""
    api_key_env: NonEmptyStr | None = None
    """The name of the environment variable that holds the key for the URL. The key is not saved."""
    api_key_header: NonEmptyStr | None = None
    """The header that carries the key, such as `X-API-Key`. Default: `Authorization`, as a bearer token."""
    start_timeout_s: PositiveFloat = 60.0
    """The time in which the server must start and list its tools, in seconds. A lost server has as long to return."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: object) -> object:
        return _as_mapping(value)

    @field_validator("command", mode="before")
    @classmethod
    def _split_command(cls, value: object) -> object:
        if not isinstance(value, str):
            return tuple(map(_number_as_text, value)) if isinstance(value, list) else value
        try:
            return tuple(shlex.split(value))
        except ValueError as error:
            raise ValueError(f"episode.mcp_servers has a command that can't be split into words: {error}.") from None

    @field_validator("env", mode="before")
    @classmethod
    def _read_env(cls, value: object) -> object:
        return {name: _number_as_text(text) for name, text in value.items()} if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _check_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("each entry of episode.mcp_servers needs either a command or a url. Set one of the two.")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError(f"episode.mcp_servers has the url {self.label}. Begin it with http:// or https://.")
        transport, unused_keys = ("url", _COMMAND_KEYS) if self.url else ("command", _URL_KEYS)
        for key in unused_keys:
            if getattr(self, key):
                raise ValueError(f"episode.mcp_servers has {key} in an entry with a {transport}. Remove {key}.")
        if self.api_key_header and not self.api_key_env:
            raise ValueError("episode.mcp_servers has api_key_header, but no api_key_env. Set it, or remove the first.")
        return self

    @property
    def label(self) -> str:
        """The URL or the command without credentials, for messages."""
        return without_credentials(self.url or shlex.join(self.command))


def map_command_paths(entries: Any, transform: Callable[[str], str]) -> Any:
    """Apply `transform` to the scripts and the paths in the commands of `entries`, which are not validated yet."""
    if isinstance(entries, list):
        return [_map_paths_of_entry(entry, transform) for entry in entries]
    return _map_paths_of_entry(entries, transform)


def _map_paths_of_entry(entry: Any, transform: Callable[[str], str]) -> Any:
    try:
        command = McpServerConfig.model_validate(entry).command
    except ValueError:  # it is reported with the rest of the config
        return entry
    if not command:
        return entry
    return _as_mapping(entry) | {"command": [transform(word) if _is_path(word) else word for word in command]}


def _is_path(word: str) -> bool:
    return word.endswith(_SCRIPT_SUFFIXES) or word.startswith(("/", "./", "../", "~/"))


def _as_mapping(entry: Any) -> Any:
    """Accept a bare URL or command, and `command` with `args`, as in the config files of other MCP clients."""
    match entry:
        case str():
            return {"url" if _URL_START.match(entry) else "command": entry}
        case list():
            return {"command": entry}
        case {"command": str() as program, "args": list() as arguments, **rest}:
            return {"command": [program, *arguments], **rest}
    return entry


def _number_as_text(value: object) -> object:
    """YAML reads a port as a number. A float is left to be refused, since 3.10 would become 3.1."""
    return str(value) if type(value) is int else value
