"""Run a Python program in the place that the `sandbox` section selects."""

from rollgrove.config.sandbox import SandboxConfig
from rollgrove.sandbox.local import run_locally
from rollgrove.sandbox.result import Result, SandboxError
from rollgrove.utils.text import tail


def run_python(source: str, *, stdin: str = "", config: SandboxConfig | None = None) -> Result:
    """Run `source` as a script in a new sandbox, and wait for its end. Any thread may call this.

    The program can import the packages in this Python's site-packages, or with `config.url` those of the server. Its
    own failure is a `Result`. A failure of the sandbox raises `SandboxError`.
    """
    config = config or SandboxConfig()
    if config.url:
        from rollgrove.sandbox.fusion import run_on_server  # httpx is slow to import

        return run_on_server(source, stdin, config)
    return run_locally(source, stdin, config)


def sandbox_problem(config: SandboxConfig | None = None) -> str | None:
    """Run a small program. Return why that fails, or None if the sandbox works."""
    try:
        result = run_python("import json; print(json.dumps(input()))", stdin="test", config=config)
    except SandboxError as error:
        return str(error)
    if result.stdout.strip() == '"test"':
        return None
    if result.limit:
        return f"even an empty program exceeds the limit on {result.limit}"
    return f"Python does not work in the sandbox: {tail(result.stderr.strip(), 300)}"
