"""What a bug report should say about this machine, and the faults of a set-up that are known."""

import contextlib
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from pathlib import Path

import psutil

from rollgrove.utils import extras
from rollgrove.utils.redaction import Redactor
from rollgrove.utils.text import LabelledLines, error_summary, format_bytes, format_labelled_lines, pluralize

_LIBRARIES = ("rollgrove", "torch", "transformers", "peft", "accelerate", "datasets", "math-verify", "numpy")
# They pin torch or transformers, or transformers imports them if they are there.
_NEIGHBOURS = ("torchvision", "torchaudio", "vllm", "flash-attn", "trl", "verl")
_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "PYTORCH_CUDA_ALLOC_CONF", "NCCL_SOCKET_IFNAME", "HF_HUB_OFFLINE"),
    *("WANDB_MODE", "SLURM_JOB_ID"),
)
# Their values are secrets, or name someone's machines.
_PRIVATE = (
    *("HF_TOKEN", "HF_ENDPOINT", "HF_HOME", "WANDB_API_KEY", "VLLM_API_KEY", "RAY_ADDRESS", "RAY_AUTH_TOKEN"),
    *("MLFLOW_TRACKING_URI", "HTTPS_PROXY", "PYTHONPATH"),
)
_LEAST_DISK, _LEAST_SHARED_MEMORY = 5e9, 1e9


def diagnosis() -> str:
    devices, problems = _devices()
    problems = [*_unmet_requirements(), *_failed_imports(), *problems, *_small_disks()]
    variables = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
    variables += [f"{name} is set" for name in _PRIVATE if name in os.environ]
    lines = [
        ("system", f"{platform.platform()}; Python {platform.python_version()}"),
        ("versions", ", ".join(f"{name} {_version(name) or 'is missing'}" for name in _LIBRARIES)),
        (
            "beside",
            ", ".join(f"{name} {found}" for name in _NEIGHBOURS if (found := _version(name))) or "nothing known",
        ),
        *devices,
        ("disk", f"{format_bytes(shutil.disk_usage('.').free)} free in the working directory"),
        *(("" if number else "extras", _extra(name)) for number, name in enumerate(extras.MODULES)),
        ("set", ", ".join(variables) or "none of the variables that matter"),
        *(("problem", problem) for problem in dict.fromkeys(problems or ["none found"])),
    ]
    text = str(Redactor()(format_labelled_lines(lines, 10)))
    return text.replace(f"{Path.home()}{os.sep}", f"~{os.sep}")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _extra(name: str) -> str:
    if not extras.is_installed(name):
        return f"{name}: not installed ({extras.install_command(name)})"
    module = extras.MODULES[name]
    return f"{name}: {module} {_version(module) or _version(f'{module}-skinny')}"


def _unmet_requirements() -> Iterator[str]:
    own = [("rollgrove", extra) for extra in ("", *filter(extras.is_installed, extras.MODULES))]
    for package, extra in (*own, *((name, "") for name in (*_LIBRARIES[1:], *_NEIGHBOURS))):
        for needed in extras.requirements(package, extra):
            found, wish = _version(needed.name), f"{needed.name}{needed.specifier}"
            if found is None and package == "rollgrove":
                yield f"rollgrove needs {wish}, which is missing. Run: pip install '{wish}'"
            elif found and not needed.specifier.contains(found, prereleases=True):
                apart = f"Give {package} an environment of its own, or uninstall it."
                cure = apart if package in _NEIGHBOURS else f"Run: pip install '{wish}'"
                yield f"{package} needs {wish}, but {found} is installed. {cure}"


def _failed_imports() -> Iterator[str]:
    for name in ("torch", "torchvision", "torchaudio", "transformers", "peft"):
        try:
            import_module(name) if _version(name) else None
        except Exception as error:  # a library that was built for another torch raises anything
            cure = "transformers imports it, so uninstall it" if name in _NEIGHBOURS else "Install it again"
            yield f"{name} can't be imported ({error_summary(error)}). {cure}."
            return


def _devices() -> tuple[LabelledLines, list[str]]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    try:
        import torch

        from rollgrove.model.hardware import free_host_memory, triton_unavailable_reason

        gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    except Exception as error:  # a broken install is what this command is for
        return [("cpu", pluralize(cores, "core"))], [f"the devices can't be listed ({error_summary(error)})."]
    threads, built, problems = torch.get_num_threads(), _kernels_build(), []
    vectors, total = torch.backends.cpu.get_cpu_capability(), psutil.virtual_memory().total
    triton = f", triton {_version('triton') or 'is missing'}"
    lines = [
        (
            "cpu",
            f"{pluralize(cores, 'core')}, {pluralize(threads, 'thread')}, {vectors}; kernels {'not ' * (not built)}built",
        ),
        ("memory", f"{format_bytes(free_host_memory())} of {format_bytes(total)} available"),
        *(("gpu", f"{gpu.name}, {format_bytes(gpu.total_memory)}, capability {gpu.major}.{gpu.minor}") for gpu in gpus),
        (
            "cuda",
            f"{torch.version.cuda}, {pluralize(len(gpus), 'GPU')}{triton}"
            if torch.version.cuda
            else "not in this torch",
        ),
    ]
    if not gpus and Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        why = (
            f"Its CUDA {torch.version.cuda} may be newer than the driver" if torch.version.cuda else "It is a CPU build"
        )
        problems.append(f"this machine has an NVIDIA driver, but torch sees no GPU. {why}: install another build.")
    obstacles = {triton_unavailable_reason(gpu.name, has_bf16=gpu.major >= 8) for gpu in gpus} - {None}
    problems += [f"the GPU kernels can't be used, which slows steps: {obstacle}." for obstacle in obstacles]
    if not (built or gpus) and sys.platform == "linux":
        problems.append("the CPU kernels can't be built, which slows steps. Install gcc, or set TMPDIR.")
    if threads > cores:
        problems.append(
            f"torch runs {threads} threads on {pluralize(cores, 'core')}, which is slow. Set OMP_NUM_THREADS."
        )
    return lines, problems


def _kernels_build() -> bool:
    with contextlib.suppress(Exception):  # it imports transformers, whose faults are named elsewhere
        return import_module("rollgrove.model.cpu.kernels").library() is not None
    return False


def _small_disks() -> Iterator[str]:
    if shutil.disk_usage(".").free < _LEAST_DISK:
        yield "the working directory's disk is nearly full, and a checkpoint takes 12 bytes a parameter. Set output."
    shared = Path("/dev/shm")
    if (
        extras.is_installed("ray")
        and shared.is_dir()
        and (size := shutil.disk_usage(shared).total) < _LEAST_SHARED_MEMORY
    ):
        yield f"/dev/shm has {format_bytes(size)}, too little for several workers. In Docker, pass --shm-size=8g."
