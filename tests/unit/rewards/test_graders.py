import itertools
import json
import re
import sys
from fractions import Fraction

import pytest
from support.components import config_with
from support.paths import SHARED_DATA

from rollgrove import InputError
from rollgrove.rewards import choice, exact, gsm8k, last_number, math, overlong, regex
from rollgrove.rewards.builtin import symbolic
from rollgrove.rewards.builtin.graders import Math
from rollgrove.rewards.functions import load_rewards

SAME = [
    ("42", r"\text{42}"),
    ("3/4", "0.75"),
    (r"\frac34", r"\dfrac{6}{8}"),
    ("23", "23.0"),
    ("023", "23"),
    ("025", r"\frac{50}{2}"),
    ("1,000", "1000"),
    (r"10,\!080", "10{,}080"),
    ("1000000", r"1\,000\,000"),
    (r"\frac{1}{3}", "0.333333"),
    (r"3^{-60}", r"\frac{1}{9^{30}}"),
    ("256", "2^{2^3}"),
    ("120", "5!"),
    ("10", r"\binom{5}{2}"),
    ("0", r"\sqrt{2}\cdot\sqrt{2}-2"),
    (r"\frac{\sqrt{3}}{3}", r"\frac{1}{\sqrt3}"),
    (r"1\frac{4}{5}", "1.8"),
    (r"\frac 3 4", "0.75"),
    (r"\log_2 8", "3"),
    ("(a+5)(b+2)", "ab+2a+5b+10"),
    ("x=5", "5"),
    ("2x+3", "y = 2x + 3"),
    ("5x - 7y + 4 = 0", "-5x + 7y - 4 = 0"),
    ("1,-2", "-2, 1"),
    (r"3 \pm \sqrt{2}", r"3+\sqrt2, 3-\sqrt2"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"(3,\pi/2)"),
    (r"(2,\infty)", r"\left(2, \infty\right)"),
    (r"x \in [-2,7]", "[-2, 7]"),
    (r"\begin{pmatrix} 1/5 \\ -2 \end{pmatrix}", r"\begin{pmatrix} 0.2 \\ -2 \end{pmatrix}"),
    ("6 - 5i", "-5i + 6"),
    (r"\text{(B)}", "B"),
    (r"\text{east}", "East"),
    ("52_8", "52_{8}"),
    (r"90^\circ", "90"),
    (r"90^{\circ}", r"90 \text{ degrees}"),
    (r"\$18.90", "18.9"),
    (r"15\mbox{ cm}^2", "15"),
    (r"864 \mbox{ inches}^2", r"864\text{ in}^2"),
    ("12", "12 apples"),
    (r"12.5\%", "12.5"),
    (r"12.5\%", "0.125"),
    ("6", "2(3)"),
    ("1.5", r"3\left(\frac12\right)"),
    ("12", r"2\binom{4}{2}"),
    ("6", "(2)(3)"),
    ("3", r"\log_2(8)"),
    ("5", r"5\text{ months}"),
    ("500", r"\$500\text{ per year}"),
    ("18", "€18"),
    (r"5\text{ cm}^2", r"5\text{ square centimeters}"),
    (r"30^\circ", r"30^\circ\text{C}"),
    ("10080", r"x = 10,\!080"),
    (r"\frac{1000}{3}", r"\frac{1,000}{3}"),
    ("12", r"\textbf{(C)}\ 12"),
    ("C", r"\textbf{(C)}\ 12"),
    ("6+9i", r"6+9\mathrm{i}"),
    (r"\sqrt2", "√2"),
    ("[-2,7]", r"-2\le x\le7"),
    ("x^2+y^2=1", "1-y^2-x^2=0"),
]
DIFFERENT = [
    (r"3^{-60}", r"3^{-61}"),
    (r"1+3^{-60}", r"1+3^{-61}"),
    (r"(1, 3^{-60})", r"(1, 3^{-61})"),
    (r"\frac{x}{10^{30}}", r"\frac{x}{10^{31}}"),
    ("0", "0.0000001"),
    (r"10^{-7}", "0.0000002"),
    (r"2^{200}", "2^{200}+1"),
    (r"\frac{1}{3}", "0.33"),
    ("5, 8", "5"),
    ("8", ", ".join(map(str, range(1, 21)))),
    ("20", " ".join(map(str, range(1, 21)))),
    ("6", "1 2 3"),
    ("5", r"5 \text{ or } 6"),
    ("5", r"5 \text{ or more}"),
    ("5", r"5 \text{ million}"),
    ("5", "5)"),
    ("5", "5 = 6 = "),
    ("2", "2ab"),
    ("3", "3m"),
    ("0", "5x - 7y + 4 = 0"),
    ("1,-2", "(-2,1)"),
    ("(3,4)", "(4,3)"),
    ("(3,4]", "(3,4)"),
    ("52_8", "52"),
    ("52_8", "52_9"),
    (r"\text{east}", "seat"),
    (r"90^\circ", r"\frac{\pi}{2}"),
    (r"36^\circ", r"\$36"),
    (r"5\text{ cm}", r"5\text{ m}"),
    ("5", "-5"),
    ("5", "2(3)"),
    ("3.5", r"3\left(\frac{1}{2}\right)"),
    ("8", r"2\binom{4}{2}"),
    (r"2\mathbf{i}+3\mathbf{k}", r"2\mathbf{i}+3\mathbf{j}"),
    ("4", r"4\mathrm{x}"),
    (r"5\text{ square feet}", r"5\text{ square meters}"),
    (r"5\text{ AD}", r"5\text{ BC}"),
    (r"30^\circ\text{F}", r"30^\circ\text{C}"),
    ("5", r"5\text{ squared}"),
    ("8", "3 + 4 = 8"),
    ("2:15", "4:30"),
    ("1,1,2", "1,2,2"),
    ("ABC", "ACB"),
    ("125", "0,125"),
    ("B", r"\textbf{(C)}\ 12"),
    ("x=5", r"\sin x+\cos 2x=\tan 3x"),
    ("y=2x+3", "x^{50}-x-1=0"),
    ("(0,1)", r"x^{50}-\sin x<1"),
]


