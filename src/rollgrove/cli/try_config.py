"""`rollgrove try`."""

import contextlib
import json
from typing import Annotated

import typer

from rollgrove.cli.app import app
from rollgrove.cli.arguments import AsJson, CommandWithOverrides, Overrides, Verbose, show_log_if
from rollgrove.utils.command_line import exit_on_error, import_api, output_to_stderr
from rollgrove.utils.text import print_text


@app.command("try", cls=CommandWithOverrides)
def try_config(
    source: Annotated[
        str, typer.Argument(metavar="CONFIG", help="A YAML file, a recipe, or a run: RUN, RUN:STEP or RUN:best.")
    ],
    overrides: Overrides = None,
    prompts: Annotated[
        int | None, typer.Option("--prompts", metavar="N", help="The number of prompts to sample. Default: 8.")
    ] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Sample and score a few groups, and say what to change. Trains and writes nothing."""
    with exit_on_error(), show_log_if(verbose):
        with output_to_stderr() if as_json else contextlib.nullcontext():
            import_api()
            from rollgrove.api import trying

            trial = trying.try_config(source, overrides or (), prompts=prompts)
        if as_json:
            print_text(json.dumps(trial.as_json(), indent=2))
    if trial.failed:
        raise typer.Exit(1)
