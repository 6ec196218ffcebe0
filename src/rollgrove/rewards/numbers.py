"""Rewards that compare one number."""

import re
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


def last_number(completion: str, answer: str, finish_reason: str = "stop", require_stop: bool = False) -> float:
    """1 if the last number in the reply is the answer. With `require_stop`, the reply must also end by itself."""
    numbers = _NUMBER.findall(completion)
    if not numbers or (require_stop and finish_reason != "stop"):
        return 0.0
    return float(Decimal(numbers[-1].replace(",", "")) == Decimal(answer.replace(",", "")))