@pytest.mark.parametrize(("one", "other"), SAME)
def test_equal_answers(one, other):
    assert math(rf"So \boxed{{{other}}}.", one) == 1
    assert math(rf"So \boxed{{{one}}}.", other) == 1


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("one", "other"), DIFFERENT)
def test_different_answers(one, other):
    assert math(rf"\boxed{{{other}}}", one) == 0
    assert math(rf"\boxed{{{one}}}", other) == 0


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "box",
    [
        "9^9^9^9",
        "9^{9^{9^{9}}}",
        "9^{9^9}",
        "(9^{9^9}, 9^{9^{9^9}})",
        "9**9**9**9",
        "9^{99999999999}",
        "1E999999999",
        "99999999!",
        "(9!)!",
        "9^{9!}",
        r"\binom{99999999}{9999999}",
        r"\sum_{k=1}^{10^{9}} k^k",
        "(" * 150 + "1" + ")" * 150,
        "1+" * 5000 + "1",
        "(x+y+z)^{999}",
    ],
    ids=lambda box: box[:20],
)
def test_an_answer_that_is_too_slow_to_evaluate_scores_0(box):
    assert math(rf"\boxed{{{box}}}", r"2\sqrt{3}") == 0


def test_a_completion_is_never_executed(tmp_path):
    marker, compiled = tmp_path / "touched", []
    listening = [True]
    sys.addaudithook(lambda event, args: listening and event == "compile" and compiled.append(str(args[0])))
    for code in (
        f"__import__('pathlib').Path('{marker}').touch()",
        "print(1)",
        "exit(1)",
        r"\text{exit(1)} + 1",
        "2*print",
    ):
        assert (
            math(rf"\boxed{{{code}}}", r"\sqrt2") == math(f"The answer is {code}", r"\sqrt2", accept_stated=True) == 0
        )
    listening.clear()
    assert not marker.exists() and not [
        text for text in compiled if len(text) < 200 and ("exit" in text or "print" in text)
    ]


