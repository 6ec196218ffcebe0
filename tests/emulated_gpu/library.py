"""Builds and loads device.cpp, and reads its counters. It must not import torch: the hooks have to be there first."""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from emulated_gpu import torch_folder

_SOURCE = Path(__file__).with_name("device.cpp")
_loaded = None


def load():
    global _loaded
    digest = hashlib.sha256(_SOURCE.read_bytes() + version("torch").encode()).hexdigest()[:12]
    built = Path(sys.prefix, "lib", f"libemulated_gpu-{digest}.so")
    if not built.exists():
        torch = torch_folder()
        partial = built.with_suffix(f".{os.getpid()}")
        linking = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
        command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{torch}/include", _SOURCE, *linking]
        subprocess.run([*command, "-o", partial], check=True)
        partial.rename(built)  # several test workers may build at once
    _loaded = ctypes.CDLL(str(built), ctypes.RTLD_GLOBAL)


def variable(name):
    return ctypes.c_long.in_dll(_loaded, f"emulated_{name}")


def host_waits():
    """Return how often the host would have waited for a real GPU so far."""
    return variable("host_waits").value


@contextlib.contextmanager
def inside_a_kernel():
    """Don't count host waits and uploads inside this context. A shim makes some that a real kernel would not."""
    counters = [variable("host_waits"), variable("uploads")]
    before = [counter.value for counter in counters]
    try:
        yield
    finally:
        for counter, value in zip(counters, before, strict=True):
            counter.value = value


@contextlib.contextmanager
def filling_new_tensors(byte):
    """Fill new tensors with this byte inside the context. With None, they are not filled."""
    fill = variable("fill")
    usual = fill.value
    fill.value = -1 if byte is None else byte
    try:
        yield
    finally:
        fill.value = usual


def set_storage_device(storage, on_gpu):
    _loaded.emulated_set_storage_device(ctypes.c_void_p(storage._cdata), int(on_gpu))
