"""The ways in which a command ends early."""

import signal


class InputError(ValueError):
    """The config, data, model or reward is wrong. The message names the cause and the cure. Exit status 2."""


class RunError(RuntimeError):
    """The run started, and can't go on. Exit status 1."""


class Diverged(RunError):
    """The weights themselves have gone bad, so they must not be saved."""


class WorkerLost(RunError):
    """Another process of the run died or froze. A new one can take its place."""


class RanksLost(RunError):
    """The learner's state is gone with one of its ranks. The run can go on from its last checkpoint."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, which first saved its last finished step. Exit status 128 + `signum`."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum

    def __str__(self) -> str:
        return signal.Signals(self.signum).name
