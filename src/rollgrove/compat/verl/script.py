"""`rollgrove verl`: run a launch script in bash, and intercept its calls of verl's trainer.

The script finds shims (small stand-in programs) in place of `python`, `ray` and `uv`. Each shim starts `shim.py`. This
process and the shims communicate through a temporary folder:

- `bin/` holds the shims, and is put first on the script's PATH and PYTHONPATH.
- `request.json` holds the ShimRequest: the options that the user gave to `rollgrove verl`.
- `<pid>.call` marks a shim that has started. `rollgrove verl` waits for it, even if the script has ended.
- `<pid>.result` holds the TrainerResult of one call of the trainer.
"""

import contextlib
import json
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from rollgrove.compat.verl import shim
from rollgrove.compat.verl.command import Options, parse_options
from rollgrove.errors import InputError
from rollgrove.utils.command_line import exit_on_error
from rollgrove.utils.runtime import STOP_SIGNALS
from rollgrove.utils.text import print_text

logger = logging.getLogger(__name__)

_MAIN_PROGRAMS = ("python", "python3", "ray", "uv")
_SHIMMED_PROGRAMS = (*_MAIN_PROGRAMS, *(f"python3.{minor}" for minor in range(8, 16)))
# The shim creates its .call file before Python starts, so that a call in the background is not missed.
_SHIM_TEMPLATE = """#!/bin/sh
: > {folder}/$$.call
exec {python} -P -m {module} {folder} {name} "$@"
"""
# A script may find a Python in another way, such as by its full path, and that Python would run the real verl.
# This start-up hook redirects it to the shim. For any other program, it loads that Python's own sitecustomize.
_SITE_CUSTOMIZE_TEMPLATE = """
import os, re, sys
argv = getattr(sys, "orig_argv", [])
if "-m" in argv[:-1] and re.fullmatch({pattern!r}, argv[argv.index("-m") + 1]):
    os.execv({python_shim!r}, ["python"] + argv[1:])
sys.path.remove(os.path.dirname(__file__))
this_module = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = this_module
"""
# A call that the script has put in the background may take this long to create its .call file.
_BACKGROUND_START_SECONDS = 1.0
_POLL_SECONDS = 0.1
# Scripts use low file descriptors for their own redirections, as in `exec 3>log`. So the copy of standard output
# that the shims inherit gets a high one.
_HIGH_DESCRIPTORS = range(63, 255)


def main(arguments: Sequence[str]) -> None:
    """Run `rollgrove verl SCRIPT ...`, and exit with the trainer's status."""
    separator = arguments.index("--") if "--" in arguments else len(arguments)
    options, remaining = parse_options(arguments[:separator], "rollgrove verl", usage_prefix="SCRIPT ")
    with exit_on_error(), options.show_log():
        if not remaining:
            raise InputError("name a launch script, as in: rollgrove verl run_qwen.sh --plan")
        script = remaining[0]
        _check_script(script)
        verl_arguments, script_arguments = _split_arguments(remaining[1:])
        script_arguments += arguments[separator + 1 :]

        with tempfile.TemporaryDirectory(prefix="rollgrove-verl-") as folder_name:
            folder = Path(folder_name)
            shell = _start_script(script, script_arguments, verl_arguments, options, folder)
            stop_signal = _wait_for_script(shell, folder)
            results = _read_results(folder)
        _print_results(results, options)
        status = 128 + stop_signal if stop_signal else _trainer_exit_status(results, script, shell.returncode)
    raise SystemExit(status)


def _check_script(script: str) -> None:
    """Raise InputError unless `script` is a file that bash can run."""
    try:
        content = Path(script).read_bytes()
    except OSError as error:
        hint = " Without a script, use python -m rollgrove.compat.verl." if "=" in script else ""
        raise InputError(f"the launch script {script} can't be read ({error.strerror}).{hint}") from None
    if script.endswith((".py", ".yaml", ".yml")) or b"\0" in content:
        raise InputError(f"{script} is not a shell script. Name the script that calls verl's trainer.")
    if content.count(b"\r\n") > content.count(b"\n") / 2:
        raise InputError(f"{script} has Windows line endings, which bash misreads. Convert it with dos2unix.")


def _split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the arguments for verl (overrides, and flags with their values), and the bare words for the script.

    A script need not pass its arguments on, so those for verl bypass it and go straight to the trainer.
    """
    verl_arguments = []
    script_arguments = []
    follows_flag = False
    for argument in arguments:
        if follows_flag or re.search(r"=|^[-~]", argument):
            verl_arguments.append(argument)
        else:
            script_arguments.append(argument)
        follows_flag = argument.startswith("-") and "=" not in argument
    return verl_arguments, script_arguments


def _start_script(
    script: str, script_arguments: list[str], verl_arguments: list[str], options: Options, folder: Path
) -> "subprocess.Popen[bytes]":
    """Start bash. The script's standard output goes to standard error, so that only the trainer writes to stdout."""
    sys.stdout.flush()
    free_descriptor = next(number for number in _HIGH_DESCRIPTORS if shim.file_identity(number) is None)
    with os.fdopen(os.dup2(shim.STDOUT, free_descriptor), "wb") as stdout_copy:
        request = shim.ShimRequest(
            action=options.action,
            rollgrove_overrides=options.rollgrove_overrides,
            verbose=options.verbose,
            verl_arguments=verl_arguments,
            stdout_descriptor=stdout_copy.fileno(),
            stdout_identity=shim.file_identity(shim.STDOUT),
            stderr_identity=shim.file_identity(shim.STDERR),
        )
        (folder / shim.REQUEST_FILE).write_text(json.dumps(vars(request)))
        environment = _install_shims(folder)
        shell = subprocess.Popen(
            ["bash", "--", script, *script_arguments],
            env=environment,
            stdout=shim.STDERR,
            pass_fds=[stdout_copy.fileno()],
        )
    logger.info("started the launch script %s (pid %s)", script, shell.pid)
    return shell


