"""Graders: rewards that extract an answer from a completion, and give 1 if it equals the gold answer and 0 if not.

Each reward function at the end of this file wraps a `Grader` class. TTRL and maj@k use the class directly, to extract
answers and to compare them with each other. A grader reads only the response: the completion without its thinking.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from rollgrove.rewards.builtin import latex
from rollgrove.rewards.builtin.letters import chosen_letter, leading_letter
from rollgrove.utils.thinking import response_of

# An unsigned number, with optional thousands separators: 1250, 1,250.5, 1{,}250 or .5
_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!)\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A signed number, fraction (3/4) or scientific notation (1.5e3). A dash after a digit, letter or bracket is a
# subtraction or a range, so it is not taken as a sign.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])[-\u2212\u2013](?:\\?\$)?)?(?P<value>{_DIGITS})"
    r"(?:/(?P<divisor>[1-9]\d*)(?![.,]?\d)|[eE](?P<exponent>[-+]?\d{1,2})\b)?"
)
_FRACTION = re.compile(r"\\[dt]?frac ?(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
# The exponent of a unit, such as the 2 of cm^2, which must not be taken for the last number.
_UNIT_POWER = re.compile(r"(?<=[a-zA-Z}])\^\{?[23]\}?(?!\d)")
# A Markdown heading after "####", such as "1. Find the cost" or "Step 2".
_HEADING = re.compile(r"^\W*(?:\d+[.):]\W* [a-zA-Z]|(?i:step|part|case))")
_MAX_DIGITS = 500


class Grader(ABC):
    """A rule for extracting an answer from a response, and for comparing it with the gold answer."""

    @abstractmethod
    def extract(self, response: str, finish_reason: str = "stop") -> str | None:
        """Return the response's answer, or None if it has none."""

    @abstractmethod
    def normalize(self, answer: str) -> str | None:
        """Return a gold answer in the form that `equivalent` takes, or None if it can't be parsed."""

    def equivalent(self, gold: str, guess: str) -> bool:
        """Return whether an extracted answer, `guess`, equals a normalized gold answer."""
        return gold == guess

    def can_read(self, answer: Any) -> bool:
        """Return whether a value from the dataset can serve as a gold answer."""
        return self.parse_gold(answer) is not None

    def matches(self, answer: Any, guess: str | None) -> bool:
        """Return whether an extracted answer, `guess`, equals a value from the dataset."""
        gold = self.parse_gold(answer)
        if gold is None:
            raise ValueError(f"the gold answer {answer!r} can't be read")
        return guess is not None and self.equivalent(gold, guess)

    def parse_gold(self, answer: Any) -> str | None:
        """Normalize a value from the dataset: a string, a number, or a list with one of those. Else return None."""
        if isinstance(answer, list | tuple) and len(answer) == 1:
            answer = answer[0]
        if not isinstance(answer, str | int | float):
            return None
        return self.normalize(str(answer).strip())


@dataclass(frozen=True)
class Math(Grader):
    r"""The grader that takes the last `\boxed{}`, and compares answers by mathematical equality."""

    accept_stated: bool = False
    """Whether a completion without a box may give its answer as "the answer is ..."."""

    def extract(self, response: str, finish_reason: str = "stop") -> str | None:
        answer = latex.last_boxed(response)
        if answer is None and self.accept_stated and not latex.has_box(response):
            answer = latex.stated_answer(response)
        if not answer or len(answer) > latex.MAX_LENGTH or latex.is_placeholder(answer):
            return None
        return answer

    def normalize(self, answer: str) -> str | None:
        gold = latex.last_boxed(answer) if latex.has_box(answer) else answer.rpartition("####")[2].strip()
        if not gold or len(gold) > latex.MAX_LENGTH:
            return None
        return gold

    def can_read(self, answer: Any) -> bool:
        gold = self.parse_gold(answer)
        # A solution with several different boxes is ambiguous: its answer could be all of them, or the last.
        return gold is not None and latex.is_short_answer(gold) and len(latex.box_contents(str(answer))) <= 1

    def equivalent(self, gold: str, guess: str) -> bool:
        return latex.equivalent(gold, guess)


@dataclass(frozen=True)
class LastNumber(Grader):
    """The grader that takes the last number in the response, and compares exact values."""

    require_stop: bool = False
    """Whether a truncated completion counts as having no answer."""

    def extract(self, response: str, finish_reason: str = "stop") -> str | None:
        numbers = _find_numbers(response)
        if not numbers or (self.require_stop and finish_reason != "stop"):
            return None
        return _canonical_number(numbers[-1])

    def normalize(self, answer: str) -> str | None:
        text = _replace_fractions(answer.rpartition("####")[2].strip())
        number = _NUMBER.fullmatch(text.removeprefix("\\").lstrip("$+").rstrip("%. "))
        return _canonical_number(number) if number else None

    def equivalent(self, gold: str, guess: str) -> bool:
        number = self.normalize(guess)
        return number is not None and Fraction(gold) == Fraction(number)


