"""The console output of a run: one line for each step and, on a terminal, a live status line below them."""

import re
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rich.console import Console as RichConsole
from rich.live import Live
from rich.text import Text

from rollgrove.monitor.best_summary import describe_best
from rollgrove.monitor.image_names import describe_images
from rollgrove.types import Group
from rollgrove.utils.text import escape_control_characters, excerpt, pluralize, print_text

_SPARKLINE_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_STEPS = 24
_STEPS_FOR_TIME_ESTIMATE = 10
_MAX_EXAMPLES = 3
_MAX_TURNS_IN_EXAMPLE = 5
# The columns of a step's line: the label, the metric and its format. A column is shown if the step has the metric.
# docs/runs.md explains the metrics, and docs/ttrl.md those under `ttrl/`.
_STEP_COLUMNS = (
    ("reward", "reward/mean", ".3f"),
    ("majority", "ttrl/majority_ratio", ".2f"),
    ("vote_moved", "ttrl/vote_moved", ".2f"),
    ("label_accuracy", "ttrl/label_accuracy", ".2f"),
    ("turns", "episode/turns", ".2f"),
    ("length", "length/mean", ".1f"),
    ("grad_norm", "grad_norm", ".3g"),
    ("explained_var", "critic/explained_variance", ".2f"),
    ("kl", "kl", ".2g"),
    ("teacher_kl", "teacher/kl", ".3g"),
    ("is_weight", "importance/mean", ".3f"),
    ("logprob_gap", "logprob_gap", ".1e"),
    ("tokens/s", "time/tokens_per_s", ".0f"),
    ("seconds", "time/step", ".1f"),
    ("eval_loss", "eval/loss", ".4f"),
    ("eval", "eval/reward", ".3f"),
    ("eval_acc", "eval/acc", ".3f"),
)
_SHOWN_BY_TASK = ("reward/mean", "eval/reward", "eval/loss")


