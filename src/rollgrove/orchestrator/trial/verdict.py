"""The verdict of a trial: its figures, and for each bad one the cause and the setting to change."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from rollgrove.algorithms.algorithm import Algorithm
from rollgrove.config import Config
from rollgrove.orchestrator.constant_rewards import ConstantRewards
from rollgrove.orchestrator.metrics import episode_metrics, lacks_response, length_metrics, mean, vote_metrics
from rollgrove.orchestrator.reward_causes import explain_unfinished_thinking
from rollgrove.orchestrator.trial.failures import Failure
from rollgrove.orchestrator.trial.signal import compares_across_groups, find_signals, is_filtered_out
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.rewards.recording import RecordingScorer
from rollgrove.types import Group, Metrics, Trajectory
from rollgrove.utils.text import pluralize

_LOW_SIGNAL_FRACTION = 0.25  # of the groups
_MAX_CUT_OFF_FRACTION = 0.25  # of the samples
_MAX_ABSTAINED_FRACTION = 0.5  # of TTRL's votes
# A reward is slow if it takes this long for one completion, and scoring takes this fraction of the time of sampling.
_SLOW_SECONDS = 0.05
_SLOW_FRACTION_OF_SAMPLING = 0.5


@dataclass(frozen=True)
class Problem:
    kind: str
    settings: list[str]
    """The config keys to change. The likeliest cure is first."""
    message: str
    is_fatal: bool = False
    """Whether the user's code is broken, which makes the command fail."""


@dataclass(frozen=True)
class RewardTime:
    seconds_per_completion: float
    longest_call_seconds: float
    seconds_for_all: float
    """The time that the trial's completions take, with as many calls at once as the config allows."""


