"""Keep rollgrove's signal handlers out of the processes that the user's code forks.

Our handlers delay or ignore SIGTERM. A child of `multiprocessing` would inherit them, so `terminate()` would not end
it, and a reward that waits for the child would hang.
"""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

_replaced: dict[int, tuple[Any, Any]] = {}
"""Our handler and the one that it replaced, by signal."""
_forking_thread = threading.local()


def set_handler_for_this_process(signum: int, handler: Callable[[int, Any], None]) -> Any:
    """Do the same as `signal.signal`, except that a forked child gets the previous handler back."""
    previous = signal.signal(signum, handler)
    _replaced[signum] = (handler, signal.SIG_DFL if previous is None else previous)
    return previous


def _block_signals() -> None:
    """Hold back a signal that reaches the child before its handlers are restored."""
    _forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _replaced)


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking_thread.mask)


def _restore_handlers() -> None:
    for signum, (ours, previous) in _replaced.items():
        if signal.getsignal(signum) is ours:
            signal.signal(signum, previous)
    _unblock_signals()


os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_restore_handlers)
