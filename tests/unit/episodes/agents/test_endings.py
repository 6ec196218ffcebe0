import asyncio
import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support.episodes import call
from support.scripted_agents import ADD, Clock, assistant, chatting, play, user

from rollgrove import InputError, RunError
from rollgrove.episodes.agents.calling import AgentCaller

TIMEOUT = 200
SET_TIMEOUT = f"episode.timeout_s={TIMEOUT}"


class MalformedCall(ValueError):
    pass


class UnknownTool(MalformedCall):
    pass


def for_ever(ask):
    history = [user("go")]
    while True:
        history += [assistant(ask(*history).choices[0].message.content), user("more")]


def after_a_reply(ending):
    return chatting(lambda ask: ask(user("go")) and ending())


def raising(error, cause=None):
    def ending():
        raise error from cause

    return ending


@pytest.mark.parametrize(
    ("settings", "budget", "reason", "num_tokens"),
    [
        ([], 7, "length", 7),
        ([], 6, "length", 6),
        (["episode.max_turns=3"], 100, "turns", 9),
        (["episode.max_turn_tokens=2"], 100, "length", 2),
        (["episode.max_context_tokens=60"], 100, "length", 6),
    ],
)
def test_an_agent_that_raises_after_a_limit_is_scored(settings, budget, reason, num_tokens):
    trajectory = play(chatting(for_ever), settings=settings, budget=budget, rewards=["environment"]).succeeded
    assert (trajectory.finish_reason, trajectory.num_sampled_tokens) == (reason, num_tokens)


def test_parallel_calls_share_the_limits():
    barrier = asyncio.Barrier(3)
    told = []

    def conversation(ask):
        def one(text):
            with contextlib.suppress(openai.BadRequestError):
                told.append(ask(user(text)).usage.completion_tokens)

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(one, "wxyz"))

    settings = ["episode.max_turns=3"]
    played = play(chatting(conversation), ["abcd"], settings, budget=7, before_reply=lambda request: barrier.wait())
    assert sorted(told) == [2, 5] and played.succeeded.num_sampled_tokens == 7 and len(played.requests) == 3
    assert [branch.text for branch in played.episode.branches] == ["abcd", "ab"]


@pytest.mark.parametrize("length", [100, 100_000])
def test_an_agent_can_recover_from_a_context_that_is_too_long(length):
    def conversation(ask):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 60 tokens") as error:
            ask(user("x" * length))
        assert error.value.code == "context_length_exceeded"
        ask(user("go"))

    assert play(chatting(conversation), settings=["episode.max_context_tokens=60"]).succeeded.finish_reason == "stop"


def test_the_requests_own_token_limit_does_not_excuse_an_error():
    trajectory = play(chatting(lambda ask: ask(user("go"), max_tokens=1) and 1 / 0)).episode
    assert "ZeroDivisionError" in trajectory.episode.error


def test_an_agent_that_repeats_a_refused_request_still_ends():
    clock = Clock()

    def conversation(ask):
        for _ in range(9):
            try:
                ask(user("go"))
            except openai.BadRequestError:
                clock.sleep(0.4 * TIMEOUT)
        return "It has not timed out."

    settings = ["episode.max_turns=2", SET_TIMEOUT]
    trajectory = play(chatting(conversation, max_retries=0), settings=settings, clock=clock).succeeded
    assert (trajectory.finish_reason, trajectory.text) == ("turns", "ab")


@pytest.mark.parametrize(
    ("ending", "reward"),
    [
        (raising(MalformedCall()), -1),
        (raising(type("Sub", (MalformedCall,), {})()), -1),
        (raising(UnknownTool()), -0.5),
        (raising(RuntimeError(), MalformedCall()), -1),
        (raising(ExceptionGroup("tasks", [KeyError(), UnknownTool()])), -0.5),
    ],
)
def test_a_named_exception_has_its_reward(ending, reward):
    settings = [
        "episode.exception_rewards={MalformedCall: -1}",
        f"episode.exception_rewards.{__name__}.UnknownTool=-0.5",
    ]
    assert play(after_a_reply(ending), settings=settings).succeeded.episode.exception_reward == reward


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (after_a_reply(lambda: 1 / 0), "ZeroDivisionError"),
        (after_a_reply(sys.exit), "SystemExit"),
        (after_a_reply(raising(asyncio.CancelledError())), "CancelledError"),
        (after_a_reply(lambda: float("nan")), "finite reward"),
        (after_a_reply(lambda: {"score": 1}), "finite reward"),
        (after_a_reply(lambda: "7"), "but no reward"),
        (lambda base_url, api_key: 0.0, "without a reply from the model"),
        (lambda base_url, api_key: raising(MalformedCall())(), "MalformedCall"),
        (chatting(lambda ask: ask(user("x" * 9000))), "episode.max_context_tokens"),
    ],
)
def test_any_other_fault_fails_the_episode(agent, message):
    settings = ["episode.exception_rewards.MalformedCall=-1"]
    trajectory = play(agent, settings=settings, rewards=["environment"]).episode
    assert trajectory.finish_reason == "error" and message in trajectory.episode.error
    assert trajectory.episode.reward is trajectory.episode.exception_reward is None


def test_a_sync_agent_that_hangs_is_abandoned():
    clock = Clock()
    release = threading.Event()

    def agent(base_url, api_key):
        clock.sleep(TIMEOUT)
        release.wait(60)

    trajectory = play(agent, settings=[SET_TIMEOUT], clock=clock).episode
    release.set()
    assert trajectory.finish_reason == "error" and "episode.timeout_s" in trajectory.episode.error


