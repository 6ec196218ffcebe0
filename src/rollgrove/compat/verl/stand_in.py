"""What a launch script gets for `python` and `ray`. It serves calls of verl's trainer, and passes the others on."""

import itertools
import json
import os
import re
import shutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from rollgrove.errors import InputError

_VERLS_OWN = re.compile(r"verl\.(trainer|experimental)\.\S*main\w*|verl\.trainer\.\w+|recipe\.\S*main\w*")


@dataclass(frozen=True)
class Job:
    action: Any
    sets: list[str]
    overrides: list[str]
    descriptor: int
    """Holds the command's standard output, since the script's own is the standard error."""
    stdout: list[int] | None
    stderr: list[int] | None


def identity(descriptor: int) -> list[int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return [status.st_dev, status.st_ino]


def main(folder: Path, program: str, arguments: Sequence[str]) -> None:
    job, submitted = Job(**json.loads((folder / "job.json").read_text())), list[str]()
    command = [program, *arguments]
    if command[:3] == ["ray", "job", "submit"]:
        at = next((at for at, each in enumerate(command) if re.fullmatch(r"(.*/)?python[\d.]*", each)), 0)
        submitted, command = command[:at], command[at:]
    module, rest = _module(command)
    if module == "verl.model_merger" or (command[:2] in (["ray", "start"], ["ray", "stop"]) and job.action != "train"):
        why = "the run's model/ needs no merging" if module else "nothing is trained"
        print(f"notice: `{' '.join(command[: 3 if module else 2])}` is skipped, since {why}.", file=sys.stderr)
    elif _VERLS_OWN.fullmatch(module) or module == "dapo.main_dapo":
        _serve(folder, job, module, rest, submitted)
    else:
        _pass_on(folder, program, arguments)


def _module(command: Sequence[str]) -> tuple[str, Sequence[str]]:
    """What a python command runs, and its arguments."""
    at = 1
    while at < len(command) and command[at].startswith("-") and command[at] not in ("-m", "-c", "-"):
        at += 1 + (command[at] in ("-W", "-X"))
    if "python" not in command[0] or at >= len(command):
        return "", ()
    if command[at] == "-m":
        return "".join(command[at + 1 : at + 2]), command[at + 2 :]
    file = re.fullmatch(r"(?:.*/)?((?:verl/(?:trainer|experimental)|recipe)/.*)\.py", command[at])
    return (file[1].replace("/", "."), command[at + 1 :]) if file else ("", ())


def _serve(folder: Path, job: Job, module: str, arguments: Sequence[str], submitted: Sequence[str]) -> NoReturn:
    from rollgrove.compat.verl.command import Options, serve
    from rollgrove.compat.verl.configs import ENTRY_MODULES
    from rollgrove.exits import exit_status

    result, text, status = folder / f"{os.getpid()}.result", None, 0
    result.write_text(json.dumps({"status": None, "text": None}))
    # Output that the script sends elsewhere, as through tee, stays there.
    if identity(1) == job.stderr and identity(job.descriptor) == job.stdout:
        os.dup2(job.descriptor, 1)
    os.environ["PATH"] = _real_path(folder)
    try:
        with exit_status():
            if module not in ENTRY_MODULES:
                raise InputError(f"the script runs {module}, but only {', '.join(ENTRY_MODULES)} can be served.")
            _enter_job(submitted)
            text = serve([*arguments, *job.overrides], Options(job.action, job.sets), module)
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else 1
    result.write_text(json.dumps({"status": status, "text": text}))
    raise SystemExit(status)


def _enter_job(submitted: Sequence[str]) -> None:
    """The folder and the variables that `ray job submit` would have given it."""
    from rollgrove.config.yaml_text import parse_yaml

    parts = [part for each in submitted for part in (each.split("=", 1) if each.startswith("--") else [each])]
    flags = dict(itertools.pairwise(parts))
    text = flags.get("--runtime-env-json", "")
    if (file := Path(flags.get("--runtime-env", ""))).is_file():
        text = file.read_text()
    runtime = parse_yaml(text, "the job's runtime environment") or {}
    os.environ.update({name: str(value) for name, value in (runtime.get("env_vars") or {}).items()})
    if Path(working := flags.get("--working-dir") or runtime.get("working_dir") or ".").is_dir():
        os.chdir(working)


def _real_path(folder: Path) -> str:
    return os.pathsep.join(each for each in os.get_exec_path() if each != str(folder / "bin"))


def _pass_on(folder: Path, program: str, arguments: Sequence[str]) -> NoReturn:
    (folder / f"{os.getpid()}.call").unlink(missing_ok=True)
    beside_ours = shutil.which(program, path=Path(sys.executable).parent)
    if not (real := shutil.which(program, path=_real_path(folder)) or beside_ours):
        print(f"{program}: command not found", file=sys.stderr)
        raise SystemExit(127)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execv(real, [real, *arguments])


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
