"""The Python that runs a program: its command, its environment, and the files that it needs.

It is the trainer's Python, started without its virtual environment and without `.pth` files. So the folder around a
virtual environment stays hidden, and so does a project that is installed in editable mode.
"""

import sys
from pathlib import Path

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def executable() -> Path:
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def command(script: str) -> list[str]:
    return [str(executable()), "-S", "-P", "-B", "-X", "utf8", "-c", script]


def package_folders() -> list[str]:
    folders = [Path(entry) for entry in dict.fromkeys(sys.path)]
    return [str(folder.absolute()) for folder in folders if folder.name in ("site-packages", "dist-packages")]


def library_folders() -> list[str]:
    """Return the folders with the standard library, and with the shared libraries of pyenv, conda or uv."""
    prefixes = (sys.base_prefix, sys.base_exec_prefix)
    return list(dict.fromkeys(str(Path(prefix, name)) for prefix in prefixes for name in ("lib", sys.platlibdir)))


def environment(home: str) -> dict[str, str]:
    """Return all environment variables of a program. None has a value from the user's environment."""
    return {
        "HOME": home,
        "TMPDIR": home,
        "PATH": f"{executable().parent}:/usr/bin:/bin",
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",  # the order of a set must not change a score
        "LD_LIBRARY_PATH": ":".join(library_folders()),
        "LD_ORIGIN_PATH": str(executable().parent),  # the dynamic linker would read this from /proc
        "MALLOC_ARENA_MAX": "1",  # each arena reserves addresses, which are limited
        **dict.fromkeys(_THREAD_VARIABLES, "1"),
    }
