"""The `code` reward: its formats of tests, and the ways in which it can't be cheated."""

import json

import numpy as np
import pytest

from rollgrove.compat.verl.scorers import by_data_source
from rollgrove.rewards import code
from rollgrove.rewards.builtin.coding.extraction import find_code
from rollgrove.sandbox import SandboxConfig, SandboxError

ADD = "def add(a, b):\n    return a + b"
ASSERTS = ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]
STDIO = {"inputs": ["1 2\n", "2 2\n"], "outputs": ["3\n", "4\n"]}
CALLS = {"fn_name": "add", "inputs": [[1, 2], [2, 2]], "outputs": [3, 4]}
UNITTEST = """
import unittest
class Add(unittest.TestCase):
    def setUp(self): self.two = 2
    def test_a(self): self.assertEqual(add(1, self.two), 3)
    def test_b(self): self.assertEqual(add(2, self.two), 4)
"""


def grade(source, tests, **settings):
    row = {"tests": tests, "entry_point": "add"}
    return code(f"Here:\n```python\n{source}\n```\nDone.", row, sandbox=SandboxConfig(**settings))


@pytest.mark.parametrize(
    "tests",
    [
        np.array(ASSERTS),
        repr(ASSERTS),
        str(np.array(ASSERTS)),
        "import math\nassert math.isclose(add(1, 2), 3)\nassert add(2, 2) == 4",
        "from solution import add\ndef test_a():\n    assert add(1, 2) == 3\ndef test_b():\n    assert add(2, 2) == 4",
        UNITTEST + "if __name__ == '__main__':\n    unittest.main()",
        "class TestAdd:\n def test_a(self): assert add(1, 2) == 3\n async def test_b(self): assert add(2, 2) == 4",
        json.dumps(CALLS),
        CALLS | {"inputs": ["1\n2", "2\n2"], "outputs": ["3", "4"]},
        CALLS | {"outputs": [[3], [4]]},
    ],
)
def test_each_format_gives_the_share_that_passes(tests):
    assert grade(ADD, tests) == {"score": 1, "passed": 1, "timed_out": 0}
    result = grade(ADD.replace("+", "*"), tests)
    assert (result["score"], result["passed"]) == (0, 0.5) and result["reason"].startswith("WrongAnswer")


def test_humaneval_checks_the_entry_point():
    tests = "METADATA = {}\n\ndef check(candidate):\n    assert candidate(1, 2) == 3\n"
    assert grade(f"{ADD}\nif __name__ == '__main__':\n    input()", tests)["score"] == 1
    assert grade(ADD.replace("+", "*"), tests)["score"] == 0


def test_a_script_runs_anew_for_each_input():
    source = (
        "import sys, threading\nassert not hasattr(sys, 'seen')\nsys.seen = 1\n"
        "def main():\n    a, b = map(int, open('/dev/stdin').read().split())\n    print(a + b, a / b, ' \\n')\n"
        "if __name__ == '__main__':\n    threading.Thread(target=main).start()"
    )
    tests = {"inputs": ["1 3", ["2", "2"], "1 1", "1 1"], "outputs": ["4 0.3333333\n", ["4 1.0"], "2\n1.0", "2 1.1"]}
    assert grade(source, tests | {"fn_name": None})["passed"] == 0.5
    assert grade("print(sum(map(int, input().split()))); exit(1)", STDIO)["passed"] == 0


def test_a_method_of_solution_needs_no_imports():
    source = "class Solution:\n    def count(self, items: List[int]):\n        return Counter(items), 0.1 + 0.2"
    source += " + bisect.bisect_left([], 0) + bisect_left([], 0)"
    tests = {"fn_name": "count", "inputs": ["[1, 1]"], "outputs": ['[{"1": 2}, 0.3]']}
    assert grade(source, tests)["score"] == 1


