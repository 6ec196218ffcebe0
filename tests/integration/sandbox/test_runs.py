"""The sandbox in a run: the checks before it, the reward in a worker, and the `python` tool."""

import csv
import json
import time
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.components import config_with
from support.episodes import call
from support.project import invoke
from support.scripted_episodes import run_scripted

import rollgrove
from rollgrove import InputError
from rollgrove.cli.doctor import _describe_sandbox
from rollgrove.compat.verl.command import _check_scorers
from rollgrove.compat.verl.translate import translate
from rollgrove.episodes import python_tool
from rollgrove.episodes.loading import load_tools
from rollgrove.orchestrator.trial.failures import find_failures
from rollgrove.preflight.inputs import load_inputs
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.rewards.recording import RecordedSample
from rollgrove.rewards.scorer import Scorer
from rollgrove.runs.identity import differences, experiment
from rollgrove.sandbox import Result
from rollgrove.types import Prompt, Trajectory
from rollgrove.utils.runtime import Runtime

ASSERTS = ["assert add(1, 2) == 3"]
CALLS = {"inputs": ["1\n2"], "outputs": ["3"], "fn_name": "add"}
CODE = {"reward.functions": "code", "data.train": "code.jsonl"}


def inputs_with(settings, **options):
    return load_inputs(rollgrove.load_config("config.yaml", CODE | settings), UserObjects(), training=True, **options)


@pytest.fixture
def rows(project):
    project.write_rows("code.jsonl", [{"prompt": "1", "tests": ASSERTS}, {"prompt": "2", "tests": CALLS}])


def test_each_file_format_reaches_a_worker_with_the_runs_limits(project, rows):
    with (project.path / "code.csv").open("w") as file:
        csv.writer(file).writerows([["prompt", "tests"], ["3", json.dumps(ASSERTS)], ["4", json.dumps(CALLS)]])
    pq.write_table(pa.table({"prompt": ["5"], "tests": [CALLS]}), "code.parquet")
    settings = {"data.train": ["code.jsonl", "code.csv", "code.parquet"], "sandbox.max_memory_mb": 64}
    inputs = inputs_with(settings | {"reward.workers": 1})
    right = "```python\ndef add(a, b): return a + b\n```"
    trajectories = [Trajectory(text=right), Trajectory(text=right.replace("def", "b'x' * (100 << 20)\ndef"))]

    async def score_all():
        async with Scorer(inputs.tasks[0].rewards, None, inputs.config.reward) as scorer:
            return [await scorer.score(prompt, trajectories) for prompt in inputs.train_dataset]

    groups = Runtime().run(score_all())
    assert [[score.reward for score in group.scores] for group in groups] == [[1, 0]] * 5


def test_a_run_logs_the_fields(project, rows):
    rollgrove.train("config.yaml", CODE | {"train.steps": 1})
    assert project.lines("run/metrics.jsonl")[-1]["reward/parts/code/passed"] == 0
    assert "no fenced block" in json.dumps(project.samples("run"))


def test_plan_refuses_without_a_sandbox(project, rows, monkeypatch):
    hardware = inputs_with({}).hardware
    monkeypatch.setenv("PATH", "")
    result = invoke("plan", "config.yaml", "reward.functions=code", "data.train=code.jsonl")
    assert result.exit_code == 2
    assert all(phrase in result.output for phrase in ("apt install bubblewrap", "sandbox.url", "sandbox.unsafe=true"))
    assert any("change your files" in notice for notice in inputs_with({"sandbox.unsafe": True}).notices)
    assert any("on the other machine" in notice for notice in inputs_with({}, hardware=hardware).notices)

    assert "apt install bubblewrap" in _describe_sandbox()


