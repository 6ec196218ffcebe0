"""What every command does around its work: a quick start, the exit status, and standard output for the result."""

import contextlib
import gc
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator

from rollgrove.errors import InputError, Interrupted, RunError
from rollgrove.utils.text import print_text


@contextlib.contextmanager
def exit_status() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError) as error:
        print_text("error: " + str(error).replace("\n", "\n       "), error=True)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except Interrupted as stop:
        print_text(f"Stopped by {stop}.", error=True)
        raise SystemExit(128 + stop.signum) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except Exception:
        print_text(traceback.format_exc(), error=True)
        raise SystemExit(1) from None


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Whatever the user's code prints, even from C, must not mix with the result."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def import_trainer() -> None:
    """torch and transformers make many lasting objects, which the collector would go through again and again."""
    if "rollgrove.api" in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module("rollgrove.api")
    finally:
        gc.freeze()
        gc.enable()