def test_waiting_for_the_model_is_not_counted_and_each_pause_has_the_full_time():
    clock = Clock()

    def conversation(ask):
        for text in "xyz":
            ask(user(text))
            clock.sleep(0.6 * TIMEOUT)

    slow_model = {"clock": clock, "before_reply": lambda _: clock.advance(2 * TIMEOUT)}
    assert play(chatting(conversation), settings=[SET_TIMEOUT], **slow_model).succeeded.episode.num_turns == 3


def test_the_runs_loop_is_free_between_the_starts_of_sync_agents():
    events = []

    def on_start():
        events.append("start")
        asyncio.get_running_loop().call_soon(events.append, "other work")

    async def run():
        call = AgentCaller(lambda: None, TIMEOUT, print)
        await asyncio.gather(*(call({}, on_start) for _ in range(3)))

    asyncio.run(run())
    assert events == ["start", "other work"] * 3


def test_an_async_agent_that_hangs_is_cancelled_and_fails_only_its_own_episode():
    clock = Clock()
    hangs = iter([True, False])
    cancelled = threading.Event()

    async def agent(base_url, api_key):
        if next(hangs):
            try:
                await asyncio.sleep(60)
            finally:
                cancelled.set()
        await asyncio.to_thread(chatting(lambda ask: ask(user("go"))), base_url, api_key)

    played = play(agent, settings=[SET_TIMEOUT], samples=2, clock=clock, before_reply=lambda _: clock.advance(TIMEOUT))
    assert [each.finish_reason for each in played.episodes] == ["error", "stop"] and cancelled.wait(30)


def test_later_async_agents_run_although_one_blocks_the_loop():
    clock = Clock()
    blocks = iter([True, False])
    release = threading.Event()

    async def agent(base_url, api_key):
        if next(blocks):
            clock.sleep(TIMEOUT)
            release.wait(60)
        else:
            chatting(lambda ask: ask(user("go")))(base_url, api_key)

    played = play(agent, settings=[SET_TIMEOUT], samples=2, clock=clock)
    release.set()
    assert [each.finish_reason for each in played.episodes] == ["error", "stop"]
    assert "blocked the event loop" in played.warnings[0]


def test_a_failed_sampler_ends_the_run_although_the_agent_hides_the_error():
    async def fail(request):
        raise RunError("the worker is gone")

    def conversation(ask):
        with contextlib.suppress(openai.APIError):
            ask(user("go"))
        return 0.0

    with pytest.raises(RunError, match="the worker is gone"):
        play(chatting(conversation, max_retries=0), before_reply=fail)


def test_the_parameters_are_filled_by_name_and_a_text_is_the_completion():
    async def agent(prompt, messages, answer, row, model, base_url, api_key, suffix):
        chatting(lambda ask: ask(*messages))(base_url, api_key)
        return f"{prompt} {answer} {row.pop('total')} {model}{suffix}"

    played = play(lambda **inputs: agent(**inputs), settings={"episode.agent.kwargs.suffix": "!"}, samples=2)
    assert [each.response for each in played.episodes] == ["go 7 7 policy!"] * 2


def test_a_malformed_call_reaches_the_agent_as_text_and_is_counted():
    broken = call("add")[:-15]
    played = play(chatting(lambda ask: ask(user("go"), tools=[ADD]).choices[0].message.content), [broken])
    assert (played.succeeded.text, played.episode.episode.tool_calls, played.episode.episode.tool_errors) == (
        broken,
        1,
        1,
    )


def test_each_warning_is_given_once():
    def conversation(ask):
        ask(user("go"), temperature=1, frequency_penalty=0, user="me", response_format={"type": "text"})
        ask(user("go"), temperature=0, logit_bias={"1": 5})
        return 1.0

    played = play(chatting(conversation), samples=3)
    assert {request.sampling.temperature for request in played.requests} == {1.0}
    expected = ["temperature=0", "'logit_bias'", "add environment to reward.functions"]
    assert all(text in warning for text, warning in zip(expected, played.warnings, strict=True))


def generator(base_url, api_key):
    yield


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        (lambda base_url, api_key, promt: 0, {}, "Did you mean prompt"),
        (lambda base_url: 0, {}, "no parameter api_key"),
        (generator, {}, "a class or a generator"),
        (lambda base_url, api_key: 0, {"episode.agent.kwargs.x": 1}, "unexpected keyword argument 'x'"),
        (lambda **inputs: 0, {"episode.agent.kwargs.model": "x"}, "which rollgrove fills"),
        (lambda base_url, api_key, answer: 0, {"ttrl": {}}, "must not train on labels"),
        (lambda base_url, api_key: 0, {"data.system_prompt": "Hi"}, "would never see it"),
        (lambda **inputs: 0, {"episode.exception_rewards": {"MalformedCal": 0}}, "Did you mean MalformedCall"),
        (lambda **inputs: 0, {"episode.exception_rewards": {"json.KeyError": 0}}, "write just KeyError"),
        (lambda **inputs: 0, {"episode.tools": "calculator"}, "calls its own tools"),
        (lambda **inputs: 0, {"episode.max_observation_tokens": 9}, "decides itself"),
        (lambda **inputs: 0, {"data.chat_template": False}, "Use a chat model"),
    ],
)
def test_a_wrong_agent_is_refused(agent, settings, message):
    with pytest.raises(InputError, match=message):
        play(agent, settings=settings)
