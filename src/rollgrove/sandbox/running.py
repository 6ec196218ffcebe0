"""Run a Python program in the place that the `sandbox` section selects."""

from rollgrove.config.sandbox import SandboxConfig
from rollgrove.errors import InputError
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


def require_sandbox(label: str, sandbox: SandboxConfig) -> None:
    """Raise `InputError` unless a program runs in the sandbox. `label` names what needs it."""
    problem = sandbox_problem(sandbox)
    if problem is None:
        return
    if sandbox.url:
        cures = "Start a SandboxFusion server there, or correct sandbox.url."
    elif sandbox.unsafe:
        cures = "Check the limits in the sandbox section."
    else:
        cures = (
            "The sandbox needs bubblewrap and user namespaces, which containers often forbid. Or set sandbox.url to a "
            "SandboxFusion server. On a machine that you can throw away, sandbox.unsafe=true runs the code without "
            "isolation."
        )
    raise InputError(f"{label} runs the model's code, but no sandbox can start: {problem.rstrip('.')}. {cures}")
