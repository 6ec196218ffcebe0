"""The result for a family, and the table of all results."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

FAST = "fast path"
FALLBACK = "fallback path"
REFUSED = "refused"
NOT_BUILT = "can't be built small"
NEEDS_PACKAGE = "needs a package that is not installed"
CRASH = "CRASH"
WRONG = "WRONG"
WRONGLY_REFUSED = "WRONGLY REFUSED"
_FAILURES = (CRASH, WRONG, WRONGLY_REFUSED)
_ORDER = (*_FAILURES, FAST, FALLBACK, REFUSED, NEEDS_PACKAGE, NOT_BUILT)


@dataclass(frozen=True)
class Result:
    family: str
    inputs: str
    """Either "text" or "images"."""
    outcome: str
    reason: str = ""
    logprob_error: float | None = None
    gradient_error: float | None = None

    @property
    def is_failure(self) -> bool:
        return self.outcome in _FAILURES

    @property
    def has_trained(self) -> bool:
        return self.outcome in (FAST, FALLBACK)

    def __str__(self) -> str:
        errors = "" if self.logprob_error is None else f" ({self.logprob_error:.0e}, {self.gradient_error:.0e})"
        return f"{self.family}, {self.inputs}: {self.outcome}{errors} {self.reason}".rstrip()


def not_built(family: str, inputs: str, error: str) -> Result:
    """Return the result of a family whose tiny model fails in plain transformers, with this error."""
    is_import_error = error.startswith(("ImportError", "ModuleNotFoundError"))
    return Result(family, inputs, NEEDS_PACKAGE if is_import_error else NOT_BUILT, error)


def markdown_table(results: Iterable[Result]) -> str:
    """Return a table with one row for all families that have the same outcome for the same reason."""
    families = defaultdict(list)
    for result in results:
        families[_ORDER.index(result.outcome), _short_reason(result)].append(result.family)
    lines = ["| Result | Families, by `model_type` |", "|---|---|"]
    for (order, reason), names in sorted(families.items()):
        label = f"{_ORDER[order]}: {reason}" if reason else _ORDER[order]
        lines.append(f"| {label} ({len(names)}) | {', '.join(sorted(names))} |")
    return "\n".join(lines)


def _short_reason(result: Result) -> str:
    """Return the reason's first sentence, without what is particular to one family."""
    if result.outcome not in (FALLBACK, REFUSED):
        return ""
    reason = result.reason.split(". ")[0].split(" (")[0].removesuffix(".").replace(f" {result.family} ", " ")
    reason = re.sub(r"^model\.path (is MODEL,|holds) ", "", reason)
    reason = re.sub(r"^an? [A-Z]\w+, which", "it", reason)
    return re.sub(r"^it has .* layers$", "it has recurrent, convolution, chunked or sparse layers", reason)
