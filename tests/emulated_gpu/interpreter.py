"""Triton's interpreter, working directly on the emulated device's memory. It needs TRITON_INTERPRET=1."""

from dataclasses import replace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from emulated_gpu import graphs

launches = 0


def _to_fp32(handle):
    """The interpreter holds bf16 as uint16."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bf16(handle):
    """Round to the nearest value, with ties to even. The interpreter would round toward zero."""
    bits = np.ascontiguousarray(handle.data).view(np.uint32)
    rounded = np.where(np.isnan(handle.data), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return interpreter.TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def _mend_bf16():
    builder = interpreter.InterpreterBuilder
    cast = builder.cast_impl
    dot = builder.create_dot
    binary = builder.binary_op

    def cast_impl(self, source, target):
        if target.scalar == tl.bfloat16:
            return _to_bf16(cast(self, _to_fp32(source), tl.float32))
        return cast(self, _to_fp32(source), target)

    def binary_op(self, left, right, operation):
        if left.dtype.scalar == tl.bfloat16:
            raise TypeError("the interpreter computes bf16 arithmetic wrongly. Convert to fp32 first")
        return binary(self, left, right, operation)

    builder.cast_impl = cast_impl
    builder.binary_op = binary_op
    builder.create_dot = lambda self, left, right, *rest: dot(self, _to_fp32(left), _to_fp32(right), *rest)


def _patch_language_once():
    """The interpreter patches `triton.language` again for every call of a helper, which takes most of its time."""
    for function in (_patch_language_once, tl.standard.cdiv.fn):
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # Triton 3.6's fails with numpy 2.4


def install():
    _mend_bf16()
    _patch_language_once()
    # Its checks for integer overflow are computed, and then asserted only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    run = interpreter.InterpretedFunction.run

    def run_or_record(kernel, *args, **kwargs):
        def call():
            global launches
            launches += 1
            with np.errstate(all="ignore"):
                run(kernel, *args, **kwargs)

        tensors = graphs.tensors_in(args, kwargs)
        if not all(tensor.is_cuda for tensor in tensors):
            raise ValueError(f"a pointer argument of {kernel.__name__} cannot be accessed from Triton (cpu tensor?)")
        graphs.launch(call, tensors, outputs=tensors)

    interpreter.InterpretedFunction.run = run_or_record
