"""The GPUs that `rollgrove plan --hardware` knows, and the parser of names such as `8xH100` or `4x48GB`."""

import difflib
import math
import re
from dataclasses import dataclass, replace

from rollgrove.errors import InputError
from rollgrove.utils.text import excerpt, pluralize

USUAL_GPUS_PER_NODE = 8
MAX_GPUS = 100_000
PCIE_BANDWIDTH = 25.0
"""In GB/s, for PCIe 4.0 with 16 lanes."""

_GIB = 2**30
# The CUDA context of a process takes about this much of a GPU before the first tensor exists.
_CUDA_CONTEXT_BYTES = 600_000_000
_MAX_GIGABYTES = 10_000


@dataclass(frozen=True)
class Gpu:
    """A kind of GPU. The speeds are nominal peaks, without sparsity."""

    family: str
    gigabytes: float
    """The memory size under which the GPU is sold."""
    total_gib: float
    """The memory that CUDA reports, in GiB. The driver and error correction take a part of the nominal size."""
    memory_bandwidth: float
    """In GB/s."""
    bf16_tflops: float | None
    """None for a GPU without bf16."""
    fp32_tflops: float
    link_bandwidth: float = PCIE_BANDWIDTH
    """To the other GPUs of its node, in GB/s in one direction."""

    @property
    def name(self) -> str:
        return f"{self.family} {self.gigabytes:g}GB".strip()

    @property
    def total_bytes(self) -> int:
        return round(self.total_gib * _GIB)

    @property
    def free_bytes(self) -> int:
        """The memory that a run finds free, if nothing else uses the GPU."""
        return max(0, self.total_bytes - _CUDA_CONTEXT_BYTES)


# Of a family's sizes, the first is the default.
GPUS = (
    Gpu("B200", 180, 178.4, 8000, 2250, 75, 900),
    Gpu("H200", 141, 139.8, 4800, 989, 67, 450),
    Gpu("GH200", 96, 94.5, 4000, 989, 67),
    Gpu("H100", 80, 79.1, 3350, 989, 67, 450),
    Gpu("H100 NVL", 94, 93.1, 3900, 835, 60),
    Gpu("H100 PCIe", 80, 79.1, 2000, 756, 51),
    Gpu("H800", 80, 79.1, 3350, 989, 67, 200),
    Gpu("H20", 96, 95.0, 4000, 148, 44, 450),
    Gpu("A100", 80, 79.1, 2039, 312, 19.5, 300),
    Gpu("A100", 40, 39.4, 1555, 312, 19.5, 300),
    Gpu("A800", 80, 79.1, 2039, 312, 19.5, 200),
    Gpu("A40", 48, 44.4, 696, 150, 37),
    Gpu("A30", 24, 23.5, 933, 165, 10.3),
    Gpu("A10", 24, 22.0, 600, 125, 31),
    Gpu("A10G", 24, 22.0, 600, 70, 31),
    Gpu("L40S", 48, 44.4, 864, 362, 92),
    Gpu("L40", 48, 44.4, 864, 181, 90),
    Gpu("L20", 48, 44.4, 864, 119, 60),
    Gpu("L4", 24, 22.0, 300, 121, 30),
    Gpu("V100", 32, 31.7, 900, None, 15.7, 150),
    Gpu("V100", 16, 15.7, 900, None, 15.7, 150),
    Gpu("T4", 16, 14.6, 320, None, 8.1),
    Gpu("RTX PRO 6000", 96, 95.0, 1792, 500, 125),
    Gpu("RTX 6000 Ada", 48, 47.4, 960, 364, 91),
    Gpu("RTX A6000", 48, 47.4, 768, 155, 39),
    Gpu("RTX A5000", 24, 23.6, 768, 111, 28),
    Gpu("RTX 5090", 32, 31.4, 1792, 210, 105),
    Gpu("RTX 4090", 24, 23.5, 1008, 165, 83),
    Gpu("RTX 4080", 16, 15.6, 717, 97, 49),
    Gpu("RTX 3090", 24, 23.6, 936, 71, 36),
)
SPEED_OF_UNKNOWN_GPUS = next(gpu for gpu in GPUS if gpu.name == "A100 40GB")

# The words of a product name that don't tell GPUs apart, as in "NVIDIA GeForce RTX 4090" or "A100-SXM4-80GB".
_FILLER_WORDS = re.compile(
    r"nvidia|geforce|tesla|rtx|hgx|dgx|sxm\d?|hbm\de?|generation|blackwell|(?:server|workstation) edition|gpus?"
)
# The driver names a GH200 by the memory of its CPU, as in "NVIDIA GH200 480GB".
_GH200_CPU_MEMORY = re.compile(r"(?<=gh200)[\s_-]*(?:120|240|480)\s*gb")
_TIMES = re.compile(r"[x×*]|:(?!\s*\d+\s*g)")
_COUNT_AND_SPACE = re.compile(r"^\s*(\d{1,3})[\s_-]+(?!gi?b?\b)(?=[a-z]|\d{4})")
# A size has a unit, or is a short number after the name, as in "a100-40".
_SIZE = re.compile(r"(?:(?<![a-z\d.])|(?<=[a-z]100))(\d{1,9}(?:\.\d+)?)\s*(gib|gb|g)\b|(?<=\w)[\s-]+(\d{2,3})$")


