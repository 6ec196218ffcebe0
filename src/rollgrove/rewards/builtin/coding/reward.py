"""The `code` reward."""

import re
import textwrap
from collections.abc import Sequence

from rollgrove.config.sandbox import SandboxConfig
from rollgrove.rewards.builtin.coding.suites import suite_in_row
from rollgrove.sandbox.testing import run_tests
from rollgrove.types import Row, Score
from rollgrove.utils.text import excerpt
from rollgrove.utils.thinking import response_of

_NO_CODE = "the response has no fenced block of Python"
_PYTHON_LABELS = ("python", "python3", "py")
# A block opens with a fence at the end of a line. It ends with a fence at the start or the end of one.
_OPENING_FENCE = re.compile(r"(?<!`)(`{3,}+)[ \t]*+([\w+#-]*+)[ \t\r]*+\n")


def code(
    completion: str,
    row: Row,
    *,
    column: str = "tests",
    sandbox: SandboxConfig | None = None,
    response: str | None = None,
    prefill: str = "",
) -> dict[str, float | str]:
    """Score 1 if the last block of Python in the response passes all tests in the row's `column`, and 0 if not.

    The field `passed` is the share of tests that pass, `timed_out` says whether the code ran out of time, and `reason`
    explains a 0. Bad tests raise `ValueError`, and a failure of the sandbox raises `SandboxError`.
    """
    suite = suite_in_row(row, column)
    source = find_code(response_of(completion) if response is None else response, prefill)
    if source is None:
        return {"score": 0.0, "passed": 0.0, "timed_out": 0.0, "reason": _NO_CODE}

    verdict = run_tests(source, suite, sandbox or SandboxConfig())
    fields = {"passed": verdict.num_passed / suite.size, "timed_out": float(verdict.limit == "time")}
    if verdict.failure is None:
        return {"score": 1.0, **fields}
    return {"score": 0.0, **fields, "reason": verdict.failure}


def find_code(response: str, prefill: str = "") -> str | None:
    """Return the last block that is labelled as Python, or else the last one without a label.

    The prefill may open the block. A block that is not closed counts only if there is no other.
    """
    text = prefill + response
    blocks = []
    position = 0
    while opening := _OPENING_FENCE.search(text, position):
        closing = _closing_fence(opening[1]).search(text, opening.end())
        position = closing.end() if closing else len(text)
        label = opening[2].lower()
        if label in (*_PYTHON_LABELS, "") and position > len(prefill):
            source = text[opening.end() : closing.start() if closing else None]
            blocks.append(((closing is not None, label != "", position), source))
    if not blocks:
        return None
    return textwrap.dedent(max(blocks)[1])


def _closing_fence(fence: str) -> re.Pattern[str]:
    return re.compile(rf"^[ \t]*+{fence}`*+|(?<!`){fence}`*+[ \t\r]*+$", re.MULTILINE)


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
