"""The exceptions that end a command early, with their exit statuses."""

import signal


class InputError(ValueError):
    """An error in the config, data, model or reward. The message names the cause and the fix. Exit status 2."""


class RunError(RuntimeError):
    """An error after the run has started, which keeps it from continuing. Exit status 1."""


class Diverged(RunError):
    """Training has diverged: the weights themselves are bad, so they must not be saved."""


class WorkerLost(RunError):
    """A worker process or a server has died or frozen. A new one can replace it."""


class RanksLost(RunError):
    """A training process (a rank) was lost, with its part of the weights. The run can restart from a checkpoint."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, which first saved its last finished step. Exit status 128 + `signum`."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum

    def __str__(self) -> str:
        return signal.Signals(self.signum).name
