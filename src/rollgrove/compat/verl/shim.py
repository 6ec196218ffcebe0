"""What a launch script gets for `python`, `ray` and `uv`. It serves verl's trainer, and passes all else on."""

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

VERLS_OWN = r"verl\.trainer\.\w+|(verl\.experimental|recipe|dapo)\.\S*main\w*"


@dataclass(frozen=True)
class ShimRequest:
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
    job, command = ShimRequest(**json.loads((folder / "job.json").read_text())), [program, *arguments]
    submits = command[:3] == ["ray", "job", "submit"]
    first_python = next((at for at, each in enumerate(command) if re.fullmatch(r"(.*/)?python[\d.]*", each)), 0)
    entry = command.index("--") + 1 if submits and "--" in command else first_python
    entry *= submits or command[:2] == ["uv", "run"]
    module, rest = _module(command[entry:])
    if why := _why_skipped(command, module, job):
        print(f"notice: `{module or ' '.join(command[:2])}` is skipped, since {why}.", file=sys.stderr)
        return
    if submits:
        with _recorded(folder, job, only_failure=True):
            _enter_job(command[:entry])
    if re.fullmatch(VERLS_OWN, module):
        _serve(folder, job, module, rest)
    (folder / f"{os.getpid()}.call").unlink(missing_ok=True)
    if submits:  # here, where its own calls are served too
        _become(shutil.which(command[entry]), command[entry:])
    beside_ours = shutil.which(program, path=Path(sys.executable).parent)
    _become(shutil.which(program, path=_without_ours("PATH", folder)) or beside_ours, command)


def _why_skipped(command: Sequence[str], module: str, job: ShimRequest) -> str | None:
    if module == "verl.model_merger":
        return "the run's model/ needs no merging"
    if command[:2] == ["uv", "sync"]:
        return "the trainer needs nothing of that environment"
    return (
        "nothing is trained" if command[:2] in (["ray", "start"], ["ray", "stop"]) and job.action != "train" else None
    )


def _module(command: Sequence[str]) -> tuple[str, Sequence[str]]:
    """What a python command runs, and its arguments."""
    at = 1
    while at < len(command) and command[at].startswith("-") and command[at] not in ("-m", "-c", "-"):
        at += 1 + (command[at] in ("-W", "-X"))
    if at >= len(command) or "python" not in command[0]:
        return "", ()
    if command[at] == "-m":
        return "".join(command[at + 1 : at + 2]), command[at + 2 :]
    file = re.fullmatch(r"(?:.*/)?((?:verl/(?:trainer|experimental)|recipe)/.*)\.py", command[at])
    return (file[1].replace("/", "."), command[at + 1 :]) if file else ("", ())


def _serve(folder: Path, job: ShimRequest, module: str, arguments: Sequence[str]) -> NoReturn:
    from rollgrove.compat.verl.command import Options, serve
    from rollgrove.compat.verl.configs import ENTRY_MODULES

    # Output that the script sends elsewhere, as through tee, stays there.
    if identity(1) == job.stderr and identity(job.descriptor) == job.stdout:
        os.dup2(job.descriptor, 1)
    os.environ.update({name: _without_ours(name, folder) for name in ("PATH", "PYTHONPATH")})
    with _recorded(folder, job) as result:
        if module not in ENTRY_MODULES:
            raise InputError(f"the script runs {module}, but only {', '.join(ENTRY_MODULES)} can be served.")
        result["text"] = serve([*arguments, *job.overrides], Options(job.action, job.sets), module)
    raise SystemExit(0)


@contextmanager
def _recorded(folder: Path, job: ShimRequest, only_failure: bool = False) -> Iterator[dict[str, Any]]:
    """The command learns the outcome from a file. A status of null is left by a call that was killed."""
    from rollgrove.utils.command_line import exit_status

    path, result = folder / f"{os.getpid()}.result", dict.fromkeys(("status", "text", "unseen_error"))
    path.write_text(json.dumps(result))
    try:
        with exit_status():
            try:
                yield result
            except Exception as error:
                result["unseen_error"] = None if identity(2) == job.stderr else str(error)
                raise
        result["status"] = 0
    except SystemExit as ending:
        result["status"] = ending.code
        raise
    finally:
        path.unlink() if only_failure and result["status"] == 0 else path.write_text(json.dumps(result))


def _enter_job(submitted: Sequence[str]) -> None:
    """The folder and the variables that `ray job submit` would have given it."""
    from rollgrove.config.yaml_text import parse_yaml

    parts = [part for each in submitted for part in (each.split("=", 1) if each.startswith("--") else [each])]
    flags = dict(itertools.pairwise(parts))
    text = flags.get("--runtime-env-json", "")
    if (file := Path(flags.get("--runtime-env", ""))).is_file():
        text = file.read_text()
    runtime = parse_yaml(text, "the job's runtime environment") or {}
    if not (submitted and isinstance(runtime, dict) and isinstance(variables := runtime.get("env_vars") or {}, dict)):
        raise InputError("`ray job submit` needs its command after --, and a mapping as its runtime environment.")
    os.environ.update({name: str(value) for name, value in variables.items() if name not in ("PATH", "PYTHONPATH")})
    if Path(working := flags.get("--working-dir") or runtime.get("working_dir") or ".").is_dir():
        os.chdir(working)


def _without_ours(variable: str, folder: Path) -> str:
    return os.pathsep.join(
        each for each in os.environ.get(variable, "").split(os.pathsep) if each != str(folder / "bin")
    )


def _become(program: str | None, command: Sequence[str]) -> NoReturn:
    if not program:
        print(f"{command[0]}: command not found", file=sys.stderr)
        raise SystemExit(127)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execv(program, [program, *command[1:]])


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
