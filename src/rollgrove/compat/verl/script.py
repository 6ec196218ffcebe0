"""`rollgrove verl`: run a launch script with stand-ins that serve its calls of the trainer."""

import contextlib
import json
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
from rollgrove.compat.verl.command import Options, read_options
from rollgrove.errors import InputError
from rollgrove.utils.command_line import exit_status
from rollgrove.utils.runtime import STOP_SIGNALS
from rollgrove.utils.text import print_text

_PROGRAMS = ("python", "python3", *(f"python3.{minor}" for minor in range(8, 16)), "ray", "uv")
# It leaves its mark at once, so that a call in the background is not missed.
_STAND_IN = """#!/bin/sh
: > {folder}/$$.call
exec {python} -P -m {module} {folder} {name} "$@"
"""
# For a python that the script finds some other way, which would run the real verl.
_SITE_CUSTOMIZE = """
import os, re, sys
given = getattr(sys, "orig_argv", [])
if "-m" in given[:-1] and re.fullmatch({pattern!r}, given[given.index("-m") + 1]):
    os.execv({stand_in!r}, ["python"] + given[1:])
sys.path.remove(os.path.dirname(__file__))
ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = ours
"""
# A call that the script has put in the background may take this long to show.
_GRACE_SECONDS = 1.0


def main(arguments: Sequence[str]) -> None:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, rest = read_options(arguments[:split], "rollgrove verl", "SCRIPT ")
    with exit_status():
        if not rest:
            raise InputError("name a launch script, as in: rollgrove verl run_qwen.sh --plan")
        with tempfile.TemporaryDirectory(prefix="rollgrove-verl-") as folder:
            status = _run(rest[0], rest[1:], arguments[split + 1 :], options, Path(folder))
    raise SystemExit(status)


def _run(script: str, arguments: Sequence[str], its_own: Sequence[str], options: Options, folder: Path) -> int:
    _check(script)
    # A script need not pass its arguments on, so overrides go straight to the trainer. Bare words are the script's.
    flags = {at + 1 for at, each in enumerate(arguments) if each.startswith("-") and "=" not in each}
    words = [at for at, each in enumerate(arguments) if not re.search(r"=|^[-~]", each) and at not in flags]
    overrides = [each for at, each in enumerate(arguments) if at not in words]
    sys.stdout.flush()
    with os.fdopen(os.dup2(1, _spare_descriptor()), "wb") as stdout:
        job = shim.ShimRequest(options.action, options.sets, overrides, stdout.fileno(), *map(shim.identity, (1, 2)))
        (folder / "job.json").write_text(json.dumps(vars(job)))
        command = ["bash", "--", script, *(arguments[at] for at in words), *its_own]
        shell = subprocess.Popen(command, env=_environment(folder), stdout=2, pass_fds=[stdout.fileno()])
    signum = _wait(shell, folder)

    results = [json.loads(path.read_text()) for path in sorted(folder.glob("*.result"), key=os.path.getmtime)]
    if texts := [result["text"] for result in results if result["text"]]:
        print_text(("\n---\n" if options.action == "config" else "\n\n").join(texts))
    for error in filter(None, (result["unseen_error"] for result in results)):
        print_text(f"error: {error}", error=True)
    statuses: list[int | None] = [result["status"] for result in results]
    if signum:
        return 128 + signum
    if not statuses:
        raise InputError(
            f"{script} ended with status {shell.returncode}, and never called verl's trainer. It should run "
            "`python -m verl.trainer.main_ppo`, or the DAPO or fully-async module."
        )
    if None in statuses:
        print_text("error: the trainer was killed, perhaps for memory. The same command resumes.", error=True)
    elif shell.returncode and not any(statuses):
        print_text(
            f"notice: the trainer succeeded, but {script} then ended with status {shell.returncode}.", error=True
        )
    return next((status or 1 for status in statuses if status != 0), 0)


def _check(script: str) -> None:
    try:
        text = Path(script).read_bytes()
    except OSError as error:
        hint = " Without a script, use python -m rollgrove.compat.verl." * ("=" in script)
        raise InputError(f"the launch script {script} can't be read ({error.strerror}).{hint}") from None
    if script.endswith((".py", ".yaml", ".yml")) or b"\0" in text:
        raise InputError(f"{script} is not a shell script. Name the script that calls verl's trainer.")
    if text.count(b"\r\n") > text.count(b"\n") / 2:
        raise InputError(f"{script} has Windows line ends, which bash misreads. Convert it with dos2unix.")


def _spare_descriptor() -> int:
    """Above those that scripts redirect for themselves."""
    return next(number for number in range(63, 255) if shim.identity(number) is None)


def _environment(folder: Path) -> dict[str, str]:
    (programs := folder / "bin").mkdir()
    quoted = {"folder": shlex.quote(str(folder)), "python": shlex.quote(sys.executable)}
    for name in _PROGRAMS:
        (programs / name).write_text(_STAND_IN.format(**quoted, module=shim.__name__, name=name))
        (programs / name).chmod(0o700)
    # A function comes before the PATH, which a script changes when it activates an environment.
    functions = {
        f"BASH_FUNC_{n}%%": f'() {{ {shlex.quote(str(programs / n))} "$@"; }}'
        for n in ("python", "python3", "ray", "uv")
    }
    hook = _SITE_CUSTOMIZE.format(pattern=shim.VERLS_OWN, stand_in=str(programs / "python"))
    (programs / "sitecustomize.py").write_text(hook)
    before = {"PATH": os.environ.get("PATH", os.defpath), "PYTHONPATH": os.environ.get("PYTHONPATH")}
    paths = {name: os.pathsep.join(filter(None, [str(programs), value])) for name, value in before.items()}
    return os.environ | functions | paths


def _wait(shell: "subprocess.Popen[bytes]", folder: Path) -> int | None:
    """For the script and all its trainers. Returns the signal that stopped them, if one did."""
    received: list[int] = []

    def pass_on(signum: int, _frame: object) -> None:
        received.append(signum)
        shell.terminate()
        for call in _open_calls(folder):
            with contextlib.suppress(psutil.Error):
                call.terminate()  # unlike a second SIGINT, this lets a trainer that got the signal itself save

    for signum in STOP_SIGNALS:
        signal.signal(signum, pass_on)
    shell.wait()
    time.sleep(0 if any(folder.glob("*.result")) else _GRACE_SECONDS)
    while _open_calls(folder):
        time.sleep(0.1)
    return received[0] if received else None


def _open_calls(folder: Path) -> list[psutil.Process]:
    calls = []
    for mark in folder.glob("*.call"):
        with contextlib.suppress(psutil.Error):
            if str(folder) in " ".join((process := psutil.Process(int(mark.stem))).cmdline()):
                calls.append(process)
    return calls
