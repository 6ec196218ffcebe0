"""Whole runs with real MCP servers, and with a tool that takes the row."""

import shutil
from pathlib import Path

import psutil
import pytest
from support import mcp_server
from support.episodes import letters
from support.mcp_server import serve_http
from support.models import save_tiny

import rollgrove
from rollgrove import InputError, RunError
from rollgrove.config.yaml_text import dump_yaml
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.tools import ToolCall


@pytest.fixture
def calls(project, monkeypatch):
    """Set up a model that can read tools. A random model never writes a call, so each turn is taken for these calls."""
    letters().save_pretrained(save_tiny("letters", vocab_size=len(letters())))
    settings = {
        "model.path": "letters",
        "rollout": {"max_new_tokens": 200, "stop": list("abcdefghijklmnopqrstuvwxyz")},
        "train.steps": 1,
        "data.eval": "test.jsonl",
    }
    Path("config.yaml").write_text(dump_yaml(rollgrove.load_config("config.yaml", settings).for_saving()))
    calls = [ToolCall("add", {"a": 40, "b": 2})]
    monkeypatch.setattr(ChatFormat, "tool_calls", lambda *_: calls)
    return calls


def tool_results(samples):
    return {turn["content"] for sample in samples for turn in sample["turns"] if turn["role"] == "tool"}


def test_a_command_serves_a_training_run(project, calls):
    shutil.copy(mcp_server.__file__, "server.py")
    run = project.train("episode={mcp_servers: {command: python server.py, tools: add}, max_turns: 2}")
    samples = project.samples("run")
    assert tool_results(samples) == {"42"} and "Add two numbers." in letters().decode(samples[0]["prompt_tokens"])
    assert run.metrics[-1]["episode/tool_errors"] == 0 and run.metrics[-1]["grad_norm"] > 0
    pids = Path("pids.txt").read_text().split()
    assert len(pids) == 4 and not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_a_url_serves_training_and_evaluation_and_must_keep_its_tools(project, calls, monkeypatch):
    monkeypatch.setenv("TOOLS", "open-sesame")

    def settings(url):
        return f"episode={{mcp_servers: {{url: '{url}', tools: add, api_key_env: TOOLS}}, max_turns: 2}}"

    with serve_http(headers={"authorization": "Bearer open-sesame"}) as url:
        project.train(settings(url))
        scores = rollgrove.evaluate("run").scores
        assert tool_results(project.samples("run")) == {"42"}
        assert scores["episode/tool_calls"] > 0 == scores["episode/tool_errors"]
    assert not any(b"open-sesame" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())

    with serve_http(description="Subtract.") as url, pytest.raises(InputError, match=r"tools of episode\.mcp_servers"):
        project.train(settings(url), "train.steps=2")
    with serve_http() as url:
        assert project.train(settings(url), "train.steps=2").metrics[-1]["step"] == 2


def test_a_lost_server_gives_no_reward_and_try_names_it(project, calls):
    required = {}

    def lock_out() -> None:
        """Makes the server refuse every request."""
        required["x-key"] = "another"

    calls.insert(0, ToolCall("lock_out", {}))
    with serve_http(headers=required) as url:
        settings = [f"episode={{mcp_servers: {{url: '{url}', tools: add, start_timeout_s: 2}}, max_turns: 2}}"]
        with pytest.raises(RunError, match=r"(?s)A tool's server failed.*401"):
            project.train(*settings, tools=[lock_out])
        required.clear()
        trial = rollgrove.try_config("config.yaml", settings, tools=[lock_out], prompts=1)
    assert trial.failed and {error["setting"] for error in trial.errors} == {"episode.mcp_servers"}


def test_under_ttrl_a_tools_row_has_no_label(project, calls):
    def columns(row) -> str:
        """Lists the row's columns."""
        return " ".join(row)

    calls[:] = [ToolCall("columns", {})]
    project.train("ttrl.votes_per_prompt=4", "episode.max_turns=2", tools=[columns], reward="last_number")
    assert tool_results(project.samples("run")) == {"prompt"}
