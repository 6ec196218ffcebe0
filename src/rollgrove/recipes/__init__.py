"""The built-in recipes: example config files. The first line of each is a comment that summarizes it."""

from importlib.resources import files

from rollgrove.errors import InputError


def names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in files(__name__).iterdir() if file.name.endswith(".yaml"))


def read(name: str) -> str:
    """Return the YAML text of a recipe."""
    if name not in names():
        raise InputError(f"there is no recipe {name!r}. The recipes are {', '.join(names())}.")
    return (files(__name__) / f"{name}.yaml").read_text("utf-8")


def summary(name: str) -> str:
    """Return the one-line description of a recipe."""
    return read(name).splitlines()[0].removeprefix("# ")
