"""Tests that are Python statements, as in MBPP and HumanEval. They are only parsed here, and run in the sandbox.

The tests alone decide which names come from the model's code. So that code can't replace `sorted` or `math.isclose`.
"""

import ast
import builtins
import symtable
import sys
from collections.abc import Sequence

from rollgrove.rewards.builtin.coding.discovery import is_runner_call, missing_calls, used_names
from rollgrove.sandbox.testing import Suite
from rollgrove.utils.text import excerpt

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SETUP = (*_DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign, ast.AugAssign)
_PATCHES = ("patch", "mock.patch", "unittest.mock.patch")
_MODULE_ALIASES = {"np": "numpy", "numpy": "numpy"}


def statement_suite(tests: str | Sequence[str], entry_point: object) -> Suite:
    """Return the suite for a script, in which each statement is a step, or for a list, in which each item is one."""
    steps = [[statement] for statement in _parse(tests)] if isinstance(tests, str) else list(map(_parse, tests))
    steps += [_parse(call) for call in missing_calls([node for step in steps for node in step], entry_point)]
    module = ast.Module([node for step in steps for node in step], [])
    size = sum(map(_is_test, steps))
    if not size or not _reaches_assert(module):
        raise ValueError("the tests run no assert, so any code would pass them. Write each test as an assert")
    _refuse_patches(module)

    try:
        outside_names = _outside_names(ast.unparse(module))
    except SyntaxError as error:
        raise ValueError(f"the tests are not valid Python: {error.msg}") from None
    modules = _modules_without_import(module, outside_names)
    solution_names = outside_names - modules.keys() - set(dir(builtins)) or _redefined_builtins(module, outside_names)
    if not solution_names:
        raise ValueError("the tests use nothing that the model's code defines, so any code would pass them")
    preamble = [node for node in module.body if isinstance(node, ast.Import | ast.ImportFrom) or _is_data_class(node)]
    imports = [f"import {name} as {alias}" for alias, name in modules.items()]
    content = {
        "kind": "statements",
        "preamble": "\n".join([_source(preamble), *imports]),
        "shared_classes": [node.name for node in preamble if isinstance(node, ast.ClassDef)],
        "solution_names": sorted(solution_names),
        "sees_changes": _inspects_an_argument(module),
        "steps": [(_source([node for node in step if node not in preamble]), _is_test(step)) for step in steps],
    }
    return Suite(size, content, frozenset(solution_names))


def _source(statements: Sequence[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))


def _parse(source: str) -> list[ast.stmt]:
    """Return the statements, without calls such as `unittest.main()`, and without `from solution import f`."""
    try:
        statements = ast.parse(source.strip()).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"the test {excerpt(source, 100)} is neither Python nor JSON: {error}") from None
    return [node for node in statements if not _imports_solution(node) and not is_runner_call(node)]


def _imports_solution(node: ast.stmt) -> bool:
    """The tests get the code's names in any case. An import under another name stays, and fails with an error."""
    return (
        isinstance(node, ast.ImportFrom) and node.module == "solution" and not any(name.asname for name in node.names)
    )


def _is_data_class(node: ast.stmt) -> bool:
    """Return whether this is a class such as LeetCode's `ListNode`, which the code may use. It holds no solution."""
    if not isinstance(node, ast.ClassDef) or node.bases:
        return False
    methods = [each for each in node.body if isinstance(each, ast.FunctionDef) and each.name.startswith("__")]
    return all(
        (each in methods and each.name != "__call__") or isinstance(each, ast.AnnAssign) or _is_docstring(each)
        for each in node.body
    )


def _inspects_an_argument(module: ast.Module) -> bool:
    """Return whether a test checks what a call has left in a variable, as in `k = f(items); assert items[:k] == [1]`.

    Other tests keep their own copy. Or the code could pass `assert f(items) == sorted(items)` by emptying the list.
    """
    calls = {node for node in ast.walk(module) if isinstance(node, ast.Call) and not _is_builtin_call(node)}
    values = [value for call in calls for value in (*call.args, *(keyword.value for keyword in call.keywords))]
    passed = {value.id for value in values if isinstance(value, ast.Name)}
    for node in ast.walk(module):
        operands = _compared_values(node)
        for operand in operands:
            inner_calls = [each for each in ast.walk(operand) if each in calls]
            others = [other for other in operands if other is not operand]
            is_bare = isinstance(operand, ast.Name) and all(isinstance(other, ast.Name) for other in others)
            if (used_names([operand]) - used_names(inner_calls)) & passed and (is_bare or not used_names(others)):
                return True
    return False


def _compared_values(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Compare):
        return [node.left, *node.comparators]
    return node.args[:2] if isinstance(node, ast.Call) and _is_assertion(node.func) else []


def _is_builtin_call(call: ast.Call) -> bool:
    return _is_assertion(call.func) or (isinstance(call.func, ast.Name) and hasattr(builtins, call.func.id))


def _is_test(step: Sequence[ast.stmt]) -> bool:
    return any(not isinstance(node, _SETUP) and not _is_docstring(node) for node in step)


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _refuse_patches(module: ast.Module) -> None:
    for node in ast.walk(module):
        if isinstance(node, ast.Call) and node.args and ast.unparse(node.func) in _PATCHES:
            target = getattr(node.args[0], "value", None)
            if isinstance(target, str) and "." in target and target != "sys.stdout":
                raise ValueError(
                    f"the tests patch {excerpt(target, 60)}, but the model's code runs in another process, so right "
                    "code would fail. Pass the value as an argument, or use inputs and outputs"
                )


def _reaches_assert(module: ast.Module) -> bool:
    """Return whether there is an `assert` or a `raise` outside the definitions that nothing uses."""
    names = used_names(module.body)
    used = [node for node in module.body if not isinstance(node, _DEFINITIONS) or node.name in names]
    return any(_is_assertion(each) for node in used for each in ast.walk(node))


def _is_assertion(node: ast.AST) -> bool:
    is_library_assert = isinstance(node, ast.Attribute) and node.attr.startswith("assert")  # as in numpy.testing
    return is_library_assert or isinstance(node, ast.Assert | ast.Raise)


def _outside_names(source: str) -> set[str]:
    """Return the global names that the tests use, but don't define."""
    top = symtable.symtable(source, "tests", "exec")
    names = set()
    scopes = [top]
    for scope in scopes:
        scopes += scope.get_children()
        names |= {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return names - {symbol.get_name() for symbol in top.get_symbols() if symbol.is_assigned() or symbol.is_imported()}


def _modules_without_import(module: ast.Module, outside_names: set[str]) -> dict[str, str]:
    """Return the modules that the tests use but don't import, as MBPP's use `math`, by their names in the tests."""
    owners = [node.value for node in ast.walk(module) if isinstance(node, ast.Attribute)]
    names = {owner.id for owner in owners if isinstance(owner, ast.Name)} & outside_names
    known_names = sorted(name for name in names if name in sys.stdlib_module_names or name in _MODULE_ALIASES)
    return {name: _MODULE_ALIASES.get(name, name) for name in known_names}


def _redefined_builtins(module: ast.Module, outside_names: set[str]) -> set[str]:
    """Return the function to test, if it has a built-in's name, such as `sum`. It is the first that gets literals."""
    for node in ast.walk(module):
        is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in outside_names
        if is_call and len(used_names([node])) == 1:
            return used_names([node])
    return set()
