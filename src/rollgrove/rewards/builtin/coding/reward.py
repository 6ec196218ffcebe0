"""The `code` reward."""

from collections.abc import Sequence

from rollgrove.config.sandbox import SandboxConfig
from rollgrove.rewards.builtin.coding.extraction import find_code
from rollgrove.rewards.builtin.coding.suites import suite_in_row
from rollgrove.sandbox.testing import run_tests
from rollgrove.types import Row, Score
from rollgrove.utils.text import excerpt
from rollgrove.utils.thinking import response_of

_NO_CODE = "the response has no fenced block of Python, and is not Python itself"


def code(
    completion: str,
    row: Row,
    *,
    column: str = "tests",
    sandbox: SandboxConfig | None = None,
    response: str | None = None,
    prefill: str = "",
    prompt: str = "",
) -> dict[str, float | str]:
    """Score 1 if the Python code in the response passes all tests in the row's `column`, and 0 if not.

    The field `passed` is the share of tests that pass, `timed_out` says whether the code ran out of time, and `reason`
    explains a 0. Bad tests raise `ValueError`, and a failure of the sandbox raises `SandboxError`.
    """
    suite = suite_in_row(row, column)
    if response is None:
        response = response_of(completion)
    if completion.strip() == response.strip():
        response = completion  # with the indentation of its first line
    source = find_code(response, prefill, prompt, suite.names)
    if source is None:
        return {"score": 0.0, "passed": 0.0, "timed_out": 0.0, "reason": _NO_CODE}

    verdict = run_tests(source, suite, sandbox or SandboxConfig())
    fields = {"passed": verdict.num_passed / suite.size, "timed_out": float(verdict.limit == "time")}
    if verdict.failure is None:
        return {"score": 1.0, **fields}
    return {"score": 0.0, **fields, "reason": verdict.failure}


def explain_failures(name: str, scores: Sequence[Score]) -> str:
    """Return why the `code` reward that is logged as `name` has given 0 to all these samples."""
    reasons = [score.fields.get(f"{name}/reason") for score in scores]
    with_code = [reason for reason in reasons if reason not in (_NO_CODE, None)]
    if len(with_code) <= len(scores) / 2:
        return "Most responses have no code. Ask for a ```python block in the prompt, or raise rollout.max_new_tokens."
    return (
        f"Most responses have code, but none passes its tests. One reason is {excerpt(with_code[0])}. Check that the "
        "prompt names the function that the tests call."
    )