def _install_shims(folder: Path) -> dict[str, str]:
    """Write the shims and the start-up hook to `folder/bin`. Return the environment in which a script finds them."""
    bin_folder = folder / "bin"
    bin_folder.mkdir()
    for name in _SHIMMED_PROGRAMS:
        source = _SHIM_TEMPLATE.format(
            folder=shlex.quote(str(folder)), python=shlex.quote(sys.executable), module=shim.__name__, name=name
        )
        (bin_folder / name).write_text(source)
        (bin_folder / name).chmod(0o700)
    hook = _SITE_CUSTOMIZE_TEMPLATE.format(pattern=shim.VERL_MODULE_PATTERN, python_shim=str(bin_folder / "python"))
    (bin_folder / "sitecustomize.py").write_text(hook)

    environment = dict(os.environ)
    # Export bash functions too. They take priority over PATH, which a script changes when it activates an environment.
    for name in _MAIN_PROGRAMS:
        environment[f"BASH_FUNC_{name}%%"] = f'() {{ {shlex.quote(str(bin_folder / name))} "$@"; }}'
    for variable, default in (("PATH", os.defpath), ("PYTHONPATH", "")):
        search_path = os.environ.get(variable, default)
        environment[variable] = f"{bin_folder}{os.pathsep}{search_path}" if search_path else str(bin_folder)
    return environment


def _wait_for_script(shell: "subprocess.Popen[bytes]", folder: Path) -> int | None:
    """Wait for the script and for all trainers that it started. Return the signal that stopped them, if any."""
    received_signals: list[int] = []

    def forward_signal(signum: int, _frame: object) -> None:
        received_signals.append(signum)
        shell.terminate()
        for process in _running_shims(folder):
            with contextlib.suppress(psutil.Error):
                # A trainer may have got the same Ctrl-C. After SIGTERM it still saves, unlike after a second SIGINT.
                process.terminate()

    for signum in STOP_SIGNALS:
        signal.signal(signum, forward_signal)
    start_time = time.monotonic()
    shell.wait()
    logger.info("the launch script ended with status %s after %.1f s", shell.returncode, time.monotonic() - start_time)

    if not any(folder.glob("*.result")):
        time.sleep(_BACKGROUND_START_SECONDS)
    background_pids = [process.pid for process in _running_shims(folder)]
    if background_pids:
        logger.info("waiting for the calls that the script left in the background (pids %s)", background_pids)
        while _running_shims(folder):
            time.sleep(_POLL_SECONDS)
        logger.info("the background calls ended, %.1f s after the script started", time.monotonic() - start_time)
    return received_signals[0] if received_signals else None


def _running_shims(folder: Path) -> list[psutil.Process]:
    """Return the shim processes that are still alive."""
    processes = []
    for call_file in folder.glob("*.call"):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(int(call_file.stem))
            if str(folder) in " ".join(process.cmdline()):  # otherwise another program now has this pid
                processes.append(process)
    return processes


def _read_results(folder: Path) -> list[shim.TrainerResult]:
    """Return the result of each call of the trainer, in the order in which the calls ended."""
    paths = sorted(folder.glob("*.result"), key=os.path.getmtime)
    return [shim.TrainerResult(**json.loads(path.read_text())) for path in paths]


def _print_results(results: Sequence[shim.TrainerResult], options: Options) -> None:
    """Print the output of `--plan` or `--print-config`, and the errors that the script redirected from the user."""
    texts = [result.text for result in results if result.text]
    if texts:
        separator = "\n---\n" if options.action == "config" else "\n\n"
        print_text(separator.join(texts))
    for result in results:
        if result.redirected_error:
            print_text(f"error: {result.redirected_error}", error=True)


def _trainer_exit_status(results: Sequence[shim.TrainerResult], script: str, script_status: int) -> int:
    """Return the exit status of the first call of the trainer that failed, or 0. The script's status is ignored."""
    if not results:
        raise InputError(
            f"{script} ended with status {script_status}, and never called verl's trainer. It should run "
            "`python -m verl.trainer.main_ppo`, or the DAPO or fully-async module."
        )
    failures = [result.status for result in results if result.status != 0]
    if None in failures:
        print_text(
            "error: the trainer was killed, perhaps because memory ran out. Run the same command to resume.", error=True
        )
    if failures:
        return failures[0] or 1
    if script_status:
        print_text(f"notice: the trainer succeeded, but {script} then ended with status {script_status}.", error=True)
    return 0
