"""The `sandbox` config section."""

from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from rollgrove.config.base import FunctionEntry, NonEmptyStr, OneOrMore, PositiveFloat, PositiveInt, Section

SANDBOXED_REWARDS = ("code", "reasoning_gym", "by_data_source")
"""The rewards that get this section as their argument `sandbox`. The last is that of the verl front end."""
SANDBOXED_TOOLS = ("python",)


class SandboxConfig(Section):
    """The `sandbox` section: where a model's code runs, and its limits. For the `code` reward and the `python` tool."""

    timeout_s: PositiveFloat = 5.0
    """The time for one program, or for all tests of one completion, in seconds. It counts CPU time and sleep, but not
    the wait for a free core."""
    max_memory_mb: Annotated[int, Field(ge=64)] = 1024
    """The memory for all processes and files of one program together, in MiB."""
    max_processes: PositiveInt = 16
    """The maximum number of processes and threads of one program."""
    max_output_kb: PositiveInt = 4096
    """The maximum output of one program, or of one test, in KiB."""
    read_only: Annotated[tuple[NonEmptyStr, ...], OneOrMore] = ()
    """More files or folders that the code may read, as absolute paths. A Python from Nix or Spack needs their store."""
    concurrency: PositiveInt | None = None
    """The maximum number of calls of the `python` tool that run at the same time. Default: the number of CPU cores, or
    32 with `url`."""
    url: str | None = None
    """The address of a SandboxFusion server, such as `http://localhost:8080`. The code then runs there, and not in
    bubblewrap (verl: `sandbox_fusion.url`)."""
    unsafe: bool = False
    """Run the code without isolation, where bubblewrap can't start. It can then read and change your files, and use the
    network. Only for a container or a machine that you can throw away."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is not None and not url.startswith(("http://", "https://")):
            raise ValueError("sandbox.url should start with http:// or https://, as in http://localhost:8080.")
        return url

    @field_validator("read_only")
    @classmethod
    def _check_paths(cls, paths: tuple[str, ...]) -> tuple[str, ...]:
        for path in paths:
            if not path.startswith("/"):
                raise ValueError(f"sandbox.read_only has {path}, but needs absolute paths. Begin it with /.")
        return paths

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        if self.url and self.unsafe:
            raise ValueError("sandbox.url and sandbox.unsafe are both set, but code runs in one place. Remove one.")
        if self.url and self.max_processes != type(self).model_fields["max_processes"].default:
            raise ValueError("sandbox.max_processes is set, but the server at sandbox.url has its own. Remove it.")
        if self.read_only and (self.url or self.unsafe):
            raise ValueError("sandbox.read_only is only for bubblewrap, not sandbox.url or sandbox.unsafe. Remove it.")
        return self

    @property
    def max_memory_bytes(self) -> int:
        return self.max_memory_mb << 20

    @property
    def max_output_bytes(self) -> int:
        return self.max_output_kb << 10

    @property
    def max_wall_seconds(self) -> float:
        """The time after which a program that has neither ended nor used up `timeout_s` is a failure of the sandbox."""
        return 60 + 20 * self.timeout_s

    def used_by(self, rewards: Iterable[FunctionEntry], tools: Iterable[str]) -> "SandboxConfig":
        """Return this section with the defaults in place of the settings that these rewards and tools don't use."""
        if any(_names_one_of(tool, SANDBOXED_TOOLS) for tool in tools):
            return self
        if any(_names_one_of(reward.function, SANDBOXED_REWARDS) for reward in rewards):
            return self.model_copy(update={"concurrency": None})
        return SandboxConfig()


def check_sandbox_is_used(sandbox: SandboxConfig, used_parts: Sequence[SandboxConfig]) -> None:
    """Raise `ValueError` for a setting that no task uses. `used_parts` has the result of `used_by` for each task."""
    for key, value in sandbox:
        if any(getattr(part, key) == value for part in used_parts):
            continue
        if key == "concurrency":
            raise ValueError(
                "sandbox.concurrency is set, but episode.tools does not have python. Remove it: reward.workers sets "
                "how many rewards run at once."
            )
        raise ValueError(
            f"sandbox.{key} is set, but nothing uses the sandbox. Remove it, or add code to reward.functions or python "
            "to episode.tools."
        )


def _names_one_of(entry: str, builtin_names: Collection[str]) -> bool:
    """Return whether an entry names one of these built-in functions, or a Python object that is called the same."""
    location, _, name = entry.rpartition(":")
    return name in builtin_names and (not location or location.startswith(("rollgrove.", "<")))
