"""The likely reasons why a reward function gives the same score to all samples of a prompt.

The reasons are found in the prompts and the sampled tokens, so they apply to any function, whatever its code is.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from rollgrove.config import Config
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.orchestrator.metrics import lacks_response
from rollgrove.rewards.builtin.coding.reward import explain_failures
from rollgrove.rewards.builtin.conversation import prefill_of
from rollgrove.rewards.builtin.graders import Choice, Grader, Gsm8k, LastNumber, Math
from rollgrove.rewards.builtin.setup import built_in_name
from rollgrove.rewards.builtin.structured_output import explain_zeros
from rollgrove.rewards.functions import LoadedFunction, without_partials
from rollgrove.types import Group, Trajectory
from rollgrove.utils.text import excerpt

_ANSWER_FORMATS: dict[type[Grader], str] = {
    Math: r"an answer in \boxed{}",
    Gsm8k: "a number after ####",
    LastNumber: "a number",
    Choice: "the letter of an option",
}
_PROMPT_TAIL_TOKENS = 64
_TAG = re.compile(r"</?[A-Za-z][\w:]*>|\[/?[A-Z_]+\]")
_MAX_TAGS_TO_NAME = 4


@dataclass(frozen=True)
class RewardCauses:
    """The evidence about one reward function in one step's groups."""

    config: Config
    detokenizer: Detokenizer
    reward: LoadedFunction
    groups: Sequence[Group]

    def explain(self) -> str:
        """Return a few sentences with the likely causes, and what to do about them."""
        scores = {score.fields.get(self.reward.name) for group in self.groups for score in group.scores}
        values = {value for value in scores if value is not None}
        if all(score.is_penalty for group in self.groups for score in group.scores):
            return "It is never called: in every episode, the agent raises one of episode.exception_rewards."
        if not values:
            return "It returns None. Check that the training rows have the columns or the values that it looks for."
        if len(values) > 1:
            return self._varies_by_prompt_only()
        (value,) = values
        causes = self._causes_of_a_good_score(value) if value > 0 else self._causes_of_a_bad_score()
        return " ".join([f"Its score is {value:g} for every sample.", *causes])

    def _varies_by_prompt_only(self) -> str:
        cause = self._identical_samples() or (
            "It may depend on the prompt or the row alone, or each prompt is either too easy or too hard."
        )
        return f"Its scores differ only between prompts. {cause}"

    def _causes_of_a_good_score(self, value: float) -> list[str]:
        if value == 1 and (self.reward.builtin_info.grader or self._builtin_name in ("regex", "json_schema")):
            return ["That is its maximum: the model already does what it asks, or the task is too easy."]
        # The score may be a partial credit, as for the format without the answer.
        causes = [self._cut_off(), self._identical_samples()]
        if value < 1:
            causes = [self._tags_in_prompt(), self._dropped_tags(), *causes]
        general = (
            "That may be its maximum, if the task is too easy. Otherwise it does not depend on what the model writes."
        )
        return [*filter(None, causes), general]

    def _causes_of_a_bad_score(self) -> list[str]:
        if self._builtin_name == "environment" and self.config.episode.agent:
            return [self._cut_off() or self._agent_returns()]
        if self._builtin_name == "environment":
            return [self._cut_off() or "No episode gets another reward from the environment's step."]
        if self._answer_format and not self._finds_no_answer():
            return [self._identical_samples() or "It finds answers, but all are wrong.", self._wrong_answer_advice()]
        findings = [
            self._tags_in_prompt(),
            self._dropped_tags(),
            self._thinking_left_out(),
            self._cut_off(),
            self._empty_completions(),
            self._no_answer(),
            self._schema_violations(),
            self._failed_tests(),
            self._identical_samples(),
        ]
        general = "The task may be too hard, or the reward may expect a format that the prompt doesn't ask for."
        return list(filter(None, findings)) or [general]

    def _agent_returns(self) -> str:
        if all(trajectory.environment_reward is None for trajectory in self._trajectories):
            return "The agent returns no number. Return its reward, or set reward.functions to score its text."
        return "The agent returns no other reward in any episode."

    def _tags_in_prompt(self) -> str | None:
        """Explain the tags with which the prompt begins the assistant's turn, such as DeepSeek-R1's `<think>`."""
        counts: Counter[str] = Counter()
        for group in self.groups:
            prompt_tokens = group.trajectories[0].prompt_tokens(group.prompt)
            counts.update(self._tags_that_end(prompt_tokens))
        written = [tag for tag, count in counts.items() if count > len(self.groups) / 2]
        missing = [tag for tag in written if not self._most_contain(tag)]
        tags = self._sought(missing)
        if not tags:
            return None
        return (
            f"The chat template or the prompt itself writes {tags} at the start of the model's turn, so the completion "
            "doesn't have it. A reward must not require it there."
        )

    def _tags_that_end(self, prompt_tokens: Sequence[int]) -> list[str]:
        """Return the start marker of the thinking that a prompt leaves open, and the tags at the prompt's very end."""
        tags = []
        thinking_format = self.detokenizer.thinking_opened_by(prompt_tokens)
        if thinking_format:
            tags = thinking_format.start.findall(self.detokenizer.text(list(prompt_tokens), special=True))[-1:]

        tail = self.detokenizer.text(list(prompt_tokens[-_PROMPT_TAIL_TOKENS:]), special=True)
        last_tags = re.search(rf"(?:(?:{_TAG.pattern})\s*)+\Z", tail)
        if last_tags:
            # `[/INST]` and the like end the user's turn. A closing tag counts only if its opening tag is there too.
            found = _TAG.findall(last_tags[0])
            tags += [tag for tag in found if tag.replace("/", "", 1) in found]
        return list(dict.fromkeys(tags))

    def _dropped_tags(self) -> str | None:
        """Explain the special tokens that the model samples, which are not in the text that rewards get."""
        counts: Counter[int] = Counter()
        for trajectory in self._trajectories:
            pairs = zip(trajectory.tokens, trajectory.loss_mask, strict=True)
            counts.update(dict.fromkeys((token for token, is_sampled in pairs if is_sampled), 1))
        usual = [token for token, count in counts.items() if count > len(self._trajectories) / 2]
        if self._pattern is None:  # Every model samples its stop token, so that is evidence only if a pattern has it.
            usual = [token for token in usual if token not in self.detokenizer.stop_ids]
        special = [token for token in usual if self.detokenizer.has_special_tokens([token])]
        tags = self._sought([self.detokenizer.text([token], special=True) for token in special])
        if not tags:
            return None
        return (
            f"The model writes {tags}, but special tokens are dropped from the completion's text, so a reward can't "
            "find them there. Read the parameters reasoning and response, or the token ids."
        )

    def _thinking_left_out(self) -> str | None:
        """Explain that the text which the function reads is without the thinking."""
        grader = self.reward.builtin_info.grader
        if grader:
            if self._answer_format and self._most(lambda each: bool(each.response and grader.extract(each.reasoning))):
                return "The answers are only in the model's thinking, which a grader does not read."
            return None
        inputs = self.reward.parameters.inputs
        reads_response_only = "response" in inputs and not inputs & {"completion", "completions", "reasoning", "turns"}
        if not self._most(lambda trajectory: bool(trajectory.reasoning and trajectory.response)):
            return None
        if reads_response_only:
            return "It reads the response, which has neither the model's thinking nor the tags around it."
        parses_turns = self.config.episode.tools or getattr(self.detokenizer.tokenizer, "response_template", None)
        if parses_turns and {"completions", "turns"} <= inputs:
            return "If it is a TRL reward, the thinking is in reasoning_content, and content has no thinking tags."
        return None

    def _cut_off(self) -> str | None:
        """Explain what ends most completions early: unfinished thinking, the token limit or a stop string."""
        if self._most(lacks_response):
            return (
                "Most completions end before their thinking does, so their response is empty. "
                f"{explain_unfinished_thinking(self.config, self.groups)}"
            )
        if self._most(lambda trajectory: trajectory.finish_reason == "length"):
            return f"Most completions are truncated at {_length_limit(self.config)}, perhaps before their answer."
        stop_string = _usual_stop_string(self.config, self._trajectories)
        if stop_string:
            return f"Most completions are cut at {excerpt(stop_string)} in rollout.stop, perhaps before their answer."
        return None

    def _empty_completions(self) -> str | None:
        if self._most(lambda trajectory: not trajectory.text.strip()):
            return "Most completions are empty. Check that the prompt has the chat template that the model expects."
        return None

    def _no_answer(self) -> str | None:
        if not self._finds_no_answer() or self._most(lacks_response):
            return None
        sought = f", which is {self._answer_format}" if self._answer_format else ""
        return f"It finds no answer in its format{sought}. Ask for that format in data.prompt_template."

    def _schema_violations(self) -> str | None:
        if self._builtin_name != "json_schema":
            return None
        return explain_zeros(self.reward.name, [score for group in self.groups for score in group.scores])

    def _failed_tests(self) -> str | None:
        if self._builtin_name != "code":
            return None
        return explain_failures(self.reward.name, [score for group in self.groups for score in group.scores])

    def _finds_no_answer(self) -> bool:
        if self._answer_format:
            return len(self._found_answers) < len(self._trajectories) / 2
        # A verl scorer returns the answer that it has extracted in the field `pred`.
        field = f"{self.reward.name}/pred"
        scores = [score for group in self.groups for score in group.scores]
        return sum(field in score.fields and not score.fields[field] for score in scores) > len(scores) / 2

    def _wrong_answer_advice(self) -> str:
        guess, gold = self._found_answers[0]
        advice = self._cut_off() or "The task may be too hard, or data.answer_column may be the wrong column."
        return f"One is {excerpt(guess, 60)}, for the gold answer {excerpt(gold, 60)}. {advice}"

    def _identical_samples(self) -> str | None:
        if all(
            len(group.trajectories) > 1 and len({each.text for each in group.trajectories}) == 1
            for group in self.groups
        ):
            return "The samples of a prompt are all the same: the task is learned, or rollout.temperature is too low."
        return None

    def _sought(self, tags: Sequence[str]) -> str:
        """Return, as text, those of the tags that the function may be looking for."""
        if self._pattern is not None:
            tags = [tag for tag in tags if tag in self._pattern.replace("\\", "")]
        elif self._builtin_name or not self.reward.parameters.inputs & {"completion", "completions", "turns"}:
            return ""
        return " and ".join(tags[:_MAX_TAGS_TO_NAME])

    def _most_contain(self, text: str) -> bool:
        return self._most(lambda trajectory: text in trajectory.text)

    def _most(self, condition: Callable[[Trajectory], bool]) -> bool:
        return sum(map(condition, self._trajectories)) > len(self._trajectories) / 2

    @cached_property
    def _trajectories(self) -> list[Trajectory]:
        return [trajectory for group in self.groups for trajectory in group.trajectories]

    @cached_property
    def _found_answers(self) -> list[tuple[str, object]]:
        """The answers that the built-in grader finds, each with its gold answer."""
        grader = self.reward.builtin_info.grader
        assert grader is not None
        pairs = []
        for group in self.groups:
            for trajectory in group.trajectories:
                prefill = prefill_of(group.prompt, trajectory)
                guess = grader.find_answer(trajectory.response, trajectory.finish_reason, prefill)
                if guess is not None:
                    pairs.append((guess, group.prompt.answer))
        return pairs

    @cached_property
    def _builtin_name(self) -> str | None:
        return built_in_name(without_partials(self.reward.function))

    @property
    def _pattern(self) -> str | None:
        """The pattern of a `regex` reward."""
        return self.reward.parameters.kwargs.get("pattern") if self._builtin_name == "regex" else None

    @property
    def _answer_format(self) -> str | None:
        """A description of what a built-in grader extracts. None if the function or its extractor is another one."""
        grader = self.reward.builtin_info.grader
        if grader is None or (self.config.ttrl and self.config.ttrl.extractor):
            return None
        return _ANSWER_FORMATS.get(type(grader))


