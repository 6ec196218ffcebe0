"""The `curriculum` config section."""

from typing import Annotated

from pydantic import Field

from rollgrove.config.base import Section

PassRate = Annotated[float, Field(ge=0, le=1)]


class CurriculumConfig(Section):
    """The `curriculum` section: a prompt's running pass rate decides how often it is drawn."""

    min_pass_rate: PassRate = 0.0
    """A prompt with a lower pass rate counts as too hard, and is seldom drawn."""
    max_pass_rate: PassRate = 0.9
    """A prompt with a higher pass rate counts as solved, and is seldom drawn."""
