"""The ways in which running a program can end."""

from dataclasses import dataclass
from typing import Literal

from rollgrove.config.sandbox import SandboxConfig

Limit = Literal["time", "memory", "processes", "output"]


class SandboxError(RuntimeError):
    """A failure of the sandbox itself. It says nothing about the program, so it must not become a score."""


@dataclass(frozen=True)
class Result:
    """What a program has printed, and how it ended."""

    stdout: str
    stderr: str
    exit_status: int | None
    """The exit status, which is 128 + N after signal N. None if the program was ended at a limit."""
    limit: Limit | None = None
    """The limit at which the program was ended. A program may also see a limit as an error, such as `MemoryError`."""

    @property
    def ok(self) -> bool:
        return self.exit_status == 0


def describe_limit(limit: Limit, config: SandboxConfig) -> str:
    """Say why a program was ended. The model reads this after a tool call, so a change to it changes training."""
    amounts = {
        "time": f"{config.timeout_s:g} s",
        "memory": f"{config.max_memory_mb} MiB",
        "processes": str(config.max_processes),
        "output": f"{config.max_output_kb} KiB",
    }
    return f"the program exceeded the limit on {limit} ({amounts[limit]})"
