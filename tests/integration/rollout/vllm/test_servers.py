"""The vLLM client, against a fake that can be made to fail."""

import itertools
import json
import logging
import os
import re
import signal
from dataclasses import replace

import psutil
import pytest
import torch
from support.components import closed_port
from support.fake_vllm import FakeVllm
from support.models import save_tiny
from support.paths import TESTS
from support.run_folders import reported_outcome
from support.scripted_agents import FORKING

from rollgrove import InputError, RunError
from rollgrove.api import build
from rollgrove.orchestrator.loop import TrainingLoop
from rollgrove.rollout.vllm import connection
from rollgrove.rollout.vllm.launch import VllmLauncher
from rollgrove.rollout.vllm.verify import WeightSyncCheck


@pytest.fixture
def server(model_folder, monkeypatch):
    monkeypatch.setattr(connection, "_RETRY_DELAYS_SECONDS", (0.01, 0.01))
    with FakeVllm(model_folder) as fake:
        yield fake


def train(project, *settings, on, **objects):
    return project.train("rollout.engine=vllm", f"vllm.urls={[server.url for server in on]}", *settings, **objects)


def on_generation_requests(answer, which):
    """Return a fault that responds with `answer()` to the generation requests whose numbers are in `which`."""
    numbers = itertools.count(1)
    return lambda route, body: answer() if "seed" in body and next(numbers) in which else None


@pytest.mark.parametrize("max_staleness", [0, 2])
def test_a_run_on_two_servers(project, server, model_folder, max_staleness):
    with FakeVllm(model_folder) as other:
        run = train(
            project,
            "train.steps=4",
            f"rollout={{max_staleness: {max_staleness}, temperature: 0.7}}",
            on=[server, other],
        )
    project.assert_each_draw_trained_once("run")
    assert all(record["logprob_gap"] < 1e-4 and record["staleness/max"] <= max_staleness for record in run.metrics)
    assert max_staleness or len(server.generation_requests()) == len(other.generation_requests()) == 4
    assert max_staleness or len({body["cache_salt"] for body in server.generation_requests()}) == 4
    assert not list(run.path.glob(".*.scrap"))


def test_without_exact_logprobs_the_learner_uses_its_own_and_the_sampler_is_still_checked(project, server):
    run = train(project, "rollout.top_k=3", on=[server])
    assert {logprob for record in project.samples("run") for logprob in record["logprobs"]} == {None}
    assert all(record["logprob_gap"] < 1e-4 and record["entropy"] is None for record in run.metrics)
    assert run.metrics[0]["grad_norm"] > 0


@pytest.mark.parametrize("sampling", ["rollout.temperature=0.7", "rollout.top_k=5"])  # with log-probs, and without
def test_an_agent_that_forks(project, server, sampling):
    def by_position(completions):  # the samples are not seeded on a CPU, and their texts could all score the same
        return list(range(len(completions)))

    sizes = "train={steps: 1, prompts_per_step: 1}"
    (record,) = train(project, *FORKING, sampling, sizes, on=[server], reward=by_position).metrics
    assert record["episode/forks"] == 2 and record["logprob_gap"] < 1e-4 and record["grad_norm"] > 0


def test_temporary_errors_are_retried_and_logged(project, server, caplog):
    caplog.set_level(logging.INFO, "rollgrove")
    answers = iter([(429, "busy"), (503, "later")])
    server.fault = on_generation_requests(answers.__next__, {1, 3})
    logging.getLogger("rollgrove.rollout").addHandler(caplog.handler)  # a run's own handlers may stop propagation
    try:
        train(project, on=[server])
    finally:
        logging.getLogger("rollgrove.rollout").removeHandler(caplog.handler)
    assert not project.lines("run/warnings.jsonl")
    assert "(status 429, attempt 1), retrying" in caplog.text and f"{server.url} is ready" in caplog.text


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((400, {"error": "too long"}), "status 400: .*too long"),
        ((200, "<html>"), "can't be read: '<html>'"),
        ((200, {"choices": []}), "can't be read"),
        ((200, {"choices": [{"index": 0, "text": "no ids"}] * 4}), "vLLM 0.32 or newer"),
        ((500, "engine dead"), r"status 500: 'engine dead'\. It has had 1 restart"),
    ],
)
def test_a_bad_answer_is_a_named_error(project, server, answer, message):
    server.fault = on_generation_requests(lambda: answer, range(3, 99))
    with pytest.raises(RunError, match=f"the vLLM server at {server.url} .*{message}"):
        train(project, "cluster.max_restarts=1", on=[server])
    assert (project.path / "run/checkpoints/step-000001").exists()
    outcome = reported_outcome("run")
    assert (outcome["status"], outcome["step"], outcome["checkpointStep"]) == ("failed", 2, 1)
    assert re.search(f"the vLLM server at {server.url} .*{message}", outcome["error"])


