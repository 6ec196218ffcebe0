"""`rollgrove plan`."""

import json
from typing import Annotated

import typer

from rollgrove.cli.app import app
from rollgrove.cli.arguments import AsJson, BranchFrom, CommandWithOverrides, Overrides, Source, Verbose, show_log_if
from rollgrove.utils.command_line import exit_on_error, import_api, output_to_stderr
from rollgrove.utils.text import print_text

Hardware = Annotated[
    str | None,
    typer.Option(
        "--hardware",
        metavar="GPUS",
        help="Plan for another machine's GPUs, such as 8xH100, 2xA100-40GB or 4x48GB. Needs no weights and no GPU.",
    ),
]


@app.command(cls=CommandWithOverrides)
def plan(
    source: Source,
    overrides: Overrides = None,
    branch_from: BranchFrom = None,
    hardware: Hardware = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Check the config, data and rewards, and print the plan of the run. Loads no weights."""
    from rollgrove.config import load_config
    from rollgrove.plan.gpus import parse_hardware

    with exit_on_error(), show_log_if(verbose):
        # A mistake in these two is reported before the slow import of torch.
        target = None if hardware is None else parse_hardware(hardware)
        config = load_config(source, overrides or ())
        with output_to_stderr():
            import_api()
            from rollgrove.api.planning import DoesNotFit, plan_with_objects
            from rollgrove.preflight.notices import source_run_notices
            from rollgrove.preflight.user_objects import UserObjects

        user_objects = UserObjects(notices=source_run_notices(source, config, branch_from), branch_from=branch_from)
        try:
            with output_to_stderr():
                planned = plan_with_objects(config, user_objects, target)
        except DoesNotFit as error:
            if as_json:  # a script wants the cures too
                print_text(json.dumps(error.plan.as_json(), indent=2))
            raise
        print_text(json.dumps(planned.as_json(), indent=2) if as_json else str(planned))
