"""Run a Python program in the place that the `sandbox` section selects."""

from rollgrove.config.sandbox import SandboxConfig
from rollgrove.sandbox.local import run_locally
from rollgrove.sandbox.result import Result


def run_python(source: str, *, stdin: str = "", config: SandboxConfig | None = None) -> Result:
    """Run `source` as a script in a new sandbox, and wait for its end. Any thread may call this.

    The program can import the packages in this Python's site-packages, or with `config.url` those of the server. Its
    own failure is a `Result`. A failure of the sandbox raises `SandboxError`.
    """
    config = config or SandboxConfig()
    return run_locally(source, stdin, config)
