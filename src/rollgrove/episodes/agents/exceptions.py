"""`episode.exception_rewards`: the exceptions of an agent that are the model's fault, and so get a reward."""

import sys
from collections.abc import Iterator, Mapping

from rollgrove.errors import InputError
from rollgrove.utils.text import did_you_mean


def reward_for(error: BaseException, rewards: Mapping[str, float]) -> float | None:
    """Return the reward of the closest named class of `error`, or else of an exception that it wraps."""
    for each in _with_wrapped(error):
        for error_class in type(each).__mro__:
            for name, reward in rewards.items():
                if _is_named(error_class, name):
                    return reward
    return None


def check_exception_names(rewards: Mapping[str, float]) -> None:
    """Raise `InputError` for a name that no exception has. Call this after the agent's module has been imported."""
    classes = _subclasses(BaseException) if rewards else set()
    class_names = sorted({each.__name__ for each in classes})
    for name in rewards:
        if any(_is_named(error_class, name) for error_class in classes):
            continue
        module, class_name = _split_name(name)
        if class_name in class_names:
            raise InputError(
                f"episode.exception_rewards has {name}, but {module} is not an imported module that has {class_name}. "
                f"Correct the module, or write just {class_name}."
            )
        raise InputError(
            f"episode.exception_rewards has {name}, but no exception of that name has been imported."
            f"{did_you_mean(class_name, class_names)} Correct the name, or import the exception at the top of the "
            "agent's file."
        )


def _split_name(name: str) -> tuple[str, str]:
    module, _, class_name = name.replace(":", ".").rpartition(".")
    return module, class_name


def _is_named(error_class: type, name: str) -> bool:
    """A name is the class's own, with or without a module from which it can be imported."""
    module, class_name = _split_name(name)
    if class_name != error_class.__name__:
        return False
    return not module or getattr(sys.modules.get(module), class_name, None) is error_class


def _subclasses(base: type) -> set[type]:
    return {base}.union(*map(_subclasses, base.__subclasses__()))


def _with_wrapped(error: BaseException) -> Iterator[BaseException]:
    """Yield the error, and those that it stands for: its cause (`raise ... from`), and the members of a group."""
    errors = [error]
    for each in errors:
        yield each
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        errors += [wrapped for wrapped in (each.__cause__, *members) if wrapped and wrapped not in errors]