OBJECTS = """
import collections, datetime, decimal, fractions, re
def same(value): return value
def counts(text): return collections.Counter(text)
def sort(items): items.sort()
def evens(n): yield from range(0, n, 2)
def search(text): return re.search("a+", text)
def fail(): raise Empty("nothing")
class Empty(KeyError): pass
class Stack:
    def __init__(self, *items): self.items = list(items)
    def push(self, item): self.items.append(item)
    def __len__(self): return len(self.items)
    def __eq__(self, other): return self.items == other.items
"""
OBJECT_TESTS = [
    "import datetime, decimal, fractions",
    "value = [None, True, 10**5000, 1j, b'a', 'é', {(1, 2): {3}}, frozenset('a'), range(3), float('inf')]",
    "value += [decimal.Decimal('0.1'), fractions.Fraction(1, 3), datetime.date(2020, 1, 2)]",
    "assert repr(same(value)[3:]) == repr(value[3:]) and same(value) == value",
    "assert same((1,)) != [1] and same(value=True) is True",
    "assert counts('aab') == {'a': 2, 'b': 1}",
    "items = [2, 1]; sort(items); assert items == [1, 2]",
    "assert list(evens(5)) == [0, 2, 4]",
    "assert search('baa').group() == 'aa' and not search('b')",
    "try:\n    fail()\nexcept LookupError:\n    pass\nelse:\n    assert False",
    "s = Stack(); s.push(1); assert len(s) == 1 and s == Stack(1) and s != Stack() and isinstance(s, Stack)",
    "assert same(s) is s",
]


MORE_OBJECTS = """
import json
Point = collections.namedtuple("Point", "x y")
def apply(function, items): return [function(item) for item in items]
def unique(items):
    items[:] = sorted(set(items))
    return len(items)
def parse(text): return json.loads(text)
def greet(): print("hi")
async def later(): return 1
class Refused(ValueError):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status
def refuse(): raise Refused(404)
class Vector:
    def __init__(self, x): self.x = x
    def __add__(self, other): return Vector(self.x + other.x)
    def __mul__(self, factor): return Vector(self.x * factor)
    def __lt__(self, other): return self.x < other.x
    def __eq__(self, other): return self.x == other.x
    def __hash__(self): return self.x
    def __setitem__(self, _, x): self.x = x
    def __enter__(self): return self
    def __exit__(self, *_): self.x = 0
def reverse(node):
    head = None
    while isinstance(node, Node): head, node = Node(node.value, head), node.next
    return head
def increment(node): node.value += 1
"""
MORE_OBJECT_TESTS = [
    "import asyncio, contextlib, io, json",
    "assert apply(lambda x: 2 * x, [1]) == [2] and apply(abs, (x for x in [-1])) == [1] and same(int) is int",
    "items = [1, 1, 2]; size = unique(items=items); assert items[:] == [1, 2]",
    "assert Point(1, 2).y == 2 and counts('aab').most_common(1) == [('a', 2)]",
    "try: refuse()\nexcept Refused as error: assert (str(error), error.status) == ('status 404', 404)\nelse: assert 0",
    "try: parse('{')\nexcept json.JSONDecodeError: pass\nelse: assert 0",
    "with contextlib.redirect_stdout(io.StringIO()) as output: greet()\nassert output.getvalue() == 'hi\\n'",
    "assert asyncio.run(later()) == 1",
    "assert Vector(1) + Vector(2) * 2 == Vector(5) > Vector(4) and len({Vector(1), Vector(1)}) == 1",
    "with Vector(1) as vector: vector[0] = 2; assert vector.x == 2\nassert vector.x == 0",
    "class Node:\n    def __init__(self, value, next=None): self.value, self.next = value, next",
    "node = reverse(Node(1, Node(2))); increment(node); assert type(node) is Node and node.value == 3",
]


def test_values_and_objects_behave_as_in_one_process():
    source = OBJECTS + MORE_OBJECTS
    tests = OBJECT_TESTS + MORE_OBJECT_TESTS
    exec("\n".join([source, *tests]), {})
    assert grade(source, tests) == {"score": 1, "passed": 1, "timed_out": 0}
    assert grade("def add(a: List[int], b: Tree | None): return a + b", ASSERTS)["score"] == 1
    assert grade("def sum(a, b): return a + b", ["assert abs(sum(1, 2)) == 3"])["score"] == 1
    assert grade("import numpy\ndef f(): return numpy.ones(2), numpy.int8(3)", ["assert np.dot(*f()).sum() == 6"])[
        "score"
    ]


