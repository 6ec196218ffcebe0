"""Run a suite of tests on a model's code, in one sandbox. `harness/` is the part that runs inside."""

import json
import marshal
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rollgrove.config.sandbox import SandboxConfig
from rollgrove.sandbox.result import Limit, SandboxError, describe_limit
from rollgrove.sandbox.running import run_python
from rollgrove.utils.text import tail

# In the order of their imports.
_HARNESS_MODULES = ("errors", "values", "remote", "solution", "checker")
_BOOTSTRAP = """\
import marshal, sys
for name, code in {modules!r}:
    module = sys.modules[name] = type(sys)(name)
    exec(marshal.loads(code) if isinstance(code, bytes) else compile(code, name, "exec"), vars(module))
module.main()
"""
_IMPORT = re.compile(r"^(?:import|from) +([\w.]+)", re.MULTILINE)


@dataclass(frozen=True)
class Suite:
    """The tests of one problem."""

    size: int
    """The number of tests."""
    content: dict[str, Any]
    """The tests as `harness/checker.py` reads them."""
    names: frozenset[str] = frozenset()
    """The names that the tests need from the code. Tests that run the code as a program need none."""


@dataclass(frozen=True)
class Verdict:
    num_passed: int
    failure: str | None
    """Why the code has failed, or None if it has passed all tests."""
    limit: Limit | None = None


def run_tests(code: str, suite: Suite, config: SandboxConfig) -> Verdict:
    """Test `code`. The limits are for all tests together. A failure of the sandbox raises `SandboxError`."""
    max_output = min(config.max_output_bytes, config.max_memory_bytes)  # a test's output is a file in memory
    request = {"code": code, "suite": suite.content | {"max_output": max_output, "code_imports": _IMPORT.findall(code)}}
    # The checker is not one of the code's processes, nor is the process that starts a script for each test.
    harness_processes = 2 if suite.content["kind"] == "scripts" else 1
    limits = {
        "max_processes": config.max_processes + harness_processes,
        "max_output_kb": config.max_output_kb + suite.size // 100 + 4,  # room for the verdict
    }
    script = _harness_script(precompiled=not config.url)
    result = run_python(script, stdin=json.dumps(request), config=config.model_copy(update=limits))

    lines = result.stdout.splitlines()
    num_passed = lines.count("pass")
    if result.limit and "ready" not in lines and not config.url:  # a server may drop the output at a limit
        raise SandboxError(f"before the model's code ran, {describe_limit(result.limit, config)}. Raise that limit")
    if result.limit:
        return Verdict(num_passed, describe_limit(result.limit, config), result.limit)
    if "ready" not in lines:
        raise SandboxError(f"the tests could not start: {tail(result.stderr.strip(), 500)}")
    if lines[lines.index("ready") + 1 :] == ["pass"] * suite.size:
        return Verdict(num_passed, None)
    reasons = (json.loads(line.removeprefix("fail ")) for line in lines if line.startswith("fail "))
    return Verdict(num_passed, next(reasons, "the code ended the process that tests it"))


@cache
def _harness_script(precompiled: bool) -> str:
    """Return the harness as one script. Compiling it takes longer than most tests, but a server has another Python."""
    modules = []
    for name in _HARNESS_MODULES:
        source = (Path(__file__).with_name("harness") / f"{name}.py").read_text(encoding="utf-8")
        code = marshal.dumps(compile(source, name, "exec", optimize=0)) if precompiled else source
        modules.append((f"{__package__}.harness.{name}", code))
    return _BOOTSTRAP.format(modules=modules)
