"""The `curriculum` config section."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from rollgrove.config.base import Section

PassRate = Annotated[float, Field(ge=0, le=1)]


class CurriculumConfig(Section):
    """The `curriculum` section: a prompt's running pass rate decides how often it is drawn."""

    min_pass_rate: PassRate = 0.0
    """A prompt with a lower pass rate counts as too hard, and is seldom drawn."""
    max_pass_rate: PassRate = 0.9
    """A prompt with a higher pass rate counts as solved, and is seldom drawn."""
    revisit_every: Annotated[int, Field(ge=2, le=1000)] = 10
    """A prompt that is too hard or solved is drawn in one of this many passes over the data, and the others in all."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.min_pass_rate >= self.max_pass_rate:
            raise ValueError(
                f"curriculum.min_pass_rate is {self.min_pass_rate:g} and curriculum.max_pass_rate is "
                f"{self.max_pass_rate:g}, which leaves no range of pass rates to train on. Set the first below the "
                "second."
            )
        return self

    def describe(self) -> str:
        """Return the plan's line about the curriculum."""
        limits = []
        if self.min_pass_rate > 0:
            limits.append(f"below {self.min_pass_rate:g}")
        if self.max_pass_rate < 1:
            limits.append(f"above {self.max_pass_rate:g}")
        if not limits:
            return "pass rates are logged, but all of them are in range, so no prompt is skipped"
        return (
            f"a prompt with a pass rate {' or '.join(limits)} is drawn in only 1 of {self.revisit_every} passes over "
            "the data, so judge the run by its evaluations and not by the training reward"
        )
