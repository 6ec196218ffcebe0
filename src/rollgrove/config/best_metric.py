"""The value of `checkpoint.keep_best`: the name of a metric, and whether its highest or its lowest value is best."""

import math
import re
from dataclasses import dataclass
from typing import Self, TypeGuard

# A name such as `loss`, `critic/loss` or `reward/parts/length_loss`.
_NAMES_A_LOSS = re.compile(r"(?i)(?<![a-z])loss$")


@dataclass(frozen=True)
class BestMetric:
    """The rule by which the best step is selected."""

    name: str
    lowest: bool
    """Whether the lowest value is best, and not the highest."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `NAME`, `max:NAME` or `min:NAME`. Without a prefix, the highest value is best, except for a loss."""
        prefix, colon, name = text.partition(":")
        if colon and prefix in ("min", "max"):
            return cls(name.strip(), lowest=prefix == "min")
        return cls(text, lowest=_NAMES_A_LOSS.search(text) is not None)

    def __str__(self) -> str:
        return f"{'min' if self.lowest else 'max'}:{self.name}"

    @property
    def in_words(self) -> str:
        return f"the {'lowest' if self.lowest else 'highest'} {self.name}"

    @property
    def is_from_evaluation(self) -> bool:
        return re.match("(tasks/[^/]+/)?eval/", self.name) is not None or self.name == "time/eval"

    def is_better(self, value: float, other: float) -> bool:
        """Return whether `value` is strictly better than `other`."""
        return value < other if self.lowest else value > other


def is_score(value: object) -> TypeGuard[float]:
    """Return whether a metric's value can be ranked. NaN and infinity can't: metrics.jsonl stores them as null."""
    return isinstance(value, int | float) and math.isfinite(value)