def explain_unfinished_thinking(config: Config, groups: Sequence[Group]) -> str:
    """Return what has ended the completions that stop in the middle of their thinking, and what to do."""
    unfinished = [trajectory for group in groups for trajectory in group.trajectories if lacks_response(trajectory)]
    if sum(trajectory.finish_reason == "length" for trajectory in unfinished) >= len(unfinished) / 2:
        return f"They reach {_length_limit(config)}: raise it, or turn the model's thinking off."
    stop_string = _usual_stop_string(config, unfinished)
    if stop_string:
        return f"They are cut at {excerpt(stop_string)}: remove it from rollout.stop."
    return "The model ends its turn without closing its thinking. If it uses other tags, set rollout.thinking_tags."


def _length_limit(config: Config) -> str:
    limit = f"rollout.max_new_tokens ({config.rollout.max_new_tokens})"
    if config.episode.max_turn_tokens:
        limit += f" or episode.max_turn_tokens ({config.episode.max_turn_tokens})"
    if config.episode.agent:
        limit += ", episode.max_context_tokens or the agent's own max_tokens"
    return limit


def _usual_stop_string(config: Config, trajectories: Sequence[Trajectory]) -> str | None:
    """Return the commonest of the user's stop strings, if they end most of the trajectories."""
    counts = Counter(stop for stop in config.rollout.stop for each in trajectories if each.text.endswith(stop))
    if counts.total() <= len(trajectories) / 2:
        return None
    return counts.most_common(1)[0][0]
