"""kernels.c, built for this very processor on first use, which takes half a second. Without gcc, torch stands in."""

import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.resources import files

import torch
from torch import Tensor

from rollgrove.model.attention import LayerOptions

# gcc's OpenMP is the one that torch has loaded. Another compiler's threads would fight those for the cores.
FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_int64


@functools.cache
def library() -> ctypes.CDLL | None:
    if sys.platform != "linux" or not (compiler := shutil.which("gcc")):
        return None
    source = files(__package__).joinpath("kernels.c").read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        command = [compiler, *FLAGS, "-x", "c", "-", "-o", built := f"{folder}/kernels.so", "-lm"]
        try:
            subprocess.run(command, input=source, capture_output=True, check=True, timeout=120)
            loaded = ctypes.CDLL(built)
        except (OSError, subprocess.SubprocessError):  # as without headers, or where /tmp may hold no programs
            return None
    loaded.product.argtypes = [*[_POINTER] * 4, *[_SIZE] * 3, ctypes.c_int]
    loaded.attend.argtypes = [*[_POINTER] * 10, *[_SIZE] * 9, ctypes.c_float, ctypes.c_float, ctypes.c_int]
    return loaded


def can_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous() and library() is not None


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs @ weight.T"""
    built, inputs, (outputs, depth) = library(), inputs.contiguous(), weight.shape
    assert built and can_read(inputs) and can_read(weight) and inputs.shape[-1] == depth
    rows = inputs.numel() // depth
    result, scratch = inputs.new_empty(*inputs.shape[:-1], outputs), inputs.new_empty(rows + 32, depth)
    built.product(*_addresses(inputs, weight, result, scratch), rows, outputs, depth, torch.get_num_threads())
    return result


def can_attend(cache: Sequence[Tensor]) -> bool:
    built = library() if all(map(can_read, cache)) else None
    return built is not None and all(states.shape[-1] % built.lanes() == 0 for states in cache)


def attend(new: Sequence[Tensor], cache: Sequence[Tensor], rows_table: Tensor, options: LayerOptions) -> Tensor:
    """`new` are the query, key and value, and `cache` the prompts' keys and values and then the replies'.

    The caller sees to it that the cache has room for all that `rows_table` names.
    """
    built, threads = library(), torch.get_num_threads()
    query, key, value = (states.contiguous() for states in new)
    assert built and can_read(query) and rows_table.shape == (3, len(query)) and len(query) <= len(cache[2])
    (rows, heads, key_size), (_, key_heads, value_size) = query.shape, value.shape
    lanes, rooms = built.lanes(), (cache[0].shape[2], cache[2].shape[2])
    output, scratch = query.new_empty(rows, heads, value_size), query.new_empty(threads, sum(rooms) + 32)
    sizes = rows, key_heads, heads // key_heads, key_size // lanes, value_size // lanes, *rooms, scratch.shape[1]
    pointers = _addresses(query, key, value, *cache, rows_table, output, scratch)
    built.attend(*pointers, *sizes, options.window or 0, options.scale, options.softcap or 0.0, threads)
    return output


def _addresses(*tensors: Tensor) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]
