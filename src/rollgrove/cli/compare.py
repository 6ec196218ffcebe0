"""`rollgrove compare`."""

from typing import Annotated

import typer

from rollgrove.cli.app import app
from rollgrove.cli.arguments import AsJson, Command
from rollgrove.utils.command_line import exit_on_error
from rollgrove.utils.text import print_text

Runs = Annotated[
    list[str],
    typer.Argument(
        metavar="RUN RUN...",
        help="RUN (its last evaluation), RUN:STEP, RUN:best, or a result folder of `rollgrove eval`. The first one is "
        "the baseline.",
    ),
]


@app.command(cls=Command)
def compare(runs: Runs, as_json: AsJson = False) -> None:
    """Print the settings and scores of runs, and their paired differences with a 95% interval."""
    from rollgrove.monitor import comparison
    from rollgrove.runs.files import to_json

    with exit_on_error():
        result = comparison.compare(runs)
        print_text(to_json(result.as_json(), indent=2).rstrip() if as_json else str(result))
