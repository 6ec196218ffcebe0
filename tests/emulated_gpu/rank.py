"""tests/support/fsdp_rank.py on an emulated GPU."""

import runpy

import emulated_gpu

emulated_gpu.use_gpu_or_emulate()
runpy.run_module("emulated_gpu.collectives")["install"]()
runpy.run_module("support.fsdp_rank")
