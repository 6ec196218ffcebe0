"""The `ttrl` config section."""

from rollgrove.config.base import (
    FunctionEntry,
    PositiveInt,
    Section,
)


class TtrlConfig(Section):
    """The `ttrl` section: test-time RL, where a majority vote replaces the ground-truth answer."""

    votes_per_prompt: PositiveInt = 64
    """The number of completions in the majority vote of test-time RL (`n_votes_per_prompt` in TTRL's code). The first
    `rollout.samples_per_prompt` of them are trained on."""
    early_stop: bool = False
    """Whether to sample the voting completions in rounds, and stop when the remaining ones can no longer change the
    majority answer."""
    extractor: FunctionEntry | None = None
    """The function that extracts the answer from a completion: your own, or a grader (a built-in reward that checks
    answers, such as `gsm8k`). Default: the grader in `reward.functions` if there is one, otherwise `math`."""
