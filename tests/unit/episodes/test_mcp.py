"""Episodes with the tools of real MCP servers."""

import asyncio
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
from mcp import types
from support import mcp_server
from support.components import config_with
from support.episodes import call
from support.mcp_server import serve_http
from support.scripted_episodes import run_scripted

from rollgrove import InputError, load_config
from rollgrove.episodes.calling import EpisodeTools
from rollgrove.episodes.loading import load_tools
from rollgrove.episodes.mcp import server as server_module
from rollgrove.episodes.mcp.loading import tools_of_server
from rollgrove.episodes.mcp.messages import result_text
from rollgrove.episodes.tools import ServerFailure, ToolCall
from rollgrove.errors import Interrupted
from rollgrove.runs import identity

ADD = ToolCall("add", {"a": 1, "b": 2})


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def url():
    with serve_http() as url:
        yield url


def config_of(servers, **episode):
    return load_config(config_with({}), {"episode": {"mcp_servers": servers, **episode}})


def tools_of(servers, **episode):
    """Return the tools, and a function that begins an episode with them."""
    config = config_of(servers, **episode)
    tools = load_tools(config, {"test:add": add})
    return tools, lambda: EpisodeTools(config.episode, tools, {})


def add(a: int) -> int:
    """Has the name of a tool of the server."""


def running_servers():
    return [pid for pid in map(int, Path("pids.txt").read_text().split()) if psutil.pid_exists(pid)]


def test_the_model_reads_results_and_the_tools_own_errors(url):
    tools, _ = tools_of(url)
    assert [tool.name for tool in tools] == ["add", "fail", "picture", "variable"]
    calls = {
        call("add", a=40, b=2): "^42$",
        call("picture"): r"^a < eos> dot\n\[image/png, not shown\]$",
        call("add", a=-1, b=2): "^ToolError: .*a is negative",
        call("add", a="x"): "^ToolError: .*validation error",
        call("add", a=float("nan"), b=1): "valid JSON object",
        call("add", a="\ud800", b=1): "valid JSON object",
        call("fail", how="slowly"): "^TimeoutError: no result within 1 s",
    }
    (trajectory,) = run_scripted(["".join(calls), "done"], tools, settings=["episode.timeout_s=1"], budget=9000)
    for turn, expected in zip(trajectory.turns[1:-1], calls.values(), strict=True):
        assert re.search(expected, turn["content"])
    assert (trajectory.finish_reason, trajectory.episode.tool_errors) == ("stop", 5)


def test_content_that_is_not_text():
    content = [
        types.EmbeddedResource(resource=types.TextResourceContents(uri="a://text", text="words")),
        types.EmbeddedResource(resource=types.BlobResourceContents(uri="a://blob", blob="AA==")),
        types.ResourceLink(name="page", uri="a://page"),
    ]
    text = result_text(types.CallToolResult(content=content, structured_content={"city": "Köln"}))
    assert text == 'words\n[binary resource a://blob, not shown]\n[link to a://page]\n{"city": "Köln"}'


def test_a_command_that_exits_or_freezes_fails_its_episodes_and_is_started_again(monkeypatch):
    monkeypatch.setenv("PASSED", "1")
    monkeypatch.setenv("PRIVATE", "2")
    entry = {"command": ["python", mcp_server.__file__], "env": {"SET": "3"}, "pass_env": "PASSED"}
    config = config_of(entry, timeout_s=1.5).episode

    async def scenario():
        async with server_module.McpServer(config.mcp_servers[0], config.timeout_s) as server:
            new_episode = partial(EpisodeTools, config, tools_of_server(server), {})
            bystander = new_episode()
            names = ("PASSED", "PRIVATE", "SET")
            assert [await bystander.call(ToolCall("variable", {"name": name})) for name in names] == ["1", "unset", "3"]
            with pytest.raises(ServerFailure, match=r"(?s)failed in a call of fail.*out of memory"):
                await new_episode().call(ToolCall("fail", {"how": "exit"}))
            assert await asyncio.gather(*(new_episode().call(ADD) for _ in range(20))) == ["3"] * 20
            with pytest.raises(ServerFailure, match="was lost during the episode"):
                await bystander.call(ADD)

            with pytest.raises(ServerFailure, match=r"answered nothing for 1\.5 s"):
                await new_episode().call(ToolCall("fail", {"how": "freeze"}))
            assert await new_episode().call(ADD) == "3" and len(running_servers()) == 2
            asyncio.current_task().cancel()  # as after Ctrl-C
            await asyncio.sleep(1)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(scenario())
    assert len(Path("pids.txt").read_text().splitlines()) == 3 and not running_servers()


@pytest.mark.parametrize(("outages", "finish_reason"), [(1, "stop"), (2, "error")])
def test_an_episode_that_loses_its_server_starts_again_once(outages, finish_reason):
    required = {}
    attempts = []

    class World:
        def reset(self):
            required.clear()
            attempts.append(self)

        def step(self, completion):
            return None, 1.0

    def fail_server() -> None:
        """Makes the server refuse requests, until the next attempt begins."""
        if len(attempts) <= outages:
            required["x-key"] = "another"

    with serve_http(headers=required) as url:
        tools, _ = tools_of(url)
        script = [call("add", a=1, b=2), call("fail_server") + call("add", a=3, b=4), "SAMPLE"]
        (trajectory,) = run_scripted(script, [fail_server, *tools], World, budget=9000)
    assert (len(attempts), trajectory.finish_reason) == (2, finish_reason)
    if finish_reason == "stop":
        assert [turn["content"] for turn in trajectory.turns if turn["role"] == "tool"] == ["3", "null", "7"]
        assert trajectory.turns[-1]["content"] != "0"  # it has another random stream
    else:
        assert "401 Unauthorized" in trajectory.episode.error and trajectory.episode.reward is None


