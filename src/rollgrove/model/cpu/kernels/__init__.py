"""What libraries serve badly on a CPU, in C. It is built for this very processor on first use, or torch stands in."""

import ctypes
import functools
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from rollgrove.model.attention.interface import AttentionOptions

# gcc's OpenMP is the one that torch has loaded. Another compiler's threads would fight those for the cores.
FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_int64
_HERE = Path(__file__).absolute().parent
# Each part of the backward pass has its own gradients of the keys and values.
_MOST_PARTS = 16


class _Problem(ctypes.Structure):
    _fields_ = (("tensors", _POINTER * 7), ("sizes", _SIZE * 6), ("scale", ctypes.c_float))


@functools.cache
def library() -> ctypes.CDLL | None:
    if sys.platform != "linux" or not (compiler := shutil.which("gcc")):
        return None
    sources = "".join(f'#include "{path.name}"\n' for path in sorted(_HERE.glob("*.c"))).encode()
    with tempfile.TemporaryDirectory() as folder:
        command = [compiler, *FLAGS, f"-I{_HERE}", "-x", "c", "-", "-o", built := f"{folder}/kernels.so", "-lm"]
        try:
            subprocess.run(command, input=sources, cwd=folder, capture_output=True, check=True, timeout=120)
            loaded = ctypes.CDLL(built)
        except (OSError, subprocess.SubprocessError):  # as without headers, or where /tmp may hold no programs
            return None
    loaded.product.argtypes = [*[_POINTER] * 4, *[_SIZE] * 3, ctypes.c_int]
    loaded.attend.argtypes = [*[_POINTER] * 10, *[_SIZE] * 9, ctypes.c_float, ctypes.c_float, ctypes.c_int]
    loaded.tree_forward.argtypes = [ctypes.POINTER(_Problem), ctypes.c_int]
    loaded.tree_backward.argtypes = [ctypes.POINTER(_Problem), *[_POINTER] * 4, _SIZE, ctypes.c_int]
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


def can_attend(*states: Tensor) -> bool:
    built = library() if all(each.is_cpu and each.dtype == torch.float32 for each in states) else None
    return built is not None and all(each.shape[-1] % built.lanes() == 0 for each in states)


def attend(new: Sequence[Tensor], cache: Sequence[Tensor], rows_table: Tensor, options: AttentionOptions) -> Tensor:
    """`new` are the query, key and value, and `cache` the prompts' keys and values and then the replies'.

    The caller sees to it that the cache has room for all that `rows_table` names.
    """
    built, threads = library(), torch.get_num_threads()
    query, key, value = (states.contiguous() for states in new)
    assert built and all(map(can_read, (query, *cache)))
    assert rows_table.shape == (3, len(query)) and len(query) <= len(cache[2])
    (rows, heads, key_size), (_, key_heads, value_size) = query.shape, value.shape
    lanes, rooms = built.lanes(), (cache[0].shape[2], cache[2].shape[2])
    output, scratch = query.new_empty(rows, heads, value_size), query.new_empty(threads, sum(rooms) + 32)
    sizes = rows, key_heads, heads // key_heads, key_size // lanes, value_size // lanes, *rooms, scratch.shape[1]
    pointers = _addresses(query, key, value, *cache, rows_table, output, scratch)
    built.attend(*pointers, *sizes, options.window or 0, options.scale, options.softcap or 0.0, threads)
    return output


def tree_forward(states: Sequence[Tensor], tree: Tensor, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """`states` are the query, and the key and value with their heads first. `tree` has a forest's ends and positions.

    Returns the output, and the log of the mass that it was divided by.
    """
    built, (query, _, value) = library(), states
    assert built
    results = query.new_empty(*query.shape[:2], value.shape[2]), query.new_empty(query.shape[:2])
    built.tree_forward(_problem([*states, *results], tree, options), torch.get_num_threads())
    return results


def tree_backward(grad: Tensor, saved: Sequence[Tensor], tree: Tensor, options: AttentionOptions) -> tuple[Tensor, ...]:
    """The gradients of the states. `saved` are those, and then the results of `tree_forward`."""
    built, threads, grad, (query, key, value, *_) = library(), torch.get_num_threads(), grad.contiguous(), saved
    assert built
    parts = min(threads // math.gcd(threads, len(key)), _MOST_PARTS)
    grads = torch.empty_like(query), key.new_zeros(parts, *key.shape), value.new_zeros(parts, *value.shape)
    built.tree_backward(_problem(saved, tree, options), *_addresses(grad, *grads), parts, threads)
    return grads[0], grads[1].sum(0), grads[2].sum(0)


def _problem(tensors: Sequence[Tensor], tree: Tensor, options: AttentionOptions) -> _Problem:
    (tokens, heads, key_size), (key_heads, _, value_size) = tensors[0].shape, tensors[2].shape
    assert all(map(can_read, tensors)) and tensors[1].shape == (key_heads, tokens, key_size)
    assert tree.shape == (2, tokens) and tree.dtype == torch.int32 and options.softcap is None
    sizes = tokens, key_heads, heads // key_heads, key_size, value_size, min(options.window or tokens, tokens)
    return _Problem(tuple(_addresses(*tensors, *tree)), sizes, options.scale)


def _addresses(*tensors: Tensor) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]
