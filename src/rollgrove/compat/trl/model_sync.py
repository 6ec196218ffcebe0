"""Keeping the script's model at the weights of the run, and finding the changes that the script makes to it."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch.utils.hooks import RemovableHandle

from rollgrove.compat.trl.changes import ChangeLog, Watch
from rollgrove.compat.trl.models import UserModel
from rollgrove.model.weights import WeightSource, fingerprint
from rollgrove.utils.runtime import on_callers_thread

# Merging an adapter and unmerging it again leaves a rounding error of a few units in the last place.
_ROUNDING_UNITS = 4


class ModelSync:
    """The link between the script's model and the learner, which is the training side of a run.

    In a run of one process without an adapter, the learner trains the script's model in place. Otherwise it trains a
    copy. An adapter is small, so it is copied back after every step. A whole model is copied back from the workers
    only for a checkpoint, and after every step once the script has been seen to use it.
    """

    def __init__(self, model: UserModel, changes: ChangeLog, *, on_ray: bool) -> None:
        self._model = model
        self._changes = changes
        self._trains_a_copy = model.has_adapter or on_ray
        self._syncs_every_step = model.has_adapter or not on_ray
        self._learner: WeightSource | None = None
        self._watch: Watch | None = None
        self._hook: RemovableHandle | None = None
        self._finished_step = 0
        self.synced_step: int | None = 0
        """The step whose weights the script's model has, or None if that is unknown."""

    async def start(self, learner: WeightSource, finished_step: int) -> None:
        """Connect to the learner, which has the weights after `finished_step`. A restart calls this again."""
        if finished_step or self._learner:
            self.synced_step = None
        self._learner = learner
        self._finished_step = finished_step
        await self.sync(finished_step)
        if self._watch is None:
            self._watch = await on_callers_thread(Watch, self._snapshot)
            if not self._syncs_every_step:  # the script may call the model without asking the trainer for it
                embeddings = self._model.module.get_input_embeddings()
                self._hook = embeddings.register_forward_pre_hook(lambda *_: self.note_use())

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def note_use(self) -> None:
        """Record that the script uses its model, and warn if that has older weights than the learner."""
        self._syncs_every_step = True
        if self.synced_step is not None and self.synced_step < self._finished_step:
            self._changes.warn_once(
                f"the script reads trainer.model, which has the weights of rollgrove's step {self.synced_step}, "
                f"while the workers have finished step {self._finished_step}. From the next step on, it gets the "
                "present weights. To get them from the start, read trainer.model in the first step too."
            )

    async def after_step(self, step: int, *, has_callbacks: bool) -> None:
        """Give the script's model the new weights if anything may read them. Every callback gets the model."""
        if has_callbacks or self._syncs_every_step:
            await self.sync(step)
        self._finished_step = step

    async def sync(self, step: int) -> None:
        """Give the script's model the weights after `step`. A model that is trained in place has them already."""
        if self._learner and self._trains_a_copy and self.synced_step != step:
            await on_callers_thread(self.find_changes)  # the copy would overwrite them
            await self._model.copy_weights_from(self._learner)
            if self._watch:
                await on_callers_thread(self._watch.accept_changes)
        self.synced_step = step

    def find_changes(self) -> None:
        """Add the script's changes to the model, which the learner does not follow, to the change log."""
        if self._watch is None:
            return
        # One change often affects every layer, so only the first of each kind is named.
        names_by_kind = defaultdict(list)
        for change in self._watch.new_changes():
            kind, _, name = change.rpartition(" ")
            names_by_kind[kind].append(name)
        for kind, (first, *others) in names_by_kind.items():
            self._changes.add([f"{kind} {first} (and {len(others)} more)" if others else f"{kind} {first}"])

    def _snapshot(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, weight in self._model.module.named_parameters():
            values[f"requires_grad of the model's {name}"] = weight.requires_grad
            if self._trains_a_copy:
                values[f"the model's weight {name}"] = _WeightSample(fingerprint([weight]).tolist(), weight.dtype)
            else:
                # The learner shares this memory, so a change in place takes effect. A new tensor would not be trained.
                values[f"the tensor, device or dtype of the model's weight {name}"] = weight.data_ptr()
        for name, module in self._model.module.named_modules():
            if isinstance(module, LoraLayer):
                values[f"the LoRA scaling of the model's {name}"] = dict(module.scaling)
        return values


@dataclass(frozen=True, eq=False)
class _WeightSample:
    """A few values of a weight. Two samples are equal if they differ only by rounding."""

    values: list[float]
    dtype: torch.dtype

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _WeightSample) or len(other.values) != len(self.values):
            return False
        if other.values == self.values:
            return True
        tolerance = _ROUNDING_UNITS * torch.finfo(self.dtype).eps * max(map(abs, self.values))
        return not any(abs(old - new) > tolerance for old, new in zip(self.values, other.values, strict=True))
