"""`rollgrove doctor`: a description of this machine for a bug report, and checks for known installation problems.

The command must also work when torch or transformers can't be imported.
"""

import contextlib
import os
import platform
import shutil
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import psutil

from rollgrove.utils import extras
from rollgrove.utils.cores import count_usable_cores
from rollgrove.utils.redaction import Redactor
from rollgrove.utils.text import LabelledLines, error_summary, format_bytes, format_labelled_lines, pluralize

_LIBRARIES = ("rollgrove", "torch", "transformers", "peft", "accelerate", "datasets", "math-verify", "numpy")
# Packages that rollgrove does not need but that can break it: they pin torch or transformers, or transformers imports
# them if they are installed.
_RELATED_PACKAGES = ("torchvision", "torchaudio", "vllm", "flash-attn", "trl", "verl")
_PUBLIC_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "PYTORCH_CUDA_ALLOC_CONF",
    "NCCL_SOCKET_IFNAME",
    "HF_HUB_OFFLINE",
    "WANDB_MODE",
    "SLURM_JOB_ID",
)
# The values of these variables are not printed, because they are secrets or reveal private hosts and paths.
_PRIVATE_VARIABLES = (
    "HF_TOKEN",
    "HF_ENDPOINT",
    "HF_HOME",
    "WANDB_API_KEY",
    "VLLM_API_KEY",
    "RAY_ADDRESS",
    "RAY_AUTH_TOKEN",
    "MLFLOW_TRACKING_URI",
    "HTTPS_PROXY",
    "PYTHONPATH",
)
_MIN_FREE_DISK_BYTES = 5e9
_MIN_SHARED_MEMORY_BYTES = 1e9
_FIRST_CAPABILITY_WITH_BF16 = 8  # the major CUDA compute capability (Ampere)


def diagnosis() -> str:
    """Return the text that `rollgrove doctor` prints. Secrets and the path of the home folder are hidden."""
    device_lines, device_problems = _inspect_devices()
    problems = [*_requirement_problems(), *_import_problems(), *device_problems, *_disk_problems()]

    versions = [f"{name} {_version(name) or 'is missing'}" for name in _LIBRARIES]
    related_versions = [f"{name} {_version(name)}" for name in _RELATED_PACKAGES if _version(name)]
    variables = [f"{name}={os.environ[name]}" for name in _PUBLIC_VARIABLES if name in os.environ]
    variables += [f"{name} is set" for name in _PRIVATE_VARIABLES if name in os.environ]

    lines = [
        ("system", f"{platform.platform()}; Python {platform.python_version()}"),
        ("versions", ", ".join(versions)),
        ("related", ", ".join(related_versions) or "no package that is known to conflict"),
        *device_lines,
        ("disk", f"{format_bytes(shutil.disk_usage('.').free)} free in the working directory"),
        ("sandbox", _describe_sandbox()),
    ]
    for index, extra in enumerate(extras.MODULES):
        label = "extras" if index == 0 else ""
        lines.append((label, _describe_extra(extra)))
    lines.append(("env", ", ".join(variables) or "no relevant environment variable is set"))
    lines += [("problem", problem) for problem in dict.fromkeys(problems or ["none found"])]

    text = str(Redactor()(format_labelled_lines(lines, indent=10)))
    return text.replace(f"{Path.home()}{os.sep}", f"~{os.sep}")


def _version(package: str) -> str | None:
    """Return the installed version of a package, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _describe_extra(extra: str) -> str:
    if not extras.is_installed(extra):
        return f"{extra}: not installed ({extras.install_command(extra)})"
    package = extras.PACKAGES[extra]
    version = _version(package) or _version(f"{package}-skinny")  # MLflow is also published as mlflow-skinny.
    return f"{extra}: {package} {version}"


def _requirement_problems() -> Iterator[str]:
    """Yield the unmet requirements of rollgrove, of its installed extras, and of the libraries around it."""
    packages = [("rollgrove", "")]
    packages += [("rollgrove", extra) for extra in extras.MODULES if extras.is_installed(extra)]
    packages += [(name, "") for name in (*_LIBRARIES, *_RELATED_PACKAGES) if name != "rollgrove"]

    for package, extra in packages:
        for requirement in extras.requirements(package, extra):
            installed = _version(requirement.name)
            required = f"{requirement.name}{requirement.specifier}"
            if installed is None and package == "rollgrove":
                yield f"rollgrove needs {required}, which is missing. Run: pip install '{required}'"
            elif installed and not requirement.specifier.contains(installed, prereleases=True):
                if package in _RELATED_PACKAGES:
                    advice = f"Give {package} an environment of its own, or uninstall it."
                else:
                    advice = f"Run: pip install '{required}'"
                yield f"{package} needs {required}, but {installed} is installed. {advice}"


def _import_problems() -> Iterator[str]:
    """Yield the first library that is installed but can't be imported. The later ones depend on the earlier ones."""
    for name in ("torch", "torchvision", "torchaudio", "transformers", "peft"):
        try:
            if _version(name):
                import_module(name)
        except Exception as error:  # A library that was built for another version of torch can raise any exception.
            advice = "transformers imports it, so uninstall it" if name in _RELATED_PACKAGES else "Install it again"
            yield f"{name} can't be imported ({error_summary(error)}). {advice}."
            return


