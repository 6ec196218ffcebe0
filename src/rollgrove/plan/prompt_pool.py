"""The prompts of one task under a curriculum: their running pass rates, and which of them are drawn next."""

import base64
import random
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollgrove.config import Config
from rollgrove.plan.epochs import Passes

# A pass rate is stored in one byte, as a multiple of 1/240. That is exact for tenths, and for most group sizes.
_SCALE = 240
_UNSEEN = 255


class PromptPool:
    """A task's prompts, drawn in shuffled passes as they are without a curriculum.

    A prompt whose pass rate is out of range is skipped, except in one of every `curriculum.revisit_every` passes. So
    each prompt comes back within that many passes, and a draw looks at that many prompts on average, at most.
    """

    def __init__(self, config: Config, task: str | None, rows: range, num_earlier_draws: int = 0) -> None:
        assert config.curriculum is not None
        self._options = config.curriculum
        self._seed = f"{config.seed}/curriculum/{task}"
        self._rows = rows
        self._passes = Passes(config, task, rows)
        self._rates = np.full(len(rows), _UNSEEN, np.uint8)
        self._position = num_earlier_draws
        """The number of prompts that all passes have drawn or skipped."""
        self._chosen: deque[int] = deque()
        self._spares: deque[int] = deque()
        """These two have the choices that were made before a checkpoint, for the steps after it. They come first."""

    def draw(self) -> int:
        """Return the index of the next prompt to train on."""
        if self._chosen:
            return self._chosen.popleft()
        while True:
            prompt_index = self._passes.prompt_at(self._position)
            pass_number = self._position // len(self._rows)
            self._position += 1
            # Adding the index spreads the revisits over the passes.
            is_due = (pass_number + prompt_index) % self._options.revisit_every == 0
            if is_due or not self.is_out_of_range(prompt_index):
                return prompt_index

    def draw_spares(self, step: int, count: int) -> list[int]:
        """Return prompts for dynamic sampling. They are drawn at random with the same odds, and move no pass on."""
        spares = [self._spares.popleft() for _ in range(min(count, len(self._spares)))]
        rng = random.Random(f"{self._seed}/{step}")
        while len(spares) < count:
            prompt_index = self._rows[int(rng.random() * len(self._rows))]
            if rng.random() * self._options.revisit_every < 1 or not self.is_out_of_range(prompt_index):
                spares.append(prompt_index)
        return spares

    def is_out_of_range(self, prompt_index: int) -> bool:
        rate = int(self._rates[prompt_index - self._rows.start])
        return rate != _UNSEEN and not self._options.min_pass_rate <= rate / _SCALE <= self._options.max_pass_rate

    def record(self, prompt_index: int, pass_rate: float) -> None:
        """Move a prompt's running pass rate halfway to that of its latest group. The first group counts in full."""
        row = prompt_index - self._rows.start
        latest = round(pass_rate * _SCALE)
        earlier = latest if self._rates[row] == _UNSEEN else int(self._rates[row])
        # Rounding toward the latest rate lets the running one reach 0 and 1.
        self._rates[row] = latest + int((earlier - latest) / 2)

    def counts(self) -> dict[str, int]:
        """Return the number of prompts in each part of the pool."""
        histogram = np.bincount(self._rates, minlength=_UNSEEN + 1)
        seen = histogram[: _SCALE + 1]
        rates = np.arange(_SCALE + 1) / _SCALE
        too_hard = int(seen[rates < self._options.min_pass_rate].sum())
        solved = int(seen[rates > self._options.max_pass_rate].sum())
        in_range = int(seen.sum()) - too_hard - solved
        return {"unseen": int(histogram[_UNSEEN]), "too_hard": too_hard, "in_range": in_range, "solved": solved}

    def sum_of_pass_rates(self) -> float:
        """Return the sum over the prompts that have a pass rate."""
        return int(self._rates.sum(where=self._rates != _UNSEEN)) / _SCALE

    def state(self, chosen: Sequence[int], spares: Sequence[int]) -> dict[str, Any]:
        """Return what a checkpoint stores. `chosen` and `spares` were drawn for the steps after that checkpoint."""
        return {
            "position": self._position,
            "pass_rates": base64.b64encode(zlib.compress(self._rates.tobytes())).decode(),
            "chosen": [*chosen, *self._chosen],
            "spares": [*spares, *self._spares],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._position = state["position"]
        self._rates[:] = np.frombuffer(zlib.decompress(base64.b64decode(state["pass_rates"])), np.uint8)
        self._chosen = deque(state["chosen"])
        self._spares = deque(state["spares"])
