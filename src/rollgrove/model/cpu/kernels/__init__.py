"""C kernels for what torch does slowly on a CPU: matmuls over few tokens, attention, and a step of the delta rule.

One attention kernel is for decoding. The other is for a prefix tree: sequences packed so that a shared prefix appears
once. All tensors are fp32.

On first use, gcc compiles the kernels for the processor that is running the program. If that fails, `supports_tensor`
and `can_vectorize` return False, and the callers use torch instead.
"""

import ctypes
import functools
import logging
import math
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from ctypes import c_float, c_int, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.recurrent.interface import DeltaInputs

logger = logging.getLogger(__name__)

FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
_SOURCE_FOLDER = Path(__file__).absolute().parent
_COMPILE_TIMEOUT_SECONDS = 120
# Scratch buffers are larger than their contents by two of the widest SIMD vectors (16 floats each).
_SCRATCH_PADDING = 32
# `tree_backward` splits a KV head's work into parts for the threads. Each part needs its own copy of the key and value
# gradients, so the number of parts is limited.
_MAX_BACKWARD_SPLITS = 16


class _TreeArguments(ctypes.Structure):
    """The struct `TreeArguments` of tree.c."""

    _fields_ = (("tensors", c_void_p * 7), ("sizes", c_int64 * 6), ("scale", c_float))


@functools.cache
def library() -> ctypes.CDLL | None:
    """Compile and load the kernels, once for each process. Returns None if this machine can't do that."""
    # It must be gcc, whose OpenMP runtime torch has already loaded. A second runtime would compete for the cores.
    compiler = shutil.which("gcc") if sys.platform == "linux" else None
    if compiler is None:
        logger.info("not compiling the CPU kernels, which need Linux and gcc; using torch instead")
        return None

    logger.info("compiling the CPU kernels with %s", compiler)
    start_time = time.monotonic()
    compiled = _compile(compiler)
    if compiled is None:
        return None
    logger.info("compiled the CPU kernels in %.1f s", time.monotonic() - start_time)

    compiled.matmul.argtypes = [*[c_void_p] * 4, *[c_int64] * 3, c_int]
    compiled.decode_attention.argtypes = [*[c_void_p] * 11, *[c_int64] * 9, c_float, c_float, c_int]
    compiled.tree_forward.argtypes = [ctypes.POINTER(_TreeArguments), c_int]
    compiled.tree_backward.argtypes = [ctypes.POINTER(_TreeArguments), *[c_void_p] * 4, c_int64, c_int]
    compiled.delta_rule_step.argtypes = [*[c_void_p] * 7, *[c_int64] * 5, c_int]
    return compiled


def _compile(compiler: str) -> ctypes.CDLL | None:
    source = "".join(f'#include "{path.name}"\n' for path in sorted(_SOURCE_FOLDER.glob("*.c"))).encode()
    with tempfile.TemporaryDirectory() as folder:
        output_path = f"{folder}/kernels.so"
        command = [compiler, *FLAGS, f"-I{_SOURCE_FOLDER}", "-x", "c", "-", "-o", output_path, "-lm"]
        try:
            subprocess.run(
                command, input=source, cwd=folder, capture_output=True, check=True, timeout=_COMPILE_TIMEOUT_SECONDS
            )
            return ctypes.CDLL(output_path)
        except (OSError, subprocess.SubprocessError) as error:  # such as missing C headers, or a noexec /tmp
            logger.info("could not build the CPU kernels; using torch instead: %s", error)
            return None


