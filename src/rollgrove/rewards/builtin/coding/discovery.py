"""Find the tests that a script only defines, as a test runner would: HumanEval's `check`, and those named `test*`."""

import ast
from collections.abc import Iterator, Sequence

_RUNNERS = ("unittest.main", "pytest.main")


def used_names(nodes: Sequence[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def is_runner_call(node: ast.stmt) -> bool:
    """Return whether a statement starts a test runner, which would report a failure but not raise it."""
    attributes = [each for each in ast.walk(node) if isinstance(each, ast.Attribute) and each.attr == "main"]
    return any(ast.unparse(each) in _RUNNERS for each in attributes)


def missing_calls(statements: Sequence[ast.stmt], entry_point: object) -> Iterator[str]:
    """Yield a statement that runs each test which the statements don't run themselves."""
    names = used_names(statements)
    for node in statements:
        if isinstance(node, ast.ClassDef):
            yield from _method_calls(node, is_used=node.name in names)
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or node.name in names:
            continue
        elif node.name == "check" and node.args.args:
            if not isinstance(entry_point, str) or not entry_point.strip():
                raise ValueError(
                    "the tests define check, but never call it. Add the call, or name the function to test in the "
                    "column entry_point"
                )
            yield f"check({entry_point})"
        elif node.name == "check" or node.name.startswith("test"):
            yield _call(node)


def _method_calls(node: ast.ClassDef, is_used: bool) -> Iterator[str]:
    is_unittest = any(ast.unparse(base).endswith("TestCase") for base in node.bases)
    if not is_unittest and (is_used or not node.name.startswith("Test")):
        return
    for method in node.body:
        if not isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        if is_unittest and method.name.startswith("test"):
            yield f"import unittest; unittest.TestSuite([{node.name}({method.name!r})]).debug()"
        elif method.name.startswith("test"):
            yield _call(method, owner=f"{node.name}().")
        elif method.name == "setup_method":
            raise ValueError("the tests have setup_method, which only pytest calls. Call it in each test")


def _call(function: ast.FunctionDef | ast.AsyncFunctionDef, owner: str = "") -> str:
    if len(function.args.args) > bool(owner) + len(function.args.defaults):
        raise ValueError(f"the tests never call {function.name}, which needs arguments. Add the call")
    call = f"{owner}{function.name}()"
    return f"import asyncio; asyncio.run({call})" if isinstance(function, ast.AsyncFunctionDef) else call