def test_a_completion_that_the_server_cut_short(project, server):
    server.fault = lambda route, body: body.update(max_tokens=1) if "seed" in body else None
    with pytest.raises(RunError, match="after 1 of 6 tokens"):
        train(project, on=[server])


@pytest.mark.parametrize("route", ["samples", "sync check", "/collective_rpc", "/is_sleeping", "/pause"])
def test_a_server_that_hangs_has_its_groups_sampled_again(project, server, route):
    calls = itertools.count(1)

    def hang(called, body):
        if "seed" in body:
            called = "samples"
        elif "prompt_logprobs" in body:
            called = "sync check"
        if called == route and next(calls) == 3:
            server.released.wait()

    server.fault = hang
    train(project, "train.steps=3", "cluster.timeout_s=2", on=[server])
    (warning,) = project.lines("run/warnings.jsonl")
    assert "is frozen" in warning["message"]
    project.assert_each_draw_trained_once("run")


def test_a_server_that_goes_away_leaves_its_groups_to_the_other(project, server, model_folder):
    with FakeVllm(model_folder) as other:
        other.fault = lambda route, body: 1 / 0 if len(other.generation_requests()) > 1 else None
        train(project, "train.steps=4", on=[server, other])
    assert (
        len(server.generation_requests()) == 7
        and "can't be reached" in project.lines("run/warnings.jsonl")[0]["message"]
    )
    project.assert_each_draw_trained_once("run")


@pytest.mark.parametrize("fault", ["nothing", "the head"])
def test_a_sync_that_answers_200_and_leaves_old_weights_stops_the_run(project, server, fault):
    reload = server.reload

    def reload_partly(folder):
        old = server.model
        reload(folder)
        server.model.lm_head = old.lm_head
        server.model = old if fault == "nothing" else server.model

    server.reload = reload_partly
    with pytest.raises(RunError, match=r"weight sync after step 1 failed: on a test sequence"):
        train(project, "train.lr=1e-5" if fault == "nothing" else "train.lr=1e-3", on=[server])


def test_in_bf16_a_small_lost_update_shows_at_once():
    check = WeightSyncCheck(0.05, 0.3)
    check.verify("it", 0, [-1.02], [-1.0])
    check.verify("it", 1, [-1.02], [-1.0])
    with pytest.raises(RunError, match=r"after step 2 .* are unchanged"):
        check.verify("it", 2, [-1.02], [-1.001])


def test_a_server_that_cannot_read_the_weights_is_not_replaced(project, server):
    server.fault = lambda route, body: (500, "no such folder") if route == "/collective_rpc" else None
    with pytest.raises(RunError, match=r"no such folder.* must be able to read .*weights-1"):
        train(project, on=[server])
    assert not project.lines("run/warnings.jsonl")


def test_a_server_without_counters_is_refused(project, server):
    server.fault = lambda route, body: (200, "") if route == "/metrics" else None
    with pytest.raises(RunError, match="--disable-log-stats"):
        train(project, on=[server])


def test_each_version_of_an_adapter_is_loaded_under_a_new_name_and_checked(project, server):
    run = train(project, "model.lora.rank=2", "train={steps: 5, lr: 0.01}", on=[server])
    assert len({body["model"] for body in server.generation_requests()}) == 5 and len(server.adapters) == 2
    assert run.metrics[-1]["logprob_gap"] < 1e-4 and "/collective_rpc" not in dict(server.calls)
    # The test adapters are loaded, and the run's own are not.
    server.fault = lambda route, body: None if "check" in body.get("lora_name", "check") else (200, "Success")
    with pytest.raises(RunError, match="weight sync after step 1 failed"):
        train(project, "model.lora.rank=2", "train.lr=1e-5", "output=stale", on=[server])


