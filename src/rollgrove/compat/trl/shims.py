"""Read-only replacements for the optimizer, the scheduler and the data loader that TRL passes to callbacks.

rollgrove's real optimizer may be in other processes, and it has no scheduler or data loader objects.
"""

from typing import Any

from rollgrove.config.train import TrainConfig


class Shim:
    """The base class. Any member of the real object that a shim lacks raises an error that names it."""

    _name: str

    def __getattr__(self, member: str) -> Any:
        available = [name for name in dir(self) if not name.startswith("_")]
        raise AttributeError(
            f"{self._name}.{member} is not supported, because rollgrove runs its own training loop. A script can only "
            f"read {' and '.join(available)} of it."
        )


class OptimizerShim(Shim):
    _name = "optimizer"

    def __init__(self, config: TrainConfig) -> None:
        group = {"lr": config.lr, "initial_lr": config.lr, "betas": config.betas, "weight_decay": config.weight_decay}
        self.param_groups: list[dict[str, Any]] = [group]


class SchedulerShim(Shim):
    _name = "lr_scheduler"

    def __init__(self, optimizer: OptimizerShim) -> None:
        self._optimizer = optimizer
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self._optimizer.param_groups]


class DataLoaderShim(Shim):
    _name = "train_dataloader"

    def __init__(self, dataset: Any, num_batches: int) -> None:
        self.dataset = dataset
        self._num_batches = num_batches

    def __len__(self) -> int:
        return self._num_batches


def snapshot_shims(optimizer: OptimizerShim, scheduler: SchedulerShim) -> dict[str, str]:
    """Return the values of both shims by name, including any that the script has added."""
    values = {}
    for owner, shim in (("optimizer", optimizer), ("lr_scheduler", scheduler)):
        for name, value in vars(shim).items():
            if name not in ("param_groups", "_optimizer"):
                values[f"{owner}.{name}"] = repr(value)
    for index, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            label = f"optimizer.param_groups[{index}][{key!r}]"
            values[f"the learning rate {label}" if key == "lr" else label] = repr(value)
    return values
