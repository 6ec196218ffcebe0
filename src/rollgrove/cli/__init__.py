"""The `rollgrove` command.

Slow imports, such as torch, are inside the functions, so that `--help` and errors in the config appear at once.
"""

from rollgrove.cli import commands, compare, export, plan, serve, try_config  # noqa: F401 (each adds its subcommands)
from rollgrove.cli.app import app, main

__all__ = ["app", "main"]
