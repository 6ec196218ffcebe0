"""Import the function that a config entry names."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import pkgutil
import sys
import traceback
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import rollgrove.rewards
from rollgrove.config import FROM_PYTHON
from rollgrove.errors import InputError
from rollgrove.rewards.outcomes import user_traceback
from rollgrove.utils.text import did_you_mean, error_summary

_file_modules: dict[tuple[Path, bytes], ModuleType] = {}
"""The modules that `_import_file` has made, by their file's path and code."""
_user_folders: list[Path] = []
"""The folders of those files."""


class ImportFailure(InputError):
    """An error that the user's file has raised on import. The message is one line, and the error is `__cause__`."""

    @property
    def traceback(self) -> str:
        return user_traceback(self.__cause__ or self)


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

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker inherits an import path with all of the user's folders, so it must know them before its first import.
        return _unpickle_reference, (astuple(self), _user_folders)

    def _import(self) -> ModuleType:
        try:
            if self.source is None:
                return _import_module(self.location)
            return _import_file(Path(self.location), self.source)
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.location]
            line = f" (line {frames[-1].lineno})" if frames else ""
            raise ImportFailure(
                f"{self.key} has {self.spec}, but importing it fails{line}: {error_summary(error)}"
            ) from error


def _unpickle_reference(fields: tuple[Any, ...], user_folders: list[Path]) -> FunctionRef:
    _user_folders.extend([folder for folder in user_folders if folder not in _user_folders])
    return FunctionRef(*fields)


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
    key = (path.absolute(), source)
    if key not in _file_modules:
        _prefer_neighbours_in(path.parent)
        name = _module_name(*key)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        _file_modules[key] = module
    return _file_modules[key]


def _module_name(path: Path, source: bytes) -> str:
    """Return the name under which `import` would find the file, or else a unique name.

    A process that the file's code starts, with `multiprocessing` or joblib, imports its functions by that name.
    """
    name = path.stem
    earlier_versions = [module for (other_path, _), module in _file_modules.items() if other_path == path]
    is_free = name not in sys.modules or sys.modules[name] in earlier_versions
    if is_free and name.isidentifier() and name not in sys.builtin_module_names:
        importlib.invalidate_caches()
        spec = importlib.machinery.PathFinder.find_spec(name)
        if spec and spec.origin and Path(spec.origin).absolute() == path:
            return name
    return f"rollgrove_user_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"


def _prefer_neighbours_in(folder: Path) -> None:
    """Make imports find the modules in `folder`, also if another of the user's folders has some with the same names.

    Two reward files may each have their own `utils.py`. An installed package of that name still comes first.
    """
    add_to_import_path(folder)
    if folder.absolute() not in _user_folders:
        _user_folders.append(folder.absolute())
    own_names = _module_names_in(folder)
    for other in _user_folders:
        if other == folder.absolute() or str(other) not in sys.path:
            continue
        shared_names = own_names & _module_names_in(other)
        if not shared_names:
            continue
        sys.path.remove(str(other))
        sys.path.append(str(other))
        for name, module in sys.modules.copy().items():  # another thread may be importing
            if name.partition(".")[0] not in shared_names:
                continue
            is_neighbour = Path(getattr(module, "__file__", None) or "").is_relative_to(other)
            if is_neighbour and module not in _file_modules.values():
                del sys.modules[name]


def _module_names_in(folder: Path) -> set[str]:
    return {module.name for module in pkgutil.iter_modules([str(folder)])}
