"""Every grader reads a number in each usual spelling, and takes no other number for it."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollgrove.compat.verl.scorers import by_data_source
from rollgrove.rewards import choice, exact, gsm8k, last_number, math
from rollgrove.rewards.builtin.graders import Gsm8k, LastNumber, Math

SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def verl_default(data_source):
    return lambda completion, answer: by_data_source(data_source, completion, answer)["acc"]


# Each grader, with the way in which a completion states an answer to it.
GRADERS = [
    (math, "So \\boxed{{{}}}."),
    (gsm8k, "First 3 + 4.\n#### {}"),
    (last_number, "With 3 of them, it is {}."),
    (last_number, "It is ${}$ in all"),
    (verl_default("openai/gsm8k"), "#### {}"),
    (verl_default("lighteval/MATH"), "\\boxed{{{}}}"),
    (verl_default("math_dapo"), "Answer: {}"),
    (verl_default("numina_olympiads"), "The answer is {}."),
]


def decimal_spellings(size):
    plain = f"{size:f}"
    mantissa, exponent = f"{size.normalize():e}".split("e")
    power = int(exponent)
    return [
        plain,
        plain.removeprefix("0") if size < 1 else f"{size:.9f}",
        *(f"{size:,f}".replace(",", separator) for separator in (",", "{,}", ",\\!", "\\,", "\u202f")),
        f"{mantissa}e{power}",
        f"{mantissa}e{power:+03}",
        f"{mantissa}E{power}",
        f"{mantissa} \\times 10^{{{power}}}",
        f"{mantissa}\\cdot10^{{{power}}}",
        f"{mantissa} x 10^{power}",
        f"{mantissa}*10^({power})",
        f"{mantissa} × 10{str(power).translate(SUPERSCRIPTS)}",
    ]


def fraction_spellings(size):
    top, bottom = size.as_integer_ratio()
    spellings = [f"{top}/{bottom}", f"\\frac{{{top}}}{{{bottom}}}", f"\\dfrac{{{2 * top}}}{{{2 * bottom}}}"]
    whole, part = divmod(top, bottom)
    if whole and part:
        spellings += [f"{whole} {part}/{bottom}", f"{whole}\\frac{{{part}}}{{{bottom}}}"]
    return spellings


@st.composite
def spelled(draw, value):
    spellings = fraction_spellings(abs(value))
    size = Decimal(abs(value.numerator)) / value.denominator
    if size == abs(value):
        spellings += decimal_spellings(size)
    sign = draw(st.sampled_from(["-", "−", "\u2013"])) if value < 0 else ""
    return sign + draw(st.sampled_from(spellings))


NONZERO = st.integers(-9999, 9999).filter(bool)
DECIMALS = st.builds(lambda digits, power: digits * Fraction(10) ** power, NONZERO, st.integers(-9, 9))
EXTREMES = st.builds(lambda digits, power: digits * Fraction(10) ** power, NONZERO, st.integers(-40, 40))
VALUES = DECIMALS | EXTREMES | st.builds(Fraction, NONZERO, st.integers(2, 40))


@given(st.data(), VALUES, st.sampled_from([-1, 10, Fraction(1, 10), Fraction(1001, 1000)]))
def test_a_number_equals_itself_in_any_spelling_and_no_other_number(data, value, factor):
    gold = data.draw(spelled(value))
    right = data.draw(spelled(value))
    wrong = data.draw(spelled(value * factor))
    for grader, statement in GRADERS:
        assert (grader(statement.format(right), gold), grader(statement.format(wrong), gold)) == (1, 0), statement


@settings(max_examples=40)
@given(st.data(), EXTREMES)
def test_a_float_from_a_data_file_is_a_gold_answer(data, value):
    right = data.draw(spelled(value))
    for grader, statement in GRADERS:
        assert grader(statement.format(right), float(value)) == 1, statement


@settings(max_examples=40)
@given(st.data(), VALUES)
def test_an_extracted_answer_can_be_the_label_of_a_vote(data, value):
    for grader, statement in [(Math(), "\\boxed{{{}}}"), (Gsm8k(), "#### {}"), (LastNumber(), "It is {}")]:
        first, second, other = (
            grader.extract(statement.format(data.draw(spelled(number)))) for number in (value, value, 2 * value)
        )
        assert grader.matches(first, second) and not grader.matches(first, other)


@pytest.mark.parametrize(
    ("one", "other", "score"),
    [
        ("1e-5", "10^{-5}", 1),
        ("3e-2", "0.03", 1),
        ("2e3", "3e2", 0),
        ("2e3", "6e", 0),
        ("1e-30", "0", 0),
        ("1.000001e-5", "10^{-5}", 0),
        ("10^{-7}", r"\frac{1}{10000001}", 0),
        ("3.333333e-1", "1/3", 1),
        ("4.5e33", r"\frac{9}{2} \cdot 10^{33}", 1),
        ("1.1e33", r"M = 1.1 \times 10^{33}", 1),
        ("x = 1e-20", "x = 2e-20", 0),
        (r"y = 10^{-30}x", r"y = 10^{-31}x", 0),
        ("y = 2x", "x = y/2", 1),
        ("2e30", r"2 \times 10^{30} kg", 1),
        ("1.6e-19", r"1.6 \times 10^{-19}\ \text{J}", 1),
        ("3e-4", r"3e-4\,\mathrm{s}^{-1}", 1),
        ("1.6e-19", r"1.6 \times 10^{-19}\,\text{C}", 1),
        ("3e8", r"3 \times 10^8\ \mathrm{m\,s^{-1}}", 1),
        ("4.5e33", r"4.5 \times 10^{33} \text{ erg}\cdot\text{s}^{-1}\,\text{cm}^{-2}", 1),
        ("1.5", r"1.5\,\mu\text{m}", 1),
        (r"1.5 \text{ m}", r"1.5\,\mu\text{m}", 0),
        (r"9.8 \text{ m/s}^2", r"9.8\,\mathrm{m/s^2}", 1),
        (r"9.8 \mathrm{m^2/s}", r"9.8\,\mathrm{m/s^2}", 0),
        ("2", r"2\mathrm{x}\mathrm{y}", 0),
        ("2", r"2\mathrm{e}^{2}\mathrm{i}", 0),
        ("2", r"2\mathrm{e^2}", 0),
        ("3e8", r"3\mathrm{e}8", 1),
        ("1.5e-3", r"1.5\text{E}-3", 1),
        ("1e-5", "1e{-5}", 1),
        ("3e8", r"\approx 3{\times}10^{8}", 1),
        ("2e - 1", r"2\mathrm{e}-1", 1),
        ("(1e3, 2e-2)", "(1000, 0.02)", 1),
        ("1e3, 5", "5, 1000", 1),
        ("1.5e3x", "1500x", 1),
        ("1e2000", "10^{2000}", 1),
        ("1e7", r"x \le 1e7", 0),
        (r"x \le 1e7", r"(-\infty, 10^7]", 1),
        ("2e", r"e \cdot 2", 1),
        ("2e", "2", 0),
        ("2e^3", "2000", 0),
        ("2e-1", "2e - 1", 1),
        ("2e - 1", "0.2", 0),
        ("e^2-2e+1", "(e-1)^2", 1),
        (r"\frac{2e-1}{3}", r"\frac{-1+2e}{3}", 1),
        ("2E3_{16}", "2000_{16}", 0),
        ("1.5", "1½", 1),
        ("3.14", "3{,}14", 1),
        ("1/6", r"0.1\overline{6}", 1),
        ("-5", r"-\$5", 1),
        ("123456", "123 456", 1),
        ("42", "\uff14\uff12", 1),
    ],
)
def test_numbers_in_math(one, other, score):
    assert math(rf"\boxed{{{other}}}", one) == math(rf"\boxed{{{one}}}", other) == score


@pytest.mark.parametrize(
    ("completion", "number"),
    [
        ("about 1 200 000 people", "1200000"),
        ("100 200 300", "300"),
        ("1 2 300", "300"),
        ("step 2 7/4", "7/4"),
        (r"2^{10}", "1024"),
        (r"5 m s^{-1}", "5"),
        ("25 cm²", "25"),
        (r"\frac{1.5}{2}", "3/4"),
        (r"-\frac{-3}{4}", "3/4"),
        (r"5-\frac{3}{4}", "3/4"),
        ("1e99999", None),
        ("1/0", None),
    ],
)
def test_the_last_number(completion, number):
    assert LastNumber().extract(completion) == number


@pytest.mark.parametrize(
    ("completion", "truth", "is_correct"),
    [("#### 3e2", "3", False), ("#### 18.", 18.0, True), ("#### 1. Find it", "1", False), ("#### 5", "five", False)],
)
def test_verl_s_gsm8k_scorer(completion, truth, is_correct):
    assert by_data_source("openai/gsm8k", completion, truth)["acc"] is is_correct


@pytest.mark.parametrize("golds", [["0.01", "25"], (0.01, 25), np.array([0.01, 25.0]), [None, "", "0.01", "25"]])
def test_any_of_a_list_of_gold_answers_scores(golds):
    for grader, statement in [*GRADERS, (exact, "{}")]:
        assert [grader(statement.format(guess), golds) for guess in ("0.01", "25", "3")] == [1, 1, 0]


def test_lists_of_words_and_letters():
    assert math(r"\boxed{4, 5}", ["4", "5"]) == 0
    assert [exact(guess, ["NYC", "New York"], ignore_case=True) for guess in ("new york", "York")] == [1, 0]
    assert [choice(guess, ["A", "(C)"]) for guess in "ABC"] == [1, 0, 1]


def test_a_list_can_be_read_if_one_item_can():
    assert LastNumber().can_read(["seven", "7"]) and Math().can_read(["N/A", "7"])
    for unreadable in ([], [None], [float("nan")], [["7"]], ["N/A", ""]):
        assert not LastNumber().can_read(unreadable) and not Math().can_read(unreadable)
