"""The results of the GPU benchmark as figures, each beside its target."""

import statistics
from dataclasses import dataclass

from gpu_models import MODELS
from gpu_roofline import decode_bytes, training_flop
from gpu_work import Work

# The targets are for one H100 and the default sizes.
DECODE_SHARE = 0.70
LEARNER_SHARE = 0.35
TRL_RATIO = 4.0
LONG_TOKENS_PER_S = 11_900
PLAN_MARGIN = 1.15

TRL_MODES = ("trl-generate", "trl-continuous")


@dataclass(frozen=True)
class Figure:
    """One row of the report's table. `met` is None if the figure is not judged."""

    name: str
    value: str
    target: str = ""
    met: bool | None = None


def select(results: list[dict], part: str, kind: str) -> list[dict]:
    return [result for result in results if result["part"] == part and result["kind"] == kind]


def timed_step(results: list[dict], part: str) -> dict | None:
    """Return the part's last timed step, with each time replaced by its median over the timed steps."""
    steps = select(results, part, "step")
    if not steps:
        return None
    times = {key: statistics.median(step[key] for step in steps) for key in steps[0] if key.endswith("seconds")}
    return steps[-1] | times


def _fast_path_figure(part: str, result: dict) -> Figure:
    reason = result["fallback_reason"]
    value = f"fast_path={result['fast_path']}, kernels={result['kernels']}, fallback_reason={reason}"
    return Figure(f"{part}: path", value, "no fallback", result["fast_path"] and result["kernels"] and not reason)


def _step_time_figure(part: str, step: dict) -> Figure:
    phases = [phase for phase in ("sampling", "learning", "sync") if f"{phase}_seconds" in step]
    split = ", ".join(f"{phase} {step[f'{phase}_seconds']:.1f}" for phase in phases)
    return Figure(f"{part}: a step of {step['tokens']:,} tokens", f"{step['seconds']:.1f} s ({split})")


def _rollgrove_figures(results: list[dict], part: str, step: dict) -> list[Figure]:
    first, second = select(results, part, "warm-up")
    warm_up = f"{first['seconds'] - second['seconds']:.1f} s more in the first warm-up step than in the second"
    figures = [
        _step_time_figure(part, step),
        Figure(f"{part}: compilation and capture", warm_up),
        _fast_path_figure(part, step),
    ]
    peak = step["peak_allocated"]
    if peak:
        planned = step["memory_needed"]
        value = (
            f"{planned / 1e9:.1f} GB planned, {peak / 1e9:.1f} allocated, {step['peak_reserved'] / 1e9:.1f} reserved"
        )
        target = f"plan 1 to {PLAN_MARGIN} × allocated"
        figures.append(Figure(f"{part}: peak memory", value, target, peak <= planned <= PLAN_MARGIN * peak))
    return figures


def _against_peak(name: str, speed: float, peak: float | None, unit: str, target: float) -> Figure:
    scale = {"GB/s": 1e9, "TFLOP/s": 1e12}[unit]
    if peak is None:
        return Figure(name, f"{speed / scale:,.1f} {unit}, and no peak was measured", f"{target:.0%}")
    value = f"{speed / scale:,.1f} of {peak / scale:,.1f} {unit} = {speed / peak:.0%}"
    return Figure(name, value, f"{target:.0%}", speed / peak >= target)


def _roofline_figures(step: dict, peaks: dict) -> list[Figure]:
    work = Work(**step["work"])
    sizes = (MODELS[work.model], work.prompt_tokens, work.lengths(work.steps))
    decoding = decode_bytes(*sizes) / step["sampling_seconds"]
    learning = training_flop(*sizes) / step["learning_seconds"]
    return [
        _against_peak("step: decoding", decoding, peaks.get("copy_bytes_per_s"), "GB/s", DECODE_SHARE),
        _against_peak("step: learning", learning, peaks.get("matmul_flop_per_s"), "TFLOP/s", LEARNER_SHARE),
    ]


def _trl_figures(results: list[dict]) -> list[Figure]:
    figures = []
    seconds = []
    compared = []
    for mode in TRL_MODES:
        step = timed_step(results, mode)
        if step:
            figures.append(_step_time_figure(mode, step))
            seconds.append(step["seconds"])
            compared.append(mode)
        for result in select(results, mode, "slower"):
            figures.append(
                Figure(mode, f"stopped as the slower mode, projected at {result['projected_seconds']:.0f} s")
            )
            compared.append(mode)
    ours = timed_step(results, "trl-rollgrove")
    if ours and seconds:
        ratio = min(seconds) / ours["seconds"]
        name = f"TRL's step / ours, {ours['work']['prompts']} prompts"
        if len(compared) == len(TRL_MODES):
            figures.append(Figure(name, f"{ratio:.2f}", f"{TRL_RATIO}", ratio >= TRL_RATIO))
        else:
            figures.append(Figure(name, f"{ratio:.2f}, against {compared[0]} alone", f"{TRL_RATIO}"))
    return figures


def figures_of(results: list[dict]) -> list[Figure]:
    figures = []
    peaks = next(iter(select(results, "peaks", "peaks")), {})
    if peaks:
        figures.append(Figure("peaks: copy", f"{peaks['copy_bytes_per_s'] / 1e9:,.1f} GB/s"))
        figures.append(Figure("peaks: bf16 matrix product", f"{peaks['matmul_flop_per_s'] / 1e12:,.1f} TFLOP/s"))
    steps = {part: timed_step(results, part) for part in ("step", "long", "trl-rollgrove")}
    for part, step in steps.items():
        if step:
            figures += _rollgrove_figures(results, part, step)
    if steps["step"]:
        figures += _roofline_figures(steps["step"], peaks)
    if steps["long"]:
        speed = steps["long"]["tokens"] / steps["long"]["learning_seconds"]
        figures.append(
            Figure("long: learner tokens/s", f"{speed:,.0f}", f"{LONG_TOKENS_PER_S:,}", speed > LONG_TOKENS_PER_S)
        )
    figures += _trl_figures(results)
    for result in select(results, "learning", "learning"):
        gain = result["required_gain"]
        value = f"{result['reward_before']:.2f} to {result['reward_after']:.2f} in {len(result['rewards'])} steps"
        figures.append(_fast_path_figure("learning", result))
        if gain is None:
            figures.append(Figure("learning: reward", f"{value}, too few to judge"))
        else:
            met = result["reward_after"] - result["reward_before"] >= gain
            figures.append(Figure("learning: reward", value, f"a gain of {gain}", met))
    return figures


def _profile_lines(result: dict) -> list[str]:
    busy = result["busy_seconds"]
    lines = ["", f"Top kernels of {result['phase']}: {busy:.2f} s of kernels in a window of {result['seconds']:.2f} s"]
    for kernel in result["kernels"]:
        lines.append(f"{kernel['seconds'] / busy:6.1%} {kernel['calls']:8,} calls  {kernel['name']}")
    return lines


def report(results: list[dict], judged: bool) -> str:
    """Return a Markdown table. If `judged` is false, it shows the targets but does not say whether they are met."""
    lines = ["| Figure | Measured | Target | Met |", "|---|---|---|---|"]
    for figure in figures_of(results):
        verdict = ""
        if judged and figure.met is not None:
            verdict = "yes" if figure.met else "NO"
        lines.append(f"| {figure.name} | {figure.value} | {figure.target} | {verdict} |")
    for result in select(results, "step", "profile"):
        lines += _profile_lines(result)
    for result in results:
        if result["kind"] == "failure":
            lines += ["", f"FAILED {result['part']}: {result['error']}"]
    return "\n".join(lines)