@dataclass(frozen=True)
class TargetHardware:
    """The GPUs that a run is planned for. They are all of one kind, and need not exist here."""

    gpu: Gpu
    count: int
    gpus_per_node: int
    gpu_spelling: str
    """The GPU as `--hardware` takes it, without spaces."""
    notices: tuple[str, ...] = ()
    """Lines about what was assumed in reading the name."""

    def __str__(self) -> str:
        return f"{self.count:,} × {self.gpu.name}"

    @property
    def argument(self) -> str:
        """The value of `--hardware` that names this hardware."""
        if self.count > self.gpus_per_node != USUAL_GPUS_PER_NODE:
            return f"{self.count // self.gpus_per_node}x{self.gpus_per_node}x{self.gpu_spelling}"
        if USUAL_GPUS_PER_NODE < self.count <= self.gpus_per_node:
            return f"1x{self.count}x{self.gpu_spelling}"
        return f"{self.count}x{self.gpu_spelling}"

    def nodes_for(self, num_gpus: int) -> int:
        return math.ceil(num_gpus / self.gpus_per_node)


def parse_hardware(text: str) -> TargetHardware:
    """Read `GPU`, `COUNTxGPU` or `NODESxCOUNTxGPU`, where GPU is a name, a memory size, or both.

    The count may also come last, as in SLURM's `gpu:h100:8`.
    """
    if not isinstance(text, str):
        raise InputError(f'hardware is {excerpt(text)}. Pass a text, such as "8xH100".')
    cleaned = _FILLER_WORDS.sub(" ", _GH200_CPU_MEMORY.sub("", text.lower()))
    cleaned = _COUNT_AND_SPACE.sub(r"\1x", cleaned, count=1)
    counts = []
    names = []
    for part in _TIMES.split(cleaned):
        word = part.replace("_", " ").strip(" -")
        if re.fullmatch(r"[0-9]{1,9}", word) and not _gpus_named(word):
            counts.append(int(word))
        elif word:
            names.append(word)
    if len(names) != 1 or len(counts) > 2:
        raise _unreadable(text, "which does not name one kind of GPU.")

    count = math.prod(counts)
    if not 1 <= count <= MAX_GPUS or re.match(r"\s*-\d", text):
        raise _unreadable(text, f"but the number of GPUs must be from 1 to {MAX_GPUS:,}.")
    gpus_per_node = USUAL_GPUS_PER_NODE
    if len(counts) == 2 and (counts[0] > 1 or counts[1] > USUAL_GPUS_PER_NODE):
        gpus_per_node = counts[1]
    return _read_gpu(text, names[0], count, gpus_per_node)


def _read_gpu(text: str, name: str, count: int, gpus_per_node: int) -> TargetHardware:
    """Return the hardware for the part `name` of the whole argument `text`."""
    size = _SIZE.search(name)
    family = _SIZE.sub("", name, count=1)
    sizes_of_family = _gpus_named(family)
    if not sizes_of_family and (_key(family) or not size):
        families = list(dict.fromkeys(gpu.family for gpu in GPUS))
        similar = difflib.get_close_matches(family.upper(), families, n=1)
        hint = f" Did you mean {similar[0]}?" if similar else ""
        raise _unreadable(text, f"which is not a GPU that rollgrove knows.{hint} It knows {', '.join(families)}.")

    notices = []
    gpu = sizes_of_family[0] if sizes_of_family else replace(SPEED_OF_UNKNOWN_GPUS, family="")
    if not sizes_of_family:
        gpu = replace(gpu, link_bandwidth=PCIE_BANDWIDTH)
    spelling = gpu.family.replace(" ", "-")
    if size:
        gigabytes = float(size[1] or size[3])
        if not 0 < gigabytes <= _MAX_GIGABYTES:
            raise _unreadable(text, f"but a GPU's memory must be above 0 and at most {_MAX_GIGABYTES:,} GB.")
        if sizes_of_family and gigabytes > 2 * gpu.gigabytes:  # such as "DGX H100 640GB", the sum of eight GPUs
            raise _unreadable(text, f"but the {gpu.family} has {gpu.gigabytes:g} GB. Give the memory of one GPU.")
        unit = "GiB" if size[2] == "gib" else "GB"
        spelling = f"{spelling}-{gigabytes:g}{unit}".lstrip("-")
        known = [each for each in sizes_of_family if each.gigabytes == gigabytes]
        total_gib = gigabytes if unit == "GiB" else gigabytes * 1e9 / _GIB
        gpu = known[0] if known else replace(gpu, gigabytes=gigabytes, total_gib=total_gib)
        if sizes_of_family and not known:
            notices.append(
                f"rollgrove knows no {gpu.name}, so it plans for the {sizes_of_family[0].name} with that size."
            )
    elif len(sizes_of_family) > 1:
        other = f"{count}x{spelling}-{sizes_of_family[1].gigabytes:g}GB"
        notices.append(
            f"the {gpu.family} has {pluralize(len(sizes_of_family), 'size')}, and this plan is for {gpu.gigabytes:g} "
            f"GB. For the other, use --hardware {other}."
        )

    if "pcie" in name and "pcie" not in _key(gpu.family):  # the same chip, without NVLink
        gpu = replace(gpu, link_bandwidth=PCIE_BANDWIDTH)
        spelling += "-PCIe"
    return TargetHardware(gpu, count, gpus_per_node, spelling, tuple(notices))


def _gpus_named(family: str) -> list[Gpu]:
    """Return all sizes of a family. Its name may also be a plural, or end in PCIe."""
    key = _key(family)
    for candidate in (key, key.removesuffix("s"), key.removesuffix("pcie"), key.removesuffix("nvl")):
        matches = [gpu for gpu in GPUS if _key(gpu.family) == candidate]
        if matches:
            return matches
    return []


def _key(name: str) -> str:
    return re.sub(r"[\s():-]", "", _FILLER_WORDS.sub("", name.lower()))


def _unreadable(text: str, problem: str) -> InputError:
    return InputError(
        f"--hardware is {excerpt(text)}, {problem} Write a count and a name, such as 8xH100 or 2xA100-40GB. For "
        "another NVIDIA GPU give its memory, such as 4x48GB."
    )
