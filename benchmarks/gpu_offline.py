"""Run one part of the GPU checks on an offline host, with the wheels of `gpu_pack.py`. It installs nothing there.

Further arguments go to pytest for `suite`, and to benchmarks/gpu.py for the other parts. For example:

    python3 benchmarks/gpu_offline.py benchmark results --rehearse
"""

import argparse
import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path

from gpu_pack import PACK, ROOT
from gpu_parts import OFFLINE
from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

# Each limit is under 8 minutes, and their sum is under 22. The work is sized to fit by an estimate for one H100.
SECONDS = {"suite": 330, "benchmark": 330, "trl": 460, "learning": 180}
BENCHMARK_PARTS = {"benchmark": ["peaks", "step", "long"], "trl": ["trl"], "learning": ["learning"]}
# The benchmark stops its parts this long before the limit, so that it can still print its table.
REPORT_SECONDS = 25
# The time between an interrupt, after which pytest prints its failures, and the kill.
GRACE_SECONDS = 8


def unpack(packages_dir: Path) -> None:
    wheels = sorted(PACK.glob("*.whl"))
    if not wheels:
        sys.exit(f"{PACK} has no wheels. Run benchmarks/gpu_pack.py where pip works, and copy that folder here.")
    supported = set(sys_tags())
    for wheel in wheels:
        # In a rehearsal with another Python, that environment's own copy is used.
        if supported.isdisjoint(parse_wheel_filename(wheel.name)[3]):
            continue
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(packages_dir, [name for name in archive.namelist() if not name.startswith("rollgrove/")])


def unmet_requirements(packages_dir: Path, search_path: list[str]) -> list[str]:
    """Return a note for each requirement of the packages in `packages_dir` that `search_path` does not meet."""
    unmet = []
    for package in importlib.metadata.distributions(path=[str(packages_dir)]):
        for requirement in map(Requirement, package.requires or ()):
            if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
                continue
            found = next(iter(importlib.metadata.distributions(name=requirement.name, path=search_path)), None)
            if found is None or not requirement.specifier.contains(found.version, prereleases=True):
                unmet.append(f"{package.name} requires {requirement}, but this host has {found and found.version}")
    return unmet


def suite_arguments() -> list[str]:
    """Return pytest's arguments. They name only the files with GPU tests, so that no worker imports the others."""
    files = [path for path in sorted((ROOT / "tests").rglob("test_*.py")) if "pytest.mark.gpu" in path.read_text()]
    workers = min(6, max(1, len(os.sched_getaffinity(0)) // 2))
    options = ["-p", "emulated_gpu.plugin", "-p", "gpu_skip_extras", "-m", "gpu", "--continue-on-collection-errors"]
    return ["-m", "pytest", *options, f"--numprocesses={workers}", "--dist=worksteal", *map(str, files)]


def run_logged(command: list[str], environment: dict[str, str], log_line, seconds: float) -> int:
    """Run `command`, and pass each line of its output to `log_line`. Return its status, or 124 at the time limit."""
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )

    def forward_output() -> None:
        for line in process.stdout:
            log_line(line.rstrip("\n"))

    reader = threading.Thread(target=forward_output, daemon=True)
    reader.start()
    try:
        return process.wait(seconds - GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        log_line("Stopping at the time limit.")
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return 124
    finally:
        # The whole group, so that no worker keeps GPU memory from the next part.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        reader.join(2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=SECONDS)
    parser.add_argument("output", type=Path, help="the folder for PART.log and results.jsonl")
    parser.add_argument("extra_arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    started = time.monotonic()
    output = options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    # So that a termination also reaches the `finally` that ends the part's processes.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    with tempfile.TemporaryDirectory() as packages_dir, (output / f"{options.part}.log").open("w") as log:

        def log_line(line: str) -> None:
            print(line, flush=True)
            print(line, file=log, flush=True)

        unpack(Path(packages_dir))
        python_path = [str(ROOT / "src"), packages_dir, str(ROOT / "benchmarks")]
        notes = unmet_requirements(Path(packages_dir), python_path + sys.path)
        environment = os.environ | OFFLINE | {"PYTHONPATH": os.pathsep.join(python_path), "PYTHONUNBUFFERED": "1"}
        seconds = SECONDS[options.part] - (time.monotonic() - started)
        if options.part == "suite":
            arguments = suite_arguments()
            environment.setdefault("OMP_NUM_THREADS", "2")  # the workers share the cores
        else:
            arguments = ["benchmarks/gpu.py", *BENCHMARK_PARTS[options.part], f"--output={output / 'results.jsonl'}"]
            arguments.append(f"--total-seconds={int(seconds) - REPORT_SECONDS}")
        status = run_logged([sys.executable, *arguments, *options.extra_arguments], environment, log_line, seconds)
        for note in notes:
            log_line(f"Note: {note}.")
        log_line(f"{options.part} ended with status {status} after {time.monotonic() - started:.0f} s.")
    return status


if __name__ == "__main__":
    sys.exit(main())
