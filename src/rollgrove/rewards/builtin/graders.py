"""Rewards that read one answer from a reply, and compare it with the gold answer: 1 if it is the same, else 0.

Each is a Grader underneath, whose parts TTRL and maj@k use to take and pool votes.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from rollgrove.rewards.builtin import latex
from rollgrove.rewards.builtin.letters import chosen_letter, opening_letter

_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!)\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# After a digit or a bracket, a dash is a subtraction or a range.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])[-\u2212\u2013](?:\\?\$)?)?(?P<value>{_DIGITS})"
    r"(?:/(?P<divisor>[1-9]\d*)(?![.,]?\d)|[eE](?P<exponent>[-+]?\d{1,2})\b)?"
)
_FRACTION = re.compile(r"\\[dt]?frac ?(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
_UNIT_POWER = re.compile(r"(?<=[a-zA-Z}])\^\{?[23]\}?(?!\d)")
_MAX_DIGITS = 500


class Grader(ABC):
    @abstractmethod
    def extract(self, completion: str, finish_reason: str = "stop") -> str | None:
        """The reply's answer, if it has one."""

    @abstractmethod
    def gold(self, answer: str) -> str | None:
        """The gold answer in the form that `same` takes, if it can be read."""

    def same(self, gold: str, guess: str) -> bool:
        return gold == guess

    def can_read(self, answer: Any) -> bool:
        return self.gold_of(answer) is not None

    def matches(self, answer: Any, guess: str | None) -> bool:
        if (gold := self.gold_of(answer)) is None:
            raise ValueError(f"the gold answer {answer!r} can't be read")
        return guess is not None and self.same(gold, guess)

    def gold_of(self, answer: Any) -> str | None:
        """The same for a value of any type."""
        if isinstance(answer, list | tuple) and len(answer) == 1:
            answer = answer[0]
        return self.gold(str(answer).strip()) if isinstance(answer, str | int | float) else None


@dataclass(frozen=True)
class Math(Grader):
    accept_stated: bool = False

    def extract(self, completion: str, finish_reason: str = "stop") -> str | None:
        found = latex.last_boxed(completion)
        if found is None and self.accept_stated and not latex.has_box(completion):
            found = latex.stated_answer(completion)
        return found if found and len(found) <= latex.MAX_LENGTH and not latex.is_blank(found) else None

    def gold(self, answer: str) -> str | None:
        found = latex.last_boxed(answer) if latex.has_box(answer) else answer.rpartition("####")[2].strip()
        return found if found and len(found) <= latex.MAX_LENGTH else None

    def can_read(self, answer: Any) -> bool:
        # With several boxes, the answer may be all of them or the last.
        return (
            (gold := self.gold_of(answer)) is not None and latex.is_answer(gold) and len(latex.boxes(str(answer))) <= 1
        )

    def same(self, gold: str, guess: str) -> bool:
        return latex.equivalent(gold, guess)


@dataclass(frozen=True)
class LastNumber(Grader):
    require_stop: bool = False

    def extract(self, completion: str, finish_reason: str = "stop") -> str | None:
        numbers = _numbers(completion)
        return _plain(numbers[-1]) if numbers and (finish_reason == "stop" or not self.require_stop) else None

    def gold(self, answer: str) -> str | None:
        bare = _slashed(answer.rpartition("####")[2].strip()).removeprefix("\\").lstrip("$+").rstrip("%. ")
        return _plain(number) if (number := _NUMBER.fullmatch(bare)) else None

    def same(self, gold: str, guess: str) -> bool:
        return (number := self.gold(guess)) is not None and Fraction(gold) == Fraction(number)


@dataclass(frozen=True)
class Gsm8k(Grader):
    def extract(self, completion: str, finish_reason: str = "stop") -> str | None:
        _, mark, rest = completion.rpartition("####")
        line = rest.lstrip().partition("\n")[0]
        is_heading = re.search(r"^\W*(?:\d+[.):]\W* [a-zA-Z]|(?i:step|part|case))", line)
        numbers = _numbers(line)
        return _plain(numbers[0]) if mark and len(numbers) == 1 and not is_heading else None

    def gold(self, answer: str) -> str | None:
        return LastNumber().gold(answer)

    def same(self, gold: str, guess: str) -> bool:
        return LastNumber().same(gold, guess)


@dataclass(frozen=True)
class Exact(Grader):
    ignore_case: bool = False

    def extract(self, completion: str, finish_reason: str = "stop") -> str | None:
        return self.gold(completion.strip())

    def gold(self, answer: str) -> str | None:
        return (answer.casefold() if self.ignore_case else answer) or None

    def same(self, gold: str, guess: str) -> bool:
        return gold == self.gold(guess)


@dataclass(frozen=True)
class Choice(Grader):
    letters: str = "ABCDEFGHIJ"

    def __post_init__(self) -> None:
        if not re.fullmatch("[A-Z]{2,}", self.letters):
            raise ValueError(f"letters is {self.letters!r}, but should be capitals, such as ABCD")

    def extract(self, completion: str, finish_reason: str = "stop") -> str | None:
        return chosen_letter(completion, self.letters)

    def gold(self, answer: str) -> str | None:
        return opening_letter(answer, self.letters)

    def same(self, gold: str, guess: str) -> bool:
        return gold == self.gold(guess)


def _slashed(text: str) -> str:
    return _FRACTION.sub(lambda parts: f"{parts[1] or parts[2]}/{parts[3] or parts[4]}", text)


def _numbers(text: str) -> list[re.Match[str]]:
    return list(_NUMBER.finditer(_UNIT_POWER.sub("", _slashed(text))))


def _plain(number: re.Match[str]) -> str | None:
    digits = re.sub(r"[^\d.]", "", number["value"])
    if len(number[0]) > _MAX_DIGITS or (number["divisor"] and "." in digits):
        return None
    digits = f"{Decimal(f'{digits}e' + number['exponent']):f}" if number["exponent"] else digits
    return ("-" if number["sign"] else "") + digits + (f"/{number['divisor']}" if number["divisor"] else "")


def _grade(grader: Grader, completion: str, answer: Any, finish_reason: str = "stop") -> float:
    return float(grader.matches(answer, grader.extract(completion, finish_reason)))


def math(completion: str, answer: Any, accept_stated: bool = False) -> float:
    """The last boxed answer, by mathematical equality. `accept_stated` also takes "the answer is ..." without a box."""
    return _grade(Math(accept_stated), completion, answer)


def gsm8k(completion: str, answer: Any) -> float:
    """The number after the last `####`."""
    return _grade(Gsm8k(), completion, answer)


def last_number(completion: str, answer: Any, finish_reason: str = "stop", require_stop: bool = False) -> float:
    """The last number in the reply. With `require_stop`, the reply must also have ended by itself."""
    return _grade(LastNumber(require_stop), completion, answer, finish_reason)


def exact(completion: str, answer: Any, ignore_case: bool = False) -> float:
    """The whole reply, without the white space around it."""
    return _grade(Exact(ignore_case), completion, answer)


def choice(completion: str, answer: Any, letters: str = "ABCDEFGHIJ") -> float:
    """One letter: boxed, stated as the answer, or opening the reply."""
    return _grade(Choice(letters), completion, answer)


GRADERS: dict[str, type[Grader]] = {
    "math": Math,
    "gsm8k": Gsm8k,
    "last_number": LastNumber,
    "exact": Exact,
    "choice": Choice,
}
