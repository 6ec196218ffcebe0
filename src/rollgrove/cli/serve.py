"""`rollgrove serve`."""

from typing import Annotated

import typer

from rollgrove.cli.app import app
from rollgrove.cli.arguments import CommandWithOverrides, Overrides, Verbose, show_log_if
from rollgrove.utils.command_line import exit_on_error, import_api


@app.command(cls=CommandWithOverrides)
def serve(
    source: Annotated[
        str,
        typer.Argument(metavar="RUN|MODEL", help="RUN, RUN:STEP or RUN:best, a model's folder, or a hub name."),
    ],
    overrides: Overrides = None,
    port: Annotated[int, typer.Option(metavar="N", help="The port, or 0 for any free one.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs an API key.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="The key that clients must send. Default: $ROLLGROVE_API_KEY.")
    ] = None,
    max_context_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="The limit for a prompt with its reply. Default: what fits.")
    ] = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Prompt the model as in this task.")] = None,
    verbose: Verbose = False,
) -> None:
    """Offer a run or a model through an OpenAI-compatible endpoint."""
    with exit_on_error(), show_log_if(verbose):
        import_api()
        from rollgrove.api import serving

        serving.serve(
            source,
            overrides or (),
            host=host,
            port=port,
            api_key=api_key,
            max_context_tokens=max_context_tokens,
            task=task,
        )
