"""Calling the reward functions, tools and environment methods of a TRL script.

Synchronous functions run on the script's own thread, as they do under TRL. So they may keep state, and they may use
signals, as math-verify does.
"""

import inspect
from collections.abc import Callable
from typing import Any

from rollgrove.utils.runtime import on_callers_thread

Function = Callable[..., Any]


async def call_user_function(function: Function, /, **kwargs: Any) -> Any:
    """Call a sync or async function on the script's thread, and return its result."""
    result = await on_callers_thread(function, **kwargs)
    if inspect.isawaitable(result):
        return await result
    return result


def accepted_kwargs(function: Function, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `kwargs` that the function's signature accepts."""
    parameters = inspect.signature(function).parameters
    accepts_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in kwargs.items() if accepts_any_keyword or name in parameters}
