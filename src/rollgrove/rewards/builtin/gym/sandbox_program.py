"""The program that runs one of reasoning-gym's graders. Its source is sent to the sandbox, so it imports none of ours.

It reads a pickle in Base64 from stdin. It prints `TOKEN ready` when the grader is loaded, and then `TOKEN SCORE`. The
token is random, so an answer earns nothing by printing a score and exiting.
"""

import base64
import gc
import importlib
import importlib.util
import os
import pickle
import sys


def _skip_package_imports(module: str) -> None:
    """Register the packages above `module` without running their `__init__`, which would import all 100 tasks."""
    parts = module.split(".")
    for length in range(1, len(parts)):
        name = ".".join(parts[:length])
        spec = importlib.util.find_spec(name)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r}")
        sys.modules[name] = importlib.util.module_from_spec(spec)


def main() -> None:
    token, module, task, options, answer, entry = pickle.loads(base64.b64decode(sys.stdin.read()))
    gc.disable()  # importing SymPy makes many objects, and little garbage
    _skip_package_imports(module)
    importlib.import_module(module)
    dataset = importlib.import_module("reasoning_gym.factory").create_dataset(task, **options)
    gc.freeze()
    gc.enable()
    print(token, "ready", flush=True)
    score = dataset.score_answer(answer, entry)
    print(f"\n{token} {float(score)!r}", flush=True)
    os._exit(0)  # Python would take longer to free its modules than the grader took


if __name__ == "__main__":
    main()