@dataclass(frozen=True)
class Gsm8k(Grader):
    """The grader that takes the number after the last `####`. That line must have exactly one number."""

    def extract(self, response: str, finish_reason: str = "stop") -> str | None:
        _, marker, rest = response.rpartition("####")
        line = rest.lstrip().partition("\n")[0]
        numbers = _find_numbers(line)
        if not marker or len(numbers) != 1 or _HEADING.search(line):
            return None
        return _canonical_number(numbers[0])

    def normalize(self, answer: str) -> str | None:
        return LastNumber().normalize(answer)

    def equivalent(self, gold: str, guess: str) -> bool:
        return LastNumber().equivalent(gold, guess)


@dataclass(frozen=True)
class Exact(Grader):
    """The grader that takes the whole response, without the whitespace around it, and compares text."""

    ignore_case: bool = False

    def extract(self, response: str, finish_reason: str = "stop") -> str | None:
        return self.normalize(response.strip())

    def normalize(self, answer: str) -> str | None:
        if self.ignore_case:
            answer = answer.casefold()
        return answer or None

    def equivalent(self, gold: str, guess: str) -> bool:
        return gold == self.normalize(guess)


@dataclass(frozen=True)
class Choice(Grader):
    """The grader for multiple-choice questions, which takes the letter of the chosen option."""

    letters: str = "ABCDEFGHIJ"

    def __post_init__(self) -> None:
        if not re.fullmatch("[A-Z]{2,}", self.letters):
            raise ValueError(f"letters is {self.letters!r}, but should be capitals, such as ABCD")

    def extract(self, response: str, finish_reason: str = "stop") -> str | None:
        return chosen_letter(response, self.letters)

    def normalize(self, answer: str) -> str | None:
        return leading_letter(answer, self.letters)

    def equivalent(self, gold: str, guess: str) -> bool:
        return gold == self.normalize(guess)


def _replace_fractions(text: str) -> str:
    r"""Rewrite `\frac{3}{4}` and `\frac34` as `3/4`."""
    return _FRACTION.sub(lambda match: f"{match[1] or match[2]}/{match[3] or match[4]}", text)


def _find_numbers(text: str) -> list[re.Match[str]]:
    return list(_NUMBER.finditer(_UNIT_POWER.sub("", _replace_fractions(text))))


def _canonical_number(number: re.Match[str]) -> str | None:
    """Convert a match of `_NUMBER` to text that `Fraction` can parse. Return None for a huge number, or for 1.5/2."""
    text = re.sub(r"[^\d.]", "", number["value"])
    if len(number[0]) > _MAX_DIGITS or (number["divisor"] and "." in text):
        return None
    if number["exponent"]:
        text = format(Decimal(f"{text}e{number['exponent']}"), "f")
    if number["sign"]:
        text = f"-{text}"
    if number["divisor"]:
        text = f"{text}/{number['divisor']}"
    return text


def _grade(grader: Grader, completion: str, response: str | None, answer: Any, finish_reason: str = "stop") -> float:
    """Grade the response. A run supplies it. In a direct call without one, it is found in the completion's text."""
    if response is None:
        response = response_of(completion)
    return float(grader.matches(answer, grader.extract(response, finish_reason)))


def math(completion: str, answer: Any, accept_stated: bool = False, *, response: str | None = None) -> float:
    """Grade the last boxed answer by mathematical equality. `accept_stated` also takes "the answer is ..." unboxed."""
    return _grade(Math(accept_stated), completion, response, answer)


def gsm8k(completion: str, answer: Any, *, response: str | None = None) -> float:
    """Grade the number after the last `####`."""
    return _grade(Gsm8k(), completion, response, answer)


def last_number(
    completion: str,
    answer: Any,
    finish_reason: str = "stop",
    require_stop: bool = False,
    *,
    response: str | None = None,
) -> float:
    """Grade the last number in the response. With `require_stop`, a truncated completion scores 0."""
    return _grade(LastNumber(require_stop), completion, response, answer, finish_reason)


def exact(completion: str, answer: Any, ignore_case: bool = False, *, response: str | None = None) -> float:
    """Grade the whole response as text, without the whitespace around it."""
    return _grade(Exact(ignore_case), completion, response, answer)


def choice(completion: str, answer: Any, letters: str = "ABCDEFGHIJ", *, response: str | None = None) -> float:
    """Grade a multiple-choice letter that is boxed, is stated as the answer, or begins the response."""
    return _grade(Choice(letters), completion, response, answer)


GRADERS: dict[str, type[Grader]] = {
    "math": Math,
    "gsm8k": Gsm8k,
    "last_number": LastNumber,
    "exact": Exact,
    "choice": Choice,
}
"""The class behind each grader. A class has the same options as its reward function."""
