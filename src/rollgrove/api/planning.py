"""`rollgrove.plan_training`: check a run and describe it, for this machine or for other hardware. No weights load."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rollgrove.config import Config, ConfigSource, Overrides, load_config
from rollgrove.errors import InputError
from rollgrove.plan.gpus import TargetHardware, parse_hardware
from rollgrove.preflight.checks import run_preflight
from rollgrove.preflight.describe import describe_training
from rollgrove.preflight.notices import source_run_notices
from rollgrove.preflight.target.checks import plan_for_target
from rollgrove.preflight.target.describe import describe_refusal, describe_target_plan
from rollgrove.preflight.user_objects import DataArgument, FunctionArgument, PathLike, UserObjects, collect_user_objects
from rollgrove.utils.logs import hide_secrets_in_logs, log_phase
from rollgrove.utils.redaction import Redactor

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedRun:
    """The plan of a run. `print` shows it as `rollgrove plan` does, and `plan["steps"]` reads a key of its JSON."""

    config: Config
    text: str
    values: dict[str, Any]

    def as_json(self) -> dict[str, Any]:
        """Return what `rollgrove plan --json` prints."""
        return self.values

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"PlannedRun(steps={self['steps']}, device={self['device']!r})"


class DoesNotFit(InputError):
    """The run does not fit the hardware that it was planned for. The message lists the changes that make it fit."""

    plan: PlannedRun
    """The plan as far as it goes. `plan["cures"]` has those changes."""


def plan_training(
    config: ConfigSource | None = None,
    overrides: Overrides = (),
    *,
    hardware: str | None = None,
    data: DataArgument | None = None,
    eval_data: DataArgument | None = None,
    reward: FunctionArgument | Sequence[FunctionArgument] | None = None,
    extractor: FunctionArgument | None = None,
    tools: Sequence[FunctionArgument] | None = None,
    environment: FunctionArgument | None = None,
    agent: FunctionArgument | None = None,
    model: PreTrainedModel | PathLike | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    branch_from: PathLike | None = None,
) -> PlannedRun:
    """Check a run as `train` does before it loads weights, and return its plan. Nothing is printed or written.

    `hardware` names the GPUs of another machine to plan for, such as "8xH100" or "4x48GB". The model then needs only
    its config.json. The other arguments are those of `train`.

    Raises:
        DoesNotFit: The run does not fit `hardware`. This is an `InputError`.
        InputError: The config, data, model or reward is wrong.
    """
    target = None if hardware is None else parse_hardware(hardware)
    datasets = {"data.train": data, "data.eval": eval_data}
    user_objects = collect_user_objects(model, tokenizer, datasets, reward, extractor, tools, environment, agent)
    loaded_config = load_config({} if config is None else config, overrides, user_objects.overrides)
    user_objects.branch_from = branch_from
    user_objects.notices = source_run_notices(config, loaded_config, branch_from)
    return plan_with_objects(loaded_config, user_objects, target)


def plan_with_objects(config: Config, user_objects: UserObjects, target: TargetHardware | None) -> PlannedRun:
    """Plan with a loaded config and the Python objects that it refers to. Without `target`, plan for this machine."""
    redactor = Redactor(config.flat())
    with redactor.hide_in_errors(), hide_secrets_in_logs(redactor), log_phase(logger, "preflight checks"):
        if target is None:
            preflight = run_preflight(config, user_objects)
            return PlannedRun(config, describe_training(preflight), preflight.as_json())

        if user_objects.branch_from is not None:
            raise InputError(
                "--from and --hardware can't be combined. A branch needs the same memory as a new run with its "
                "settings, so plan once with --hardware to see whether it fits, and once with --from."
            )
        target_plan = plan_for_target(config, user_objects, target)
        if target_plan.run.fits:
            return PlannedRun(config, describe_target_plan(target_plan), target_plan.as_json())
        message = redactor(describe_refusal(target_plan))
        error = DoesNotFit(message)
        error.plan = PlannedRun(config, message, target_plan.as_json())
        raise error
