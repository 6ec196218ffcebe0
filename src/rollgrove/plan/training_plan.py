"""The plan: every count of a run, from the config and the number of prompts alone.

No other code derives a count or decides when to stop.
"""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from rollgrove.config import Config
from rollgrove.types import GenerationRequest, Prompt, SamplingParams, StepParams
from rollgrove.utils.text import pluralize

T = TypeVar("T")

# Evaluation has random streams of its own, so it never changes what training samples.
_TRAINING, _EVALUATION, _LOGPROB_CHECK, _RESAMPLE = range(4)
_LOGPROB_CHECK_SAMPLES, _LOGPROB_CHECK_TOKENS = 2, 8
# The share of its lead that a winner is expected to keep up.
_CAUTION = 0.75


class PromptDraw(NamedTuple):
    """One use of one prompt: its place in the whole run, and the prompt's place among those kept."""

    number: int
    prompt_index: int
    resample: int = 0
    """From 1 for those that dynamic sampling adds to the step that begins with visit `number`."""


@dataclass(frozen=True)
class Plan:
    config: Config
    prompts: int

    @property
    def prompts_per_step(self) -> int:
        return min(self.config.train.prompts_per_step, self.prompts)

    @property
    def prompts_per_update(self) -> int:
        return min(self.config.train.prompts_per_update or self.prompts_per_step, self.prompts_per_step)

    @property
    def updates_per_step(self) -> int:
        return math.ceil(self.prompts_per_step / self.prompts_per_update) * self.config.train.passes

    @property
    def generated_per_prompt(self) -> int:
        return self.config.ttrl.votes_per_prompt if self.config.ttrl else self.config.rollout.samples_per_prompt

    @property
    def generated_per_step(self) -> int:
        return self.prompts_per_step * (self.generated_per_prompt + (self.config.algorithm.advantage == "remax"))

    @property
    def trained_per_step(self) -> int:
        return self.prompts_per_step * self.config.rollout.samples_per_prompt

    @property
    def prompts_per_epoch(self) -> int:
        return self.prompts - (self.prompts % self.prompts_per_step if self.config.data.drop_last else 0)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.prompts_per_epoch / self.prompts_per_step)

    @property
    def steps(self) -> int:
        return self.config.train.steps or (self.config.train.epochs or 1) * self.steps_per_epoch

    @property
    def prompt_visits(self) -> int:
        epochs, steps = divmod(self.steps, self.steps_per_epoch)
        return epochs * self.prompts_per_epoch + steps * self.prompts_per_step

    @property
    def stop_reason(self) -> str:
        """The setting that ends the run."""
        train = self.config.train
        return f"train.steps={train.steps}" if train.steps else f"train.epochs={train.epochs or 1}"

    def prompt_draws(self, step: int) -> list[PromptDraw]:
        """The prompts of a step. They don't depend on the length of the run, which may change on resume."""
        epoch, within = divmod(step - 1, self.steps_per_epoch)
        order = _shuffled(self.prompts, self.config.seed, epoch) if self.config.data.shuffle else range(self.prompts)
        places = range(self.prompts)[within * self.prompts_per_step :][: self.prompts_per_step]
        return [PromptDraw(epoch * self.prompts + place, order[place]) for place in places]

    def resample_draws(self, step: int, drawn: int, with_signal: int) -> list[PromptDraw]:
        """The next round of dynamic sampling, after `drawn` groups in this step. Empty when the search is over.

        Their rows are drawn apart from the epoch's order, so no other step changes.
        """
        draws = self.prompt_draws(step)
        wanted, tried = len(draws) - with_signal, drawn - len(draws)
        likely = math.ceil(wanted * (drawn + 1) / (with_signal + 1))
        numbers = range(1, len(draws) * self.config.algorithm.max_resamples + 1)[tried:][
            : max(0, min(likely, len(draws)))
        ]
        uniforms = {n: random.Random(f"{self.config.seed}/spare/{step}/{n}").random() for n in numbers}
        return [PromptDraw(draws[0].number, int(value * self.prompts), n) for n, value in uniforms.items()]

    def sampled_during(self, step: int) -> range:
        """The steps whose groups may be under way once the weights of the step before `step` are live."""
        return range(step, min(step + self.config.rollout.max_staleness, self.steps) + 1)

    def num_trained_samples(self, draws: Sequence[PromptDraw]) -> int:
        return len(draws) * self.config.rollout.samples_per_prompt

    def split_into_updates(self, groups: Sequence[T]) -> list[Sequence[T]]:
        """A step's groups, split into optimizer updates. The last may be short."""
        size = self.prompts_per_update
        return [groups[start : start + size] for start in range(0, len(groups), size)]

    @property
    def _ticks_per_step(self) -> int:
        return self.updates_per_step if self.config.train.schedule_by == "update" else 1

    @property
    def warmup(self) -> int:
        wanted = self.config.train.warmup_steps
        return int(wanted if wanted >= 1 else wanted * (self.steps * self._ticks_per_step))

    def lr(self, step: int, update: int = 0) -> float:
        """As in verl and transformers, warm-up starts at zero, and decay ends one tick short of its floor."""
        train, ticks = self.config.train, self._ticks_per_step
        tick = (step - 1) * ticks + update % ticks
        if tick < self.warmup:
            return train.lr * tick / self.warmup
        progress = (tick - self.warmup) / (self.steps * ticks - self.warmup)
        shapes = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return train.lr * (train.min_lr_ratio + (1 - train.min_lr_ratio) * shapes[train.schedule])

    def step_params(self, step: int, before: Mapping[str, Any]) -> StepParams:
        """`before` is the line of the step before, which is all that an adaptive KL coefficient depends on."""
        algorithm = self.config.algorithm
        kl_coef = before.get("kl_coef", algorithm.kl_coef)
        if algorithm.kl_target and before.get("kl") is not None:
            error = min(0.2, max(-0.2, before["kl"] / algorithm.kl_target - 1))
            samples = before["prompts"] * self.config.rollout.samples_per_prompt
            kl_coef *= 1 + error * min(1.0, samples / algorithm.kl_horizon)
        rates = [self.lr(step, update) for update in range(self.updates_per_step)]
        return StepParams(step - 1, rates, kl_coef, step > self.config.critic.warmup_steps)

    def should_evaluate(self, step: int) -> bool:
        due = (step == self.steps or _every(self.config.eval.every, step)) if step else self.config.eval.at_start
        return due and self.config.data.eval is not None

    def should_save(self, step: int, seconds_since_save: float) -> bool:
        checkpoint = self.config.checkpoint
        overdue = checkpoint.minutes is not None and seconds_since_save >= 60 * checkpoint.minutes
        return step == self.steps or _every(checkpoint.every, step) or overdue

    def generation_request(self, draw: PromptDraw, prompt: Prompt) -> GenerationRequest:
        rollout = self.config.rollout
        sampling = SamplingParams(
            rollout.max_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k, rollout.stop
        )
        stream = (_RESAMPLE, draw.number, draw.resample) if draw.resample else (_TRAINING, draw.number)
        return GenerationRequest(
            prompt.tokens,
            self.generated_per_prompt,
            sampling,
            (self.config.seed, *stream),
            num_trained=rollout.samples_per_prompt,
        )

    def next_votes(self, cast: int, lead: int) -> int:
        """How many votes to sample after `cast`, if the winner so far can bear `lead` more against it.

        Each round waits for its longest reply, so there are few: half, what the lead so far suggests, and the rest.
        """
        votes = self.generated_per_prompt
        if not (self.config.ttrl and self.config.ttrl.early_stop):
            return votes - cast
        first = max(self.config.rollout.samples_per_prompt, math.ceil(votes / 2))
        if cast == 0:
            return first
        if lead >= votes - cast:
            return 0
        enough = math.ceil(votes / (1 + _CAUTION * max(0, lead) / cast)) if cast == first else votes
        return enough - cast

    def greedy_baseline_request(self, request: GenerationRequest) -> GenerationRequest | None:
        """ReMax's greedy reply to the same prompt."""
        greedy = SamplingParams(request.sampling.max_new_tokens, 0.0, stop=request.sampling.stop)
        return (
            replace(request, num_samples=1, sampling=greedy, num_trained=0)
            if self.config.algorithm.advantage == "remax"
            else None
        )

    def logprob_check_request(self, step: int, prompt: Prompt) -> GenerationRequest | None:
        """A few fresh tokens, where a step's own may be stale or lack their log-probs."""
        rollout = self.config.rollout
        if not (rollout.max_staleness or (rollout.engine == "vllm" and (rollout.top_k or rollout.top_p < 1))):
            return None
        sampling = SamplingParams(min(_LOGPROB_CHECK_TOKENS, rollout.max_new_tokens), rollout.temperature)
        return GenerationRequest(
            prompt.tokens,
            _LOGPROB_CHECK_SAMPLES,
            sampling,
            (self.config.seed, _LOGPROB_CHECK, step),
            high_priority=True,
        )

    def notices(self) -> list[str]:
        """Settings that are legal, and do less here than their author may think."""
        config, train, notices = self.config, self.config.train, []
        if train.prompts_per_step > self.prompts:
            notices.append(
                f"train.prompts_per_step is {train.prompts_per_step}, but the data has "
                f"{pluralize(self.prompts, 'prompt')}: each step is one short epoch."
            )
        if (train.prompts_per_update or 0) > train.prompts_per_step:
            notices.append(
                f"train.prompts_per_update is {train.prompts_per_update}, more than a step has: each step makes one "
                "update. Raise train.prompts_per_step for larger updates."
            )
        if self.warmup >= self.steps * self._ticks_per_step:
            notices.append(f"train.warmup_steps is {self.warmup}: the whole run is warm-up, which starts at rate 0.")
        if train.min_lr_ratio and train.schedule == "constant":
            notices.append("train.min_lr_ratio: no effect, since train.schedule is constant.")
        if not config.data.shuffle and (unseen := self.prompts - self.prompts_per_epoch):
            notices.append(f"data.drop_last without data.shuffle never trains on the last {pluralize(unseen, 'row')}.")
        on_policy = self.updates_per_step == 1 and config.importance != "bypass"
        if on_policy and (clips := config.changed("algorithm.clip_", "algorithm.dual_clip", "critic.clip")):
            notices.append(f"{clips}: no effect with one update a step, where the probability ratio is always 1.")
        elif on_policy and config.algorithm.loss == "cispo":
            notices.append("with one update a step the probability ratio is always 1, so cispo makes grpo's update.")
        if config.algorithm.kl_coef and (config.algorithm.kl_in, config.algorithm.kl_estimator) == ("loss", "k1"):
            notices.append("as a loss, k1 has a gradient of 0 on average, and holds nothing back. Use k2 or k3.")
        if config.critic.warmup_steps >= self.steps:
            notices.append(f"critic.warmup_steps is {config.critic.warmup_steps}: only the critic ever learns.")
        if config.data.eval is None and (keys := config.changed("eval.")):
            notices.append(f"{keys}: no effect without data.eval.")
        if config.importance in ("none", "bypass") and (keys := config.changed("algorithm.importance_")):
            notices.append(f"{keys}: no effect without importance weights. Set algorithm.importance.")
        if config.importance == "none" and config.rollout.max_staleness:
            notices.append("algorithm.importance is none, so stale samples are trained as if they were fresh.")
        if config.ttrl and self.prompt_visits <= self.prompts:
            notices.append("no prompt is visited twice, so this run can't warn of a collapse by its moving votes.")
        return notices

    def counts(self) -> dict[str, int | str]:
        names = (
            "prompts steps prompt_visits prompts_per_step prompts_per_update generated_per_step trained_per_step "
            "updates_per_step stop_reason"
        )
        return {name: getattr(self, name) for name in names.split()}


def evaluation_request(config: Config, prompt: Prompt) -> GenerationRequest:
    """Every evaluation uses the same random streams, so that two of them differ by the weights alone."""
    rollout, options = config.rollout, config.eval
    sampling = SamplingParams(rollout.max_new_tokens, options.temperature, options.top_p, options.top_k, rollout.stop)
    return GenerationRequest(
        prompt.tokens, options.samples_per_prompt, sampling, (config.seed, _EVALUATION, prompt.row_index)
    )


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0


@lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> Sequence[int]:
    # Of the random module, only random() itself is promised to stay the same across Python versions.
    draw = random.Random(f"{seed}/{epoch}").random
    return sorted(range(size), key=lambda _: draw())
