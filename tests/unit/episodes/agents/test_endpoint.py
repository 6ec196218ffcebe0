import json
import os
import socket
from urllib.parse import urlsplit

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support.episodes import call
from support.scripted_agents import ADD, chatting, client_for, http_for, play, user

from rollgrove.episodes.endpoint.server import MAX_REQUEST_BYTES

GO = {"messages": [user("go")]}
TWO_CALLS = f"<think>hm</think>So{call('add', a=1)}{call('add', b=2)}"


def with_http(check, script=("ab",)):
    def agent(base_url, api_key):
        with http_for(base_url, api_key) as http:
            check(http)
            http.post("chat/completions", json=GO).raise_for_status()

    return play(agent, script).succeeded


def test_responses_fit_openais_own_types():
    def check(http):
        body = GO | {"tools": [ADD]}
        ChatCompletion.model_validate(http.post("chat/completions", json=body).json())
        response = http.post("chat/completions", json=body | {"stream": True})
        assert response.headers["content-type"] == "text/event-stream"
        *events, last = response.text.removesuffix("\n\n").split("\n\n")
        chunks = [ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events]
        assert last == "data: [DONE]" and all(chunk.choices and not chunk.usage for chunk in chunks)

    with_http(check, [TWO_CALLS])


def test_a_stream_has_the_same_message_and_usage():
    def agent(base_url, api_key):
        client = client_for(base_url, api_key)
        request = {"model": client.models.list().data[0].id, "tools": [ADD], **GO}
        whole = client.chat.completions.create(**request)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}):
            state.handle_chunk(chunk)
        for completion in (whole, state.get_final_completion()):
            (choice,) = completion.choices
            assert (choice.message.content, choice.message.reasoning_content) == ("So", "hm")
            assert [each.function.arguments for each in choice.message.tool_calls] == ['{"a": 1}', '{"b": 2}']
            assert (choice.finish_reason, completion.usage.completion_tokens) == ("tool_calls", len(TWO_CALLS) + 1)
        assert (
            len(client.chat.completions.create(**request, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
        )
        return whole.usage.prompt_tokens

    played = play(agent, [TWO_CALLS])
    assert played.succeeded.episode.reward == len(played.requests[0].tokens)


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_a_requests_token_limit(name):
    def conversation(ask):
        choice = ask(user("go"), **{name: 2}).choices[0]
        assert (choice.message.content, choice.finish_reason) == ("ab", "length")

    assert len(play(chatting(conversation), ["abcd"]).succeeded.tokens) == 2


def test_a_bad_request_gets_an_error_that_names_its_field():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    bad_call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{"}}]}
    cases = [
        ({}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [user("a"), {"role": "robot"}]}, "messages[1].role"),
        ({"messages": [user(5)]}, "messages[0].content"),
        ({"messages": [user([image])]}, "messages[0].content"),
        ({"messages": [user("a"), bad_call]}, "messages"),
        (GO | {"max_tokens": 0, "stream": True}, "max_tokens"),
        (GO | {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (GO | {"tools": [{"function": {}}]}, "tools[0].function.name"),
        (GO | {"tool_choice": "required"}, "tool_choice"),
        (GO | {"tools": [ADD], "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        (GO | {"functions": [ADD["function"]]}, "functions"),
        (GO | {"stop": "x" * 300}, "stop"),
        ([], None),
    ]

    def check(http):
        for content, param in [*((json.dumps(body), param) for body, param in cases), ("{", None), (b"\xff", None)]:
            response = http.post("chat/completions", content=content)
            error = response.json()["error"]
            assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param), error
        response = http.post("responses", json={})
        assert response.status_code == 404 and "Chat Completions" in response.json()["error"]["message"]

    assert with_http(check).episode.num_turns == 1


def test_no_request_works_without_a_live_key():
    keys = []

    def agent(base_url, api_key):
        for wrong_key in ["sk-other", *keys]:
            client = client_for(base_url, wrong_key)
            for request in (client.models.list, lambda: client.chat.completions.create(model="x", **GO)):  # noqa: B023
                with pytest.raises(openai.AuthenticationError):
                    request()
        with http_for(base_url, api_key) as http:
            assert http.get("models", headers={"Authorization": ""}).status_code == 401
            http.post("chat/completions", json=GO).raise_for_status()
        keys.append(api_key)
        return urlsplit(base_url).hostname

    played = play(agent, settings=["episode.concurrency=1"], samples=2)
    assert [(each.episode.error, each.text) for each in played.episodes] == [(None, "127.0.0.1")] * 2


def test_a_large_request_is_refused_before_it_is_sent():
    def check(http):
        with socket.create_connection((http.base_url.host, http.base_url.port), timeout=10) as connection:
            headers = (
                f"Host: x\r\nAuthorization: {http.headers['Authorization']}\r\nContent-Length: {MAX_REQUEST_BYTES + 1}"
            )
            connection.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n\r\n".encode())
            assert connection.recv(100).startswith(b"HTTP/1.1 413")
        without_length = http.post("chat/completions", content=iter([b" " * MAX_REQUEST_BYTES, b"{}"]))
        assert without_length.json()["error"]["code"] == "request_too_large"

    with_http(check)


SHARED_CLIENT = """
import httpx

CLIENT = httpx.Client(verify=False)

def run(base_url, api_key):
    with CLIENT:
        body = {"messages": [{"role": "user", "content": "go"}]}
        CLIENT.post(f"{base_url}/chat/completions", json=body, headers={"Authorization": f"Bearer {api_key}"})
"""


def test_the_machines_proxy_is_not_used(monkeypatch, tmp_path):
    (tmp_path / "shared_client.py").write_text(SHARED_CLIENT)
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "example.test")
        with_http(lambda http: None)
        assert play(None, settings=[f"episode.agent={tmp_path}/shared_client.py:run"]).succeeded
    assert os.environ["no_proxy"] == "example.test"
