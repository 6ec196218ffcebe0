"""The warnings about rewards that don't vary. Scripted completions go through the real stop conditions and scorer."""

import asyncio
import zlib

import pytest
from support.chat_models import CHATML, byte_tokenizer

from rollgrove import load_config
from rollgrove.compat.verl.rewards import BY_DATA_SOURCE
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.orchestrator.constant_rewards import ConstantRewards
from rollgrove.orchestrator.health import HealthMonitor
from rollgrove.orchestrator.metrics import batch_metrics
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.user_objects import collect_user_objects
from rollgrove.rewards.functions import load_rewards
from rollgrove.rewards.scorer import Scorer
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, Prompt, RolloutBatch, SamplingParams

TOKENIZER = byte_tokenizer(CHATML, special=["<|im_start|>", "<answer>", "</answer>"])
DETOKENIZER = Detokenizer(TOKENIZER, frozenset({TOKENIZER.eos_token_id}))


def noise(tokens):
    return zlib.crc32(repr(tokens).encode()) / 2**32


def warnings_of(rewards, says, *overrides, opening="", steps=6):
    """Return the (step, kind, message) of a run's warnings. `says` is a completion, or a function of the step."""
    objects = collect_user_objects(None, None, {}, rewards)
    base = {"model": {"path": "m"}, "data": {"train": "t"}, "reward": {"workers": 0}}
    config = load_config(base, ["rollout={samples_per_prompt: 3, max_new_tokens: 40}"], overrides, objects.overrides)
    loaded = load_rewards(config, objects.functions, [])
    health = HealthMonitor(config, "fp32", {None: ConstantRewards(Plan(config, 2), loaded, DETOKENIZER)})
    sampling = SamplingParams(config.rollout.max_new_tokens, stop=config.rollout.stop)

    async def sample_group(scorer, step, index):
        tokens = TOKENIZER.encode(f"<|im_start|>user\nq{index}<|im_end|>\n<|im_start|>assistant\n{opening}")
        prompt = Prompt(index, tokens, f"q{index}", "42", {"prompt": f"q{index}", "data_source": "openai/gsm8k"})
        state = RequestState(GenerationRequest(tokens, config.rollout.samples_per_prompt, sampling, (0,)), DETOKENIZER)
        for sample in state.samples:
            text = says(step, sample.index + index) if callable(says) else says
            completion = TOKENIZER.encode(f"{'xyzw'[sample.index + index]} {text}<|im_end|>")
            sample.extend(completion, [0.0] * len(completion), step - 1)
        group = await scorer.score(prompt, [sample.trajectory for sample in state.samples])
        group.advantages = [reward - group.rewards[0] for reward in group.rewards]
        if len(group.scores) == 1:
            group.advantages = group.rewards
        return group

    async def run():
        records = []
        found = []
        async with Scorer(loaded, None, config.reward) as scorer:
            for step in range(1, steps + 1):
                groups = [await sample_group(scorer, step, index) for index in range(2)]
                metrics = batch_metrics(step, RolloutBatch(groups), config)
                records.append({"step": step, "updates/not_finite": 0, **metrics})
                found += [(step, *warning) for warning in health.warnings(records, groups)]
        return found

    return asyncio.run(run())


def regex(pattern):
    return {"function": "regex", "kwargs": {"pattern": pattern}}


def wants(text):
    return {"function": lambda completion: float(text in completion)}


def group_wants(text):
    return {"function": lambda completions, **_: [float(text in completion) for completion in completions]}


VERL_SCORER = {
    "function": BY_DATA_SOURCE,
    "arguments": {"solution_str": "completion", "data_source": "row.data_source", "ground_truth": "answer"},
}
THINK = {"opening": "<think>\n"}
CASES = [
    (regex("<think>.*</think>"), "a</think>b", THINK, "itself writes <think> at the start"),
    (wants("<think>"), "a</think>b", THINK, "itself writes <think> at the start"),
    ({"function": lambda completion: completion.count("think>") / 2}, "a</think>b", THINK, "writes <think>"),
    (group_wants("<think>"), "a</think>b", THINK, "itself writes <think> at the start"),
    (wants("</think>"), "b", {"opening": "<think>\n\n</think>\n\n"}, "writes <think> and </think>"),
    (wants("<a>"), "b</a>", {"opening": "<a>"}, "writes <a> at the start"),
    (regex("FINAL"), "a</think>b", THINK, "a format that the prompt doesn't ask for"),
    (wants("<answer>"), "<answer>1</answer>", {}, "writes <answer> and </answer>, but special tokens are dropped"),
    (regex(r"<\|im_end\|>"), "b", {}, "writes <|im_end|>, but special tokens are dropped"),
    ({"function": lambda response: float("<think>" in response)}, "<think>a</think>b", {}, "reads the response"),
    (wants("42"), "a" * 50 + "42", {}, "truncated at rollout.max_new_tokens (40)"),
    ({"function": "math"}, "So:\n\n\\boxed{42}", {"stop": "\n\n"}, r"cut at '\n\n' in rollout.stop"),
    ({"function": "math"}, "\\boxed{42}" + "a" * 50, THINK, "end before their thinking does"),
    ({"function": "math"}, "\\boxed{42}</think>done", THINK, "only in the model's thinking"),
    ({"function": "gsm8k"}, "It is 42", {}, "no answer in its format, which is a number after ####"),
    (VERL_SCORER, "It is 42", {}, "no answer in its format"),
    ({"function": "gsm8k"}, "#### 7", {}, "all are wrong. One is '7', for the gold answer '42'"),
    (regex("b"), "b", {}, "That is its maximum"),
    ({"function": lambda completion, prompt: float(prompt == "q0")}, "b", {}, "differ only between prompts"),
    ({"function": "overlong", "kwargs": {"buffer": 5}}, "a" * 50, {}, "is -1 for every sample. Most completions are"),
]