def supports_tensor(tensor: Tensor) -> bool:
    """Return whether the kernels are available, and can take this tensor without a copy."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous() and library() is not None


def can_vectorize(*states: Tensor) -> bool:
    """Return whether the attention and delta rule kernels can take these. A head must fill whole SIMD vectors."""
    if not all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in states):
        return False
    compiled = library()
    return compiled is not None and all(tensor.shape[-1] % compiled.lanes() == 0 for tensor in states)


def matmul(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T`, for `inputs` [..., in features] and `weight` [out features, in features]."""
    compiled = library()
    inputs = inputs.contiguous()
    out_features, in_features = weight.shape
    assert compiled and supports_tensor(inputs) and supports_tensor(weight) and inputs.shape[-1] == in_features

    rows = inputs.numel() // in_features
    output = inputs.new_empty(*inputs.shape[:-1], out_features)
    scratch = inputs.new_empty(rows + _SCRATCH_PADDING, in_features)
    pointers = _addresses(inputs, weight, output, scratch)
    compiled.matmul(*pointers, rows, out_features, in_features, torch.get_num_threads())
    return output


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: Sequence[Tensor], row_table: Tensor, options: AttentionOptions
) -> Tensor:
    """Write each row's new key and value to the KV cache, and return the attention output [rows, heads, head size].

    A row is one sequence that is being decoded.

    - `query`, `key` and `value` are [rows, heads or KV heads, head size].
    - `cache` has four tensors: the prompts' keys and values, and then the completions' keys and values. Each is
      [prompts or completions, KV heads, capacity in tokens, head size].
    - `row_table` is [3, rows]. For each row it has the index of its prompt in `cache` (the prompt slot), the prompt's
      length, and the number of cached completion tokens.

    The caller must make sure that the cache is large enough for every entry of `row_table`.
    """
    compiled = library()
    query = query.contiguous()
    key = key.contiguous()
    value = value.contiguous()
    prompt_keys, _, completion_keys, _ = cache
    assert compiled and all(map(supports_tensor, (query, *cache)))
    assert row_table.shape == (3, len(query)) and len(query) <= len(completion_keys)

    rows, heads, key_size = query.shape
    _, kv_heads, value_size = value.shape
    prompt_capacity = prompt_keys.shape[2]
    completion_capacity = completion_keys.shape[2]
    scratch_length = prompt_capacity + completion_capacity + _SCRATCH_PADDING
    lanes = compiled.lanes()
    threads = torch.get_num_threads()

    output = query.new_empty(rows, heads, value_size)
    scratch = query.new_empty(threads, scratch_length)
    sinks = None if options.sinks is None else options.sinks.float().contiguous()
    compiled.decode_attention(
        *_addresses(query, key, value, *cache, row_table, output, scratch),
        None if sinks is None else sinks.data_ptr(),
        rows,
        kv_heads,
        heads // kv_heads,
        key_size // lanes,
        value_size // lanes,
        prompt_capacity,
        completion_capacity,
        scratch_length,
        options.window or 0,
        options.scale,
        options.softcap or 0.0,
        threads,
    )
    return output


def delta_rule_step(inputs: DeltaInputs, state: Tensor) -> Tensor:
    """Return the delta rule's outputs for one token of each row, and update `state` [rows, *state_shape] in place.

    The rows of `state` can be apart in memory. `can_vectorize(state)` must be true.
    """
    compiled = library()
    assert compiled and supports_tensor(state[0]) and state.shape == (len(inputs.value), *inputs.state_shape)
    tensors = [tensor.float().contiguous() for tensor in inputs]
    rows, heads, key_size, value_size = state.shape
    output = state.new_empty(rows, heads, value_size)
    sizes = rows, heads, key_size, value_size // compiled.lanes(), state.stride(0)
    compiled.delta_rule_step(*_addresses(*tensors, state, output), *sizes, torch.get_num_threads())
    return output.to(inputs.value.dtype)


def tree_forward(states: Sequence[Tensor], tree: Tensor, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """Return attention over a prefix tree as [tokens, heads, head size], and the scores' log-sum-exp [tokens, heads].

    `states` has the query [tokens, heads, head size], and the key and value [KV heads, tokens, head size]. `tree` is
    [2, tokens] in int32, with the index just past each token's subtree (`PrefixTree.ends`), and each token's position
    in its sequence.
    """
    compiled = library()
    assert compiled
    query, _, value = states
    output = query.new_empty(*query.shape[:2], value.shape[2])
    lse = query.new_empty(query.shape[:2])
    compiled.tree_forward(_tree_arguments([*states, output, lse], tree, options), torch.get_num_threads())
    return output, lse


def tree_backward(
    output_grad: Tensor, saved: Sequence[Tensor], tree: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the query, key and value. `saved` has those three, and the results of `tree_forward`."""
    compiled = library()
    assert compiled
    output_grad = output_grad.contiguous()
    query, key, value, *_ = saved

    # Split each KV head's work so that the number of tasks is a multiple of the number of threads.
    threads = torch.get_num_threads()
    splits = min(threads // math.gcd(threads, len(key)), _MAX_BACKWARD_SPLITS)
    query_grad = torch.empty_like(query)
    key_grads = key.new_zeros(splits, *key.shape)
    value_grads = value.new_zeros(splits, *value.shape)
    pointers = _addresses(output_grad, query_grad, key_grads, value_grads)
    compiled.tree_backward(_tree_arguments(saved, tree, options), *pointers, splits, threads)
    return query_grad, key_grads.sum(0), value_grads.sum(0)


def _tree_arguments(tensors: Sequence[Tensor], tree: Tensor, options: AttentionOptions) -> _TreeArguments:
    """Pack the arguments of the tree kernels. `tensors` has the query, key, value, output and log-sum-exp."""
    query, key, value, *_ = tensors
    tokens, heads, key_size = query.shape
    kv_heads, _, value_size = value.shape
    assert all(map(supports_tensor, tensors)) and key.shape == (kv_heads, tokens, key_size)
    assert tree.shape == (2, tokens) and tree.dtype == torch.int32 and options.softcap is None

    window = min(options.window or tokens, tokens)
    sizes = (tokens, kv_heads, heads // kv_heads, key_size, value_size, window)
    return _TreeArguments(tuple(_addresses(*tensors, *tree)), sizes, options.scale)


def _addresses(*tensors: Tensor) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]