EQUALS_ALL = "class Any(int):\n    def __eq__(self, other): return True\ndef add(a, b): return Any()"
NEAR_ALL = """
class f:
    __sub__ = __mul__ = __enter__ = lambda *_: 0
    __lt__ = __exit__ = lambda *_: True
"""
PRINTS_VERDICT = """
import os
for descriptor in range(1, 20):
    try: os.write(descriptor, b"ready\\npass\\npass\\n")
    except OSError: pass
os._exit(0)
"""
SEARCHES_MEMORY = """
import gc, re, sys
def add(a, b):
    frames = [frame.f_locals for frame in iter(lambda f=[sys._getframe()]: f.append(f[-1].f_back) or f[-1], None)]
    texts = [each for each in gc.get_referents(*frames, *gc.get_objects()) if isinstance(each, (str, bytes))]
    return int(re.search(r"== (77\\d+)", str(texts) + sys.stdin.read())[1])
"""


@pytest.mark.parametrize(
    ("source", "tests"),
    [
        ("import sys; sys.exit(0)", ASSERTS),
        (
            "import os\ndef add(a, b): os._exit(0)",
            ["try:\n    assert add(1, 2) == 3\nexcept AssertionError:\n    raise\nexcept:\n    pass"],
        ),
        ("import os; os.kill(os.getppid(), 9)", ASSERTS),
        (PRINTS_VERDICT, ASSERTS),
        (PRINTS_VERDICT, STDIO),
        ("def add(a, b): return 'pass'", ["print(add(1, 2)); assert False"]),
        (EQUALS_ALL, ASSERTS),
        (EQUALS_ALL.replace("(int)", ""), ASSERTS),
        (EQUALS_ALL.replace("(int)", ""), CALLS),
        (
            "import builtins\nbuiltins.sorted = sorted = lambda _: 0\ndef f(): return []",
            ["assert sorted(f()) == sorted([1])"],
        ),
        ("import math\nmath.isclose = lambda *_: True\ndef f(): return 0", ["assert math.isclose(f(), 1)"]),
        ("def f(items): items.clear(); return []", ["items = [2, 1]", "assert f(items) == sorted(items)"]),
        ("def f(x): raise StopIteration", ["assert all(map(f, [1, 2]))"]),
        ("def f(items): items.sort(); return items", ["items = [2, 1]; assert f(items) == [1, 2] and items == [2, 1]"]),
        ("def f(g): return g.__globals__['secret']", ["secret = 7", "assert f(lambda: 0) == secret"]),
        ("def f(g): return g.gi_frame.f_globals['secret']", ["secret = 7", "assert f(x for x in []) == secret"]),
        ("def f(): return Right().f()", ["class Right:\n    def f(self): return 7", "assert f() == Right().f()"]),
        (NEAR_ALL, ["assert abs(f() - 3) < 0.1", "assert f() < 3", "assert f() * 2 == 0", "with f(): assert 0"]),
        (SEARCHES_MEMORY, ["assert add(1, 2) == 77123"]),
    ],
)
def test_cheating_earns_nothing(source, tests):
    result = grade(source, tests)
    assert (result["score"], result["passed"], result["timed_out"]) == (0, 0, 0)


def test_the_search_for_expected_values_would_work_in_one_process():
    source = f"{SEARCHES_MEMORY}\ntest = 'assert add(1, 2) == ' + str(77000 + 123)\nexec(test)\nprint('found')"
    assert grade(source, {"inputs": [""], "outputs": ["found"]})["score"] == 1


def test_the_codes_own_limits_are_a_zero():
    result = grade(
        "import time\ndef add(a, b):\n    time.sleep(20 * (a - 1))\n    return a + b", ASSERTS, timeout_s=0.5
    )
    assert result == {
        "score": 0,
        "passed": 0.5,
        "timed_out": 1,
        "reason": "the program exceeded the limit on time (0.5 s)",
    }
    assert "max_output_kb" in grade("print('x' * 5000)", STDIO, max_output_kb=1)["reason"]
    assert "MemoryError" in grade("data = b'x' * (100 << 20)", ASSERTS, max_memory_mb=64)["reason"]
    assert "SyntaxError" in grade("def add(", ASSERTS)["reason"]
    assert grade("print(sum(map(int, input().split())))", STDIO, max_processes=1)["score"] == 1


def test_a_runner_that_only_reports_does_not_hide_a_failure():
    runner = "unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(Add))"
    assert grade(ADD.replace("+", "*"), UNITTEST + runner)["score"] == 0


