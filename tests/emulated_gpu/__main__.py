"""The `rollgrove` command on the emulated GPU, with torch references in place of the Triton launches.

PYTHONPATH=tests python -m emulated_gpu train arithmetic model.device=cuda
"""

import contextlib

import emulated_gpu


def main():
    description = emulated_gpu.use_gpu_or_emulate()
    from emulated_gpu import graphs, reference_kernels
    from rollgrove import cli

    if not emulated_gpu.active:
        raise SystemExit(f"There is a {description}. Run rollgrove itself.")
    print("EMULATED GPU, with torch references in place of the Triton launches. Nothing runs on a real GPU.")
    with reference_kernels.references_for_kernels(), contextlib.ExitStack() as stack:
        stack.callback(lambda: print(f"{graphs.Graph.captures} graphs captured, {graphs.Graph.replays} replays"))
        cli.app(prog_name="rollgrove")


main()
