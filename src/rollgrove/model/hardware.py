"""Finding the device of a run, its compute precision, and its free memory."""

import contextlib
import importlib.util
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from rollgrove.config.model import ModelConfig
from rollgrove.errors import InputError
from rollgrove.utils.text import pluralize

_FIRST_CAPABILITY_WITH_BF16 = (8, 0)  # Ampere


@dataclass(frozen=True)
class Hardware:
    """The device that a run computes on."""

    device: torch.device
    precision: str
    """The compute precision: "bf16" or "fp32"."""
    free_bytes: int
    description: str
    """The GPU's name, or the CPU's number of threads, for the user."""
    total_bytes: int = 0
    """The GPU's total memory, or 0 on a CPU."""
    triton_unavailable_reason: str | None = None
    """The reason why this GPU can't run our Triton kernels, or None if it can."""

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32


def find_hardware(config: ModelConfig) -> Hardware:
    """Resolve `model.device` and `model.precision` on this machine."""
    num_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if config.device == "cpu" or (config.device == "auto" and not num_gpus):
        # Many CPUs only emulate bf16, which is several times slower than fp32.
        precision = "fp32" if config.precision == "auto" else config.precision
        description = pluralize(torch.get_num_threads(), "thread")
        return Hardware(torch.device("cpu"), precision, free_host_memory(), description)
    return _find_gpu(config, num_gpus)


def gpu_index(config: ModelConfig) -> int:
    return int(config.device.partition(":")[2] or 0)


def gpu_hardware(config: ModelConfig, name: str, has_bf16: bool, free_bytes: int, total_bytes: int) -> Hardware:
    """Resolve `model.precision` for a GPU, which may be on another machine. Triton is taken to be installed there."""
    if config.precision == "bf16" and not has_bf16:
        raise InputError(f"model.precision is bf16, which the {name} lacks. Use model.precision=auto.")
    return Hardware(
        device=torch.device("cuda", gpu_index(config)),
        precision="bf16" if has_bf16 and config.precision != "fp32" else "fp32",
        free_bytes=free_bytes,
        description=name,
        total_bytes=total_bytes,
        triton_unavailable_reason=None if has_bf16 else triton_unavailable_reason(name, has_bf16),
    )


def _find_gpu(config: ModelConfig, num_gpus: int) -> Hardware:
    index = gpu_index(config)
    if index >= num_gpus:
        raise InputError(
            f"model.device is {config.device}, but torch {torch.__version__} sees {pluralize(num_gpus, 'GPU')}. "
            "Use model.device=auto, or check the driver and CUDA_VISIBLE_DEVICES."
        )

    name = torch.cuda.get_device_name(index)
    has_bf16 = torch.cuda.get_device_capability(index) >= _FIRST_CAPABILITY_WITH_BF16
    # The unused blocks in torch's caching allocator are free to us, though CUDA counts them as used.
    cached_bytes = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    free_bytes, total_bytes = torch.cuda.mem_get_info(index)
    hardware = gpu_hardware(config, name, has_bf16, free_bytes + cached_bytes, total_bytes)
    return replace(hardware, triton_unavailable_reason=triton_unavailable_reason(name, has_bf16))


def triton_unavailable_reason(gpu: str, has_bf16: bool) -> str | None:
    """Return why this machine can't run our Triton kernels on the named GPU, or None if it can."""
    if not has_bf16:
        return f"the {gpu} has no bf16"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton finds no C compiler (install gcc, or set CC)"
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the GPU ran out of memory. CUDA, cuBLAS and Triton report that with other types than torch."""
    messages = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "Triton Error [CUDA]: out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(message in str(error) for message in messages)


def visible_gpus() -> list[str]:
    """Return this process's GPUs, by the ids that another process would list in CUDA_VISIBLE_DEVICES."""
    num_gpus = torch.cuda.device_count()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices:
        return visible_devices.split(",")[:num_gpus]
    return [str(index) for index in range(num_gpus)]


def free_host_memory() -> int:
    """Return the bytes of RAM that this process can still use.

    Containers and SLURM jobs are killed at their cgroup's limit, long before the machine is full.
    """
    available_bytes = psutil.virtual_memory().available
    return min([available_bytes, *_cgroup_headroom(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def _cgroup_headroom(cgroup_list: Path, cgroup_root: Path) -> Iterator[int]:
    """Yield the bytes left under each memory limit of this process's cgroups and of their parents."""
    if not cgroup_list.exists():
        return
    for line in cgroup_list.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller == "memory":  # cgroup v1
            limit_file = "memory.limit_in_bytes"
            usage_key = "total_rss"
        elif controller == "":  # cgroup v2
            limit_file = "memory.max"
            usage_key = "anon"
        else:
            continue

        process_cgroup = Path(path.lstrip("/"))
        for cgroup in (process_cgroup, *process_cgroup.parents):
            folder = cgroup_root / controller / cgroup
            with contextlib.suppress(OSError, ValueError, KeyError):  # a file is missing, or the limit is "max"
                stats = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit_file).read_text()) - int(stats[usage_key])
