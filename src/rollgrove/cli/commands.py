"""The subcommands that only pass on their arguments. A recipe is a built-in example config."""

import contextlib
import json
from pathlib import Path
from typing import Annotated

import typer

from rollgrove import recipes
from rollgrove.cli.app import app
from rollgrove.cli.arguments import (
    AsJson,
    BranchFrom,
    Command,
    CommandWithOverrides,
    Overrides,
    PassThroughCommand,
    Source,
    Verbose,
    show_log_if,
)
from rollgrove.utils.command_line import exit_on_error, import_api, output_to_stderr
from rollgrove.utils.text import print_text


@app.command(cls=CommandWithOverrides)
def train(
    source: Source, overrides: Overrides = None, branch_from: BranchFrom = None, verbose: Verbose = False
) -> None:
    """Train a model. To resume a run, repeat the command with the same output."""
    from rollgrove.config import load_config

    with exit_on_error(), show_log_if(verbose):
        config = load_config(source, overrides or ())
        import_api()
        from rollgrove.api.training import train_with_objects
        from rollgrove.preflight.notices import source_run_notices
        from rollgrove.preflight.user_objects import UserObjects

        notices = source_run_notices(source, config, branch_from)
        train_with_objects(config, UserObjects(notices=notices, branch_from=branch_from))


@app.command("eval", cls=CommandWithOverrides)
def evaluate(
    source: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG", help="A YAML file, a recipe, a model's folder, or a run: RUN, RUN:STEP or RUN:best."
        ),
    ],
    overrides: Overrides = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Evaluate a model, or the result of a run, on data.eval."""
    with exit_on_error(), show_log_if(verbose):
        with output_to_stderr() if as_json else contextlib.nullcontext():
            import_api()
            from rollgrove import api

            result = api.evaluate(source, overrides or ())
        if as_json:
            print_text(json.dumps({"path": str(result.path), **result.scores}, indent=2))


@app.command(cls=Command)
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Default: report.html in the run's folder, or here for several runs."),
    ] = None,
) -> None:
    """Write an HTML report of one run, or a comparison of several."""
    from rollgrove.monitor.report.page import write_report
    from rollgrove.runs.folder import RunFolder

    with exit_on_error():
        runs = list(dict.fromkeys(runs))  # without duplicates
        if output is None:
            folder = runs[0] if len(runs) == 1 else Path()
            output = RunFolder(folder).report
        write_report(runs, output)
        print_text(str(output.absolute()))


@app.command(cls=PassThroughCommand)
def verl(context: typer.Context) -> None:
    """Run a launch script of verl or TTRL without changing it."""
    from rollgrove.compat.verl.script import main

    main(context.args)


@app.command("recipes", cls=Command)
def show_recipes(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the built-in recipes, or print one to start from."""
    with exit_on_error():
        if name:
            print_text(recipes.read(name).rstrip())
        else:
            print_text("\n".join(f"{recipe:<18}{recipes.summary(recipe)}" for recipe in recipes.names()))


@app.command()
def doctor() -> None:
    """Print versions, devices and known conflicts, for a bug report. It prints no secrets."""
    from rollgrove.cli.doctor import diagnosis

    with exit_on_error():
        print_text(diagnosis())
