"""The training plan: the steps, batches, schedules and seeds of a run, from the config and the number of prompts.

No other code derives these counts or decides when to stop. Steps are numbered from 1, and step 0 is the initial model.
"""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from rollgrove.config import Config
from rollgrove.plan.epochs import BranchPoint, Epochs, Passes
from rollgrove.plan.task_mix import TaskMix, task_rows
from rollgrove.types import GenerationRequest, Prompt, SamplingParams, StepParams

T = TypeVar("T")

# The ids of the random streams, which are part of each request's seed. Changing one changes what a run samples.
# Evaluation has its own stream, so it never changes the completions that are sampled for training.
_TRAINING = 0
_EVALUATION = 1
_LOGPROB_CHECK = 2
_RESAMPLE = 3

# The size of the extra request for the log-prob check (see `Plan.logprob_check_request`): samples, and tokens in each.
_LOGPROB_CHECK_SAMPLES = 2
_LOGPROB_CHECK_TOKENS = 8
# TTRL early stopping assumes that the majority answer's lead keeps growing at this fraction of its rate so far.
_EXPECTED_LEAD_GROWTH = 0.75
# The adaptive KL controller clips its relative error to this size.
_MAX_KL_ERROR = 0.2


class PromptDraw(NamedTuple):
    """A single use of a prompt in training. Without `tasks` or a curriculum, each is drawn once per epoch."""

    number: int
    """The position of this draw in the run, which seeds its sampling. A resample has that of the step's first draw."""
    prompt_index: int
    """The index of the prompt in the dataset, where dropped rows are not counted."""
    resample: int = 0
    """The number of this draw among those that dynamic sampling added to the step, from 1. It is 0 for all others."""
    task: str | None = None