@pytest.mark.parametrize(
    ("completion", "strict", "stated"),
    [
        (r"\boxed{3}, no: \boxed{\frac{8}{2}}", 1, 1),
        (r"\boxed{4}, no: \boxed{3}", 0, 0),
        (r"\boxed{4} and then \boxed{4", 0, 0),
        (r"\boxed{3}. The answer is 4", 0, 0),
        (r"\fbox {4}", 1, 1),
        (r"\boxed{2+2=4}", 1, 1),
        (r"\boxed{}", 0, 0),
        ("4", 0, 0),
        ("The final answer is $4$. I hope it is right.", 0, 1),
        ("The final answer is:\n\\[\n4\n\\]", 0, 1),
        ("**Answer:** 4.0\nDone", 0, 1),
        ("The answer is 1, 2, 3, 4", 0, 0),
        ("\n".join(map(str, range(1, 21))), 0, 0),
    ],
)
def test_where_the_math_answer_is_taken_from(completion, strict, stated):
    assert (math(completion, "4"), math(completion, "4", accept_stated=True)) == (strict, stated)


def test_a_gold_answer_may_be_a_solution_that_marks_it():
    assert math(r"\boxed{4}", r"Since 2+2=4, it is $\boxed{4}$.") == math(r"\boxed{4}", "2+2=4\n#### 4") == 1
    assert math(r"\boxed{4}", 4) == math(r"\boxed{4}", ["4"]) == 1
    for unreadable in (
        "First add the two numbers, and then divide what you get by two",
        r"\frac{1}{",
        ["N/A", ""],
        {},
        "N/A",
        "Add the two numbers to get 2.",
        r"\boxed{2} and \boxed{3}",
    ):
        assert not Math().can_read(unreadable)


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the MATH-500, AMC and AIME files of TTRL")
def test_public_gold_answers_match_themselves_and_no_different_one():
    answers = [str(row["answer"]) for path in SHARED_DATA.glob("*.json") for row in json.loads(path.read_text())]
    assert len(answers) == 613
    assert all(Math().can_read(answer) and math(rf"\boxed{{{answer}}}", answer) for answer in answers)

    def value(text):
        """Compute an answer's value independently of the grader."""
        text = re.sub(r"\\\$|\^\\circ|\\(text|mbox)\{ [a-z]+\}(\^2)?|,\\! ?|^x=", "", text).replace("58,500", "58500")
        if text in ("1,-2", "-2,1"):
            return "-2 and 1"
        if mixed := re.fullmatch(r"(-?)(\d*) ?\\d?frac ?(?:\{(\d+)\}|(\d))(?:\{(\d+)\}|(\d))", text):
            sign, whole, top, bottom = mixed[1], mixed[2], mixed[3] or mixed[4], mixed[5] or mixed[6]
            return (int(whole or 0) + Fraction(int(top), int(bottom))) * (-1 if sign else 1)
        return Fraction(text) if re.fullmatch(r"-?[\d.]+", text) else text.replace(" ", "")

    accepted = [(a, b) for a, b in itertools.permutations(set(answers), 2) if math(rf"\boxed{{{b}}}", a)]
    assert len(accepted) > 100
    assert [(a, b) for a, b in accepted if value(a) != value(b)] == []