class Console:
    """The console of a run. Entering it as a context manager starts the status line.

    `total_steps` is the number of training steps. Pass 0 for an evaluation, which has none.
    """

    def __init__(self, total_steps: int) -> None:
        self._total_steps = total_steps
        self._current_step = 0
        self._phase = "starting"
        self._phase_start = time.monotonic()
        self._count_phase_tokens: Callable[[], int] | None = None
        self._recent_rewards: deque[float] = deque(maxlen=_SPARKLINE_STEPS)
        self._recent_step_seconds: deque[float] = deque(maxlen=_STEPS_FOR_TIME_ESTIMATE)

        terminal = RichConsole(force_jupyter=False)
        self._live: Live | None = None
        if terminal.is_terminal:
            self._live = Live(console=terminal, get_renderable=self._status_line, transient=True, refresh_per_second=2)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    @property
    def current_phase(self) -> str:
        return self._phase

    def phase(self, name: str, step: int | None = None, count_tokens: Callable[[], int] | None = None) -> None:
        """Show a new phase in the status line. `count_tokens` returns the tokens so far, to compute tokens/s."""
        if count_tokens:
            tokens_at_start = count_tokens()
            self._count_phase_tokens = lambda: count_tokens() - tokens_at_start
        else:
            self._count_phase_tokens = None
        self._phase = name
        self._phase_start = time.monotonic()
        if step is not None:
            self._current_step = step

    def print_step(self, record: Mapping[str, Any]) -> None:
        """Print the line for a step's metrics record."""
        if record.get("reward/mean") is not None:
            self._recent_rewards.append(record["reward/mean"])
        if "time/step" in record:
            self._recent_step_seconds.append(record["time/step"])

        width = len(str(self._total_steps))
        columns = [f"step {record['step']:>{width}}/{self._total_steps}"]
        if "tokens/generated" not in record and record.get("loss") is not None:  # Only SFT's loss shows progress.
            columns.append(f"loss {record['loss']:.4f}")
        for label, metric, number_format in _STEP_COLUMNS:
            if record.get(metric) is not None:
                columns.append(f"{label} {record[metric]:{number_format}}{_by_task(record, metric, number_format)}")
        if record.get("reward/failed"):
            columns.append(f"failed rewards {record['reward/failed']}")
        self.note("  ".join(columns))

    def note(self, text: str) -> None:
        """Print text on standard output, above the status line."""
        if self._live:
            self._live.console.print(Text(escape_control_characters(text)), soft_wrap=True)
        else:
            print_text(text)

    def warn(self, message: str) -> None:
        """Print a warning on standard error. On a terminal it is yellow, and appears above the status line."""
        if self._live and sys.stderr.isatty():
            text = Text(f"warning: {escape_control_characters(message)}", style="yellow")
            self._live.console.print(text, soft_wrap=True)
        else:
            print_text(f"warning: {message}", error=True)

    def print_summary(
        self,
        summary: Mapping[str, Any],
        example_groups: Sequence[Group],
        warnings: Sequence[Mapping[str, Any]],
        export_path: Path,
        report_path: Path,
    ) -> None:
        """Print the result of a finished run: its rewards, a few samples, and where its files are."""
        stop_reason = summary["stop_reason"]
        explanation = "a callback asked to stop" if stop_reason == "callback" else f"{stop_reason} was reached"
        duration = _format_duration(summary["seconds"])
        parent = summary["parent"]
        num_steps = summary["steps"] - (parent["step"] if parent else 0)
        start = f", after step {parent['step']} of {parent['path']}" if parent else ""
        stage = summary.get("stage")
        if stage and not parent:
            start = f", from the weights of {stage['path']} at step {stage['step']}"
        lines = [f"\nFinished {pluralize(num_steps, 'step')} in {duration}{start}: {explanation}."]

        train_rewards = (summary["train_reward_before"], summary["train_reward_after"])
        if None not in train_rewards and num_steps > 1:
            lines.append("Training reward: {:.3f} in the first step, {:.3f} in the last".format(*train_rewards))
        eval_rewards = (summary["eval_reward_before"], summary["eval_reward_after"])
        if None not in eval_rewards:
            lines.append("Evaluation reward: {:.3f} before, {:.3f} after".format(*eval_rewards))
        eval_losses = (summary["eval_loss_before"], summary["eval_loss_after"])
        if None not in eval_losses:
            lines.append("Held-out loss: {:.4f} before, {:.4f} after".format(*eval_losses))
        for name, scores in summary["tasks"].items():
            for measure in ("reward", "loss"):
                before_and_after = (scores[f"eval_{measure}_before"], scores[f"eval_{measure}_after"])
                if None not in before_and_after:
                    lines.append("  {}: {} {:.3f} before, {:.3f} after".format(name, measure, *before_and_after))
        if summary.get("best"):
            lines += describe_best(summary["best"], export_path.parent)

        lines += [_format_example(group) for group in example_groups[:_MAX_EXAMPLES]]
        if warnings:
            kinds = ", ".join(dict.fromkeys(warning["kind"] for warning in warnings))
            lines.append(f"This run had {pluralize(len(warnings), 'warning')} ({kinds}): see warnings.jsonl.")
        if report_path.exists():
            lines.append(f"The report is {report_path}")
        owner = "last step's " if summary.get("best") else ""
        lines.append(f"The {owner}{export_path.name} is in {export_path}")
        self.note("\n".join(lines))

    def _status_line(self) -> Text:
        # rich calls this on its own thread, so anything that the loop may change meanwhile is copied first.
        rewards = list(self._recent_rewards)
        step_seconds = list(self._recent_step_seconds)
        count_phase_tokens = self._count_phase_tokens
        phase_seconds = time.monotonic() - self._phase_start

        parts = []
        if self._total_steps:
            parts.append(f"step {self._current_step}/{self._total_steps}")
        parts.append(f"{self._phase} {phase_seconds:.0f} s")
        if count_phase_tokens:
            parts.append(f"{count_phase_tokens() / max(phase_seconds, 0.1):,.0f} tokens/s")
        if rewards:
            parts.append(f"reward {_sparkline(rewards)} {rewards[-1]:.2f}")
        if step_seconds:
            steps_left = self._total_steps - self._current_step + 0.5  # The current step is assumed to be half done.
            parts.append(f"{_format_duration(steps_left * sum(step_seconds) / len(step_seconds))} left")
        return Text(" · ".join(parts), style="bold cyan")


def _by_task(record: Mapping[str, Any], metric: str, number_format: str) -> str:
    """Return each task's value of a score, as in ` (maths 0.512, code 0.125)`."""
    if metric not in _SHOWN_BY_TASK:
        return ""
    parts = []
    for name, value in sorted(record.items()):
        match = re.fullmatch(f"tasks/([^/]+)/{metric}", name)
        if match and value is not None:
            parts.append(f"{match[1]} {value:{number_format}}")
    return f" ({', '.join(parts)})" if parts else ""


def _format_example(group: Group) -> str:
    """Return one line with the group's prompt, the turns of its first trajectory, and that trajectory's reward."""
    trajectory = group.trajectories[0]
    turns = trajectory.episode.turns if trajectory.episode else trajectory.turns  # of an agent, only the last branch
    transcript = " -> ".join(excerpt(turn["content"], 140) for turn in turns[:_MAX_TURNS_IN_EXAMPLE])
    if len(turns) > _MAX_TURNS_IN_EXAMPLE:
        transcript += " -> ..."
    images = trajectory.images(group.prompt)
    names = f" [{describe_images(images)}]" if images else ""
    line = f"  {excerpt(group.prompt.text, 70)}{names} -> {transcript}"
    score = group.scores[0]
    if score.reward is not None:
        return f"{line} (reward {score.reward:g})"
    return f"{line} (no reward)" if score.fields or score.error else line  # SFT and distillation may have no rewards.


def _sparkline(values: Sequence[float]) -> str:
    lowest = min(values)
    span = (max(values) - lowest) or 1
    top_level = len(_SPARKLINE_BARS) - 1
    return "".join(_SPARKLINE_BARS[round((value - lowest) / span * top_level)] for value in values)


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