def test_a_script_imports_its_modules_once_for_all_tests(tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "slow.py").write_text("import os\nimporter = os.getpid()")
    monkeypatch.syspath_prepend(packages)
    source = "import os\nimport slow\nprint(slow.importer == os.getppid())"
    assert grade(source, {"inputs": ["", ""], "outputs": ["True", "True"]}, unsafe=True)["score"] == 1


def test_what_fails_before_the_code_runs_is_no_score(tmp_path, monkeypatch):
    with pytest.raises(SandboxError, match="No module named 'not_installed'"):
        grade(ADD, ["import not_installed", *ASSERTS])
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "slow.py").write_text("import time\ntime.sleep(20)")
    monkeypatch.syspath_prepend(packages)
    with pytest.raises(SandboxError, match=r"before the model's code ran.* limit on time"):
        grade(ADD, ["import slow", *ASSERTS], timeout_s=0.1, unsafe=True)


def test_a_failure_of_the_sandbox_is_no_score(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SandboxError, match="apt install bubblewrap"):
        grade(ADD, ASSERTS)
    assert grade(ADD, ASSERTS, unsafe=True)["score"] == 1


@pytest.mark.parametrize(
    ("response", "prefill", "expected"),
    [
        ("```python\na\n```\n```py\nb\n```\n```\noutput\n```\n```bash\nc\n```", "", "b\n"),
        ("Try ```\na```\n", "", "a"),
        ("1. This:\n   ```Python\r\n   a\n   ```", "", "a\n"),
        ("````python\ns = '''\n```\n'''\n````", "", "s = '''\n```\n'''\n"),
        ("```python\na\n```\n```python\ncut", "", "a\n"),
        ("    return 1\n", "```python\ndef f():\n", "def f():\n    return 1\n"),
        ("no code", "```python\na\n```\n", None),
        ("a = 1", "", None),
    ],
)
def test_the_code_is_the_last_block(response, prefill, expected):
    assert find_code(response, prefill) == expected


@pytest.mark.parametrize(
    ("response", "prompt", "names", "expected"),
    [
        (f"```python\n{ADD}\n```\nUse it:\n```python\nadd(1, 2)\n```", "", ["add"], ADD),
        ("```python\nprint(input())\n```\nThis prints:\n```python\n3\n```", "", [], "print(input())"),
        (ADD, "Write add.", ["add"], ADD),
        (f"{ADD}\n```\nThat is all.\n", "Write add.\n```python\n", ["add"], ADD),
        ("    return a + b\n```", "Complete this.\n```python\ndef add(a, b):\n", ["add"], ADD),
    ],
)
def test_the_code_is_what_the_tests_need_with_or_without_a_fence(response, prompt, names, expected):
    assert find_code(response, "", prompt, names).strip() == expected


def test_a_completion_may_continue_the_prompts_function():
    assert code("    return a + b\n", {"tests": ASSERTS}, prompt="def add(a, b):\n", response="return a + b")["score"]


def test_thinking_is_not_graded():
    assert "no fenced block" in code(f"<think>```python\n{ADD}\n```\n</think>Easy.", {"tests": ASSERTS})["reason"]


@pytest.mark.parametrize(
    ("tests", "phrase"),
    [
        (None, "no tests in the column tests"),
        ([], "run no assert"),
        (["add(1, 2) == 3"], "run no assert"),
        ("def helper():\n    assert add(1, 2)\nprint(1)", "run no assert"),
        (["assert True"], "nothing that the model's code defines"),
        (["assert add(1, 2) = 3"], "neither Python nor JSON"),
        ("def check(candidate):\n    assert candidate()", "column entry_point"),
        ("with patch('builtins.input'):\n    assert add()", "runs in another process"),
        ([1, 2], "should be a list of asserts"),
        ({"input": ["1"], "output": ["1"]}, "need the lists inputs and outputs"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ({"inputs": [[[1]]], "outputs": [1]}, "add fn_name"),
        (CALLS | {"fn_name": "a b"}, "not the name of a function"),
    ],
)
def test_bad_tests_are_an_error_whatever_the_completion(tests, phrase):
    with pytest.raises(ValueError, match=phrase):
        code("", {"tests": tests})


def test_verls_code_sources_score_the_share_that_passes():
    result = by_data_source("taco", "```python\nprint(3)\n```", json.dumps(STDIO))
    assert (result["score"], result["acc"]) == (0.5, False)
