"""Finding the function that a config entry names."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import rollgrove.rewards
from rollgrove.config import FROM_PYTHON
from rollgrove.errors import InputError
from rollgrove.utils.text import did_you_mean, error_summary


@dataclass(frozen=True)
class FunctionRef:
    """A function by name. Calling this loads it, in any process."""

    key: str
    spec: str
    place: str
    source: bytes | None
    """A file's code as it was at the start, so that a later edit can't give one run two rewards."""

    def __call__(self, *, classes: bool = False) -> Callable[..., Any]:
        name = self.spec.rpartition(":")[2]
        try:
            module = _import_module(self.place) if self.source is None else _import_file(Path(self.place), self.source)
        except (Exception, SystemExit) as error:
            lines = [
                f" (line {f.lineno})" for f in traceback.extract_tb(error.__traceback__) if f.filename == self.place
            ]
            raise InputError(
                f"{self.key} has {self.spec}, but importing it fails{''.join(lines[-1:])}: {error_summary(error)}"
            ) from error
        function: Callable[..., Any] | None = getattr(module, name, None)
        if not callable(function) or (isinstance(function, type) and not classes):
            hint = did_you_mean(name, [other for other, value in vars(module).items() if callable(value)])
            raise InputError(f"{self.key} has {self.spec}, but {self.place} has no function {name}.{hint}")
        return function


def locate_function(key: str, spec: str) -> FunctionRef:
    """`spec` is a built-in's name, `file.py:function` or `package.module:function`. `key` is for messages."""
    place, _, name = spec.rpartition(":")
    if place == FROM_PYTHON:
        raise InputError(f"this run's function {name} was a Python object. Pass it again, or name a file in {key}.")
    if not place and name.endswith(".py"):
        raise InputError(f"{key} has {spec}, which is a file. Name the function in it too, as {spec}:function.")
    if not place and name not in (built_in := rollgrove.rewards.__all__):
        raise InputError(
            f"{key} has {spec}, which is not built in.{did_you_mean(name, built_in)} The built-in rewards are "
            f"{', '.join(built_in)}; name your own as file.py:function or package.module:function."
        )
    try:
        source = Path(place).read_bytes() if place.endswith(".py") else None
    except OSError:
        raise InputError(f"{key} has {spec}, but there is no file {place} (looked from {Path.cwd()}).") from None
    return FunctionRef(key, spec, place or rollgrove.rewards.__name__, source)


def import_also_from(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_module(name: str) -> ModuleType:
    import_also_from(Path.cwd())  # `python -m` would search there, and users expect the same of a command
    return importlib.import_module(name)


def _import_file(path: Path, source: bytes) -> ModuleType:
    """One module for all entries that name this file. It can import its neighbours."""
    name = f"rollgrove_user_{hashlib.sha256(bytes(path.absolute()) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        import_also_from(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
