"""Helpers that all commands share: exit statuses, a clean standard output, and a faster import of torch."""

import contextlib
import gc
import importlib
import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator

from rollgrove.errors import InputError, Interrupted, RunError
from rollgrove.utils.logs import log_phase
from rollgrove.utils.text import print_text

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn an exception in the block into a message on standard error and the matching exit status."""
    try:
        yield
    except (InputError, RunError) as error:
        print_text("error: " + str(error).replace("\n", "\n       "), error=True)
        status = 2 if isinstance(error, InputError) else 1
        raise SystemExit(status) from None
    except Interrupted as interruption:
        print_text(f"Stopped by {interruption}.", error=True)
        raise SystemExit(128 + interruption.signum) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except Exception:
        print_text(traceback.format_exc(), error=True)
        raise SystemExit(1) from None


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Redirect standard output to standard error, so that what the user's code prints can't mix with the result.

    The file descriptor is redirected too, which covers output from C code and from child processes.
    """
    sys.stdout.flush()
    saved_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)


def import_api() -> None:
    """Import `rollgrove.api` with the garbage collector paused.

    torch and transformers create many long-lived objects, which the collector would otherwise scan again and again.
    """
    if "rollgrove.api" in sys.modules:
        return
    gc.disable()
    try:
        with log_phase(logger, "import of torch and transformers"):
            importlib.import_module("rollgrove.api")
    finally:
        gc.freeze()
        gc.enable()