def test_mistakes_are_named_before_the_weights_load(project, rows):
    with pytest.raises(InputError, match=r"Raise reward\.timeout_s to 40"):
        inputs_with({"sandbox.timeout_s": 20})
    with pytest.raises(InputError, match=r"the tool python .* Raise episode\.timeout_s to 10"):
        inputs_with({"episode.tools": "python", "episode.timeout_s": 9})
    with pytest.raises(InputError, match="/no/such/folder, which does not exist"):
        inputs_with({"sandbox.read_only": "/no/such/folder"})
    project.write_rows("code.jsonl", [{"prompt": "1", "tests": ASSERTS}, {"prompt": "2", "tests": ["add(1, 2)"]}])
    with pytest.raises(InputError, match=r"(?s)line 2.*run no assert"):
        inputs_with({})


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"sandbox.timeout_s": 1}, "nothing uses the sandbox"),
        ({"sandbox.timeout_s": 1, "reward.functions": "mine.py:code"}, "nothing uses the sandbox"),
        ({"sandbox.concurrency": 1, "reward.functions": "code"}, "reward.workers sets"),
        ({"sandbox.url": "localhost:8080"}, "should start with http"),
        ({"sandbox.url": "http://localhost", "sandbox.unsafe": True}, "Remove one"),
    ],
)
def test_settings_without_an_effect_are_refused(settings, phrase):
    with pytest.raises(InputError, match=phrase):
        config_with(settings)


def test_one_task_is_enough_to_use_the_section():
    tasks = [{"name": name, "data": {"train": "a.jsonl"}, "reward": {"functions": name}} for name in ("math", "code")]
    config = rollgrove.load_config({"model": {"path": "m"}, "tasks": tasks, "sandbox": {"timeout_s": 1}})
    assert config.for_task("code").sandbox.timeout_s == 1


def test_the_place_may_change_on_resume_but_not_the_limits():
    saved = experiment(config_with(CODE))
    assert not differences(saved, config_with(CODE | {"sandbox.url": "http://localhost:1"}))
    assert "sandbox.timeout_s" in differences(saved, config_with(CODE | {"sandbox.timeout_s": 1}))[0]


def test_verls_code_data_needs_a_sandbox(tmp_path, monkeypatch):
    pq.write_table(pa.table({"data_source": ["openai/gsm8k", "apps"]}), tmp_path / "a.parquet")
    settings = translate(["reward_model.sandbox_fusion.url=http://localhost:1/run_code"]).settings
    assert settings["sandbox.url"] == "http://localhost:1/run_code"

    config = config_with({"reward.functions": settings["reward.functions"], "data.train": str(tmp_path / "a.parquet")})
    _check_scorers(config)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="the scorer for apps runs the model's code"):
        _check_scorers(config)


def python_tools(**sandbox):
    return load_tools(config_with({"episode.tools": "python", "sandbox": sandbox}), {})


def test_the_model_reads_what_the_program_prints():
    tools = python_tools(timeout_s=0.3)
    assert list(tools[0].schema["function"]["parameters"]["properties"]) == ["code"]
    programs = ["x = 6 * 7; print(x)", "print(1); x", "1 + 1", "import time; time.sleep(20)"]
    (trajectory,) = run_scripted(["".join(call("python", code=program) for program in programs), "42"], tools)

    printed, failed, silent, slow = (turn["content"] for turn in trajectory.turns if turn["role"] == "tool")
    assert (printed, silent) == ("42", "The program printed nothing.")
    assert "NameError" in failed and failed.endswith("Output before that:\n1")
    assert slow == "ProgramError: the program exceeded the limit on time (0.3 s)"
    assert trajectory.episode.tool_errors == 2


def test_calls_wait_for_a_slot_outside_their_timeout(monkeypatch):
    running = []
    most = []

    def slow_sandbox(source, config):
        running.append(source)
        most.append(len(running))
        time.sleep(0.1)
        running.remove(source)
        return Result(source, "", 0)

    monkeypatch.setattr(python_tool, "run_python", slow_sandbox)
    script = [call("python", code="SAMPLE"), "done"]
    trajectories = run_scripted(script, python_tools(concurrency=2), settings={"episode.timeout_s": 1}, samples=30)
    assert [trajectory.turns[1]["content"] for trajectory in trajectories] == list(map(str, range(30)))
    assert max(most) == 2


def test_a_failure_of_the_sandbox_fails_the_episode(monkeypatch):
    monkeypatch.setenv("PATH", "")
    (trajectory,) = run_scripted([call("python", code="print(1)"), "done"], python_tools())
    assert trajectory.finish_reason == "error" and "bubblewrap is not installed" in trajectory.episode.error

    sample = RecordedSample(Prompt(0, [], "go", None, {}), trajectory)
    (failure,) = find_failures([], SimpleNamespace(samples={0: sample}, extractor=None, rewards=[]), [])
    assert (failure.source, failure.setting) == ("the tool python", "episode.tools")  # as `try` reports it
