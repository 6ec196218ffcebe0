"""The program that a launch script gets in place of `python`, `ray` and `uv`.

It runs rollgrove if the command calls verl's trainer, and the real program for almost any other command. `script.py`
installs it, and describes the folder that the two share. The script may run `python` many times, so this module
imports most of rollgrove only when it is needed.
"""

import itertools
import json
import os
import re
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from rollgrove.errors import InputError

VERL_MODULE_PATTERN = r"verl\.trainer\.\w+|(verl\.experimental|recipe|dapo)\.\S*main\w*"
"""The entry modules that are intercepted. Unsupported ones are refused, so that the real verl never runs."""

REQUEST_FILE = "request.json"
STDOUT = 1
STDERR = 2

_SEARCH_PATH_VARIABLES = ("PATH", "PYTHONPATH")
_COMMAND_NOT_FOUND_STATUS = 127


@dataclass(frozen=True)
class ShimRequest:
    """The options and the output streams of `rollgrove verl`, which it passes to every shim."""

    action: Any
    """The value of `Options.action`."""
    rollgrove_overrides: list[str]
    verbose: bool
    verl_arguments: list[str]
    """The user's overrides for verl, which are applied after the script's own."""
    stdout_descriptor: int
    """An inherited copy of the standard output of `rollgrove verl`. The script's own is redirected to stderr."""
    stdout_identity: list[int] | None
    """The `file_identity` of that standard output. With it, a shim detects a redirection by the script."""
    stderr_identity: list[int] | None


@dataclass
class TrainerResult:
    """The outcome of one call of the trainer, which the shim passes back to `rollgrove verl`."""

    status: Any = None
    """The exit status. It stays None if the process is killed."""
    text: str | None = None
    """The output of `--plan` or `--print-config`."""
    redirected_error: str | None = None
    """The error message, if the script redirected standard error and so the user has not seen it."""


def file_identity(descriptor: int) -> list[int] | None:
    """Return the device and the inode of a file descriptor's file, or None if the descriptor is closed."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return [status.st_dev, status.st_ino]


def main(folder: Path, program: str, arguments: Sequence[str]) -> None:
    """Handle one command of the script. `program` is the name that it called, such as `python3` or `ray`."""
    request = ShimRequest(**json.loads((folder / REQUEST_FILE).read_text()))
    command = [program, *arguments]
    inner_start = _inner_command_start(command)
    inner_command = command[inner_start:]
    module, module_arguments = _parse_python_command(inner_command)

    skip_reason = _skip_reason(command, module, request)
    if skip_reason:
        print(f"notice: `{module or ' '.join(command[:2])}` is skipped, since {skip_reason}.", file=sys.stderr)
        return
    if _is_ray_job(command):
        with _record_result(folder, request, only_on_failure=True):
            _apply_ray_job_environment(command[:inner_start])
    if re.fullmatch(VERL_MODULE_PATTERN, module):
        _run_trainer(folder, request, module, module_arguments)

    # The command is not a call of the trainer, so `rollgrove verl` need not wait for it.
    (folder / f"{os.getpid()}.call").unlink(missing_ok=True)
    if _is_ray_job(command):
        # The job runs here, with the shims still on PATH, so its own calls of the trainer are intercepted too.
        _exec(shutil.which(inner_command[0]), inner_command)
    real_program = shutil.which(program, path=_search_path_without_shims("PATH", folder))
    _exec(real_program or shutil.which(program, path=Path(sys.executable).parent), command)


def _is_ray_job(command: list[str]) -> bool:
    return command[:3] == ["ray", "job", "submit"]


def _inner_command_start(command: list[str]) -> int:
    """Return the index of the command that `ray job submit` or `uv run` wraps, or 0 if there is none."""
    if _is_ray_job(command) and "--" in command:
        return command.index("--") + 1
    if _is_ray_job(command) or command[:2] == ["uv", "run"]:
        for index, argument in enumerate(command):
            if re.fullmatch(r"(.*/)?python[\d.]*", argument):
                return index
    return 0


def _skip_reason(command: list[str], module: str, request: ShimRequest) -> str | None:
    """Return why the command should not run at all, or None if it should."""
    if module == "verl.model_merger":
        return "the run's model/ folder needs no merging"
    if command[:2] == ["uv", "sync"]:
        return "rollgrove does not use that environment"
    if command[:2] in (["ray", "start"], ["ray", "stop"]) and request.action != "train":
        return "nothing is trained"
    return None


def _parse_python_command(command: Sequence[str]) -> tuple[str, Sequence[str]]:
    """Return the module that a Python command runs, and the module's arguments.

    A file of verl, such as `verl/trainer/main_ppo.py`, counts as its module. For any other command the module is "".
    """
    # Skip the interpreter's own options. -W and -X take a value.
    index = 1
    while index < len(command) and command[index].startswith("-") and command[index] not in ("-m", "-c", "-"):
        index += 2 if command[index] in ("-W", "-X") else 1
    if index >= len(command) or "python" not in command[0]:
        return "", ()

    target, *arguments = command[index:]
    if target == "-m" and arguments:
        return arguments[0], arguments[1:]
    verl_file = re.fullmatch(r"(?:.*/)?((?:verl/(?:trainer|experimental)|recipe)/.*)\.py", target)
    if verl_file:
        return verl_file[1].replace("/", "."), arguments
    return "", ()


def _run_trainer(folder: Path, request: ShimRequest, module: str, arguments: Sequence[str]) -> NoReturn:
    """Run rollgrove in place of verl's entry module, and exit."""
    from rollgrove.compat.verl.command import Options, run_trainer
    from rollgrove.compat.verl.config_files import ENTRY_MODULES

    # Write to the standard output of `rollgrove verl`, unless the script has redirected this call, as with `| tee`.
    is_redirected = file_identity(STDOUT) != request.stderr_identity
    if not is_redirected and file_identity(request.stdout_descriptor) == request.stdout_identity:
        os.dup2(request.stdout_descriptor, STDOUT)
    for variable in _SEARCH_PATH_VARIABLES:
        os.environ[variable] = _search_path_without_shims(variable, folder)

    with _record_result(folder, request) as result:
        if module not in ENTRY_MODULES:
            raise InputError(f"the script runs {module}, but rollgrove supports only {', '.join(ENTRY_MODULES)}.")
        options = Options(request.action, request.rollgrove_overrides, request.verbose)
        with options.show_log():
            result.text = run_trainer([*arguments, *request.verl_arguments], options, module)
    raise SystemExit(0)


