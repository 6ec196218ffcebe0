"""Graders: rewards that extract an answer from a completion, and give 1 if it equals the gold answer and 0 if not.

Each reward function at the end of this file wraps a `Grader` class. TTRL and maj@k use the class directly, to extract
answers and to compare them with each other. A grader reads only the response: the completion without its thinking.
"""

import numbers
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from rollgrove.rewards.builtin import latex, numerals
from rollgrove.rewards.builtin.letters import chosen_letter, leading_letter
from rollgrove.utils.thinking import response_of

# A Markdown heading after "####", such as "1. Find the cost" or "Step 2".
_HEADING = re.compile(r"^\W*(?:\d+[.):]\W* [a-zA-Z]|(?i:step|part|case))")
# What may stand around a gold number: math delimiters, a currency sign, a percent sign and a full stop.
_AROUND_NUMBER = re.compile(r"^(?:\\\(|\\?[$€£]| ){1,4}|(?:\\\)|\\?[$%]|[. ]){1,4}$")


class Grader(ABC):
    """A rule for extracting an answer from a response, and for comparing it with the gold answer."""

    @abstractmethod
    def extract(self, response: str, finish_reason: str = "stop") -> str | None:
        """Return the response's answer, or None if it has none."""

    def find_answer(self, response: str, finish_reason: str = "stop", prefill: str = "") -> str | None:
        r"""Return the model's answer. It may complete one that the prompt has begun, as in "The answer is \boxed{"."""
        answer = self.extract(response, finish_reason)
        if answer is None and prefill:
            answer = self.extract(prefill + response, finish_reason)
            if answer == self.extract(prefill):  # then it is the prompt's answer, and not the model's
                return None
        return answer

    @abstractmethod
    def normalize(self, answer: str) -> str | None:
        """Return a gold answer in the form that `equivalent` takes, or None if it can't be parsed."""

    def equivalent(self, gold: str, guess: str) -> bool:
        """Return whether an extracted answer, `guess`, equals a normalized gold answer."""
        return gold == guess

    def can_read(self, answer: Any) -> bool:
        """Return whether a value from the dataset can serve as a gold answer. Of a list, one item must."""
        return self.parse_gold(answer) is not None

    def matches(self, answer: Any, guess: str | None) -> bool:
        """Return whether an extracted answer, `guess`, equals a value from the dataset, or any item of a list."""
        golds = self.parse_gold(answer)
        if golds is None:
            raise ValueError(f"the gold answer {answer!r} can't be read")
        return guess is not None and any(self.equivalent(gold, guess) for gold in golds)

    def parse_gold(self, answer: Any) -> list[str] | None:
        """Return the normalized alternatives of a value from the dataset, or None if none of them can be parsed."""
        golds = [self.normalize(text) for text in alternatives(answer)]
        return [gold for gold in golds if gold is not None] or None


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
        return any(map(self._can_be_matched, alternatives(answer)))

    def _can_be_matched(self, answer: str) -> bool:
        gold = self.normalize(answer)
        # A solution with several different boxes is ambiguous: its answer could be all of them, or the last.
        return gold is not None and latex.is_short_answer(gold) and len(latex.box_contents(answer)) <= 1

    def equivalent(self, gold: str, guess: str) -> bool:
        return latex.equivalent(gold, guess)


@dataclass(frozen=True)
class LastNumber(Grader):
    """The grader that takes the last number in the response, and compares exact values."""

    require_stop: bool = False
    """Whether a truncated completion counts as having no answer."""

    def extract(self, response: str, finish_reason: str = "stop") -> str | None:
        found = numerals.find_all(response)
        if not found or (self.require_stop and finish_reason != "stop"):
            return None
        return self.normalize(found[-1])

    def normalize(self, answer: str) -> str | None:
        numeral = _read_number(answer)
        return numeral.text if numeral else None

    def equivalent(self, gold: str, guess: str) -> bool:
        gold_numeral = _read_number(gold)
        guess_numeral = _read_number(guess)
        return gold_numeral is not None and guess_numeral is not None and gold_numeral.value == guess_numeral.value


