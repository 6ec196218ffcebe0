"""Find the source text that a user's function consists of, and the plain values that it refers to.

A function's text includes that of the helpers and constants which it names, but not the rest of its file. So an edit to
a script's other lines, such as its number of steps, does not count as a change of the reward.
"""

import argparse
import ast
import contextlib
import functools
import hashlib
import inspect
import linecache
import numbers
import re
import sys
import sysconfig
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SCALARS = (str, bytes, int, float, PurePath, type(None))
# The `repr` of these shows their value. So does that of an array or a tensor.
_VALUES = (re.Pattern, Enum, numbers.Number, range)
# Of a larger container, such as a dataset or a cache, only this many items are compared, at this many levels.
_MAX_ITEMS = 100
_MAX_DEPTH = 3
_MAX_INT_BITS = 2000  # Python refuses to print an integer with too many digits

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def digest(value: object) -> str:
    """Return a short hash of the `repr` of a value."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


@dataclass
class FunctionSource:
    """What `find_source` has found. Every list is in an order that is the same in each process."""

    texts: list[str] = field(default_factory=list)
    """The source text, with the numbers and strings that a `functools.partial` binds. Empty if Python has no source."""
    bound_values: list[Any] = field(default_factory=list)
    """The numbers and strings in closures, defaults and attributes. They tell `make(1)` from `make(2)`."""
    state: list[Any] = field(default_factory=list)
    """The values that may differ each time that the same program starts, such as globals and lists."""
    module_globals: dict[tuple[str, str], Any] = field(default_factory=dict)
    """The globals that the text names, except functions, classes and modules, by (module name, name)."""


def find_source(function: Callable[..., Any]) -> FunctionSource:
    """Return the source of a function, a partial, a method, a callable object or a class."""
    linecache.checkcache()
    search = _Search()
    # A function may refer to any object, and one such as a lazy proxy raises as soon as its type is asked for.
    with contextlib.suppress(Exception):
        search.visit(function)
    return search.found


class _Search:
    def __init__(self) -> None:
        self.found = FunctionSource()
        self._visited: dict[int, object] = {}  # it holds the objects, so that their ids are not used again

    def visit(self, item: Any) -> None:
        if id(item) in self._visited:
            return
        self._visited[id(item)] = item
        if isinstance(item, functools.partial):
            self._visit_partial(item)
        elif isinstance(item, MethodType):
            if not _is_rollgroves(item.__func__):
                self.visit(item.__func__)
                self.visit(item.__self__)
        elif isinstance(item, FunctionType):
            self._visit_function(item)
        elif isinstance(item, type):
            self._visit_class(item)
        else:
            self._visit_object(item)

    def _visit_partial(self, partial: functools.partial[Any]) -> None:
        self.visit(partial.func)
        for name, value in [*enumerate(partial.args), *partial.keywords.items()]:
            if _is_constant(value):
                self.found.texts.append(f"{name}={value!r}")
            self._add_bound_value(value)

    def _visit_function(self, function: FunctionType) -> None:
        values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # the name has not been assigned
                values.append(cell.cell_contents)
        if _is_rollgroves(function):  # a built-in reward, or a wrapper around the user's function
            self._visit_wrapped(values)
            return

        code = function.__code__
        file = _source_file(code.co_filename, function.__globals__)
        node = file.find_function(code)
        if node is None:
            self.found.state.append(hash(code))  # this at least tells two such functions of one process apart
        else:
            self.found.texts.append(file.text(node))
            if not code.co_filename.startswith(_LIBRARY_FOLDERS):
                local_names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
                self._visit_globals(node, function.__globals__, local_names)
        for value in values:
            self._add_bound_value(value)

    def _visit_class(self, cls: type) -> None:
        for base in filter(lambda base: not _is_library(base), cls.__mro__):
            if not _is_rollgroves(base):
                with contextlib.suppress(OSError, TypeError, SyntaxError):  # in a notebook, only methods have source
                    self.found.texts.append(textwrap.dedent(inspect.getsource(base)))
            for member in vars(base).values():
                if isinstance(member, staticmethod | classmethod):
                    member = member.__func__
                if isinstance(member, FunctionType):
                    self.visit(member)

    def _visit_object(self, instance: object) -> None:
        attributes = _attributes(instance)
        if _is_rollgroves(type(instance)):  # such as the TRL front end's wrapper of a reward
            self._visit_wrapped(attributes.values())
        elif _is_library(type(instance)):  # such as the result of `functools.cache`
            self._visit_wrapped([attributes.get("__wrapped__")])
        else:
            self.visit(type(instance))
            for value in attributes.values():
                self._add_bound_value(value)

    def _visit_wrapped(self, values: Iterable[Any]) -> None:
        for value in filter(callable, values):
            self.visit(value)

    def _visit_globals(self, node: ast.AST, namespace: dict[str, Any], local_names: set[str]) -> None:
        """Follow the global names in `node`, and those of the form `module.name`."""
        for part in ast.walk(node):
            if isinstance(part, ast.Name) and part.id not in local_names:
                self._visit_global(namespace, part.id)
            elif isinstance(part, ast.Attribute) and isinstance(part.value, ast.Name):
                module = namespace.get(part.value.id)
                if isinstance(module, ModuleType) and not _is_library(module) and not _is_rollgroves(module):
                    self._visit_global(vars(module), part.attr)

    def _visit_global(self, namespace: dict[str, Any], name: str) -> None:
        key = (str(namespace.get("__name__")), name)
        if name not in namespace or key in self.found.module_globals or isinstance(namespace[name], ModuleType):
            return
        value = namespace[name]
        if callable(value):
            self.found.state.append(_summary(value))
            if not (isinstance(value, FunctionType) and _is_library(value)):
                self.visit(value)
            return

        if _is_rollgroves(type(value)):  # such as the trainer: its arguments are settings, and some of them may change
            return

        self.found.module_globals[key] = value
        self.found.state.append(_summary(value))
        if not _is_library(type(value)):
            self.visit(type(value))
        file = _source_file(str(namespace.get("__file__")), namespace)
        for statement in file.assignments(name):
            self.found.texts.append(file.text(statement))
            self._visit_globals(statement, namespace, local_names=set())

    def _add_bound_value(self, value: Any) -> None:
        if _is_constant(value):
            self.found.bound_values.append(value)
            return
        self.found.state.append(_summary(value))
        if callable(value):
            self.visit(value)
        elif isinstance(value, list | tuple | dict):  # such as the parts of a combined reward
            items = list(value.values() if isinstance(value, dict) else value)
            self._visit_wrapped(items[:_MAX_ITEMS])


class _SourceFile:
    """The parsed text of a file or a notebook cell. It is empty if there is none."""

    def __init__(self, source: str) -> None:
        self._lines = source.split("\n")
        try:
            with warnings.catch_warnings(action="ignore"):  # the import has already shown them
                self._tree = ast.parse(source)
        except (SyntaxError, ValueError):
            self._tree = ast.parse("")

    def find_function(self, code: CodeType) -> ast.stmt | ast.Lambda | None:
        """Return the `def` or the `lambda` from which `code` was compiled."""
        lambdas = []
        for node in ast.walk(self._tree):
            if isinstance(node, _Definition) and (node.name, _first_line(node)) == (code.co_name, code.co_firstlineno):
                return node
            if isinstance(node, ast.Lambda) and ("<lambda>", node.lineno) == (code.co_name, code.co_firstlineno):
                lambdas.append(node)
        # Several lambdas can share a line. Take the innermost one that has all places which a traceback could mark.
        places = [
            (line, column) for line, _, column, end_column in code.co_positions() if line and column and end_column
        ]
        enclosing = [node for node in lambdas if all(_contains(node.body, place) for place in places)]
        return enclosing[-1] if enclosing else next(iter(lambdas), None)

    def assignments(self, name: str) -> Iterator[ast.stmt]:
        """Yield the top-level statements that assign to `name`, or to one of its items or attributes."""
        for statement in self._tree.body:
            targets: list[ast.expr] = []
            if isinstance(statement, ast.Assign):
                targets = statement.targets
            elif isinstance(statement, ast.AnnAssign | ast.AugAssign):
                targets = [statement.target]
            if any(isinstance(part, ast.Name) and part.id == name for target in targets for part in ast.walk(target)):
                yield statement

    def text(self, node: ast.stmt | ast.Lambda) -> str:
        if isinstance(node, ast.Lambda):
            return ast.get_source_segment("\n".join(self._lines), node) or ""
        return textwrap.dedent("\n".join(self._lines[_first_line(node) - 1 : node.end_lineno]))


def _source_file(file_name: str, namespace: dict[str, Any]) -> _SourceFile:
    return _parse("".join(linecache.getlines(file_name, namespace)))


@functools.lru_cache(maxsize=16)
def _parse(source: str) -> _SourceFile:
    return _SourceFile(source)


def _first_line(node: ast.stmt) -> int:
    if isinstance(node, _Definition) and node.decorator_list:
        return node.decorator_list[0].lineno
    return node.lineno


def _contains(node: ast.expr, place: tuple[int, int]) -> bool:
    return (node.lineno, node.col_offset) <= place < (node.end_lineno or 0, node.end_col_offset or 0)


def _module_name(item: Any) -> str:
    return item.__name__ if isinstance(item, ModuleType) else str(item.__module__)


def _is_rollgroves(item: Any) -> bool:
    # `functools.wraps` changes a function's `__module__`, but not its globals.
    name = item.__globals__.get("__name__") if isinstance(item, FunctionType) else _module_name(item)
    return str(name).partition(".")[0] == "rollgrove"


def _is_library(item: Any) -> bool:
    """Return whether a module, class or function is part of Python or of an installed package, except rollgrove."""
    name = _module_name(item)
    if name.partition(".")[0] == "rollgrove":
        return False
    file_name = str(getattr(sys.modules.get(name), "__file__", None))
    return name.partition(".")[0] in sys.stdlib_module_names or file_name.startswith(_LIBRARY_FOLDERS)


def _attributes(instance: object) -> dict[str, Any]:
    """Return an object's own attributes, without running its `__getattr__`."""
    try:
        return dict(object.__getattribute__(instance, "__dict__"))
    except AttributeError:
        return {}


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    if isinstance(value, int):
        return value.bit_length() < _MAX_INT_BITS
    return isinstance(value, _SCALARS)


def _summary(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Return the plain values in a container or a settings object, the name of a function, or else the type's name."""
    if _is_constant(value):
        return value
    if isinstance(value, BuiltinFunctionType):  # such as `max`, or the method `search` of a pattern
        return value.__qualname__, _summary(value.__self__, depth=0)
    if isinstance(value, FunctionType | type):
        return value.__qualname__
    if not isinstance(value, int) and (isinstance(value, _VALUES) or hasattr(type(value), "tolist")):
        return repr(value)
    if depth and isinstance(value, set | frozenset):
        return sorted(ascii(_summary(item, depth - 1)) for item in value)
    if depth and isinstance(value, dict):
        return _summary(list(value.items()), depth + 1)
    if depth and isinstance(value, list | tuple):
        return len(value), [_summary(item, depth - 1) for item in value[:_MAX_ITEMS]]
    is_settings = is_dataclass(value) or isinstance(value, SimpleNamespace | argparse.Namespace)
    if depth and (is_settings or not _is_library(type(value))):
        return _summary(_attributes(value), depth - 1)
    return type(value).__name__