@pytest.mark.parametrize(("others", "kind"), [([noise], "constant_reward"), ([], "no_signal")])
@pytest.mark.parametrize(("entry", "says", "options", "cause"), CASES)
def test_a_reward_that_never_varies_is_explained(entry, says, options, cause, others, kind):
    overrides = ['rollout.stop=["\\n\\n"]'] if "stop" in options else []
    found = warnings_of([*others, entry | {"name": "mine"}], says, *overrides, opening=options.get("opening", ""))
    ((step, found_kind, message),) = [warning for warning in found if warning[1] != "unfinished_thinking"]
    assert (step, found_kind) == (5, kind)
    assert cause in message
    assert ("the reward mine" in message) == bool(others)


def test_thinking_that_the_trl_front_end_moves_out_of_the_content(monkeypatch):
    rewards = [noise, group_wants("never written")]
    assert "reasoning_content" not in warnings_of(rewards, "<think>a</think>b")[0][2]
    monkeypatch.setattr(TOKENIZER, "response_template", {"fields": {}}, raising=False)
    assert "reasoning_content" in warnings_of(rewards, "<think>a</think>b")[0][2]


def test_a_reward_that_is_always_none():
    ((_, _, message),) = warnings_of([noise, {"function": lambda completion: None, "name": "mine"}], "b", steps=8)
    assert "the reward mine has returned None for every sample" in message


def test_no_signal_explains_each_of_several_rewards_in_one_warning():
    rewards = ["math", regex("<think>"), {"function": "overlong", "kwargs": {"buffer": 5}}]
    ((_, kind, message),) = warnings_of(rewards, "a</think>b", **THINK)
    assert kind == "no_signal" and "overlong" not in message
    assert "The reward math: " in message and "\\boxed{}" in message and "writes <think>" in message


def varies_then(final):
    return lambda step, sample: "ab"[sample % 2] if step < 3 else final


@pytest.mark.parametrize(
    ("entry", "says", "overrides"),
    [
        ({"function": "overlong", "name": "len", "kwargs": {"buffer": 5}}, "b", []),
        (wants("c") | {"name": "repetition_penalty"}, "b", []),
        (wants("c") | {"weight": -1}, "b", []),
        (wants("c") | {"weight": 0}, "b", []),
        (regex("b"), varies_then("b"), []),
        (regex("b"), lambda step, sample: "b" if step % 4 == 0 and sample == 0 else "a", []),
        (regex("b"), lambda step, sample: "ab"[sample % 2], ["algorithm.name=ppo", "rollout.samples_per_prompt=1"]),
    ],
)
def test_a_healthy_run_gets_no_warning(entry, says, overrides):
    assert warnings_of([noise, entry], says, *overrides, steps=25) == []


def test_a_reward_that_falls_to_its_worst_and_stays_there():
    assert [warning[:2] for warning in warnings_of([noise, regex("b")], varies_then("a"), steps=25)] == [
        (22, "constant_reward")
    ]


@pytest.mark.parametrize(
    ("unfinished", "overrides", "cause"),
    [
        ("a" * 50, [], "rollout.max_new_tokens (40)"),
        ("a. b", ["rollout.stop=."], "cut at '.'"),
        ("a", [], "rollout.thinking_tags"),
    ],
)
def test_thinking_that_never_ends_is_reported_once(unfinished, overrides, cause):
    def says(step, sample):
        return unfinished if step % 2 == 0 and sample % 2 else "a</think>b"

    ((step, kind, message),) = warnings_of([noise], says, *overrides, **THINK)
    assert (step, kind) == (2, "unfinished_thinking")
    assert message.startswith("50% of the completions have no response") and cause in message
