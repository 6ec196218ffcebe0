"""`rollgrove plan`."""

import logging

from rollgrove.cli.app import app
from rollgrove.cli.arguments import AsJson, BranchFrom, CommandWithOverrides, Overrides, Source, Verbose, show_log_if
from rollgrove.utils.command_line import exit_on_error, import_api, output_to_stderr
from rollgrove.utils.logs import hide_secrets_in_logs, log_phase
from rollgrove.utils.redaction import Redactor
from rollgrove.utils.text import print_text

logger = logging.getLogger(__name__)


@app.command(cls=CommandWithOverrides)
def plan(
    source: Source,
    overrides: Overrides = None,
    branch_from: BranchFrom = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Check the config, data and rewards, and print the plan of the run. Loads no weights."""
    from rollgrove.config import load_config

    with exit_on_error(), show_log_if(verbose):
        config = load_config(source, overrides or ())
        with output_to_stderr():
            import_api()
            from rollgrove.preflight.describe import plan_text
            from rollgrove.preflight.notices import source_run_notices
            from rollgrove.preflight.user_objects import UserObjects

            with hide_secrets_in_logs(Redactor(config.flat())), log_phase(logger, "preflight checks"):
                text = plan_text(
                    config,
                    UserObjects(notices=source_run_notices(source, config, branch_from), branch_from=branch_from),
                    as_json,
                )
        print_text(text)