@dataclass(frozen=True)
class Verdict:
    """The judgement of the groups of one trial."""

    config: Config
    algorithm: Algorithm
    groups: Sequence[Group]
    failures: Sequence[Failure]
    scorer: RecordingScorer
    constant_rewards: ConstantRewards
    sampling_seconds: float

    @cached_property
    def signals(self) -> list[bool]:
        if not self.config.algorithm.trains_on_rewards:
            return [True] * len(self.groups)
        return find_signals(self.groups, self.algorithm)

    def as_json(self) -> dict[str, Any]:
        problems = [
            *self._failure_problems(),
            *self._signal_problems(),
            *self._length_problems(),
            *self._episode_problems(),
            *self._vote_problems(),
            *self._time_problems(),
        ]
        return {
            "failed": any(problem.is_fatal for problem in problems),
            "groups": len(self.groups),
            "samples": len(self._trajectories),
            "signal": mean(self.signals),
            "signal_rule": self._signal_rule(),
            "truncated": self._metrics["length/truncated"],
            "reward": mean(self._rewards),
            "reward_times": {self._label(function): asdict(time) for function, time in self._reward_times.items()},
            "sampling_seconds": self.sampling_seconds,
            "metrics": self._metrics,
            "problems": list(map(asdict, problems)),
        }

    def _signal_rule(self) -> str:
        """Return what gives a group a signal under this algorithm."""
        config = self.algorithm.config
        if not config.trains_on_rewards:
            rule = "it has samples, since the teacher judges every token"
        elif config.max_resamples:
            rule = f"{config.resample_by or 'the reward'} differs within it, so that dynamic sampling keeps it"
        elif compares_across_groups(self.algorithm):
            rule = "the rewards differ anywhere in the batch"
        elif config.advantage == "remax":
            rule = "a reward differs from that of the greedy completion"
        elif config.compares_samples:
            rule = "its rewards differ"
        else:
            rule = "algorithm.advantage returns a value other than 0"
        return f"{rule}; truncated samples are not trained" if config.mask_truncated else rule

    def _failure_problems(self) -> Iterator[Problem]:
        counts: Counter[tuple[str, str]] = Counter()
        for failure in self.failures:
            if failure.is_fatal:
                counts[failure.source, failure.setting] += failure.count
        for (source, setting), count in counts.items():
            settings = [setting]
            message = f"{source} failed {pluralize(count, 'time')}. Correct it, or change {setting}."
            timeout_key = "episode.timeout_s" if setting.startswith("episode.") else "reward.timeout_s"
            if any(each.source == source and f"({timeout_key})" in each.error for each in self.failures):
                settings.append(timeout_key)
                message += f" If it needs more time, raise {timeout_key}."
            if setting == "episode.tools":
                message += " In training, the model would read the error as the tool's result."
            else:
                message += " Training leaves such samples out, and stops above reward.max_failure_rate."
            if setting == "episode.agent":
                settings.append("episode.exception_rewards")
                message += " If it raises for a fault of the model, add that exception to episode.exception_rewards."
            yield Problem("failure", settings, message, is_fatal=True)

    def _signal_problems(self) -> Iterator[Problem]:
        if not self.config.algorithm.trains_on_rewards:
            return
        if not self._rewards:
            was_scored = any(not group.vote or group.vote.answer is not None for group in self.groups)
            if was_scored and not any(score.error for group in self.groups for score in group.scores):
                message = (
                    "no sample got a reward: reward.functions returned None for all of them. Check that each function "
                    "returns its score, and that the rows have the columns that it looks for."
                )
                yield Problem("no_reward", ["reward.functions"], message, is_fatal=True)
            return  # Otherwise a failure or the vote is the cause, and has its own message.
        if sum(score.error is not None for group in self.groups for score in group.scores) > len(self._rewards):
            return  # The few samples that are left say little about the signal.

        if sum(self.signals) > _LOW_SIGNAL_FRACTION * len(self.groups):
            for message in self.constant_rewards.explain_useless_parts(self.groups):
                yield Problem("constant_reward", ["reward.functions"], f"{message} Check it in reward.functions.")
            return
        finding = "no group carries a signal, so training would learn nothing."
        if any(self.signals):
            finding = f"only {sum(self.signals)} of {len(self.groups)} groups would teach the model anything."
        settings, advice = self._signal_advice()
        yield Problem("signal", settings, f"{finding} {advice}")

    def _signal_advice(self) -> tuple[list[str], str]:
        """Return the settings that would give more groups a signal, and the reason."""
        config = self.algorithm.config
        without_signal = [group for group, signal in zip(self.groups, self.signals, strict=True) if not signal]
        unmasked = replace(self.algorithm, config=config.model_copy(update={"mask_truncated": False}))
        if sum(find_signals(self.groups, unmasked)) > sum(self.signals):
            advice = "algorithm.mask_truncated leaves out the samples that have one. Raise"
            return [self._length_key, "algorithm.mask_truncated"], f"{advice} {self._length_key}, or turn masking off."
        if any(is_filtered_out(group, config) and group.rewards_differ() for group in without_signal):
            advice = f"Dynamic sampling drops groups whose rewards differ, because {config.resample_by} does not."
            return ["algorithm.resample_by"], f"{advice} Change algorithm.resample_by, or leave it out."
        if any(group.rewards_differ() for group in without_signal):
            return ["algorithm.advantage"], "The rewards differ, but algorithm.advantage gives 0 for them."

        scored = [group for group in without_signal if any(reward is not None for reward in group.rewards)]
        if not scored and self.config.ttrl:
            return self._vote_advice()
        if not scored:
            return ["reward.functions"], "The other groups got no reward from reward.functions."
        causes = self.constant_rewards.explain_all(scored)
        weighted = [reward.name for reward in self.scorer.rewards if reward.weight]
        if len(weighted) == 1:  # With several functions, the causes have their names already.
            causes = f"\nThe reward {weighted[0]}: {causes}"
        settings = ["data.train", "rollout.samples_per_prompt", "rollout.temperature"]
        advice = (
            f"{causes}\nIf the rewards are right, use data.train rows that the "
            "model solves only sometimes, or raise rollout.samples_per_prompt or rollout.temperature."
        )
        if self._is_above("length/truncated", 0.5):
            settings.insert(0, self._length_key)
        if any(self.signals) and config.compares_samples and not config.max_resamples:
            settings.append("algorithm.max_resamples")
            advice += " algorithm.max_resamples replaces the groups without a signal."
        return settings, advice

    def _length_problems(self) -> Iterator[Problem]:
        if self._is_above("length/truncated", _MAX_CUT_OFF_FRACTION):
            key = self._length_key
            message = (
                f"{self._metrics['length/truncated']:.0%} of the samples are cut off by {key} "
                f"({self.config.flat()[key]:,}). Raise it, unless the model is meant to learn to be shorter."
            )
            yield Problem("truncated", [key], message)
        if self._is_above("length/unfinished_thinking", _MAX_CUT_OFF_FRACTION):
            unfinished = list(filter(lacks_response, self._trajectories))
            is_cut_off = sum(each.finish_reason == "length" for each in unfinished) >= len(unfinished) / 2
            settings = [self._length_key] if is_cut_off else ["rollout.stop", "rollout.thinking_tags"]
            message = (
                f"{self._metrics['length/unfinished_thinking']:.0%} of the samples have no response, because their "
                f"thinking never ended. {explain_unfinished_thinking(self.config, self.groups)}"
            )
            yield Problem("unfinished_thinking", settings, message)

    def _episode_problems(self) -> Iterator[Problem]:
        config = self.config.episode
        metrics = self._metrics
        if self._is_above("episode/out_of_turns", _MAX_CUT_OFF_FRACTION):
            message = (
                f"{metrics['episode/out_of_turns']:.0%} of the episodes are ended by episode.max_turns "
                f"({config.max_turns}). Raise it, unless they are meant to last that long."
            )
            yield Problem("out_of_turns", ["episode.max_turns"], message)
        if self._is_above("episode/truncated_observations", 0):
            message = (
                f"{metrics['episode/truncated_observations']:,} of the tool results and environment messages are cut "
                f"at episode.max_observation_tokens ({config.max_observation_tokens:,}). Raise it, or return less text."
            )
            yield Problem("truncated_observations", ["episode.max_observation_tokens"], message)
        has_broken_tool = any(each.is_fatal and each.setting == "episode.tools" for each in self.failures)
        if config.tools and not has_broken_tool and metrics["episode/tool_calls"] == metrics["episode/tool_errors"]:
            message = (
                "the model made no tool call that worked, so the tools were not tested. Show a call in "
                "data.system_prompt, or choose a model.path that was trained to call tools."
            )
            yield Problem("tools_unused", ["data.system_prompt", "model.path"], message)

    def _vote_problems(self) -> Iterator[Problem]:
        without_answer = (self._metrics.get("ttrl/abstained") or 0) - (self._metrics.get("ttrl/failed_votes") or 0)
        if without_answer > _MAX_ABSTAINED_FRACTION:
            settings, advice = self._vote_advice()
            yield Problem("no_votes", settings, f"{without_answer:.0%} of the completions cast no vote. {advice}")

    def _vote_advice(self) -> tuple[list[str], str]:
        settings = ["data.prompt_template", "ttrl.extractor"]
        advice = (
            "A completion votes only if the extractor finds its answer. Ask for that format in data.prompt_template, "
            "or change ttrl.extractor."
        )
        if self._is_above("length/truncated", 0.5):
            settings.insert(0, self._length_key)
            advice += f" Most completions are cut off, so first try a higher {self._length_key}."
        return settings, advice

    def _time_problems(self) -> Iterator[Problem]:
        config = self.config.reward
        for function, time in self._reward_times.items():
            if any(call.timed_out for call in self.scorer.calls[function]):
                continue  # That is a failure, which has its own message.
            name = self._label(function)
            dominates = time.seconds_for_all > _SLOW_FRACTION_OF_SAMPLING * self.sampling_seconds
            if dominates and time.seconds_per_completion > _SLOW_SECONDS:
                setting, cure = self._cure_for_slowness(function)
                message = (
                    f"{name} is slow: scoring these samples takes {time.seconds_for_all:.2f} s, and sampling them "
                    f"{self.sampling_seconds:.2f} s. {cure}"
                )
                yield Problem("slow_reward", [setting], message)
            if time.longest_call_seconds > config.timeout_s / 2:
                message = (
                    f"a call of {name} took {time.longest_call_seconds:.1f} s, close to reward.timeout_s "
                    f"({config.timeout_s:g}). Raise it, or some calls of a long run will fail."
                )
                yield Problem("near_timeout", ["reward.timeout_s"], message)

    def _cure_for_slowness(self, function: LoadedFunction) -> tuple[str, str]:
        if function.is_async:
            return "reward.functions", f"Raise its concurrency in reward.functions (now {function.concurrency})."
        if function.builtin_info.warm_up:
            return "reward.functions", "In reward.functions, give it a smaller model or a GPU."
        return "reward.workers", f"Raise reward.workers (now {self.config.reward.workers}), or make it async."

    @cached_property
    def _reward_times(self) -> dict[LoadedFunction, RewardTime]:
        times = {}
        for function, calls in self.scorer.calls.items():
            # The first call in each worker may import a library, which a long run pays for only once.
            usual_calls = calls[max(1, self.config.reward.workers) :] or calls
            seconds = sum(call.seconds or 0 for call in usual_calls) / sum(call.completions for call in usual_calls)
            calls_at_once = min(len(calls), self.scorer.calls_at_once(function))
            times[function] = RewardTime(
                seconds_per_completion=seconds,
                longest_call_seconds=max(call.seconds or 0 for call in calls),
                seconds_for_all=seconds * sum(call.completions for call in calls) / calls_at_once,
            )
        return times

    def _label(self, function: LoadedFunction) -> str:
        """Return a function's name. The two functions of an extractor may both have the name of a reward."""
        extractor = self.scorer.extractor
        if extractor and function is extractor.extract:
            return f"{function.name} (extracting)"
        if extractor and function is extractor.compare:
            return f"{function.name} (comparing)"
        return function.name

    @cached_property
    def _length_key(self) -> str:
        """The limit that has cut off most of the truncated samples."""
        turn_limit = self.config.episode.max_turn_tokens
        truncated = [each for each in self._trajectories if each.finish_reason == "length"]
        at_turn_limit = [each for each in truncated if _last_turn_length(each) == turn_limit]
        is_turn_limit = len(at_turn_limit) > len(truncated) / 2
        return "episode.max_turn_tokens" if is_turn_limit else "rollout.max_new_tokens"

    @cached_property
    def _metrics(self) -> Metrics:
        """The metrics about lengths, episodes and votes, under the names that they have in training."""
        metrics = length_metrics(self.groups, "length") | episode_metrics(self.groups, "episode")
        votes = [group.vote for group in self.groups if group.vote]
        return metrics | vote_metrics(votes) if votes else metrics

    def _is_above(self, metric: str, threshold: float) -> bool:
        return (self._metrics.get(metric) or 0) > threshold

    @cached_property
    def _trajectories(self) -> list[Trajectory]:
        return [trajectory for group in self.groups for trajectory in group.trajectories]

    @cached_property
    def _rewards(self) -> list[float]:
        return [reward for group in self.groups for reward in group.rewards if reward is not None]


def _last_turn_length(trajectory: Trajectory) -> int:
    """Return the number of sampled tokens after the last tool result or environment message."""
    return [*reversed(trajectory.loss_mask), False].index(False)
