"""Tests that are Python statements, as in MBPP and HumanEval. They are only parsed here, and run in the sandbox.

The tests alone decide which names come from the model's code. So that code can't replace `sorted` or `math.isclose`.
"""

import ast
import builtins
import symtable
import sys
from collections.abc import Iterator, Sequence

from rollgrove.sandbox.testing import Suite
from rollgrove.utils.text import excerpt

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SETUP = (*_DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign, ast.AugAssign)
_MODULE_ALIASES = {"np": "numpy", "numpy": "numpy"}


def statement_suite(tests: str | Sequence[str], entry_point: object) -> Suite:
    """Return the suite for a script, in which each statement is a step, or for a list, in which each item is one."""
    steps = [[statement] for statement in _parse(tests)] if isinstance(tests, str) else list(map(_parse, tests))
    steps += [_parse(call) for call in _missing_calls([node for step in steps for node in step], entry_point)]
    module = ast.Module([node for step in steps for node in step], [])
    size = sum(map(_is_test, steps))
    if not size or not _reaches_assert(module):
        raise ValueError("the tests run no assert, so any code would pass them. Write each test as an assert")

    try:
        outside_names = _outside_names(ast.unparse(module))
    except SyntaxError as error:
        raise ValueError(f"the tests are not valid Python: {error.msg}") from None
    modules = _modules_without_import(module, outside_names)
    solution_names = outside_names - modules.keys() - set(dir(builtins)) or _redefined_builtins(module, outside_names)
    if not solution_names:
        raise ValueError("the tests use nothing that the model's code defines, so any code would pass them")
    sources = [("\n".join(map(ast.unparse, step)), _is_test(step)) for step in steps]
    content = {"kind": "statements", "steps": sources, "modules": modules, "solution_names": sorted(solution_names)}
    return Suite(size, content)


def _parse(source: str) -> list[ast.stmt]:
    """Return the statements, without `from solution import f`: the tests get such names in any case."""
    try:
        statements = ast.parse(source.strip()).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"the test {excerpt(source, 100)} is neither Python nor JSON: {error}") from None
    return [node for node in statements if not (isinstance(node, ast.ImportFrom) and node.module == "solution")]


def _is_test(step: Sequence[ast.stmt]) -> bool:
    return any(not isinstance(node, _SETUP) and not _is_docstring(node) for node in step)


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _used_names(nodes: Sequence[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _missing_calls(statements: Sequence[ast.stmt], entry_point: object) -> Iterator[str]:
    """Yield a call of each test function that the tests only define: HumanEval's `check`, and pytest's `test_*`."""
    used_names = _used_names(statements)
    for node in statements:
        if not isinstance(node, ast.FunctionDef) or node.name in used_names:
            continue
        if node.name == "check" and node.args.args:
            if not isinstance(entry_point, str) or not entry_point.strip():
                raise ValueError(
                    "the tests define check, but never call it. Add the call, or name the function to test in the "
                    "column entry_point"
                )
            yield f"check({entry_point})"
        elif node.name == "check" or node.name.startswith("test"):
            if len(node.args.args) > len(node.args.defaults):
                raise ValueError(f"the tests never call {node.name}, which needs arguments. Add the call")
            yield f"{node.name}()"


def _reaches_assert(module: ast.Module) -> bool:
    """Return whether there is an `assert` or a `raise` outside the definitions that nothing uses."""
    used_names = _used_names(module.body)
    used = [node for node in module.body if not isinstance(node, _DEFINITIONS) or node.name in used_names]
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
        if is_call and len(_used_names([node])) == 1:
            return _used_names([node])
    return set()
