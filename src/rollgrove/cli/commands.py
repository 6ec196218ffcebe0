"""The `rollgrove` command and its subcommands.

Slow imports, such as torch, are inside the functions, so that `--help` and errors in the config appear at once.

A recipe is a built-in example config.
"""

import contextlib
import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import rollgrove
from rollgrove import recipes
from rollgrove.errors import InputError
from rollgrove.utils.command_line import exit_on_error, import_api, output_to_stderr
from rollgrove.utils.logs import hide_secrets_in_logs, log_phase, log_to_stderr
from rollgrove.utils.redaction import Redactor
from rollgrove.utils.text import print_text

logger = logging.getLogger(__name__)

app = typer.Typer(
    help="Reinforcement learning for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Source = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, a built-in recipe or a run folder.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as rollout.max_new_tokens=256.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else on standard output.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the log on standard error.")]


class _Command(TyperCommand):
    """A command whose usage line shows each argument's `metavar` unchanged. typer would add its own brackets."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [str(param.metavar) for param in self.params if param.param_type_name == "argument"]
        return [*arguments, "[OPTIONS]"]


class _CommandWithOverrides(_Command):
    """A command that explains the `key=value` syntax to a user who writes a setting as a flag, as in other trainers."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known_flags = {"--", *(flag for param in self.get_params(ctx) for flag in param.opts)}
        for argument in args:
            flag = argument.partition("=")[0]
            if flag.startswith("--") and flag not in known_flags:
                with exit_on_error():
                    raise _unknown_flag_error(flag)
        return super().parse_args(ctx, args)


class _PassThroughCommand(TyperCommand):
    """A command whose arguments, including `--`, belong to another program and are not parsed."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.args = args
        return args


def _unknown_flag_error(flag: str) -> InputError:
    from rollgrove.config.messages import key_for

    key = key_for(flag.removeprefix("--"))
    example = f"{key}=VALUE" if key else "train.lr=1e-5"
    return InputError(f"{flag} is not an option. Write settings without dashes, as in {example}.")


def _show_log_if(verbose: bool) -> contextlib.AbstractContextManager[None]:
    return log_to_stderr() if verbose else contextlib.nullcontext()


def _show_version(requested: bool) -> None:
    if requested:
        print_text(f"rollgrove {rollgrove.__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command(cls=_CommandWithOverrides)
def train(source: Source, overrides: Overrides = None, verbose: Verbose = False) -> None:
    """Train a model. To resume a run, repeat the command with the same output."""
    from rollgrove.config import load_config

    with exit_on_error(), _show_log_if(verbose):
        config = load_config(source, overrides or ())
        import_api()
        from rollgrove.api.training import train_with_objects
        from rollgrove.preflight.notices import source_run_notices
        from rollgrove.preflight.user_objects import UserObjects

        train_with_objects(config, UserObjects(notices=source_run_notices(source, config)))


@app.command(cls=_CommandWithOverrides)
def plan(source: Source, overrides: Overrides = None, as_json: AsJson = False, verbose: Verbose = False) -> None:
    """Check the config, data and rewards, and print the plan of the run. Loads no weights."""
    from rollgrove.config import load_config

    with exit_on_error(), _show_log_if(verbose):
        config = load_config(source, overrides or ())
        with output_to_stderr():
            import_api()
            from rollgrove.preflight.describe import plan_text
            from rollgrove.preflight.notices import source_run_notices
            from rollgrove.preflight.user_objects import UserObjects

            with hide_secrets_in_logs(Redactor(config.flat())), log_phase(logger, "preflight checks"):
                text = plan_text(config, UserObjects(notices=source_run_notices(source, config)), as_json)
        print_text(text)


@app.command("eval", cls=_CommandWithOverrides)
def evaluate(
    source: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG", help="A YAML file, a recipe, or the folder of a run, a checkpoint or a model."
        ),
    ],
    overrides: Overrides = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Evaluate a model, or the result of a run, on data.eval."""
    with exit_on_error(), _show_log_if(verbose):
        with output_to_stderr() if as_json else contextlib.nullcontext():
            import_api()
            from rollgrove import api

            result = api.evaluate(source, overrides or ())
        if as_json:
            print_text(json.dumps({"path": str(result.path), **result.scores}, indent=2))


@app.command(cls=_Command)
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


@app.command(cls=_PassThroughCommand)
def verl(context: typer.Context) -> None:
    """Run a launch script of verl or TTRL without changing it."""
    from rollgrove.compat.verl.script import main

    main(context.args)


@app.command("recipes", cls=_Command)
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


def main() -> None:
    app(prog_name="rollgrove")
