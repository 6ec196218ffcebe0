"""The `rollgrove` command."""

from rollgrove.cli.commands import app, main

__all__ = ["app", "main"]