@dataclass(frozen=True)
class Gsm8k(Grader):
    """The grader that takes the number after the last `####`. That line must have exactly one number."""

    def extract(self, response: str, finish_reason: str = "stop") -> str | None:
        _, marker, rest = response.rpartition("####")
        line = rest.lstrip().partition("\n")[0]
        if not marker or is_heading(line):
            return None
        found = numerals.find_all(line)
        return self.normalize(found[0] if len(found) == 1 else line)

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


def is_heading(line: str) -> bool:
    """Return whether the text after `####` is a Markdown heading, and so not an answer."""
    return _HEADING.search(line) is not None


def alternatives(answer: Any) -> list[str]:
    """Return the texts that a value from the dataset allows. The value is a string, a number, or a list of those."""
    if hasattr(answer, "tolist"):  # a NumPy array or number
        answer = answer.tolist()
    texts = []
    for item in answer if isinstance(answer, list | tuple) else [answer]:
        if isinstance(item, float | Decimal):
            if Decimal(item).is_finite():
                # A column of floats holds 142 as 142.0 and 0.00001 as 1e-05. The grader `exact` compares text.
                texts += [str(item), re.sub(r"\.0+$", "", f"{Decimal(str(item)):f}")]
        elif isinstance(item, str | numbers.Real):
            texts.append(str(item).strip())
    return list(dict.fromkeys(texts))


def _read_number(answer: str) -> numerals.Numeral | None:
    """Read a text that is one number, or a worked solution that ends in `####` and a number."""
    return numerals.read(_AROUND_NUMBER.sub("", answer.rpartition("####")[2].strip()))


def _grade(
    grader: Grader, completion: str, response: str | None, prefill: str, answer: Any, finish_reason: str = "stop"
) -> float:
    """Grade the response. A run supplies it. In a direct call without one, it is found in the completion's text."""
    if response is None:
        response = response_of(completion)
    return float(grader.matches(answer, grader.find_answer(response, finish_reason, prefill)))


def math(
    completion: str, answer: Any, accept_stated: bool = False, *, response: str | None = None, prefill: str = ""
) -> float:
    """Grade the last boxed answer by mathematical equality. `accept_stated` also takes "the answer is ..." unboxed."""
    return _grade(Math(accept_stated), completion, response, prefill, answer)


def gsm8k(completion: str, answer: Any, *, response: str | None = None, prefill: str = "") -> float:
    """Grade the number after the last `####`."""
    return _grade(Gsm8k(), completion, response, prefill, answer)


def last_number(
    completion: str,
    answer: Any,
    finish_reason: str = "stop",
    require_stop: bool = False,
    *,
    response: str | None = None,
    prefill: str = "",
) -> float:
    """Grade the last number in the response. With `require_stop`, a truncated completion scores 0."""
    return _grade(LastNumber(require_stop), completion, response, prefill, answer, finish_reason)


def exact(
    completion: str, answer: Any, ignore_case: bool = False, *, response: str | None = None, prefill: str = ""
) -> float:
    """Grade the whole response as text, without the whitespace around it."""
    return _grade(Exact(ignore_case), completion, response, prefill, answer)


def choice(
    completion: str, answer: Any, letters: str = "ABCDEFGHIJ", *, response: str | None = None, prefill: str = ""
) -> float:
    """Grade a multiple-choice letter that is boxed, is stated as the answer, or begins the response."""
    return _grade(Choice(letters), completion, response, prefill, answer)


GRADERS: dict[str, type[Grader]] = {
    "math": Math,
    "gsm8k": Gsm8k,
    "last_number": LastNumber,
    "exact": Exact,
    "choice": Choice,
}
"""The class behind each grader. A class has the same options as its reward function."""
