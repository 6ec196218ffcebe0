"""Graders read the response and never the thinking, and reward functions can take the two apart."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollgrove import InputError
from rollgrove.compat.verl.scorers import by_data_source
from rollgrove.rewards import choice, exact, gsm8k, last_number, math
from rollgrove.rewards.builtin.conversation import conversation_to_rate
from rollgrove.rewards.parameters import bind_parameters
from rollgrove.types import Episode, Prompt, Trajectory
from rollgrove.utils.thinking import CompletionParts, find_format

STYLES = [
    ("<think>", "</think>"),
    ("<think>\n", "\n</think>\n\n"),
    ("<thinking>", "</thinking>"),
    ("<reasoning>\n", "\n</reasoning>\n"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "\n<channel|>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]


def verl_default(data_source):
    return lambda completion, answer: by_data_source(data_source, completion, answer)["acc"]


# Each grader, with the way in which a completion states an answer to it.
NUMBER_GRADERS = [
    (math, "So \\boxed{{{}}}."),
    (functools.partial(math, accept_stated=True), "The answer is {}."),
    (gsm8k, "#### {}"),
    (last_number, "It is {}."),
    (exact, "{}"),
    (verl_default("openai/gsm8k"), "#### {}"),
    (verl_default("math_dapo"), "Answer: {}"),
]


def two_of(values):
    return st.lists(values, min_size=2, max_size=2, unique=True)


CASES = st.one_of(
    st.tuples(st.sampled_from(NUMBER_GRADERS), two_of(st.integers(-999, 999).map(str))),
    st.tuples(st.sampled_from([(choice, "{}"), (choice, "The answer is {}.")]), two_of(st.sampled_from("ABCD"))),
)


@given(CASES, st.sampled_from(STYLES), st.booleans())
def test_only_the_answer_after_the_thinking_counts(case, style, prompt_has_start):
    (grader, statement), (dropped, final) = case
    start, end = style
    thinking = f"{'' if prompt_has_start else start}{statement.format(dropped)}\nNo.{end}"
    assert grader(thinking + statement.format(final), final) == 1
    assert grader(thinking + statement.format(final), dropped) == 0
    assert grader(thinking, dropped) == 0
    assert grader(start + statement.format(dropped), dropped) == 0


@pytest.mark.parametrize(
    "text, parts",
    [
        ("<think>\n\n</think>\n\nParis", ("", "Paris", False)),
        ("<think>a</think>b<think>c</think>d", ("a\nc", "b\nd", False)),
        ("<think>a</think>b</think>c", ("a\nb", "c", False)),
        ("<think>a</think>b<think>c", ("a\nc", "b", True)),
        ("<think>a<think>b</think>c", ("a\nb", "c", False)),
        ("<think>I will write <reasoning>x</reasoning> 5", ("I will write <reasoning>x</reasoning> 5", "", True)),
        ("<|channel|>final<|message|>42", ("", "42", False)),
    ],
)
def test_repeated_and_nested_markers(text, parts):
    assert find_format(text).split(text) == parts


def arguments_for(function, kwargs=None, columns=(), mapping=None):
    trajectory = Trajectory(text="maybe 742", parts=CompletionParts("maybe 7", "42"))
    parameters = bind_parameters("the reward", function, kwargs or {}, columns, mapping)
    (arguments,) = parameters.build_arguments(Prompt(0, [], "", "42", {}), [trajectory])
    return arguments.values


def test_reasoning_and_response_are_filled_by_name_in_both_forms():
    single = arguments_for(lambda completion, reasoning, response=None: 0)
    assert single == {"completion": "maybe 742", "reasoning": "maybe 7", "response": "42"}
    assert arguments_for(lambda completions, response: 0)["response"] == ["42"]
    assert arguments_for(lambda text: 0, mapping={"text": "response"}) == {"text": "42"}


def test_a_function_that_uses_these_names_for_its_own_options_keeps_them():
    assert "reasoning" not in arguments_for(lambda completion, reasoning=False: 0)
    assert arguments_for(lambda completion, reasoning: 0, {"reasoning": "low"})["reasoning"] == "low"
    assert "response" not in arguments_for(lambda completion, **others: 0)


def test_a_parameter_that_could_mean_a_column_is_refused():
    with pytest.raises(InputError, match="the model's response or the dataset's column response"):
        arguments_for(lambda completion, response: 0, columns=["prompt", "response"])
    assert arguments_for(lambda response: 0, columns=["response"]) == {"response": "42"}
    assert arguments_for(exact, columns=["response"])["response"] == "42"


def score_after(prefill, trajectory, function, data_source=None):
    """Return the score for the gold answer 42, or B for `choice`, with the arguments that a run would pass."""
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": prefill}]
    prompt = Prompt(0, [], "?", "B" if function is choice else "42", {"source": data_source}, messages)
    mapping = data_source and {"solution_str": "completion", "data_source": "row.source", "ground_truth": "answer"}
    (arguments,) = bind_parameters("the reward", function, {}, (), mapping).build_arguments(prompt, [trajectory])
    result = function(**arguments.values)
    return result["acc"] if data_source else result


@pytest.mark.parametrize(
    "grader, prefill, completion, score",
    [
        ((math,), r"The answer is \boxed{", "42}.", 1),
        ((math,), r"The answer is \boxed{", "41}.", 0),
        ((math,), r"<think>\boxed{7}?</think> It is \boxed{4", "2}", 1),
        ((math,), r"It is \boxed{42}. Wait,", " I give up.", 0),
        ((math,), r"<think>It is \boxed{", "42}", 0),
        ((gsm8k,), "####", " 42", 1),
        ((last_number,), "6 * 7 = 42, so", " what?", 0),
        ((exact,), "Answer:", " 42", 1),
        ((exact,), "42", "", 0),
        ((choice,), r"\boxed{", "B} is my choice", 1),
        ((by_data_source, "openai/gsm8k"), "#### ", " 42", 1),
        ((by_data_source, "math_dapo"), "Answer:", " 42", 1),
        ((by_data_source, "lighteval/MATH"), r"\boxed{42}? No,", " never.", 0),
    ],
)
def test_the_model_may_complete_an_answer_that_a_prefill_begins(grader, prefill, completion, score):
    assert score_after(prefill, Trajectory(text=completion), *grader) == score


def test_a_prefill_does_not_begin_a_later_turn():
    turns = [{"role": role, "content": "42}"} for role in ("assistant", "user", "assistant")]
    assert score_after(r"\boxed{", Trajectory(text="42}", episode=Episode([], turns[:1])), math) == 1
    assert score_after(r"\boxed{", Trajectory(text="42}", episode=Episode([], turns)), math) == 0


def test_a_prefill_and_the_response_are_rated_as_one_message():
    history = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<think>Easy.</think>\nIt is "}]
    assert conversation_to_rate(history, "42", "42", False) == [
        history[0],
        {"role": "assistant", "content": "It is 42"},
    ]


def test_verl_s_default_scorer_gets_the_response_though_its_parameters_are_mapped():
    mapping = {"solution_str": "completion", "data_source": "row.data_source", "ground_truth": "answer"}
    assert arguments_for(by_data_source, mapping=mapping)["response"] == "42"
