"""The log of a whole run: logs/rollgrove.log and --verbose."""

import json
import logging
import re

import pytest
from support.project import invoke

from rollgrove import RunError
from rollgrove.utils.redaction import HIDDEN


def read_log(project):
    return (project.path / "run/logs/rollgrove.log").read_text()


def test_the_log_has_every_phase_and_is_appended_on_resume(project, caplog):
    project.train("data.eval=test.jsonl")
    first_log = read_log(project)
    step_phases = [f"step 2: {name}" for name in ("rollouts", "training", "weight sync", "saving", "evaluation")]
    phases = ["preflight checks", "loading the model", "step 0: evaluation", *step_phases, "export"]
    finished = re.findall(r"INFO rollgrove\.[\w.]+: (.*) finished in \d+\.\d\d s", first_log)
    assert [phase for phase in finished if phase in phases] == phases
    assert " DEBUG " not in first_log
    assert not [record for record in caplog.records if record.name.startswith("rollgrove")]

    project.train("data.eval=test.jsonl", "train.steps=3")
    assert read_log(project).startswith(first_log)
    assert "restoring the checkpoint of step 2 finished" in read_log(project).removeprefix(first_log)


def test_the_last_line_names_the_phase_that_is_running(project):
    last_lines = []

    def reward(completion):
        lines = [line for line in read_log(project).splitlines() if "orchestrator.loop" in line]
        last_lines.append(lines[-1].partition(": ")[2])
        return len(completion)

    project.train(reward=reward)
    assert set(last_lines) == {"step 1: rollouts started", "step 2: rollouts started"}


def test_a_failed_run_hides_secrets_and_restores_the_logger(project):
    package_logger = logging.getLogger("rollgrove")
    before = (package_logger.level, list(package_logger.handlers), package_logger.propagate)

    def reward(completion, api_key):
        logging.getLogger("rollgrove.example").info("the key is %s", api_key)
        raise KeyError

    with pytest.raises(RunError):
        project.train(reward={"function": reward, "kwargs": {"api_key": "swordfish-123"}})
    log = read_log(project)
    assert f"the key is {HIDDEN}" in log and "swordfish" not in log
    assert "step 1: rollouts ended by RunError" in log and "stop reason failed" in log
    assert (package_logger.level, package_logger.handlers, package_logger.propagate) == before


def test_verbose_shows_the_log_on_stderr_and_adds_debug_records(project):
    assert " INFO " not in invoke("train", "config.yaml", "output=quiet").output
    result = invoke("train", "config.yaml", "-v")
    assert result.exit_code == 0 and " INFO " not in result.stdout
    for text in (result.stderr, read_log(project)):
        assert "step 2: training finished" in text and " DEBUG " in text


@pytest.mark.parametrize("command", ["plan", "eval"])
def test_verbose_leaves_the_json_clean(project, warm_start, command):
    result = project.command(command, "config.yaml", "--json", "--verbose")
    assert json.loads(result.stdout)["prompts"] == 6 and "preflight checks finished" in result.stderr
