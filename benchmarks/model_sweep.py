"""Train one step of a tiny random model of every causal and multimodal family in transformers.

The sampler's log-probs and the learner's gradient are compared with those of plain transformers. The exit status is 1
if a family crashes, is wrong, or is refused unexpectedly. Run the same command again to go on after an interruption.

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
from sweep.cases import Case, ImageCase, TextCase
from sweep.one_step import check, describe
from sweep.results import Result, markdown_table
from sweep.tiny_models import FAMILIES, is_image_text

# A family's limit on wall-clock time, as a multiple of its limit on CPU time. The machine may be busy.
_WALL_CLOCK_FACTOR = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="model types, which may have wildcards")
    parser.add_argument("--output", type=Path, default=Path("runs/model-sweep"), help="for results, logs and the table")
    parser.add_argument("--inputs", choices=("text", "images"), help="only the cases with these prompts")
    parser.add_argument("--again", action="store_true", help="repeat the families that have a result")
    parser.add_argument("--failed", action="store_true", help="repeat the families that failed")
    parser.add_argument("--seconds", type=int, default=60, help="the CPU time that a family may take")
    parser.add_argument("--memory-gb", type=float, default=6, help="the memory that a family may take")
    arguments = parser.parse_args()
    for pattern in arguments.patterns:
        if not fnmatch.filter(FAMILIES, pattern):
            parser.error(f"no causal or multimodal family of transformers matches {pattern}")
    return arguments


def warm_up() -> None:
    """Train once in this process, so that no fork has to import the libraries or to compile the CPU kernels."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        result = check(TextCase("llama"), Path(folder))
    if result.outcome != results.FAST:
        sys.exit(f"The sweep needs Llama to work, but its result is {result}")
    gc.freeze()


def result_file(output: Path, case: Case) -> Path:
    return output / f"{case.family}.{case.inputs}.json"


def save_result(output: Path, case: Case, result: Result) -> None:
    result_file(output, case).write_text(json.dumps(dataclasses.asdict(result)))


def read_result(output: Path, case: Case) -> Result | None:
    file = result_file(output, case)
    return Result(**json.loads(file.read_text())) if file.exists() else None


def check_in_this_process(case: Case, folder: Path, arguments: argparse.Namespace) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (arguments.seconds, arguments.seconds))
    resource.setrlimit(resource.RLIMIT_DATA, (int(arguments.memory_gb * 1e9),) * 2)
    with result_file(arguments.output, case).with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    try:
        result = check(case, folder)
    except Exception as error:
        result = Result(case.family, case.inputs, results.CRASH, f"in the comparison: {describe(error)}")
    save_result(arguments.output, case, result)


def check_in_a_fork(case: Case, arguments: argparse.Namespace) -> None:
    result_file(arguments.output, case).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=check_in_this_process, args=(case, Path(folder), arguments))
        process.start()
        try:
            process.join(_WALL_CLOCK_FACTOR * arguments.seconds)
        finally:
            process.kill()
            process.join()
    if read_result(arguments.output, case) is None:
        reason = f"its process ended with status {process.exitcode} (the time limit gives -9)"
        save_result(arguments.output, case, Result(case.family, case.inputs, results.CRASH, reason))


def is_due(case: Case, arguments: argparse.Namespace) -> bool:
    earlier = read_result(arguments.output, case)
    return arguments.again or earlier is None or (arguments.failed and earlier.is_failure)


def cases_of(patterns: list[str]) -> list[Case]:
    families = [name for name in FAMILIES if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
    return [*map(TextCase, families), *map(ImageCase, filter(is_image_text, families))]


def results_of(output: Path, cases: list[Case]) -> list[Result]:
    return list(filter(None, (read_result(output, case) for case in cases)))


def write_tables(output: Path) -> None:
    all_results = results_of(output, cases_of(["*"]))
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
    cases = [case for case in cases_of(arguments.patterns) if arguments.inputs in (None, case.inputs)]
    due = [case for case in cases if is_due(case, arguments)]
    if due:
        warm_up()
    for case in due:
        check_in_a_fork(case, arguments)
        print(read_result(arguments.output, case), flush=True)

    write_tables(arguments.output)
    failed = [result for result in results_of(arguments.output, cases) if result.is_failure]
    print(f"{len(failed)} of {len(cases)} cases failed.", *failed, sep="\n")
    if len(due) < len(cases):
        print(f"{len(cases) - len(due)} results are from an earlier sweep. After a change of the code, use --again.")
    print(f"The table and each family's log are in {arguments.output}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
