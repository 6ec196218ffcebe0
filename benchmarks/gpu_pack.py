"""Pack the wheels that an offline GPU host lacks into .gpu-pack/, for `gpu_offline.py`.

The host has Python 3.12 on x86-64, and its own torch, Triton, transformers, accelerate, pytest, pyarrow and pandas.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACK = ROOT / ".gpu-pack"
# Their versions come from constraints.txt. TRL comes from benchmarks/requirements.txt.
MISSING = [
    "annotated-types",
    "antlr4-python3-runtime",
    "datasets",
    "dill",
    "latex2sympy2-extended",
    "math-verify",
    "multiprocess",
    "pydantic",
    "pydantic-core",
    "typing-inspection",
]
# The host has these, but perhaps in a version that rollgrove, datasets or pydantic refuses.
REPLACED = ["fsspec", "peft", "typing-extensions"]
PLATFORMS = ["manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64"]


def _pip(*arguments: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], cwd=ROOT).returncode:
        sys.exit(f"pip {arguments[0]} failed, so nothing was packed.")


def fetch_wheels(folder: Path) -> None:
    host = ["--only-binary=:all:", "--python-version=3.12", "--implementation=cp"]
    host += [f"--platform={platform}" for platform in PLATFORMS]
    requirements = ["-c", "constraints.txt", "-r", "benchmarks/requirements.txt", *MISSING, *REPLACED]
    _pip("download", "--dest", folder, *host, *requirements)
    # Only this wheel's metadata is used. The code that runs on the host is the working tree's.
    _pip("wheel", "--wheel-dir", folder, ".")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-mib", type=float, default=60, help="fail if the pack is larger (default 60)")
    limit = parser.parse_args().max_mib
    with tempfile.TemporaryDirectory() as folder:
        fetch_wheels(Path(folder))
        wheels = list(Path(folder).glob("*.whl"))
        size = sum(wheel.stat().st_size for wheel in wheels) / 2**20
        if size > limit:
            sys.exit(f"The wheels take {size:.1f} MiB, and the limit is {limit:g} MiB, so nothing was packed.")
        if PACK.exists():
            shutil.rmtree(PACK)
        PACK.mkdir()
        for wheel in wheels:
            shutil.copy(wheel, PACK)
    print(f"Packed {len(wheels)} wheels, {size:.1f} MiB, into {PACK}.")
    print("Copy the checkout with that folder to the host, and run: python3 benchmarks/gpu_offline.py PART OUTPUT")


if __name__ == "__main__":
    main()
