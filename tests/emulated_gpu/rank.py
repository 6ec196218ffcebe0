"""tests/ranks.py on an emulated GPU."""

import runpy
from pathlib import Path

import emulated_gpu

emulated_gpu.use_gpu_or_emulate()
runpy.run_module("emulated_gpu.collectives")["install"]()
runpy.run_path(str(Path(__file__).parent.parent / "ranks.py"))
