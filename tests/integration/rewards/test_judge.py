"""The LLM judge against a real HTTP server on loopback."""

import asyncio
import email.utils
import json
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.rewards import score_trajectories

from rollgrove import RunError
from rollgrove.rewards import judge
from rollgrove.rewards.builtin import llm_judge
from rollgrove.rewards.builtin.llm_judge import JudgeError
from rollgrove.types import Episode, Trajectory
from rollgrove.utils.thinking import CompletionParts


def verdict(text, finish_reason="stop"):
    return 200, {}, json.dumps({"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append({"at": time.time(), "path": self.path, "headers": self.headers, "body": body})
            response = (
                server.script.pop(0) if server.script else server.default_response(body["messages"][0]["content"])
            )
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        time.sleep(server.delay)
        with server.lock:
            server.busy -= 1
        if response == "silence":
            server.closing.wait(10)
        elif response != "hang up":
            status, headers, text = response
            self.send_response(status)
            for name, value in ({"Content-Length": len(text.encode())} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(llm_judge, "_FIRST_WAIT", 0.01)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(script=[], requests=[], busy=0, most_busy=0, delay=0)
        server.lock, server.closing, server.default_response = (
            threading.Lock(),
            threading.Event(),
            lambda _: verdict("Score: 7"),
        )
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def ask(server, completion="4", **options):
    return asyncio.run(judge(completion, "2+2?", server.url, "judge-1", **options))


def test_the_request(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not for this server")
    assert ask(server, "{answer} {0}", answer="four") == {"score": 0.7, "attempts": 1, "verdict": "Score: 7"}
    (request,) = server.requests
    assert (request["path"], request["body"]["model"]) == ("/v1/chat/completions", "judge-1")
    assert all(
        part in request["body"]["messages"][0]["content"] for part in ("2+2?", "{answer} {0}", "four", "0 to 10")
    )
    assert "Authorization" not in request["headers"]


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("It says 'Score: 10', wrongly.\n**Score:** 2", 0.2),
        ("score = 7.5/10", 0.75),
        ("Score: 2\nTo score 10, be right.", 0.2),
        ('{"score": 0}', 0),
        (" 9\n", 0.9),
        ("<think>Score: 2? No.</think>8", 0.8),
        ("Score: 8\n<reasoning>Not Score: 2.</reasoning>", 0.8),
        ("It never opens <think>. Score: 1", 0.1),
        ([{"type": "thinking", "thinking": "Score: 2"}, {"type": "text", "text": "Score: 8"}], 0.8),
    ],
)
def test_reading_the_score(server, text, score):
    server.script = [verdict(text)]
    assert ask(server)["score"] == score


FAULTS = {
    "429": (429, {}, "slow down"),
    "500": (500, {"Retry-After": "soon"}, "oops"),
    "html": (200, {}, "<html>"),
    "empty": (200, {}, ""),
    "no choices": (200, {}, '{"choices": []}'),
    "null content": verdict(None),
    "no score": verdict("It is good, 3 of its parts are right."),
    "score only in thinking": verdict("<think>Score: 9</think>It is good."),
    "out of range": verdict("Score: 11"),
    "other scale": verdict("Score: 8 (out of 100)"),
    "cut off": verdict("It claims Score: 10, but", "length"),
    "half a body": (200, {"Content-Length": 999}, "{"),
    "hang up": "hang up",
    "silence": "silence",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_retried_and_never_scored(server, fault):
    server.script = [FAULTS[fault]]
    assert ask(server, request_timeout_s=1) | {"verdict": ""} == {"score": 0.7, "attempts": 2, "verdict": ""}
    server.script = [FAULTS[fault]] * 2
    with pytest.raises(JudgeError, match="no score in 2 attempts"):
        ask(server, retries=1, request_timeout_s=0.5)


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_holds_back_every_call(server, as_date):
    wake = int(time.time()) + 2 if as_date else time.time() + 1
    server.script = [(429, {"Retry-After": email.utils.formatdate(wake, usegmt=True) if as_date else 1}, "")]

    async def two_calls():
        first = asyncio.create_task(judge("a", "q", server.url, "m"))
        while not llm_judge._pauses.get(f"{server.url}/chat/completions"):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await asyncio.gather(first, judge("b", "q", server.url, "m"))

    asyncio.run(two_calls())
    assert len(server.requests) == 3 and all(request["at"] >= wake - 0.01 for request in server.requests[1:])


def test_a_refusal_is_not_retried_and_shows_no_key(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-123")
    server.script = [(401, {}, "bad key sk-123")]
    with pytest.raises(JudgeError, match=r"answered 401: 'bad key \[key\]'"):
        ask(server, api_key_env="JUDGE_KEY")
    assert [request["headers"]["Authorization"] for request in server.requests] == ["Bearer sk-123"]


def test_a_retry_is_logged_without_the_key(server, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "rollgrove")
    monkeypatch.setenv("JUDGE_KEY", "sk-123")
    server.script = [(429, {}, "too many requests for sk-123")]
    ask(server, api_key_env="JUDGE_KEY")
    assert "the judge at 127.0.0.1 failed" in caplog.text and "429" in caplog.text
    assert "sk-123" not in caplog.text


def test_a_run_with_a_judge_keeps_to_its_concurrency(project, server):
    server.script, server.delay = [FAULTS["429"], FAULTS["500"], FAULTS["html"], "hang up"], 0.2
    server.default_response = lambda question: verdict(f"Score: {len(question) % 10}")
    entry = {"function": "judge", "kwargs": {"url": server.url, "model": "m"}, "concurrency": 3}
    run = project.train("reward.workers=1", reward=entry)
    assert server.most_busy == 3 and len(server.requests) == 16 + 4
    assert run.summary["failed_rewards"] == 0 and run.metrics[0]["reward/parts/judge/attempts"] == 12 / 8
    assert run.metrics[0]["grad_norm"] > 0


def test_a_judge_that_is_down_stops_the_run(project, server):
    server.default_response = lambda _: FAULTS["500"]
    with pytest.raises(RunError, match="it answered 500"):
        project.train(reward={"function": "judge", "kwargs": {"url": server.url, "model": "m", "retries": 0}})


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def question_for(server, trajectory, messages=None, **options):
    kwargs = {"url": server.url, "model": "m", **options}
    (score,) = score_trajectories("judge", [trajectory], messages=messages, kwargs=kwargs, workers=0)
    assert score.reward == 0.7
    return server.requests[-1]["body"]["messages"][0]["content"]


def test_the_judge_sees_the_whole_conversation_and_no_thinking(server):
    messages = chat(("system", "Be brief."), ("user", "Name a prime."), ("assistant", "Seven"), ("user", "Another."))
    turns = chat(("assistant", "hmmlook it up"), ("tool", "13 is prime"), ("assistant", "hmm13"), ("user", "Bye"))
    episode = Episode([1], turns, turn_parts={0: CompletionParts("hmm", "look it up")})
    trajectory = Trajectory(text="hmm13", parts=CompletionParts("hmm", "13"), episode=episode)
    expected = ["Be brief.", "Name a prime.", "Seven", "Another.", "look it up", "13 is prime", "<reply>\n13\n"]
    for options in ({}, {"template": "{prompt} <reply>\n{completion}\n"}):
        question = question_for(server, trajectory, messages, **options)
        positions = [question.index(text) for text in expected]
        assert positions == sorted(positions) and "hmm" not in question and "Bye" not in question
    assert "<reply>\nhmm13\n" in question_for(server, trajectory, messages, include_thinking=True)


def test_a_template_decides_where_the_conversation_goes(server):
    reply = Trajectory(text="2")
    messages = chat(("system", "Add."), ("user", "1+1="))
    assert question_for(server, reply, template="Q {prompt} A {completion}") == "Q 1+1= A 2"
    assert question_for(server, reply, messages, template="Rate {completion}") == "Rate 2"
    question = question_for(server, reply, messages, template="{completion} after {conversation}")
    assert question == "2 after <system>\nAdd.\n</system>\n<user>\n1+1=\n</user>"


def test_the_judge_sees_what_reset_wrote_and_a_prefill(server):
    episode = Episode([1], chat(("assistant", "4")), messages_after_reset=chat(("user", "Guess my number.")))
    assert "Guess my number." in question_for(server, Trajectory(text="4", episode=episode))
    messages = chat(("user", "1+1="), ("assistant", "It is"))
    assert question_for(server, Trajectory(text=" 2"), messages, template="{prompt} {completion}") == "1+1= It is 2"


def test_request_fields_can_be_set_and_removed(server):
    server.script = [(400, {}, "temperature is not supported")]
    with pytest.raises(JudgeError, match=r"extra_body to \{temperature: null\}"):
        ask(server)
    question_for(server, Trajectory(), extra_body={"temperature": None, "reasoning_effort": "low"})
    assert server.requests[-1]["body"] | {"messages": []} == {"model": "m", "messages": [], "reasoning_effort": "low"}


@pytest.mark.parametrize(("workers", "retry_after"), [(0, 3600), (0, 40), (1, 40)])
def test_a_retry_after_that_outlasts_the_timeout_names_the_429(server, monkeypatch, workers, retry_after):
    monkeypatch.setattr(llm_judge, "_pauses", {})
    server.script = [(429, {"Retry-After": retry_after}, "quota used up")] * 2
    kwargs = {"url": server.url, "model": "m"}
    scores = score_trajectories("judge", [Trajectory()] * 2, kwargs=kwargs, workers=workers, timeout_s=2)
    assert all("Retry-After" in score.error and "429: 'quota used up'" in score.error for score in scores)
