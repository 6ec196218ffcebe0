"""Running code that a model has written, without access to the network or to the files of the user."""

from rollgrove.config.sandbox import SandboxConfig
from rollgrove.sandbox.result import Result, SandboxError
from rollgrove.sandbox.running import require_sandbox, run_python, sandbox_problem

__all__ = ["Result", "SandboxConfig", "SandboxError", "require_sandbox", "run_python", "sandbox_problem"]
