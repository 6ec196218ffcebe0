"""Compile every Triton kernel for real GPUs, without one: `python tests/emulated_gpu/compile_kernels.py`.

It goes through the product's own launch code, at the shapes of real models, so Triton specializes each kernel as it
would on a GPU. It fails if a kernel is never launched, spills registers, or needs too much shared memory.
"""

import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.cuda.inputs import LogitTransform, PagedLayerKV, SamplingBatch, StateRows
from rollgrove.model.cuda.operators import TRITON_KERNELS, select_operators
from rollgrove.model.recurrent.interface import DeltaInputs

ARCHITECTURES = (80, 90)
# What a block may have on sm_86 and sm_89, which run the code for sm_80. The A100 and H100 have more.
MAX_SHARED_BYTES = 99 * 1024
VOCABULARY = 151_936
# Query heads, key heads, head size, type and options: as Qwen2.5-1.5B, Gemma 2, Gemma 4, gpt-oss, and Qwen3 in fp32.
ATTENTION = [
    (12, 2, 128, torch.bfloat16, AttentionOptions(0.1, None, None)),
    (8, 4, 256, torch.bfloat16, AttentionOptions(0.1, 4096, 50.0)),
    (8, 1, 512, torch.bfloat16, AttentionOptions(1.0, None, None)),
    (64, 8, 64, torch.bfloat16, AttentionOptions(0.1, 128, None, torch.zeros(64))),
    (16, 8, 128, torch.float32, AttentionOptions(0.1, None, None)),
]


def launch_all():
    operators = select_operators(frozenset(TRITON_KERNELS))
    rows = 8

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, requires_grad=dtype.is_floating_point)

    def backward(*outputs):
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])

    for inputs in (empty(1, rows, 1536, dtype=torch.float32), empty(rows, 16, 128)):
        backward(operators.rms_norm(inputs, empty(inputs.shape[-1], dtype=torch.float32), 1e-6, 0.0, torch.bfloat16))
    for pairs in (64, 48):
        backward(*operators.rotary(empty(rows, 12, 128), empty(rows, 2, 128), *torch.empty(2, rows, pairs)))
    for activation in ("silu", "gelu_tanh"):
        backward(operators.gated_activation(empty(1, rows, 8960), empty(1, rows, 8960), activation))
    ends = empty(128, dtype=torch.int32)
    master = empty(128, 1536, 2048, dtype=torch.float32)  # as Qwen3-30B-A3B
    operators.grouped_matmul(empty(64, 2048), empty(*master.shape), ends)
    operators.grouped_matmul(empty(8192, 2048), empty(*master.shape), ends)
    operators.grouped_matmul(empty(8192, 1536), master.mT, ends)
    operators.add_grouped_gradient(master, empty(8192, 1536), empty(8192, 2048), ends)
    logits = torch.empty(rows, VOCABULARY)
    integers = empty(rows, dtype=torch.int64)
    floats = torch.empty(rows)
    for transform in (LogitTransform(1.0, None, 1.0), LogitTransform(1.0, 30.0, 1.0)):
        statistics = operators.token_logprobs(logits, integers, transform)
        operators.logits_gradient(logits, integers, transform, statistics, statistics[:2], torch.bfloat16)
    batch = SamplingBatch(floats, floats, integers, integers, integers)
    for thresholds in (None, operators.truncation_thresholds(logits, batch)):
        operators.sample_tokens(logits, batch, thresholds)
    for heads, key_heads, size, dtype, options in ATTENTION:
        states = empty(rows, key_heads, size, dtype=dtype)
        cache = PagedLayerKV(states, states, empty(2, dtype=torch.int64))
        operators.write_kv(cache, integers, states, states)
        table = empty(rows, 128, dtype=torch.int32)
        operators.paged_attention(empty(rows, heads, size, dtype=dtype), cache, table, integers, options)
    state_rows = StateRows(torch.empty(2, 2**20), empty(1, dtype=torch.int64), 3 * 8192, integers, integers)
    for channels, taps in ((8192, 4), (2048, 3)):  # as Qwen3.5 and LFM2
        operators.convolve_step(empty(rows, channels), torch.empty(channels, taps), state_rows)
    operators.delta_rule_step(DeltaInputs(*empty(3, rows, 32, 128), *torch.empty(2, rows, 32)), state_rows)


def compile_for(architecture):
    """Return each launched function with its compiled kernel."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: architecture,  # compiled kernels are cached by device
        get_current_stream=lambda device=None: 0,
    )
    triton.runtime.driver.set_active(driver)
    compiled = {}
    run = JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        compiled[run(function, *args, grid=grid, warmup=True, **kwargs)] = function

    JITFunction.run = compile_only
    try:
        launch_all()
    finally:
        JITFunction.run = run
    return compiled


def resources(kernel):
    """Registers of a thread, and the bytes that it spills, as ptxas reports them."""
    ptx = kernel.asm["ptx"]
    target = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={target}", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"Used (\d+) registers", log)[1]), int(re.search(r"(\d+) bytes spill stores", log)[1])


def launched_in_the_source():
    """The functions that the source launches, as `module.name`."""
    modules = (import_module(f"rollgrove.model.cuda.kernels.{name}") for name in TRITON_KERNELS)
    return {
        f"{module.__name__}.{name}"
        for module in modules
        for name in re.findall(r"(?m)^ +(_\w+)\[.*\]\(", Path(module.__file__).read_text())
    }


def main():
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=132)
    problems = []
    for architecture in ARCHITECTURES:
        compiled = compile_for(architecture)
        names = {kernel: f"{function.fn.__module__}.{function.fn.__name__}" for kernel, function in compiled.items()}
        problems += [f"{name} was not compiled" for name in launched_in_the_source() - set(names.values())]
        for kernel, name in names.items():
            registers, spilled = resources(kernel)
            shared = kernel.metadata.shared
            line = f"sm_{architecture} {name.split('.', 4)[4]}: {registers} registers, {shared} bytes shared"
            print(line + f", {spilled} bytes spilled" * bool(spilled))
            if spilled or shared > MAX_SHARED_BYTES:
                problems.append(f"{line}, {spilled} bytes spilled")
            # Decoding is bound by memory. Without its alignment hint, the kernel loads 2 bytes at a time.
            if name.endswith("_attend_to_part") and "cp.async.cg" not in kernel.asm["ptx"]:
                problems.append(f"{line}: its loads of keys and values are not asynchronous 16-byte ones")
    if problems:
        sys.exit("\n".join(problems))
    print(f"Compiled for sm_80 and sm_90 with Triton {triton.__version__}. No compiled kernel was run.")


if __name__ == "__main__":
    main()
