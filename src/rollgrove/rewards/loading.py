"""Import the function that a config entry names."""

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
    """A picklable reference to a function. Calling the reference imports the function, in any process."""

    key: str
    """The config key that names the function, for error messages."""
    spec: str
    """The function as the config names it, such as `rewards.py:score`."""
    location: str
    """The path of a Python file, or the name of a module."""
    source: bytes | None
    """The file's code when the run started, so that a later edit can't change the run. None for a module."""

    def __call__(self, *, allow_class: bool = False) -> Callable[..., Any]:
        module = self._import()
        name = self.spec.rpartition(":")[2]
        function: Callable[..., Any] | None = getattr(module, name, None)
        if not callable(function) or (isinstance(function, type) and not allow_class):
            hint = did_you_mean(name, [other for other, value in vars(module).items() if callable(value)])
            raise InputError(f"{self.key} has {self.spec}, but {self.location} has no function {name}.{hint}")
        return function

    def _import(self) -> ModuleType:
        try:
            if self.source is None:
                return _import_module(self.location)
            return _import_file(Path(self.location), self.source)
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.location]
            line = f" (line {frames[-1].lineno})" if frames else ""
            raise InputError(
                f"{self.key} has {self.spec}, but importing it fails{line}: {error_summary(error)}"
            ) from error


def locate_function(key: str, spec: str) -> FunctionRef:
    """Return a reference to the function that `spec` names, without importing it.

    `spec` is the name of a built-in reward, `file.py:function` or `package.module:function`. `key` is the config key
    that holds it, for error messages.
    """
    location, _, name = spec.rpartition(":")
    if location == FROM_PYTHON:
        raise InputError(f"this run's function {name} was a Python object. Pass it again, or name a file in {key}.")
    if not location and name.endswith(".py"):
        raise InputError(f"{key} has {spec}, which is a file. Name the function in it too, as {spec}:function.")
    builtin_names = rollgrove.rewards.__all__
    if not location and name not in builtin_names:
        raise InputError(
            f"{key} has {spec}, which is not built in.{did_you_mean(name, builtin_names)} The built-in rewards are "
            f"{', '.join(builtin_names)}; name your own as file.py:function or package.module:function."
        )

    source = None
    if location.endswith(".py"):
        try:
            source = Path(location).read_bytes()
        except OSError:
            raise InputError(
                f"{key} has {spec}, but there is no file {location} (the working directory is {Path.cwd()})."
            ) from None
    return FunctionRef(key, spec, location or rollgrove.rewards.__name__, source)


def add_to_import_path(folder: Path) -> None:
    """Append `folder` to `sys.path`, unless it is already there."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_module(name: str) -> ModuleType:
    add_to_import_path(Path.cwd())  # `python -m` searches the working directory, and users expect the same of a command
    return importlib.import_module(name)


def _import_file(path: Path, source: bytes) -> ModuleType:
    """Run `source` as a module, which can import the files next to `path`. All entries for a file share the module."""
    name = f"rollgrove_user_{hashlib.sha256(bytes(path.absolute()) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        add_to_import_path(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
