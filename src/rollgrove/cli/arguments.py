"""The arguments that several commands share, and how they are parsed."""

import contextlib
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from rollgrove.errors import InputError
from rollgrove.utils.command_line import exit_on_error
from rollgrove.utils.logs import log_to_stderr

Source = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, a built-in recipe or a run folder.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as rollout.max_new_tokens=256.")
]
BranchFrom = Annotated[
    str | None,
    typer.Option("--from", metavar="RUN[:STEP]", help="Begin a branch or a later stage at another run's checkpoint."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else on standard output.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the log on standard error.")]


class Command(TyperCommand):
    """A command whose usage line shows each argument's `metavar` unchanged. typer would add its own brackets."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [str(param.metavar) for param in self.params if param.param_type_name == "argument"]
        return [*arguments, "[OPTIONS]"]


class CommandWithOverrides(Command):
    """A command that explains the `key=value` syntax to a user who writes a setting as a flag, as in other trainers."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known_flags = {"--", *(flag for param in self.get_params(ctx) for flag in param.opts)}
        for argument in args:
            flag = argument.partition("=")[0]
            if flag.startswith("--") and flag not in known_flags:
                with exit_on_error():
                    raise _unknown_flag_error(flag)
        return super().parse_args(ctx, args)


class PassThroughCommand(TyperCommand):
    """A command whose arguments, including `--`, belong to another program and are not parsed."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.args = args
        return args


def _unknown_flag_error(flag: str) -> InputError:
    from rollgrove.config.messages import key_for

    key = key_for(flag.removeprefix("--"))
    example = f"{key}=VALUE" if key else "train.lr=1e-5"
    return InputError(f"{flag} is not an option. Write settings without dashes, as in {example}.")


def show_log_if(verbose: bool) -> contextlib.AbstractContextManager[None]:
    return log_to_stderr() if verbose else contextlib.nullcontext()
