"""The `rollgrove` command. Heavy imports wait until the config has been read."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import rollgrove
from rollgrove import recipes
from rollgrove.errors import InputError
from rollgrove.utils.command_line import exit_status, import_trainer, output_to_stderr
from rollgrove.utils.text import print_text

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
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """As they are spelled here. typer would add brackets of its own."""
        return [*(str(each.metavar) for each in self.params if each.param_type_name == "argument"), "[OPTIONS]"]


class _WithOverrides(_Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Other trainers take their settings as flags."""
        own = {"--", *(flag for each in self.get_params(ctx) for flag in each.opts)}
        if foreign := [flag for each in args if (flag := each.partition("=")[0]).startswith("--") and flag not in own]:
            from rollgrove.config.messages import key_for

            example = f"{key}=VALUE" if (key := key_for(foreign[0][2:])) else "train.lr=1e-5"
            with exit_status():
                raise InputError(f"{foreign[0]} is not an option. Write settings without dashes, as in {example}.")
        return super().parse_args(ctx, args)


def _show_version(asked: bool) -> None:
    if asked:
        print_text(f"rollgrove {rollgrove.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command(cls=_WithOverrides)
def train(source: Source, overrides: Overrides = None) -> None:
    """Train a model. The same command with the same output resumes."""
    from rollgrove.config import load_config

    with exit_status():
        config = load_config(source, overrides or ())
        import_trainer()
        from rollgrove import api

        api.train(config)


@app.command(cls=_WithOverrides)
def plan(source: Source, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Check everything and say what would happen. Loads no weights."""
    from rollgrove.config import load_config

    with exit_status():
        config = load_config(source, overrides or ())
        with output_to_stderr():
            import_trainer()
            from rollgrove.preflight.describe import plan_text
            from rollgrove.preflight.user_objects import UserObjects

            text = plan_text(config, UserObjects(), as_json)
        print_text(text)


@app.command("eval", cls=_WithOverrides)
def evaluate(
    source: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG", help="A YAML file, a recipe, or the folder of a run, a checkpoint or a model."
        ),
    ],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Score a model, or a run's result, on data.eval."""
    with exit_status():
        with output_to_stderr() if as_json else contextlib.nullcontext():
            import_trainer()
            from rollgrove import api

            result = api.evaluate(source, overrides or ())
        if as_json:
            print_text(json.dumps({"path": str(result.path), **result.scores}, indent=2))


@app.command(cls=_Command)
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Default: report.html, in the run's folder or for several runs here."),
    ] = None,
) -> None:
    """Show a run, or compare several, in one HTML file."""
    from rollgrove.monitor.report.page import write_report
    from rollgrove.runs.folder import RunFolder

    with exit_status():
        runs = list(dict.fromkeys(runs))
        output = output or RunFolder(runs[0] if len(runs) == 1 else Path()).report
        write_report(runs, output)
        print_text(str(output.absolute()))


class _Unparsed(TyperCommand):
    """Its arguments are another program's, `--` included."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.args = args
        return args


@app.command(cls=_Unparsed)
def verl(context: typer.Context) -> None:
    """Run a launch script of verl or TTRL, as it is."""
    from rollgrove.compat.verl.script import main

    main(context.args)


@app.command("recipes", cls=_Command)
def show_recipes(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the built-in recipes, or print one to start from."""
    with exit_status():
        listing = (f"{recipe:<18}{recipes.summary(recipe)}" for recipe in recipes.names())
        print_text(recipes.read(name).rstrip() if name else "\n".join(listing))


@app.command()
def doctor() -> None:
    """Print versions, devices and known conflicts, for a bug report. It prints no secrets."""
    from rollgrove.cli.doctor import diagnosis

    with exit_status():
        print_text(diagnosis())


def main() -> None:
    app(prog_name="rollgrove")