@dataclass(frozen=True)
class Plan:
    """The schedule of a training run. All methods are pure functions of the fields and their arguments."""

    config: Config
    prompts: int
    """The number of prompts in the training dataset."""
    start: BranchPoint = field(default_factory=BranchPoint)
    """Where the run begins. Only a branch (`train --from`) begins after step 0, and `steps` includes its parent's."""
    task_sizes: tuple[int, ...] = ()
    """With `tasks`: the number of prompts of each. The training dataset has their rows, in the config's order."""

    @cached_property
    def _passes(self) -> Passes:
        return Passes(self.config, None, range(self.prompts))

    @cached_property
    def _task_configs(self) -> dict[str | None, Config]:
        """Each task's config. `for_task` validates it, which is too slow to repeat for every prompt."""
        return {name: self.config.for_task(name) for name in self.config.task_names}

    @cached_property
    def _mix(self) -> TaskMix:
        return TaskMix(self.config, self.task_sizes, self.start)

    @property
    def rows_by_task(self) -> Mapping[str | None, range]:
        """The indices of each task's prompts. A config without `tasks` has one task, None."""
        if not self.config.tasks:
            return {None: range(self.prompts)}
        return dict(task_rows(self.config, self.task_sizes).items())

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
        """The number of completions sampled for each prompt. With TTRL, only some of them are trained on."""
        if self.config.is_sft:
            return 0
        return self.config.ttrl.votes_per_prompt if self.config.ttrl else self.config.rollout.samples_per_prompt

    @property
    def generated_per_step(self) -> int:
        num_greedy_baselines = 1 if self.config.algorithm.advantage == "remax" else 0
        return self.prompts_per_step * (self.generated_per_prompt + num_greedy_baselines)

    @property
    def trained_per_step(self) -> int:
        """The number of samples that a step trains on, or of rows under SFT."""
        return self.prompts_per_step * (1 if self.config.is_sft else self.config.rollout.samples_per_prompt)

    @property
    def _epochs(self) -> Epochs:
        return Epochs(self.prompts, self.prompts_per_step, self.config.data.drop_last, self.start)

    @property
    def prompts_per_epoch(self) -> int:
        return self._epochs.prompts_per_epoch

    @property
    def steps_per_epoch(self) -> int:
        return self._epochs.steps_per_epoch

    @property
    def steps(self) -> int:
        return self.config.train.steps or self._epochs.last_step_of(self.config.train.epochs or 1)

    @property
    def num_prompt_draws(self) -> int:
        """The number of prompt draws in the whole run, without those of dynamic sampling or of a parent run."""
        return self._epochs.prompts_drawn_until(self.steps)

    @property
    def stop_reason(self) -> str:
        """The setting that ends the run."""
        train = self.config.train
        return f"train.steps={train.steps}" if train.steps else f"train.epochs={train.epochs or 1}"

    @property
    def repeats_prompts(self) -> bool:
        """Whether some prompt is drawn for a second time, in this run or since its parent's start."""
        if not self.config.tasks:
            return self._epochs.first_prompt_of(self.steps).epoch > 0
        draws = self.draws_by_task()
        sizes = zip(draws, self.task_sizes, strict=True)
        return any(self.draws_before_start(task) + draws[task] > size for task, size in sizes)

    def draws_by_task(self) -> dict[str, int]:
        """Return how many of `num_prompt_draws` each task gets. It is empty without `tasks`."""
        return self._mix.draws_by_task(self.num_prompt_draws) if self.config.tasks else {}

    def draws_before_start(self, task: str | None) -> int:
        """Return the position in a task's passes at which the run begins. It is 0, except in a branch."""
        if task is None:
            return self.start.epoch * self.prompts + self.start.position
        return self.start.task_draws.get(task, 0)

    def prompt_draws(self, step: int) -> list[PromptDraw]:
        """Return the prompts of a step. They don't depend on the length of the run, which may change on resume.

        A curriculum keeps each draw's number and task, and chooses its own prompt.
        """
        epoch, position = self._epochs.first_prompt_of(step)
        first = epoch * self.prompts + position
        count = min(self.prompts_per_step, self.prompts - position)
        if not self.config.tasks:
            return [PromptDraw(number, self._passes.prompt_at(number)) for number in range(first, first + count)]
        prompts = self._mix.prompts_of(self._epochs.prompts_drawn_until(step - 1), count)
        return [PromptDraw(number, index, task=task) for number, (task, index) in enumerate(prompts, start=first)]

    def resample_draws(
        self, step: int, drawn: Counter[str | None], with_signal: Counter[str | None]
    ) -> list[PromptDraw]:
        """Return the next round of prompts for dynamic sampling, or [] if the step is full or out of resamples.

        For each task, `drawn` counts the groups of this step so far, and `with_signal` those whose rewards differ.
        A group is replaced from its own task, which keeps the shares. The prompts are drawn at random, independently
        of the epoch's order, so that no other step changes.
        """
        draws = self.prompt_draws(step)
        resample = drawn.total() - len(draws)
        resamples = []
        for task, batch_size in Counter(draw.task for draw in draws).items():
            rows = self.rows_by_task[task]
            for _ in range(self._resample_round_size(batch_size, drawn[task], with_signal[task])):
                resample += 1
                # "spare" means resample. It is part of the seed, so changing it would change which prompts are drawn.
                rng = random.Random(f"{self.config.seed}/spare/{step}/{resample}")
                resamples.append(PromptDraw(draws[0].number, rows[int(rng.random() * len(rows))], resample, task))
        return resamples

    def _resample_round_size(self, batch_size: int, num_drawn: int, num_with_signal: int) -> int:
        num_missing = batch_size - num_with_signal
        num_allowed = batch_size * self.config.algorithm.max_resamples - (num_drawn - batch_size)
        # Estimate from the success rate so far how many more groups will fill the step.
        num_needed = math.ceil(num_missing * (num_drawn + 1) / (num_with_signal + 1))
        return min(num_needed, batch_size, num_allowed)

    def steps_in_flight(self, step: int) -> range:
        """Return the steps whose rollouts may be generated once the samplers have the weights from `step - 1`."""
        return range(step, min(step + self.config.rollout.max_staleness, self.steps) + 1)

    def num_trained_samples(self, draws: Sequence[PromptDraw]) -> int:
        return len(draws) * self.config.rollout.samples_per_prompt

    def split_into_updates(self, groups: Sequence[T]) -> list[Sequence[T]]:
        """Split a step's groups into the mini-batches of its optimizer updates. The last one may be smaller."""
        size = self.prompts_per_update
        return [groups[start : start + size] for start in range(0, len(groups), size)]

    @property
    def _scheduler_steps_per_step(self) -> int:
        """The number of times that the learning rate scheduler advances in one training step."""
        return self.updates_per_step if self.config.train.schedule_by == "update" else 1

    @property
    def total_scheduler_steps(self) -> int:
        return self.steps * self._scheduler_steps_per_step

    @property
    def warmup(self) -> int:
        """The length of the learning rate warm-up, in scheduler steps."""
        warmup_steps = self.config.train.warmup_steps
        if warmup_steps >= 1:
            return int(warmup_steps)
        return int(warmup_steps * self.total_scheduler_steps)

    def is_in_warmup(self, step: int) -> bool:
        return (step - 1) * self._scheduler_steps_per_step < self.warmup

    def lr(self, step: int, update: int = 0) -> float:
        """Return the learning rate of one optimizer update in a step.

        As in verl and transformers, warm-up starts at 0, and the decay ends one scheduler step before its minimum.
        """
        train = self.config.train
        per_step = self._scheduler_steps_per_step
        scheduler_step = (step - 1) * per_step + update % per_step
        if scheduler_step < self.warmup:
            return train.lr * scheduler_step / self.warmup

        progress = (scheduler_step - self.warmup) / (self.total_scheduler_steps - self.warmup)
        if train.schedule == "linear":
            decay = 1 - progress
        elif train.schedule == "cosine":
            decay = (1 + math.cos(math.pi * progress)) / 2
        else:
            decay = 1.0
        return train.lr * (train.min_lr_ratio + (1 - train.min_lr_ratio) * decay)

    def step_params(self, step: int, previous_metrics: Mapping[str, Any]) -> StepParams:
        """Return the hyperparameters of a step, given the metrics record of the step before it."""
        learning_rates = [self.lr(step, update) for update in range(self.updates_per_step)]
        trains_policy = step > self.start.critic_step + self.config.critic.warmup_steps
        if step == self.start.step + 1 and not self.start.keeps_kl_coef:
            previous_metrics = {}  # The parent's KL coefficient must not replace the one in the branch's config.
        return StepParams(step - 1, learning_rates, self._kl_coef(previous_metrics), trains_policy)

    def _kl_coef(self, previous_metrics: Mapping[str, Any]) -> float:
        """Return the KL coefficient. The adaptive KL controller has no state other than the previous metrics record."""
        algorithm = self.config.algorithm
        kl_coef: float = previous_metrics.get("kl_coef", algorithm.kl_coef)
        if algorithm.kl_target and previous_metrics.get("kl") is not None:
            error = min(_MAX_KL_ERROR, max(-_MAX_KL_ERROR, previous_metrics["kl"] / algorithm.kl_target - 1))
            num_samples = previous_metrics["prompts"] * self.config.rollout.samples_per_prompt
            kl_coef *= 1 + error * min(1.0, num_samples / algorithm.kl_horizon)
        return kl_coef

    def should_evaluate(self, step: int) -> bool:
        if not self.config.has_eval_data:
            return False
        if step == self.start.step:
            return self.config.eval.at_start
        return step == self.steps or _is_due(step, self.config.eval.every)

    def should_save(self, step: int, seconds_since_save: float) -> bool:
        checkpoint = self.config.checkpoint
        overdue = checkpoint.minutes is not None and seconds_since_save >= 60 * checkpoint.minutes
        return step == self.steps or _is_due(step, checkpoint.every) or overdue

    def generation_request(self, draw: PromptDraw, prompt: Prompt) -> GenerationRequest:
        """Return the request that samples the group for one prompt draw."""
        rollout = self._task_configs[prompt.task].rollout
        sampling = SamplingParams(
            rollout.max_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k, rollout.stop
        )
        stream = (_RESAMPLE, draw.number, draw.resample) if draw.resample else (_TRAINING, draw.number)
        seed = (self.config.seed, *stream)
        return GenerationRequest(
            prompt.tokens,
            self.generated_per_prompt,
            sampling,
            seed,
            num_trained=rollout.samples_per_prompt,
            images=prompt.images,
        )

    def next_vote_round_size(self, votes_cast: int, lead: int) -> int:
        """Return how many more completions to sample for a prompt's TTRL vote, or 0 if the majority is decided.

        Each completion casts one vote. `lead` is the number of further votes for another answer that the current
        majority answer can survive.
        Each round waits for its longest completion, so early stopping uses at most three rounds: half of the votes,
        then as many as the lead suggests, then the rest.
        """
        total_votes = self.generated_per_prompt
        remaining = total_votes - votes_cast
        if not (self.config.ttrl and self.config.ttrl.early_stop):
            return remaining

        first_round = max(self.config.rollout.samples_per_prompt, math.ceil(total_votes / 2))
        if votes_cast == 0:
            return first_round
        if lead >= remaining:
            return 0
        if votes_cast != first_round:
            return remaining
        # The number of votes at which the growing lead is expected to equal the votes that are left.
        votes_to_decide = math.ceil(total_votes / (1 + _EXPECTED_LEAD_GROWTH * max(0, lead) / votes_cast))
        return votes_to_decide - votes_cast

    def greedy_baseline_request(self, request: GenerationRequest) -> GenerationRequest | None:
        """Return the request for ReMax's baseline, a greedy completion of the same prompt. Otherwise return None."""
        if self.config.algorithm.advantage != "remax":
            return None
        greedy = SamplingParams(request.sampling.max_new_tokens, temperature=0.0, stop=request.sampling.stop)
        return replace(request, num_samples=1, sampling=greedy, num_trained=0)

    def logprob_check_request(self, step: int, prompt: Prompt) -> GenerationRequest | None:
        """Return a request for a few on-policy tokens, on which to compare the sampler's and the learner's log-probs.

        This comparison, the log-prob check, detects a wrong sampler or weight sync. Returns None if the step's own
        tokens can be used for it. They can't be used if they may be stale or may have no log-probs.
        """
        rollout = self._task_configs[prompt.task].rollout
        lacks_logprobs = rollout.engine == "vllm" and (rollout.top_k or rollout.top_p < 1)
        if not rollout.max_staleness and not lacks_logprobs:
            return None
        sampling = SamplingParams(min(_LOGPROB_CHECK_TOKENS, rollout.max_new_tokens), rollout.temperature)
        seed = (self.config.seed, _LOGPROB_CHECK, step)
        return GenerationRequest(
            prompt.tokens, _LOGPROB_CHECK_SAMPLES, sampling, seed, high_priority=True, images=prompt.images
        )

    def counts(self) -> dict[str, int | str]:
        """Return the main counts, under the keys that run.json and `rollgrove plan --json` use."""
        return {
            "prompts": self.prompts,
            "steps": self.steps,
            "prompt_visits": self.num_prompt_draws,  # a "visit" is a prompt draw; the key is part of the file format
            "prompts_per_step": self.prompts_per_step,
            "prompts_per_update": self.prompts_per_update,
            "generated_per_step": self.generated_per_step,
            "trained_per_step": self.trained_per_step,
            "updates_per_step": self.updates_per_step,
            "stop_reason": self.stop_reason,
        }


def evaluation_request(config: Config, prompt: Prompt) -> GenerationRequest:
    """Return the request for one eval prompt. Every evaluation uses the same seeds, so only the weights differ."""
    rollout = config.for_task(prompt.task).rollout
    options = config.eval
    sampling = SamplingParams(rollout.max_new_tokens, options.temperature, options.top_p, options.top_k, rollout.stop)
    seed = (config.seed, _EVALUATION, prompt.row_index)
    return GenerationRequest(prompt.tokens, options.samples_per_prompt, sampling, seed, images=prompt.images)


def _is_due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
