"""Send a reward to a worker together with the settings that the script has made in the reward's module.

A function from an imported module is pickled as its name, and the worker imports the module again. Without this, a line
such as `rewards.THRESHOLD = 0.9` in the script would have no effect there.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rollgrove.rewards.source_text import find_source


@dataclass(frozen=True)
class WithModuleGlobals:
    """An object that unpickles as `function`, and sets the globals with plain data that the function reads."""

    function: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        module_globals = find_source(self.function).module_globals
        # cloudpickle itself sends the globals of the script.
        values = {key: value for key, value in module_globals.items() if key[0] != "__main__" and _is_plain(value)}
        return _set_globals, (self.function, values)


def _set_globals(function: Callable[..., Any], values: Mapping[tuple[str, str], Any]) -> Callable[..., Any]:
    for (module_name, name), value in values.items():
        module = sys.modules.get(module_name)
        if module is None:
            continue
        present = getattr(module, name, None)
        if not _is_plain(present) or present != value:  # an equal one stays, since other modules may share the object
            setattr(module, name, value)
    return function


def _is_plain(value: Any, depth: int = 8) -> bool:
    if type(value) is dict:
        value = [*value, *value.values()]
    if type(value) in (list, tuple, set, frozenset):
        return depth > 0 and all(_is_plain(item, depth - 1) for item in value)
    return type(value) in (str, bytes, int, float, bool, type(None))
