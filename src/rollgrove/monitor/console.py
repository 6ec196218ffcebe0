"""What a run shows: live progress on a terminal, and one plain line a step anywhere else."""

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

from rollgrove.types import Group
from rollgrove.utils.text import escape_control_characters, excerpt, pluralize, print_text

_BARS = "▁▂▃▄▅▆▇█"
_STEP_COLUMNS = (
    ("reward", "reward/mean", ".3f"),
    ("majority", "ttrl/majority_ratio", ".2f"),
    ("moved", "ttrl/vote_moved", ".2f"),
    ("label_accuracy", "ttrl/label_accuracy", ".2f"),
    ("turns", "episode/turns", ".2f"),
    ("length", "length/mean", ".1f"),
    ("grad_norm", "grad_norm", ".3g"),
    ("explained", "critic/explained_variance", ".2f"),
    ("kl", "kl", ".2g"),
    ("importance", "importance/mean", ".3f"),
    ("logprob_gap", "logprob_gap", ".1e"),
    ("tokens/s", "time/tokens_per_s", ".0f"),
    ("seconds", "time/step", ".1f"),
    ("eval", "eval/reward", ".3f"),
)


class Console:
    def __init__(self, steps: int) -> None:
        self._steps, self._step = steps, 0
        self._phase, self._since = "starting", time.monotonic()
        self._tokens: Callable[[], int] | None = None
        self._rewards: deque[float] = deque(maxlen=24)
        self._seconds: deque[float] = deque(maxlen=10)
        terminal = RichConsole(force_jupyter=False)
        live = Live(console=terminal, get_renderable=self._status, transient=True, refresh_per_second=2)
        self._live = live if terminal.is_terminal else None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def phase(self, name: str, step: int | None = None, tokens: Callable[[], int] | None = None) -> None:
        """`tokens` is a running total, whose rate is shown."""
        start = tokens() if tokens else 0
        self._tokens = (lambda: tokens() - start) if tokens else None
        self._phase, self._step, self._since = name, self._step if step is None else step, time.monotonic()

    def step(self, record: Mapping[str, Any]) -> None:
        if record.get("reward/mean") is not None:
            self._rewards.append(record["reward/mean"])
        if "time/step" in record:
            self._seconds.append(record["time/step"])
        columns = [f"{label} {record[key]:{spec}}" for label, key, spec in _STEP_COLUMNS if record.get(key) is not None]
        if record.get("reward/failed"):
            columns.append(f"failed rewards {record['reward/failed']}")
        self.note("  ".join([f"step {record['step']:>{len(str(self._steps))}}/{self._steps}", *columns]))

    def note(self, text: str) -> None:
        if self._live:
            self._live.console.print(Text(escape_control_characters(text)), soft_wrap=True)
        else:
            print_text(text)

    def warn(self, message: str) -> None:
        if self._live and sys.stderr.isatty():
            self._live.console.print(
                Text(f"warning: {escape_control_characters(message)}", style="yellow"), soft_wrap=True
            )
        else:
            print_text(f"warning: {message}", error=True)

    def finish(
        self,
        summary: Mapping[str, Any],
        groups: Sequence[Group],
        warnings: Sequence[Mapping[str, Any]],
        product: Path,
        report: Path,
    ) -> None:
        why = "a callback asked to stop" if (end := summary["stop_reason"]) == "callback" else f"{end} was reached"
        lines = [f"\nFinished {pluralize(summary['steps'], 'step')} in {_clock(summary['seconds'])}: {why}."]
        trained = summary["train_reward_before"], summary["train_reward_after"]
        scored = summary["eval_reward_before"], summary["eval_reward_after"]
        if None not in trained and summary["steps"] > 1:
            lines.append("Training reward: {:.3f} in the first step, {:.3f} in the last".format(*trained))
        if None not in scored:
            lines.append("Evaluation reward: {:.3f} before, {:.3f} after".format(*scored))
        for group in groups[:3]:
            reward = "no reward" if group.rewards[0] is None else f"reward {group.rewards[0]:g}"
            said = " -> ".join(excerpt(turn["content"], 140) for turn in group.trajectories[0].turns[:5])
            more = " -> ..." * (len(group.trajectories[0].turns) > 5)
            lines.append(f"  {excerpt(group.prompt.text, 70)} -> {said}{more} ({reward})")
        if warnings:
            kinds = ", ".join(dict.fromkeys(warning["kind"] for warning in warnings))
            lines.append(f"This run had {pluralize(len(warnings), 'warning')} ({kinds}): see warnings.jsonl.")
        lines += [f"The report is {report}"] * report.exists()
        self.note("\n".join([*lines, f"The {product.name} is in {product}"]))

    def _status(self) -> Text:
        elapsed, rewards, seconds = time.monotonic() - self._since, list(self._rewards), list(self._seconds)
        parts = [f"step {self._step}/{self._steps}"] * bool(self._steps) + [f"{self._phase} {elapsed:.0f} s"]
        if tokens := self._tokens:
            parts.append(f"{tokens() / max(elapsed, 0.1):,.0f} tokens/s")
        if rewards:
            low, span = min(rewards), (max(rewards) - min(rewards)) or 1
            trend = "".join(_BARS[round((reward - low) / span * (len(_BARS) - 1))] for reward in rewards)
            parts.append(f"reward {trend} {rewards[-1]:.2f}")
        if seconds:
            parts.append(f"{_clock((self._steps - self._step + 0.5) * sum(seconds) / len(seconds))} left")
        return Text(" · ".join(parts), style="bold cyan")


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
