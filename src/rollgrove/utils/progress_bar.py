"""Progress through a long iteration, on standard error. A short one shows nothing."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from rollgrove.utils.text import print_text

T = TypeVar("T")

QUIET_SECONDS = 1.0
_PLAIN_SECONDS = 10.0


@contextmanager
def with_progress(label: str, items: Iterable[T], done: Callable[[T], float]) -> Iterator[Iterator[T]]:
    """A bar on a terminal, and a plain line now and then anywhere else. `done` gives the share behind an item."""
    console = Console(stderr=True, force_jupyter=False)
    columns = TextColumn(label), BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[rows]:,} rows")
    bar = Progress(*columns, TimeRemainingColumn(), console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=1, rows=0)

    def watched() -> Iterator[T]:
        due = time.monotonic() + QUIET_SECONDS
        for rows, item in enumerate(items, 1):
            if (now := time.monotonic()) >= due:
                due = now + (0.2 if console.is_terminal else _PLAIN_SECONDS)
                if console.is_terminal:
                    bar.update(task, completed=done(item), rows=rows)
                    bar.start()
                else:
                    print_text(f"{label}: {done(item):.0%}, {rows:,} rows", error=True)
            yield item

    try:
        yield watched()
    finally:
        if bar.live.is_started:
            bar.stop()
