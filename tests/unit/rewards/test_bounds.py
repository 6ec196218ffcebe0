"""A degenerate completion scores 0, and doesn't run into the reward's timeout."""

import sys

import pytest

from rollgrove.rewards import choice, gsm8k, last_number, math, regex
from rollgrove.rewards.builtin import bounds, symbolic

GOLDS = ["y=2x+3", r"\frac{x+1}{2}"]


def forbid(*_, **__):
    pytest.fail("this work should have been avoided")


@pytest.mark.parametrize(
    "box",
    [
        r"2^{99999\cdot 99999}",
        r"(2^{999\cdot999\cdot999}, 3)",
        r"((9^{999})^{999})^{999}",
        r"e^{e^{e^{e^{e}}}}",
        r"\exp(\exp(\exp(99)))",
        r"\binom{9^{9}}{9^{8}}",
        r"(999\cdot999)!",
        r"\sqrt{9^{9999}+1}",
        r"(9^{9999}+1)^{1/2}",
        r"\sqrt[0.000000001]{9}",
        r"\begin{pmatrix}x&y\\z&1\end{pmatrix}^{999}",
        "1e999999999",
        "{{{{{{x}}}}}}",
        "|x|" * 9,
        r"\sin " * 20 + "x",
        "xy2" * 100,
    ],
    ids=lambda box: box[:20],
)
def test_text_that_would_take_long_is_not_parsed(box, monkeypatch):
    monkeypatch.setattr(symbolic, "parse", forbid)
    assert [math(rf"\boxed{{{box}}}", gold) for gold in GOLDS] == [0, 0]


@pytest.mark.parametrize(
    "box", ["y=(x+1)^{2024}", "(x+y+z)^{999}", "f(x)+(x+1)^{999}", r"\lfloor 2^{\tan(1.570796326)}\rfloor"]
)
def test_a_wrong_answer_of_high_degree_is_never_expanded(box, monkeypatch):
    monkeypatch.setattr(symbolic, "verify", forbid)
    assert [math(rf"\boxed{{{box}}}", gold) for gold in GOLDS] == [0, 0]


@pytest.mark.parametrize(
    ("gold", "box"),
    [
        ("2^{2024}-2", r"2(2^{2023}-1)"),
        ("2024!", r"2024\cdot 2023!"),
        ("(x+1)^{2024}", "y=(1+x)^{2024}"),
        (r"e^{-\frac{x^2}{2\sigma^2}}", r"\exp(-x^2/(2\sigma^2))"),
        (r"\frac{2}{3}", r"\frac{1}{1+\frac{1}{1+\frac{1}{1}}}"),
        ("(x+1)^6", "x^6+6x^5+15x^4+20x^3+15x^2+6x+1"),
    ],
)
def test_large_but_usual_answers_still_score(gold, box):
    assert math(rf"\boxed{{{box}}}", gold) == 1


def test_a_comparison_that_runs_out_of_steps_is_decided_by_the_values(monkeypatch):
    monkeypatch.setattr(symbolic, "_STEPS_TO_COMPARE", 10)
    assert math(r"\boxed{x^2+2x+1}", "(x+1)^2") == 1
    assert math(r"\boxed{x^2+2x+1+10^{-99}}", "(x+1)^2") == math(r"\boxed{x^2<4}", "(-2, 3)") == 0


def test_a_longer_answer_gets_no_more_steps(monkeypatch):
    limits = []
    monkeypatch.setattr(symbolic, "_parse", lambda text, max_steps: limits.append(max_steps))
    assert math(r"\boxed{x+y}", GOLDS[0]) == math(rf"\boxed{{{'x+' * 35}y}}", GOLDS[0]) == 0
    assert limits[0] == limits[1]


def test_the_step_limit_ends_code_that_swallows_errors_and_restores_the_tracer():
    def endless():
        while True:
            try:
                any(step() for _ in range(3))
            except Exception:
                continue

    def step():
        return True

    tracer = sys.gettrace()
    for max_steps in range(20, 26):  # whichever kind of call is the last one
        with pytest.raises(bounds.StepLimitReached), bounds.step_limit(max_steps):
            endless()
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("unit", ["9", "1,111", "100 ", r"\frac{1}{", r"\boxed{", "answer: A, B ", "- ", "²"])
def test_a_completion_that_repeats_itself_scores_0(unit):
    completion = "#### " + unit * (50_000 // len(unit))
    scores = [math(completion, "5", True), gsm8k(completion, "5"), last_number(completion, "5")]
    assert [*scores, choice(completion, "C")] == [0, 0, 0, 0]


def test_a_pattern_that_backtracks_without_end_scores_0():
    assert regex("a" * 100 + "!", "(a|aa)+", whole=True) == 0
