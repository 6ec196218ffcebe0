"""The `rollgrove` command. Heavy imports wait until the config has been read."""

import contextlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import Annotated

import typer

from rollgrove import recipes
from rollgrove.errors import InputError, Interrupted, RunError
from rollgrove.runs.console import say

app = typer.Typer(
    help="Reinforcement learning for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Source = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or the name of a built-in recipe.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.lr=1e-5.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]


@app.command()
def train(source: Source, overrides: Overrides = None) -> None:
    """Train a model. The same command with the same output resumes."""
    from rollgrove.config import load_config

    with _exit_status():
        config = load_config(source, overrides or ())
        from rollgrove import api

        api.train(config)


@app.command()
def plan(source: Source, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Check everything and say what would happen. Loads no weights."""
    from rollgrove.config import load_config

    with _exit_status():
        config = load_config(source, overrides or ())
        with _output_to_stderr():
            from rollgrove.describe import describe_training
            from rollgrove.given import Given
            from rollgrove.preflight import preflight

            checked = preflight(config, Given())
        say(json.dumps(checked.as_json(), indent=2) if as_json else describe_training(checked))


@app.command("eval")
def evaluate(
    source: Annotated[
        str, typer.Argument(metavar="CONFIG", help="A YAML file, a recipe, a run folder or a model folder.")
    ],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Score a model, or a run's result, on data.eval."""
    with _exit_status():
        with _output_to_stderr() if as_json else contextlib.nullcontext():
            from rollgrove import api

            result = api.evaluate(source, overrides or ())
        if as_json:
            say(json.dumps({"path": str(result.path), **result.scores}, indent=2))


@app.command("recipes")
def show_recipes(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the built-in recipes, or print one to start from."""
    with _exit_status():
        listing = (f"{recipe:<18}{recipes.summary(recipe)}" for recipe in recipes.names())
        say(recipes.read(name).rstrip() if name else "\n".join(listing))


@contextlib.contextmanager
def _exit_status() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError) as error:
        say("error: " + str(error).replace("\n", "\n       "), error=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except Interrupted as stop:
        say(f"Stopped by {stop}.", error=True)
        raise typer.Exit(128 + stop.signum) from None
    except KeyboardInterrupt:
        raise typer.Exit(128 + signal.SIGINT) from None
    except Exception:
        say(traceback.format_exc(), error=True)
        raise typer.Exit(1) from None


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Whatever the user's code prints, even from C, must not mix with the result."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def main() -> None:
    app(prog_name="rollgrove")
