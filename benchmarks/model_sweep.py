"""Train one step of a tiny random model of every causal and image-text family in transformers.

The sampler's log-probs and the learner's gradient are compared with those of plain transformers. The exit status is 1
if a family crashes or is wrong. Run the same command again to go on after an interruption.

    python benchmarks/model_sweep.py                      # all families that have no result yet
    python benchmarks/model_sweep.py 'qwen*' --again      # these, even if they have one
"""

import os

# Some config classes look up a model on the Hub. A process that has started OpenMP's threads can't be forked.
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import argparse
import contextlib
import dataclasses
import fnmatch
import gc
import io
import json
import multiprocessing
import resource
import sys
import tempfile
from pathlib import Path

import transformers
from sweep import results
from sweep.one_step import check_text, describe
from sweep.results import Result, markdown_table
from sweep.tiny_models import FAMILIES

# A family's limit on wall-clock time, as a multiple of its limit on CPU time. The machine may be busy.
_WALL_CLOCK_FACTOR = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="model types, which may have wildcards")
    parser.add_argument("--output", type=Path, default=Path("runs/model-sweep"), help="for results, logs and the table")
    parser.add_argument("--again", action="store_true", help="repeat the families that have a result")
    parser.add_argument("--failed", action="store_true", help="repeat the families that crashed or were wrong")
    parser.add_argument("--seconds", type=int, default=60, help="the CPU time that a family may take")
    parser.add_argument("--memory-gb", type=float, default=6, help="the memory that a family may take")
    arguments = parser.parse_args()
    for pattern in arguments.patterns:
        if not fnmatch.filter(FAMILIES, pattern):
            parser.error(f"no causal or image-text family of transformers matches {pattern}")
    return arguments


def warm_up() -> None:
    """Train once in this process, so that no fork has to import the libraries or to compile the CPU kernels."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        check_text("llama", Path(folder))
    gc.freeze()


def check_in_this_process(family: str, folder: Path, arguments: argparse.Namespace) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (arguments.seconds, arguments.seconds))
    resource.setrlimit(resource.RLIMIT_DATA, (int(arguments.memory_gb * 1e9),) * 2)
    with (arguments.output / f"{family}.log").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    try:
        result = check_text(family, folder)
    except Exception as error:
        result = Result(family, "text", results.CRASH, f"in the comparison: {describe(error)}")
    save_results(arguments.output, family, [result])


def check_in_a_fork(family: str, arguments: argparse.Namespace) -> None:
    (arguments.output / f"{family}.json").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=check_in_this_process, args=(family, Path(folder), arguments))
        process.start()
        try:
            process.join(_WALL_CLOCK_FACTOR * arguments.seconds)
        finally:
            process.kill()
            process.join()
    if not read_results(arguments.output, family):
        reason = f"its process ended with status {process.exitcode}. The limits of time and memory give -9"
        save_results(arguments.output, family, [Result(family, "text", results.CRASH, reason)])


def save_results(output: Path, family: str, family_results: list[Result]) -> None:
    (output / f"{family}.json").write_text(json.dumps([dataclasses.asdict(result) for result in family_results]))


def read_results(output: Path, family: str) -> list[Result]:
    file = output / f"{family}.json"
    return [Result(**fields) for fields in json.loads(file.read_text())] if file.exists() else []


def is_due(family: str, arguments: argparse.Namespace) -> bool:
    earlier = read_results(arguments.output, family)
    return arguments.again or not earlier or (arguments.failed and any(result.is_failure for result in earlier))


def write_tables(output: Path) -> None:
    all_results = [result for family in FAMILIES for result in read_results(output, family)]
    parts = []
    for inputs, title in (("text", "On text prompts"), ("images", "With images")):
        table = markdown_table(result for result in all_results if result.inputs == inputs)
        parts.append(f"{title}, in transformers {transformers.__version__}:\n\n{table}\n")
    (output / "table.md").write_text("\n".join(parts))


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    families = [name for name in FAMILIES if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns)]
    due = [family for family in families if is_due(family, arguments)]
    if due:
        warm_up()
    for family in due:
        check_in_a_fork(family, arguments)
        print(*read_results(arguments.output, family), sep="\n", flush=True)

    write_tables(arguments.output)
    failed = [name for name in families if any(result.is_failure for result in read_results(arguments.output, name))]
    print(f"{len(failed)} of {len(families)} families crashed or were wrong.", *failed)
    print(f"The table and each family's log are in {arguments.output}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
