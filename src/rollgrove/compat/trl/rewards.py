"""Adapters from TRL's `reward_funcs`, both functions and reward models, to rollgrove's reward functions."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rollgrove.compat.trl.calling import Function, accepted_kwargs, call_user_function
from rollgrove.compat.trl.datasets import PLACEHOLDER_PROMPT_COLUMN
from rollgrove.compat.trl.images import prompt_for_rewards, without_images
from rollgrove.compat.trl.messages import MessageParser
from rollgrove.errors import InputError
from rollgrove.rewards.builtin.classifier_loading import check_reward_model, load_classifier, load_tokenizer
from rollgrove.rewards.functions import function_name
from rollgrove.types import Message, Row
from rollgrove.utils.text import error_summary, excerpt

# TRL passes every dataset column to a reward function, except these.
_RESERVED_COLUMNS = ("prompt", "completion")


@dataclass
class RewardContext:
    """The state that all reward functions of one trainer share."""

    trainer_kwargs: Callable[[], dict[str, Any]]
    """A function that returns the keyword arguments that come from the trainer: `trainer_state` and `log_metric`."""
    message_parser: MessageParser
    reads_images: bool = False


class Reward:
    """A rollgrove group reward that calls a TRL reward function with TRL's keyword arguments."""

    def __init__(self, function: Function, name: str, context: RewardContext) -> None:
        self._function = function
        self._context = context
        self.__name__ = name

    async def __call__(
        self,
        completions: list[str],
        turns: list[list[Message]],
        prompt_tokens: list[Sequence[int]],
        tokens: list[list[int]],
        loss_mask: list[list[bool]],
        row: Row,
        environment: list[Any],
    ) -> Any:
        """Score one group. Return a dict for each completion, with its score and its `log_extra` fields."""
        kwargs: dict[str, Any] = {
            column: [copy.deepcopy(value) for _ in completions]
            for column, value in row.items()
            if column not in (*_RESERVED_COLUMNS, PLACEHOLDER_PROMPT_COLUMN)
        }
        prompts = [episode.prompt if episode else copy.deepcopy(row["prompt"]) for episode in environment]
        if self._context.reads_images:
            prompts = [prompt_for_rewards(prompt, copy.deepcopy(row)) for prompt in prompts]
        kwargs["prompts"] = prompts
        if isinstance(prompts[0], str):
            kwargs["completions"] = completions
        else:
            kwargs["completions"] = list(
                map(self._context.message_parser.parse, turns, prompt_tokens, tokens, loss_mask)
            )
        kwargs["completion_ids"] = tokens
        extra_fields: dict[str, Sequence[Any]] = {}
        kwargs["log_extra"] = extra_fields.__setitem__
        if environment[0]:
            kwargs["environments"] = [episode.instance for episode in environment]
        kwargs.update(self._context.trainer_kwargs())

        scores = await call_user_function(self._function, **accepted_kwargs(self._function, kwargs))
        if isinstance(scores, str | dict) or not hasattr(scores, "__len__"):
            return scores  # not a list of scores: pass it on unchanged, so that the scorer reports the real value

        results = []
        for index, score in enumerate(scores):
            result = {name: values[index] for name, values in extra_fields.items()}
            result["score"] = None if _is_nan(score) else score  # TRL reads NaN as "no score", like None
            results.append(result)
        return results


def reward_name(reward: Any) -> str:
    """Return the name of a reward in the metrics: the function's name, or the last part of a reward model's path."""
    model_path = reward if isinstance(reward, str) else getattr(reward, "name_or_path", None)
    if not model_path:
        return function_name(reward)
    return str(model_path).rstrip("/").rpartition("/")[2]


def as_reward_function(
    reward: Any,
    tokenizer: PreTrainedTokenizerBase | None,
    chat_template_kwargs: dict[str, Any],
    trust_remote_code: bool,
) -> Function:
    """Return an entry of `reward_funcs` as a TRL reward function. A reward model, or the name of one, is wrapped."""
    # A PeftModel and a compiled model are not of the class PreTrainedModel, but they pass on its attributes.
    is_model = isinstance(reward, torch.nn.Module) and isinstance(getattr(reward, "config", None), PreTrainedConfig)
    if not is_model and not isinstance(reward, str):
        if not callable(reward):
            raise InputError(f"reward_funcs contains {excerpt(reward)}. Pass functions, reward models or model names.")
        return reward  # type: ignore[no-any-return]

    try:
        path = reward if isinstance(reward, str) else reward.name_or_path
        if isinstance(reward, str):
            check_reward_model(path, "cpu", trust_remote_code)
            reward = load_classifier(path, "cuda" if torch.cuda.is_available() else "cpu", trust_remote_code)
        reward_tokenizer: Any = tokenizer or load_tokenizer(path, trust_remote_code)
    except (OSError, ValueError) as error:
        raise InputError(f"reward_funcs has a reward model that can't be used: {error_summary(error)}") from error

    @torch.inference_mode()
    def score(prompts: list[Any], completions: list[Any]) -> list[float]:
        scores = []
        for prompt, completion in zip(prompts, completions, strict=True):
            text = prompt + completion
            if not isinstance(text, str):  # a list of messages
                text = reward_tokenizer.apply_chat_template(
                    without_images(text), **{"tokenize": False, **chat_template_kwargs}
                )
            inputs = reward_tokenizer(text, add_special_tokens=False, return_tensors="pt").to(reward.device)
            scores.append(float(reward.eval()(**inputs).logits[0, 0]))
        return scores

    return score


def check_reward_signature(function: Function, name: str, columns: Sequence[str], *, has_environment: bool) -> None:
    """Raise `InputError` if the function requires an argument that it will not be passed."""
    available = ["prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"]
    if has_environment:
        available.append("environments")
    available += [column for column in columns if column not in _RESERVED_COLUMNS]
    try:
        inspect.signature(function).bind(**accepted_kwargs(function, dict.fromkeys(available)))
    except TypeError as error:
        raise InputError(
            f"the reward function {name} can't be called: {error}. The available arguments are {', '.join(available)}."
        ) from None


def _is_nan(score: Any) -> bool:
    return hasattr(score, "__float__") and math.isnan(score)
