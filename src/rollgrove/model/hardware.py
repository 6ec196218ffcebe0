"""The device, its precision and its free memory."""

import contextlib
import importlib.util
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from rollgrove.config.schema import ModelConfig
from rollgrove.errors import InputError
from rollgrove.utils.text import pluralize


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    free_bytes: int
    description: str
    total_bytes: int = 0
    """Of a GPU."""
    triton_unavailable_reason: str | None = None
    """Why this GPU can't run our Triton kernels."""

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32


def find_hardware(config: ModelConfig) -> Hardware:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if config.device == "cpu" or (config.device == "auto" and not gpus):
        # Many CPUs emulate bf16, several times slower than fp32.
        precision = "fp32" if config.precision == "auto" else config.precision
        return Hardware(
            torch.device("cpu"), precision, free_host_memory(), pluralize(torch.get_num_threads(), "thread")
        )
    index = int(config.device.partition(":")[2] or 0)
    if index >= gpus:
        raise InputError(
            f"model.device is {config.device}, but torch {torch.__version__} sees {pluralize(gpus, 'GPU')}. "
            "Use model.device=auto, or check the driver and CUDA_VISIBLE_DEVICES."
        )
    device, name = torch.device("cuda", index), torch.cuda.get_device_name(index)
    has_bf16 = torch.cuda.get_device_capability(index) >= (8, 0)
    if config.precision == "bf16" and not has_bf16:
        raise InputError(f"model.precision is bf16, which the {name} lacks. Use model.precision=auto.")
    precision = "bf16" if has_bf16 and config.precision != "fp32" else "fp32"
    cached = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    free, total = torch.cuda.mem_get_info(index)
    return Hardware(device, precision, free + cached, name, total, triton_unavailable_reason(name, has_bf16))


def triton_unavailable_reason(gpu: str, has_bf16: bool) -> str | None:
    """Why this machine can't run our Triton kernels on that GPU."""
    if not has_bf16:
        return f"the {gpu} has no bf16"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton finds no C compiler (install gcc, or set CC)"
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Also for memory that CUDA, cuBLAS and Triton allocate themselves, which fails with other types of error."""
    signs = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "Triton Error [CUDA]: out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def visible_gpus() -> list[str]:
    """As another process would name them in CUDA_VISIBLE_DEVICES."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (listed.split(",") if listed else list(map(str, range(torch.cuda.device_count()))))[
        : torch.cuda.device_count()
    ]


def free_host_memory() -> int:
    return min(
        [psutil.virtual_memory().available, *_cgroup_headroom(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]
    )


def _cgroup_headroom(membership: Path, root: Path) -> Iterator[int]:
    """Containers and SLURM jobs are killed at their own limit, long before the machine is full."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in ("", "memory"):
            continue
        limit, used = ("memory.limit_in_bytes", "total_rss") if controller else ("memory.max", "anon")
        own = Path(path.lstrip("/"))
        for group in (root / controller / folder for folder in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # no such file, or "max"
                stat = dict(entry.split() for entry in (group / "memory.stat").read_text().splitlines())
                yield int((group / limit).read_text()) - int(stat[used])