@contextmanager
def _record_result(folder: Path, request: ShimRequest, only_on_failure: bool = False) -> Iterator[TrainerResult]:
    """Write the outcome of the `with` block to this process's .result file. An exception there ends the process."""
    from rollgrove.utils.command_line import exit_on_error

    path = folder / f"{os.getpid()}.result"
    result = TrainerResult()
    path.write_text(json.dumps(vars(result)))  # this version stays if the process is killed
    try:
        with exit_on_error():
            try:
                yield result
            except Exception as error:
                if file_identity(STDERR) != request.stderr_identity:
                    result.redirected_error = str(error)
                raise
        result.status = 0
    except SystemExit as system_exit:
        result.status = system_exit.code
        raise
    finally:
        if only_on_failure and result.status == 0:
            path.unlink()
        else:
            path.write_text(json.dumps(vars(result)))


def _apply_ray_job_environment(submit_arguments: Sequence[str]) -> None:
    """Set the working directory and the variables that Ray would give a job, from the arguments before its command."""
    from rollgrove.config.load import read_config_text
    from rollgrove.config.yaml_text import parse_yaml

    words = []
    for argument in submit_arguments:
        words += argument.split("=", 1) if argument.startswith("--") else [argument]
    flags = dict(itertools.pairwise(words))  # each word maps to the next, and so each flag to its value

    runtime_env_text = flags.get("--runtime-env-json", "")
    runtime_env_file = Path(flags.get("--runtime-env", ""))
    if runtime_env_file.is_file():
        runtime_env_text = read_config_text(runtime_env_file, str(runtime_env_file))
    runtime_env = parse_yaml(runtime_env_text, "the job's runtime environment") or {}
    variables = (runtime_env.get("env_vars") or {}) if isinstance(runtime_env, dict) else None
    if not submit_arguments or not isinstance(variables, dict):
        raise InputError("`ray job submit` needs its command after --, and a mapping as its runtime environment.")

    for name, value in variables.items():
        if name not in _SEARCH_PATH_VARIABLES:  # the shims must stay on the search paths
            os.environ[name] = str(value)
    working_dir = flags.get("--working-dir") or runtime_env.get("working_dir") or "."
    if Path(working_dir).is_dir():
        os.chdir(working_dir)


def _search_path_without_shims(variable: str, folder: Path) -> str:
    """Return the value of PATH or PYTHONPATH without the folder that holds the shims."""
    entries = os.environ.get(variable, "").split(os.pathsep)
    return os.pathsep.join(entry for entry in entries if entry != str(folder / "bin"))


def _exec(executable: str | None, command: Sequence[str]) -> NoReturn:
    """Replace this process with `command`, or fail as a shell does if its executable was not found."""
    if not executable:
        print(f"{command[0]}: command not found", file=sys.stderr)
        raise SystemExit(_COMMAND_NOT_FOUND_STATUS)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores SIGPIPE, and the program would inherit that
    os.execv(executable, [executable, *command[1:]])


if __name__ == "__main__":
    main(folder=Path(sys.argv[1]), program=sys.argv[2], arguments=sys.argv[3:])
