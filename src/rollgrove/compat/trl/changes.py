"""Finding what a script changes while it trains.

TRL reads its settings, datasets and model at each step. A rollgrove run fixes them when it starts. So the front end
takes snapshots of them, and a difference between two snapshots is reported under the name that the script uses.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollgrove.compat.trl import table
from rollgrove.errors import RunError
from rollgrove.utils.text import print_text

Snapshot = Mapping[str, Any]
"""Values that can be compared with `==`, by their names in a message."""

# These arguments are read each time that they are needed, so a change takes effect.
_LIVE_ARGUMENTS = """
    logging_strategy logging_first_step eval_strategy eval_delay metric_for_best_model greater_is_better save_strategy
    save_total_limit save_only_model push_to_hub hub_model_id hub_token hub_private_repo hub_revision hub_strategy
    do_train do_eval do_predict resume_from_checkpoint
"""
# A change of these can't alter the weights, so it is not worth stopping a run for.
_HARMLESS_ARGUMENTS = " ".join(
    ["logging_steps eval_steps save_steps report_to run_name project", table.LOGGING, table.PLACEMENT, table.IGNORED]
)
_LIVE = {f"args.{name}" for name in _LIVE_ARGUMENTS.split()}
_HARMLESS = {f"args.{name}" for name in _HARMLESS_ARGUMENTS.split()}
# A script may keep notes in the rows of its own list, such as how often each was solved.
_HARMLESS |= {"a column of trainer.train_dataset", "a column of trainer.eval_dataset"}
_MAX_NAMES = 8


class Identity:
    """A value in a snapshot that is equal only to the same object. Unlike `id`, it keeps that object alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def changed_names(before: Snapshot, after: Snapshot) -> list[str]:
    """Return the names whose values differ, including those that only one snapshot has."""
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]


class Watch:
    """A part of the trainer that must not change, as the function `take_snapshot` describes it."""

    def __init__(self, take_snapshot: Callable[[], Snapshot]) -> None:
        self._take_snapshot = take_snapshot
        self._snapshot = take_snapshot()

    def new_changes(self) -> list[str]:
        """Return the names of what has changed since the previous call."""
        before = self._snapshot
        self._snapshot = self._take_snapshot()
        return changed_names(before, self._snapshot)

    def accept_changes(self) -> None:
        """Take a new snapshot, after rollgrove itself has made a change."""
        self._snapshot = self._take_snapshot()


class ChangeLog:
    """The changes that a script has made during a run, and that the run can't follow."""

    def __init__(self) -> None:
        self._unsupported: dict[str, None] = {}  # an ordered set
        self._warned: set[str] = set()

    def add(self, names: Sequence[str]) -> None:
        for name in names:
            if name in _HARMLESS:
                self.warn_once(f"the script has changed {name} during training, which has no effect on this run.")
            elif name not in _LIVE:
                self._unsupported[name] = None

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            print_text(f"warning: {message}", error=True)

    def refuse(self) -> None:
        """Raise `RunError` if the next step would ignore a change."""
        if self._unsupported:
            raise RunError(
                f"the script has changed {self._names()} during training, which is not supported: rollgrove reads "
                "the settings, the datasets and the model when train() starts. Make the change before train(). To "
                "train in stages, call train() once for each stage, and make the changes between the calls."
            )

    def warn_at_end(self) -> None:
        """Warn about the changes of the last step. They are no error, since no later step has ignored them."""
        if self._unsupported:
            self.warn_once(f"the script has changed {self._names()} in the last step, which had no effect on this run.")

    def _names(self) -> str:
        names = list(self._unsupported)
        if len(names) > _MAX_NAMES:
            return f"{', '.join(names[:_MAX_NAMES])} and {len(names) - _MAX_NAMES} more"
        return ", ".join(names)