def test_math_verify_is_what_accepts(monkeypatch):
    monkeypatch.setattr(symbolic, "verify", lambda *_, **__: False)
    assert math(r"\boxed{\sqrt{8}}", r"2\sqrt{2}") == 0


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7, or else 8", "7", 0),
        ("It costs $1,250.50", "1250.5", 1),
        ("1,2,3", "3", 1),
        ("10-3", "3", 1),
        ("it is -3", "3", 0),
        ("it is −3", "-3", 1),
        ("a loss of -$5", "-5", 1),
        ("3/4", "0.75", 1),
        ("3/4", "4", 0),
        ("about .5", "1/2", 1),
        ("25", "025", 1),
        ("18", "She has 9 * 2 eggs.\n#### 18", 1),
        ("1200000", "1.2E+6", 1),
        (r"\boxed{\frac{3}{4}}", "3/4", 1),
        ("The area is 25 cm^2", "25", 1),
        ("x = \u20135", "-5", 1),
        ("1.5e3", "1500", 1),
        ("none", "0", 0),
        ("9" * 5000, "9", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_last_number(completion, answer, score):
    assert last_number(completion, answer) == score


def test_last_number_can_require_the_completion_to_end():
    assert (last_number("7", "7", "length"), last_number("7", "7", "length", require_stop=True)) == (1, 0)
    with pytest.raises(ValueError, match="can't be read"):
        last_number("7", "seven")


def test_gsm8k():
    right = ["#### 1,800", "#### 5\n#### $1800.00 in all.", "#### **1800**", r"#### \boxed{1800}", "#### number: 1800"]
    wrong = ["1800", "#### 1800\n#### 18", "#### 1800. Find the cost", "#### Step 1800", "#### 1800 + 2 = 1802"]
    assert [gsm8k(completion, "so...\n#### 1800") for completion in right + wrong] == [1] * 5 + [0] * 5


def test_exact():
    assert [exact(" Paris\n", "Paris"), exact("paris", "Paris"), exact("paris", "Paris", ignore_case=True)] == [1, 0, 1]
    assert [exact("25", "025"), exact("Paris.", "Paris")] == [0, 0]


@pytest.mark.parametrize(
    ("completion", "letter"),
    [
        ("B", "B"),
        ("(b)", "B"),
        ("B. Paris", "B"),
        ("A seems right, but the answer is **C**.", "C"),
        ("Answer: (D) because A fails", "D"),
        (r"The answer is A. No: \boxed{\text{(E)}}", "E"),
        ("The correct answer is option B, I think", "B"),
        ("The answer is B.\n\nThis answer is consistent with the data.", "B"),
        ('(A) is incorrect. The correct option is "C".', "C"),
        ("<answer>B</answer>", "B"),
        ("The answer is (B) I and II", "B"),
        ("The answer is (C) E. coli", "C"),
        ("The answer is B. A is wrong because of this.", "B"),
        ("Answer:\nA) 1\nB) 2\nC) 3", None),
        ("The answer is A) Paris or B) Rome", None),
        ("(A) is incorrect.", None),
        (r"\boxed{a - b}", None),
        ("e.g. consider the cell", None),
        ("A dog is a mammal.", None),
        ("I think so", None),
        ("The answer is a prime", None),
        ("The answer is A or B", None),
        ("Answer: A, B, C, D", None),
        ("A) cat\nB) dog\nC) cow", None),
    ],
)
def test_choice(completion, letter):
    assert [gold for gold in "ABCDEFGHIJ" if choice(completion, gold)] == ([letter] if letter else [])


def test_format_and_length():
    pattern = "<think>.*</think>.+"
    assert [regex(" <think>\n</think>4\n", pattern, whole=True), regex("x<think></think>4", pattern, whole=True)] == [
        1,
        0,
    ]
    assert [regex("x<think></think>4", pattern), regex("4", pattern)] == [1, 0]
    assert [overlong([0] * length, 10, 4) for length in (1, 6, 7, 10)] == [0, 0, -0.25, -1]


@pytest.mark.parametrize(
    ("function", "kwargs", "message"),
    [
        ("maths", {}, "Did you mean math?"),
        ("math", {"accept_stated": "no"}, "valid boolean"),
        ("choice", {"letters": "a-d"}, "capitals"),
        ("regex", {}, "needs pattern"),
        ("regex", {"pattern": "("}, "not a regular expression"),
        ("overlong", {"buffer": 0}, "from 1 to rollout.max_new_tokens"),
        ("overlong", {"buffer": 5, "max_new_tokens": 9}, "from the run's settings"),
        ("reward_model", {"model": "./absent/folder"}, "can't be loaded"),
        ("judge", {"url": "localhost:80", "model": "m"}, "should be like http"),
        ("judge", {"url": "http://localhost:x/v1", "model": "m"}, "Port"),
        ("judge", {"url": "http://localhost", "model": "m", "template": "{completion} {question}"}, "has {question}"),
        ("judge", {"url": "http://localhost", "model": "m", "extra_body": {"stream": True}}, "has stream"),
        ("judge", {"url": "http://me:secret@localhost", "model": "m"}, "Use api_key_env"),
        ("judge", {"url": "http://localhost", "model": "m", "api_key_env": "sk-secret"}, "environment variable"),
        ("judge", {"url": "http://localhost", "model": "m", "template": "Rate {prompt}"}, "never see the completion"),
    ],
)
def test_a_built_ins_arguments_are_checked_in_the_plan(function, kwargs, message):
    with pytest.raises(InputError) as error:
        load_rewards(config_with({"reward.functions": {"function": function, "kwargs": kwargs}}), {}, ())
    assert message in str(error.value) and "secret" not in str(error.value)
