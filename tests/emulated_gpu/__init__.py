"""A `cuda` device for a CPU build of torch, so that the GPU code can be tested on any machine.

It computes real values, and enforces CUDA's rules on devices, graph capture and FlashAttention's inputs. It says
nothing about speed, the caching allocator, streams, NCCL or races inside a kernel.

Call `use_gpu_or_emulate()` before anything imports torch.
"""

import importlib.util
import os
import runpy
import sys
from pathlib import Path

active = False


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def use_gpu_or_emulate():
    """Take the real GPU if there is one, and otherwise install the emulated one. Returns a line that says which."""
    global active
    if runpy.run_path(str(torch_folder() / "version.py"))["cuda"]:
        import torch

        if not torch.cuda.is_available():
            sys.exit(
                "This torch is a CUDA build and sees no GPU. The emulated GPU needs a CPU build: install one with "
                "`pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cpu`."
            )
        return f"real GPU: {torch.cuda.get_device_name()}, with compiled Triton kernels"
    if not active:
        if "torch" in sys.modules:
            raise RuntimeError("the emulated GPU must be installed before torch is imported")
        os.environ["TRITON_INTERPRET"] = "1"
        # bitsandbytes would try to compile its torch operators for each new shape, which takes over a minute in all.
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        from emulated_gpu import library

        library.load()
        from emulated_gpu import device, interpreter, operators

        device.install()
        operators.install()
        interpreter.install()
        active = True
    return "EMULATED GPU: CPU arithmetic behind a cuda device, and Triton's interpreter. Nothing runs on a real GPU"
