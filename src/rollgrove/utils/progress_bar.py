"""A progress bar on standard error for iterating over many rows. A short iteration shows nothing."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from rollgrove.utils.text import print_text

T = TypeVar("T")

# Nothing is shown until the iteration has taken this long.
QUIET_SECONDS = 1.0
_BAR_INTERVAL_SECONDS = 0.2
_PLAIN_LINE_INTERVAL_SECONDS = 10.0


@contextmanager
def with_progress(label: str, items: Iterable[T], fraction_done: Callable[[T], float]) -> Iterator[Iterator[T]]:
    """Yield an iterator over `items` that shows a bar on a terminal, and prints an occasional line anywhere else.

    `fraction_done` returns how much of the iteration is complete at an item, from 0 to 1.
    """
    console = Console(stderr=True, force_jupyter=False)
    bar = Progress(
        TextColumn(label),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[rows]:,} rows"),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(label, total=1, rows=0)

    def iterate() -> Iterator[T]:
        next_update_time = time.monotonic() + QUIET_SECONDS
        for num_rows, item in enumerate(items, start=1):
            now = time.monotonic()
            if now >= next_update_time:
                if console.is_terminal:
                    next_update_time = now + _BAR_INTERVAL_SECONDS
                    bar.update(task, completed=fraction_done(item), rows=num_rows)
                    bar.start()
                else:
                    next_update_time = now + _PLAIN_LINE_INTERVAL_SECONDS
                    print_text(f"{label}: {fraction_done(item):.0%}, {num_rows:,} rows", error=True)
            yield item

    try:
        yield iterate()
    finally:
        if bar.live.is_started:
            bar.stop()
