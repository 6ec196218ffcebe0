"""The sandbox on this machine: what a program can't do, and what it can."""

import os
import shutil
import signal
import subprocess
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support.paths import ROOT
from support.sandbox_guards import GUARDS, run

from rollgrove.sandbox import SandboxConfig, SandboxError, interpreter, run_python


@pytest.mark.parametrize("guard", GUARDS, ids=lambda guard: guard.__name__)
def test_guard(guard):
    guard()


def link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


def install_python(prefix):
    """Put this Python under `prefix`, as pyenv or conda would, and return its executable."""
    stdlib = Path(sysconfig.get_path("stdlib"))
    skipped = shutil.ignore_patterns("site-packages", "test", "idlelib", "config-*", "*.opt-?.pyc")
    shutil.copytree(stdlib, prefix / "lib" / stdlib.name, ignore=skipped, copy_function=link_or_copy)
    for library in stdlib.parent.glob("lib*.so*"):
        link_or_copy(library.resolve(), prefix / "lib" / library.name)
    (prefix / "bin").mkdir()
    return shutil.copy(interpreter.executable(), prefix / "bin")


AS_ORDINARY_USER = """
import os, pathlib
import sandbox_guards

assert os.getuid() != 0
for guard in sandbox_guards.GUARDS:
    guard()
folders = [str(pathlib.Path.home() / name) for name in ("", "project", "pyenv")]
result = sandbox_guards.run(f"import os, installed; print(*(sorted(os.listdir(folder)) for folder in {folders}))")
print(result.stdout, result.stderr)
"""


def test_the_guards_hold_for_an_ordinary_user_with_python_in_the_home_folder():
    packages = Path(sysconfig.get_path("purelib"))
    as_user = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
    if as_user and not all(folder.stat().st_mode & 1 for folder in (*packages.parents, ROOT, *ROOT.parents)):
        pytest.skip("only root can read this checkout")

    with tempfile.TemporaryDirectory() as folder:  # only its owner can enter pytest's folder
        home = Path(folder)
        home.chmod(0o755)
        base = install_python(home / "pyenv")
        project = home / "project"  # the virtual environment is the project's folder, as after `python -m venv .`
        environment = {"HOME": folder, "PATH": os.environ["PATH"], "LD_LIBRARY_PATH": str(home / "pyenv/lib")}
        subprocess.run([base, "-m", "venv", "--without-pip", project], env=environment, check=True)
        (next(project.glob("lib/*/site-packages")) / "installed.py").touch()
        for secret in (home / "secret", project / "secret", home / "pyenv/secret"):
            secret.touch()

        environment["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT / "src", ROOT / "tests/support", packages]))
        command = [project / "bin/python", "-c", AS_ORDINARY_USER]
        result = subprocess.run(command, env=environment, cwd=project, capture_output=True, text=True, **as_user)
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == "['project', 'pyenv'] ['lib'] ['bin', 'lib']"


@pytest.mark.parametrize("unsafe", [False, True])
def test_a_program_runs_as_a_script(unsafe):
    config = SandboxConfig(unsafe=unsafe)
    text = "é\n" * 100_000  # more than a pipe holds
    result = run_python(
        "import sys; print(__name__); sys.stdout.write(sys.stdin.read()); exit(3)", stdin=text, config=config
    )
    assert (result.stdout, result.stderr, result.exit_status) == (f"__main__\n{text}", "", 3)

    result = run_python("def f():\n    1 / 0\nf()", stdin=text, config=config)
    assert result.exit_status == 1 and result.stderr.count("File") == 2 and "1 / 0" in result.stderr
    assert run_python("import os; os.abort()", config=config).exit_status == 128 + signal.SIGABRT


def test_installed_packages_and_processes_work():
    source = (
        "import multiprocessing, numpy\nwith multiprocessing.Pool(2) as pool: print(sum(pool.map(numpy.abs, [-2, 1])))"
    )
    assert run(source).stdout == "3\n"


def test_a_program_cannot_make_its_failure_that_of_the_sandbox():
    result = run(
        "import os, signal\nassert os.getppid() == 1\nos.kill(1, signal.SIGKILL)\nos.killpg(0, signal.SIGKILL)"
    )
    assert result.exit_status == 128 + signal.SIGKILL


def test_bubblewraps_own_error_is_reported(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="No permissions to create new namespace"):
        run("pass")


def program_processes():
    """Wait for a sandbox of this process, and return bubblewrap, the launcher and the program."""
    for _ in range(1000):
        for child in psutil.Process().children():
            processes = [child, *child.children(recursive=True)]
            if len(processes) == 3 and child.name() == "bwrap":
                return processes
        time.sleep(0.02)
    raise TimeoutError


def test_a_sandbox_that_is_killed_from_outside_has_failed():
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, "import time; time.sleep(20)", timeout_s=20)
        program_processes()[0].kill()
        with pytest.raises(SandboxError):
            running.result()


def test_the_wait_for_a_core_does_not_count():
    cores = os.sched_getaffinity(0)
    source = "import time\nstart = time.time()\nwhile time.process_time() < 0.15: pass\nprint(time.time() - start)"
    os.sched_setaffinity(0, {min(cores)})
    rivals = [
        subprocess.Popen(["timeout", "30", "sh", "-c", "while :; do :; done"], start_new_session=True) for _ in range(5)
    ]
    try:
        result = run(source, timeout_s=0.35)
    finally:
        os.sched_setaffinity(0, cores)
        for rival in rivals:
            rival.terminate()
            rival.wait()
    assert result.ok and float(result.stdout) > 0.35
