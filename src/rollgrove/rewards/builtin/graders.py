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

_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!)\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# After a digit or a bracket, a dash is a subtraction or a range.
_NUMBER = re.compile(rf"(?P<sign>(?<![\w)])[-−](?:\\?\$)?)?(?P<value>{_DIGITS})(?:/(?P<divisor>[1-9]\d*)(?![.,]?\d))?")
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
        return found if found and len(found) <= latex.MAX_LENGTH else None

    def gold(self, answer: str) -> str | None:
        found = latex.last_boxed(answer) if latex.has_box(answer) else answer.rpartition("####")[2].strip()
        return found if found and len(found) <= latex.MAX_LENGTH else None

    def can_read(self, answer: Any) -> bool:
        return (gold := self.gold_of(answer)) is not None and latex.is_answer(gold)

    def same(self, gold: str, guess: str) -> bool:
        return latex.equivalent(gold, guess)


@dataclass(frozen=True)
class LastNumber(Grader):
    require_stop: bool = False

    def extract(self, completion: str, finish_reason: str = "stop") -> str | None:
        numbers = list(_NUMBER.finditer(completion))
        return _plain(numbers[-1]) if numbers and (finish_reason == "stop" or not self.require_stop) else None

    def gold(self, answer: str) -> str | None:
        bare = answer.rpartition("####")[2].strip().removeprefix("\\").lstrip("$+").rstrip("%. ")
        if re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d{1,2}", bare):  # as spreadsheets write large numbers
            return f"{Decimal(bare):f}"
        return _plain(number) if (number := _NUMBER.fullmatch(bare)) else None

    def same(self, gold: str, guess: str) -> bool:
        return (number := self.gold(guess)) is not None and Fraction(gold) == Fraction(number)


@dataclass(frozen=True)
class Gsm8k(Grader):
    def extract(self, completion: str, finish_reason: str = "stop") -> str | None:
        marked = (_NUMBER.match(part.lstrip().lstrip("\\$")) for part in reversed(completion.split("####")[1:]))
        return next((_plain(number) for number in marked if number), None)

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
        if latex.has_box(completion):
            return self._opening(latex.last_boxed(completion) or "")
        if (stated := latex.stated_answer(completion)) is not None:
            return self._opening(stated)
        # With no word of an answer, a letter that opens a list of the options is not a choice.
        listed = set(re.findall(rf"(?:^|\s)\(?([{self.letters}])[).:](?:\s|$)", completion))
        return self._opening(completion.strip()) if len(listed) <= 1 else None

    def gold(self, answer: str) -> str | None:
        return self._opening(answer)

    def same(self, gold: str, guess: str) -> bool:
        return gold == self.gold(guess)

    def _opening(self, text: str) -> str | None:
        """The one letter that `text` opens with. "A dog", "I think" and "A or B" have none."""
        text = re.sub(r"\\(?:text|math)\w*|[{}*$]|^(?i:option|choice)\s", "", text).strip()
        found = re.match(r"[(\[]?(\w)(?:[)\].:,]|\s+[-–(]|\s+(?:because|since|as)\b|\s*(?:\n|$))", text)  # noqa: RUF001
        if not found or (letter := found[1].upper()) not in self.letters:
            return None
        another = rf"\W*(?:(?:or|and)\W+)?[{self.letters}](?:[)\].:,]|\s+(?:or|and)\b|\s*$)"
        return None if re.match(another, text[found.end(1) :]) else letter


def _plain(number: re.Match[str]) -> str | None:
    digits = re.sub(r"[^\d.]", "", number["value"])
    if len(number[0]) > _MAX_DIGITS or (number["divisor"] and "." in digits):
        return None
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