def test_ctrl_c_stops_a_server_that_is_still_starting():
    with pytest.raises(Interrupted):
        tools_of(f"sh -c 'echo $$ >pids.txt; kill -INT {os.getpid()}; exec sleep 30'")
    assert not running_servers()


def test_a_server_ends_when_the_run_is_killed():
    program = (
        "import subprocess, time; from rollgrove.utils.supervisor import supervised_stdio_command as command; "
        "subprocess.Popen(command(['sh', '-c', 'echo $$; exec sleep 30'])); time.sleep(30)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as run:
        server = psutil.Process(int(run.stdout.readline()))
        run.kill()
    server.wait(timeout=10)


def test_a_url_that_restarts_is_gone_or_changes_its_tools(monkeypatch):
    monkeypatch.setattr(server_module, "_MAX_IDLE_SECONDS", 0)
    with serve_http() as url:
        tools, new_episode = tools_of({"url": url, "start_timeout_s": 2})
    port = int(re.search(r":(\d+)", url)[1])

    async def scenario():
        with serve_http(port):
            await tools[0].server.__aenter__()
        with pytest.raises(ServerFailure, match=r"did not list its tools.*Check that the server is running"):
            await new_episode().call(ADD)
        with serve_http(port, description="Subtract."), pytest.raises(ServerFailure, match=r"describe: add\."):
            await new_episode().call(ADD)
        with serve_http(port):
            assert await new_episode().call(ADD) == "3"
            await tools[0].server.__aexit__()

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("entry", "required"),
    [
        ({}, {"authorization": "Bearer abc"}),
        ({"api_key_header": "X-Key", "headers": {"X-Team": "rl"}}, {"x-key": "abc", "x-team": "rl"}),
    ],
)
def test_a_key_that_is_refused_is_not_the_models_fault(entry, required, monkeypatch):
    monkeypatch.setenv("TOOLS_KEY", "abc")
    with serve_http(headers=required) as url:
        with pytest.raises(InputError, match="401 Unauthorized"):
            tools_of(url)
        tools, _ = tools_of({"url": url, "api_key_env": "TOOLS_KEY", "start_timeout_s": 2, **entry})

        def revoke_key() -> None:
            """Runs before the server's tool."""
            required["x-key"] = "another"

        (trajectory,) = run_scripted([call("revoke_key") + call("add", a=1, b=2), "done"], [revoke_key, *tools])
    assert (trajectory.finish_reason, trajectory.episode.tool_errors) == ("error", 0)
    assert "401 Unauthorized" in trajectory.episode.error


@pytest.mark.parametrize(
    ("servers", "message"),
    [
        ("no-such-program --fast", "there is no program no-such-program"),
        ("sh -c 'echo no database >&2'", r"(?s)did not list its tools.*stderr:\nno database"),
        ({"command": "sh -c 'cat >/dev/null'", "start_timeout_s": 0.5}, r"no answer within 0\.5 s"),
        ({"command": "sh", "pass_env": "NOT_SET"}, "NOT_SET in pass_env"),
        ({"url": "URL", "api_key_env": "a-real-key"}, "has a name in api_key_env"),
        ({"url": "URL", "tools": ["ad"]}, "Did you mean add"),
        (["URL", {"url": "URL", "tools": "picture"}], "both have a tool called picture"),
        ("URL/wrong", "404 Not Found"),
        ({"command": "sh", "url": "URL"}, "either a command or a url"),
        ({"command": "sh", "headers": {"a": "b"}}, "Remove headers"),
        ({"url": "URL", "api_key_header": "X-Key"}, "no api_key_env"),
        ("ws://localhost/mcp", "Begin it with http"),
        ("localhost:8000/mcp", "Begin it with http"),
        ("sh -c 'open", "can't be split"),
    ],
)
def test_what_is_refused(servers, message, url):
    with pytest.raises(InputError, match=message):
        tools_of(json.loads(json.dumps(servers).replace("URL", url)))


@pytest.mark.parametrize(
    "entry",
    [
        "python server.py --port 3",
        ["python", "server.py", "--port", 3],
        {"command": ["python", "server.py", "--port", 3], "env": {"DEBUG": 1}},
        {"command": "python", "args": ["server.py", "--port", "3"]},
    ],
)
def test_the_ways_to_write_a_command(entry, tmp_path):
    Path("server.py").touch()
    (server,) = config_of([entry]).episode.mcp_servers
    assert server.command == ("python", str(tmp_path / "server.py"), "--port", "3")


def test_a_name_that_a_function_has_too_can_be_filtered_out(url):
    with pytest.raises(InputError, match=r"episode\.tools and the MCP server \S+ both have a tool called add"):
        tools_of(url, tools="test:add")
    tools, _ = tools_of({"url": url, "tools": ["variable", "fail"]}, tools="test:add")
    assert [tool.name for tool in tools] == ["add", "variable", "fail"]


def test_a_server_may_move_on_resume_but_its_arguments_may_not_change(tmp_path):
    for folder in ("old", "new"):
        Path(folder).mkdir()
        Path(folder, "server.py").touch()
    before = config_of(["python old/server.py --index a", "http://localhost:1/mcp"])
    assert before.episode.mcp_servers[0].command == ("python", str(tmp_path / "old/server.py"), "--index", "a")
    saved = identity.experiment(before)
    moved = config_of(["python new/server.py --index a", {"url": "http://localhost:2/mcp", "api_key_env": "KEY"}])
    assert not identity.differences(saved, moved)
    assert identity.differences(saved, config_of(["python old/server.py --index b", "http://localhost:1/mcp"]))
