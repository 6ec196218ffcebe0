"""`rollgrove export`."""

import contextlib
import json
from typing import Annotated

import typer

from rollgrove.cli.app import app
from rollgrove.cli.arguments import AsJson, Command, Verbose, show_log_if
from rollgrove.utils.command_line import exit_on_error, import_api, output_to_stderr
from rollgrove.utils.text import print_text

Run = Annotated[
    str, typer.Argument(metavar="RUN[:STEP|:best]", help="A run folder. Without a step, its newest checkpoint.")
]
Output = Annotated[str, typer.Argument(metavar="OUT", help="A new or empty folder.")]
Dtype = Annotated[
    str | None,
    typer.Option(metavar="bf16|fp16|fp32", help="Default: the run's model.export_dtype, and fp32 for an adapter."),
]
Merged = Annotated[
    bool | None,
    typer.Option(
        "--merged/--adapter",
        help="Under LoRA, write the merged model or the adapter. Default: as the run's model.lora.merge says.",
    ),
]
MaxShardSize = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The size limit for a weight file, such as 5GB. Default: 1GiB.")
]
BaseModel = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="The model that the run started from, if it has moved or was a Python object."),
]


@app.command(cls=Command)
def export(
    run: Run,
    output: Output,
    dtype: Dtype = None,
    merged: Merged = None,
    max_shard_size: MaxShardSize = None,
    base_model: BaseModel = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Make a Hugging Face folder from a checkpoint, also of a running or failed run."""
    from rollgrove.runs.new_output import check_new_output
    from rollgrove.runs.references import require_run

    with exit_on_error(), show_log_if(verbose):
        # These two mistakes are the usual ones, so they are reported before the slow import.
        require_run(run)
        check_new_output(output)
        with output_to_stderr() if as_json else contextlib.nullcontext():
            import_api()
            from rollgrove.api import exporting

            result = exporting.export(
                run, output, dtype=dtype, merged=merged, max_shard_size=max_shard_size, base_model=base_model
            )
        if as_json:
            print_text(json.dumps(result.as_json(), indent=2))
