"""Run a program on this machine."""

import subprocess
import sys

from rollgrove.config.sandbox import SandboxConfig
from rollgrove.sandbox.result import Result


def run_locally(source: str, stdin: str, config: SandboxConfig) -> Result:
    folders = ["/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix]
    mounts = [word for folder in folders for word in ("--ro-bind-try", folder, folder)]
    command = ["bwrap", "--unshare-all", "--die-with-parent", *mounts, "--dev", "/dev", "--tmpfs", "/tmp"]
    command += [sys.executable, "-I", "-c", source]
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=config.timeout_s, env={})
    except subprocess.TimeoutExpired:
        return Result("", "", None, "time")
    return Result(done.stdout, done.stderr, done.returncode)