def test_a_tied_model_is_served_untied(project, server):
    train(project, f"model.path={save_tiny(project.path / 'tied', 'llama-tied')}", on=[server])
    head, embeddings = server.model.lm_head.weight, server.model.model.embed_tokens.weight
    assert not server.model.config.tie_word_embeddings and torch.equal(head, embeddings)


def test_a_server_on_the_learners_gpu_sleeps_while_it_trains(project, server, monkeypatch):
    monkeypatch.setattr(
        build,
        "VllmLauncher",
        lambda *args, **kwargs: replace(VllmLauncher(*args, **kwargs), gpu_memory_utilization=0.5),
    )
    train(project, "train.steps=3", "rollout.max_staleness=1", on=[server])
    routes = [route for route, _ in server.calls if route in ("/sleep", "/wake_up", "/collective_rpc")]
    assert routes == ["/collective_rpc"] + ["/sleep", "/wake_up", "/collective_rpc"] * 3


def test_raw_logprobs_are_refused(project, server):
    server.fault = lambda route, body: body.pop("allowed_token_ids", None) and None
    with pytest.raises(RunError, match="--logprobs-mode processed_logprobs"):
        train(project, on=[server])


def test_what_is_refused_before_weights_load(project, server):
    def refused(message, *settings):
        with pytest.raises(InputError, match=message):
            project.train("rollout.engine=vllm", *settings)
        assert not (project.path / "run").exists()

    with closed_port() as port:
        refused("no vLLM server answers", f"vllm.urls=http://127.0.0.1:{port}")
    refused("has no vLLM")
    refused("neither an interpreter nor", "vllm.python=nowhere")
    refused("--host, which is set in another way", "vllm.args=[--host, 127.0.0.1]")
    refused("only for servers which rollgrove starts", f"vllm.urls={server.url}", "rollout.workers=2")
    refused("importance sampling needs them", "rollout={top_p: 0.9, max_staleness: 1}")
    server.context = 8
    refused("--max-model-len", f"vllm.urls={server.url}/v1")
    server.fault = lambda route, body: (404, {}) if route == "/is_paused" else None
    refused("VLLM_SERVER_DEV_MODE=1", f"vllm.urls={server.url}")


@pytest.fixture
def fake_installation(project, monkeypatch, warm_start):
    module = project.path / "site/vllm/entrypoints/openai/api_server.py"
    module.parent.mkdir(parents=True)
    module.write_text("from support.fake_vllm import main\nmain()\n")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(project.path / "site"), str(TESTS)]), prepend=os.pathsep)


@pytest.mark.slow
def test_a_started_server_stays_on_loopback_is_replaced_when_killed_and_ends(project, fake_installation, monkeypatch):
    def started():
        return {int(path.stem[7:]): json.loads(path.read_text()) for path in project.path.glob("server-*.json")}

    step = TrainingLoop._train_step

    async def kill_and_step(loop, number):
        if number == 2:
            os.kill(*started(), signal.SIGKILL)
        return await step(loop, number)

    monkeypatch.setattr(TrainingLoop, "_train_step", kill_and_step)
    run = project.train("rollout.engine=vllm", "vllm.args=--enforce-eager", "train.steps=3")
    project.assert_each_draw_trained_once("run")
    assert "exited with status 137" in project.lines("run/warnings.jsonl")[0]["message"]
    assert run.metrics[-1]["logprob_gap"] < 1e-4 and len(started()) == 2
    for pid, record in started().items():
        assert not psutil.pid_exists(pid)
        assert record["flags"].items() >= {"host": "127.0.0.1", "enforce-eager": "", "dtype": "float32"}.items()
        assert record["env"].items() >= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}.items()


@pytest.mark.slow
def test_a_server_that_crashes_at_its_start(project, fake_installation):
    with pytest.raises(RunError, match=r"exited with status 1 \(ValueError: no such flag: --crash; its log is .*log"):
        project.train("rollout.engine=vllm", "vllm.args=--crash")
    outcome = reported_outcome("run")
    assert (outcome["step"], outcome["phase"], outcome["checkpointStep"]) == (0, "starting the samplers", None)
    assert "no such flag: --crash" in outcome["error"]
    assert project.train().summary["steps"] == 2


def test_a_temperature_that_vllm_rejects_is_refused_before_the_run(project, server):
    with pytest.raises(InputError, match=r"rollout\.temperature is 2\.5, but vLLM accepts at most 2"):
        train(project, "rollout.temperature=2.5", on=[server])
