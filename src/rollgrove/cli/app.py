"""The `rollgrove` command itself, to which the other modules of this package add their subcommands."""

from typing import Annotated

import typer

import rollgrove
from rollgrove.utils.text import print_text

app = typer.Typer(
    help="Reinforcement learning for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(requested: bool) -> None:
    if requested:
        print_text(f"rollgrove {rollgrove.__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="rollgrove")