def _inspect_devices() -> tuple[LabelledLines, list[str]]:
    """Return the lines that describe the CPU, the memory and the GPUs, and the problems that were found with them."""
    cores = count_usable_cores()
    try:
        import torch

        from rollgrove.model.hardware import free_host_memory

        gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    except Exception as error:  # The command exists to diagnose broken installations, so it must not fail here.
        return [("cpu", pluralize(cores, "core"))], [f"the devices can't be listed ({error_summary(error)})."]

    threads = torch.get_num_threads()
    has_cpu_kernels = _can_build_cpu_kernels()
    instruction_set = torch.backends.cpu.get_cpu_capability()
    kernel_status = "kernels built" if has_cpu_kernels else "kernels not built"
    lines = [
        ("cpu", f"{pluralize(cores, 'core')}, {pluralize(threads, 'thread')}, {instruction_set}; {kernel_status}"),
        ("memory", f"{format_bytes(free_host_memory())} of {format_bytes(psutil.virtual_memory().total)} available"),
    ]
    for gpu in gpus:
        lines.append(("gpu", f"{gpu.name}, {format_bytes(gpu.total_memory)}, capability {gpu.major}.{gpu.minor}"))
    if torch.version.cuda:
        triton_version = _version("triton") or "is missing"
        lines.append(("cuda", f"{torch.version.cuda}, {pluralize(len(gpus), 'GPU')}, triton {triton_version}"))
    else:
        lines.append(("cuda", "not in this build of torch"))

    problems = list(_gpu_problems(gpus, torch.version.cuda))
    if not has_cpu_kernels and not gpus and sys.platform == "linux":
        problems.append(
            "the CPU kernels can't be built, which slows steps. Install gcc, and set TMPDIR to a folder from which "
            "programs may run."
        )
    if threads > cores:
        problems.append(
            f"torch runs {threads} threads on {pluralize(cores, 'core')}, which is slow. Set OMP_NUM_THREADS."
        )
    return lines, problems


def _gpu_problems(gpus: Sequence[Any], cuda_version: str | None) -> Iterator[str]:
    """Yield the problems with the GPUs. `gpus` has the device properties of those that torch sees."""
    from rollgrove.model.hardware import triton_unavailable_reason

    has_driver = Path("/dev/nvidiactl").exists()
    gpus_are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    if not gpus and has_driver and not gpus_are_hidden:
        cause = f"Its CUDA {cuda_version} may be newer than the driver" if cuda_version else "It is a CPU build"
        yield f"this machine has an NVIDIA driver, but torch sees no GPU. {cause}: install another build."

    reasons = {triton_unavailable_reason(gpu.name, has_bf16=gpu.major >= _FIRST_CAPABILITY_WITH_BF16) for gpu in gpus}
    for reason in reasons - {None}:
        yield f"the GPU kernels can't be used, which slows steps: {reason}."


def _describe_sandbox() -> str:
    """Say whether a model's code can run here. If not, that is no problem for the many runs that execute none."""
    try:
        from rollgrove.sandbox import sandbox_problem

        problem = sandbox_problem()
    except Exception as error:  # a missing library must not hide the other lines
        problem = error_summary(error)
    if problem is None:
        return "bubblewrap works"
    return f"none, so the code reward and the python tool need sandbox.url: {problem}"


def _can_build_cpu_kernels() -> bool:
    with contextlib.suppress(Exception):  # This imports transformers, whose failure `_import_problems` reports.
        return import_module("rollgrove.model.cpu.kernels").library() is not None
    return False


def _disk_problems() -> Iterator[str]:
    if shutil.disk_usage(".").free < _MIN_FREE_DISK_BYTES:
        yield (
            "the working directory's disk is nearly full, and a checkpoint takes 12 bytes per parameter. "
            "Set the config key `output` to a folder on another disk."
        )

    shared_memory = Path("/dev/shm")
    if extras.is_installed("ray") and shared_memory.is_dir():
        size = shutil.disk_usage(shared_memory).total
        if size < _MIN_SHARED_MEMORY_BYTES:
            yield f"/dev/shm has {format_bytes(size)}, too little for several workers. In Docker, pass --shm-size=8g."
