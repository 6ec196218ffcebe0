"""Run each part of the GPU benchmark in its own process, so that a crash or a hang costs only that part."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import time
import traceback
from dataclasses import asdict, dataclass, replace
from pathlib import Path

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}
NOT_A_SPEED = "a rehearsal: its figures are meaningless as speed"


def choose_device(device: str) -> str:
    """Return a line that says what `device` is here. Call this before torch is imported."""
    if device == "cpu":
        return "CPU, no GPU"
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    import emulated_gpu

    return emulated_gpu.use_gpu_or_emulate()


def is_real_gpu(hardware: str) -> bool:
    """Return whether `hardware`, the line that `choose_device` returns, describes a real GPU."""
    return hardware.startswith("real GPU")


def describe_device(device: str) -> str:
    """Run `choose_device` in another process, so that this one holds no GPU memory. Exit if there is no device."""
    code = f"import gpu_parts; print(gpu_parts.choose_device({device!r}))"
    process = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        sys.exit("There is no GPU, real or emulated. To rehearse on the CPU, use --rehearse --device cpu.")
    return process.stdout.splitlines()[-1]


@dataclass(frozen=True)
class Part:
    """One part of the benchmark. The part's function gets this as its first argument, and records its results on it."""

    name: str
    device: str
    hardware: str
    """The line that says whether the device is real or emulated."""
    rehearsal: bool
    results_file: str

    def record(self, kind: str, **values) -> None:
        """Write one result to the results file and to stdout, at once."""
        result = {"part": self.name, "kind": kind, **values, "hardware": self.hardware}
        if self.rehearsal:
            result["warning"] = NOT_A_SPEED
        line = json.dumps(result)
        with Path(self.results_file).open("a") as file:
            print(line, file=file)
        print(line, file=sys.__stdout__, flush=True)


class Runner:
    """A launcher of parts, which collects their results in one JSON lines file."""

    def __init__(self, results_file: Path, device: str, hardware: str, rehearsal: bool, total_seconds: float) -> None:
        self._file = results_file
        self._part = Part("", device, hardware, rehearsal, str(results_file))
        self._deadline = time.monotonic() + total_seconds
        results_file.parent.mkdir(parents=True, exist_ok=True)
        results_file.touch()
        self._earlier_bytes = results_file.stat().st_size

    def results(self) -> list[dict]:
        """Return the results of this run. Those of earlier runs stay in the file, but are not returned."""
        return [json.loads(line) for line in self._file.read_bytes()[self._earlier_bytes :].splitlines()]

    def run(self, name: str, function: str, seconds: float, on_cpu: bool = False, **arguments) -> None:
        """Call `function`, given as module:name, in a new process. A failure is recorded and not raised."""
        part = replace(self._part, name=name)
        if on_cpu:
            part = replace(part, device="cpu", hardware=choose_device("cpu"))
        seconds = min(seconds, self._deadline - time.monotonic())
        if seconds <= 0:
            part.record("failure", error="not started, because the time limit of the whole run had passed")
            return
        command = [sys.executable, __file__, function, json.dumps(asdict(part)), json.dumps(arguments)]
        started = time.monotonic()
        try:
            status = subprocess.run(command, env=os.environ | OFFLINE, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            part.record("failure", error=f"stopped at its time limit of {seconds:.0f} s")
            return
        if status:
            if not any(result["part"] == name and result["kind"] == "failure" for result in self.results()):
                part.record("failure", error=f"its process ended with status {status}")
            return
        part.record("finished", seconds=time.monotonic() - started)


def _run_here(function: str, part_json: str, arguments_json: str) -> None:
    part = Part(**json.loads(part_json))
    module, name = function.split(":")
    try:
        # The trainers print their progress, and stdout is for results alone.
        with contextlib.redirect_stdout(sys.stderr):
            choose_device(part.device)
            getattr(importlib.import_module(module), name)(part, **json.loads(arguments_json))
    except Exception as error:
        traceback.print_exc()
        part.record("failure", error=f"{type(error).__name__}: {error}".splitlines()[0])
        sys.exit(1)


if __name__ == "__main__":
    _run_here(*sys.argv[1:])
