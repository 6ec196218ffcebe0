"""Measure rollgrove on one GPU, with random models and no download.

Parts:
  peaks     the bandwidth of a copy and the FLOP/s of a bf16 matrix product
  step      a whole GRPO step: time by phase, decode GB/s, training FLOP/s, and peak memory against the plan
  long      the learner alone, for Qwen3-0.6B at 16k-token sequences
  trl       TRL's GRPOTrainer and rollgrove on the same work, with trl_work prompts (needs TRL)
  learning  pretrain a small model, and check that GRPO raises its reward

Results go to stdout and to a JSON lines file as they come, and a table follows. The exit status is 1 if a part
failed. A missed speed or memory target is not a failure.
"""

import argparse
import contextlib
import json
import math
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from gpu_models import MODELS
from gpu_parts import NOT_A_SPEED, Runner, describe_device, is_real_gpu
from gpu_report import report, timed_step
from gpu_work import Work

PARTS = ("peaks", "step", "long", "trl", "learning")
STEP = Work("qwen2.5-1.5b", prompts=64, samples=8, prompt_tokens=192, shortest=1024, longest=4096)
LONG = Work("qwen3-0.6b", prompts=2, samples=4, prompt_tokens=192, shortest=16_192, longest=16_192, warm_up_divisor=1)
REHEARSAL = Work("tiny", prompts=2, samples=2, prompt_tokens=8, shortest=4, longest=20)
TRL_PROMPTS = 16
LEARNING = {"pretraining_steps": 400, "steps": 40, "prompts": 25, "judged": True}
SHORT_LEARNING = {"pretraining_steps": 60, "steps": 2, "prompts": 1, "judged": False}
# The time limit of each process. They are estimates for one H100, with a margin.
SECONDS = {"peaks": 60, "step": 240, "long": 120, "trl-rollgrove": 130, "trl": 300, "learning": 180}


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="default: all")
    add("--output", type=Path, default=Path("gpu-results.jsonl"), help="results are appended to this file")
    add("--rehearse", action="store_true", help="use tiny sizes, which also run on the emulated GPU")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu needs --rehearse, except for `learning`")
    add("--model", choices=MODELS, help=f"for `step` and `trl` (default {STEP.model})")
    add("--prompts", type=_positive, help=f"for `step` (default {STEP.prompts})")
    add("--trl-prompts", type=_positive, help=f"for `trl` (default {TRL_PROMPTS})")
    add("--lengths", type=_positive, nargs=2, metavar=("SHORTEST", "LONGEST"), help="uniform (default 1024 4096)")
    add("--steps", type=_positive, default=1, help="timed steps, of which the median counts (default 1)")
    add("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE", help="a rollgrove setting")
    add("--profile", action="store_true", help="add a step to `step`, and list its top kernels")
    add("--part-seconds", type=_positive, help="the time limit of each process (default: by part)")
    add("--total-seconds", type=_positive, default=math.inf, help="the time limit of all parts together")
    add("--counts", action="store_true", help="only count kernels and host waits, which needs no GPU")
    add("--json", action="store_true", help="print the counts as one JSON object")
    options = parser.parse_args(arguments)
    for part in options.parts:
        if part not in PARTS:
            parser.error(f"{part} is not a part. Choose from {', '.join(PARTS)}.")
    if options.json and not options.counts:
        parser.error("--json is for --counts. The other results are always written as JSON lines.")
    if options.lengths and not 2 <= options.lengths[0] <= options.lengths[1]:
        parser.error("--lengths takes the shortest length, which is at least 2, and then the longest.")
    options.parts = options.parts or list(PARTS)
    return options


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def print_counts(as_json: bool) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        import gpu_counts

        counts = gpu_counts.measure()
    if as_json:
        print(json.dumps(counts))
    else:
        for key, value in counts.items():
            print(f"{key}: {value}")


def step_work(options: argparse.Namespace) -> Work:
    """Return the work of the `step` part, with the sizes from the command line."""
    work = REHEARSAL if options.rehearse else STEP
    shortest, longest = options.lengths or (work.shortest, work.longest)
    return replace(
        work,
        model=options.model or work.model,
        prompts=options.prompts or work.prompts,
        shortest=shortest,
        longest=longest,
        timed_steps=options.steps,
    )


def run_parts(options: argparse.Namespace, runner: Runner, real_gpu: bool) -> None:
    def run(name: str, function: str, seconds: float, **arguments) -> None:
        runner.run(name, function, options.part_seconds or seconds, **arguments)

    def run_rollgrove(name: str, work: Work, steps: int = options.steps, **arguments) -> None:
        seconds = SECONDS[name] * steps
        run(name, "gpu_rollgrove:measure", seconds, work=asdict(work), overrides=options.overrides, **arguments)

    work = step_work(options)
    if "peaks" in options.parts:
        run("peaks", "gpu_peaks:measure", SECONDS["peaks"])
    if "step" in options.parts:
        steps = options.steps + 1 if options.profile else options.steps
        run_rollgrove("step", work, steps, profile=options.profile)
    if "long" in options.parts:
        long = REHEARSAL if options.rehearse else LONG
        run_rollgrove("long", replace(long, timed_steps=options.steps), learner_only=True)
    if "trl" in options.parts:
        trl_work = replace(work, prompts=options.trl_prompts or min(TRL_PROMPTS, work.prompts))
        run_rollgrove("trl-rollgrove", trl_work)
        # TRL's own Triton kernels don't run in the interpreter, so it can't use the emulated GPU.
        seconds = SECONDS["trl"] * options.steps
        run_trl = partial(run, function="gpu_trl:measure", seconds=seconds, on_cpu=not real_gpu, work=asdict(trl_work))
        run_trl("trl-generate", continuous_batching=False)
        generate_step = timed_step(runner.results(), "trl-generate")
        seconds_to_beat = generate_step["seconds"] if generate_step else None
        run_trl("trl-continuous", continuous_batching=True, seconds_to_beat=seconds_to_beat)
    if "learning" in options.parts:
        sizes = SHORT_LEARNING if options.rehearse else LEARNING
        run("learning", "gpu_learning:check", SECONDS["learning"], overrides=options.overrides, **sizes)


def main() -> int:
    options = parse_options()
    if options.counts:
        print_counts(options.json)
        return 0
    hardware = describe_device(options.device)
    real_gpu = is_real_gpu(hardware)
    learning_on_cpu = options.device == "cpu" and options.parts == ["learning"]
    if not (real_gpu or options.rehearse or learning_on_cpu):
        sys.exit(f"A full-size run needs a real GPU. Use --rehearse to run it with tiny sizes. ({hardware})")

    runner = Runner(options.output.resolve(), options.device, hardware, options.rehearse, options.total_seconds)
    run_parts(options, runner, real_gpu)

    results = runner.results()
    default_sizes = step_work(options) == replace(STEP, timed_steps=options.steps)
    print(f"\n{hardware}")
    if options.rehearse:
        print(f"This is {NOT_A_SPEED}.")
    elif real_gpu and default_sizes:
        print("The targets are for one H100.")
    elif real_gpu:
        print("The targets are for one H100 and the default sizes. This run has other sizes.")
    print("\n" + report(results, judged=real_gpu and default_sizes and not options.rehearse))
    return int(any(result["kind"] == "failure" for result in results))


if __name__ == "__main__":
    sys.exit(main())
