"""Whole runs on a real Ray."""

import asyncio
import importlib.util
import ipaddress
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from support.components import closed_port
from support.models import CHAT_TEMPLATE, save_tiny, tiny_model, tiny_tokenizer
from support.project import configure
from support.reference import flat_weights, relative_error
from support.run_folders import reported_outcome
from support.scripted_agents import FORKING
from transformers import AutoModelForCausalLM, AutoTokenizer

import rollgrove
from rollgrove import InputError, RunError
from rollgrove.api.build import open_ray_context
from rollgrove.cluster import session
from rollgrove.cluster.remote_worker import RemoteWorker
from rollgrove.cluster.samplers import RemoteReplica
from rollgrove.cluster.worker_group import RayWorkerGroup
from rollgrove.learner.worker import LearnerWorker
from rollgrove.monitor.console import Console
from rollgrove.orchestrator.checkpoint_manager import CheckpointManager
from rollgrove.preflight.checks import run_preflight
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.utils.supervisor import ManagedProcess

pytestmark = pytest.mark.slow

# Without momentum or clipping, AdamW's first moment is the last update's gradient.
GRADIENT = "train={max_grad_norm: null, betas: [0, 0.999]}"


def still_running(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 15
    while (running := list(filter(is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.2)
    return running


@pytest.fixture(autouse=True)
def nothing_is_left_behind(request):
    # Only direct children are compared: the shared head may start idle workers of its own at any time.
    before, environment = set(psutil.Process().children()), dict(os.environ)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if "shared_ray" not in request.fixturenames:  # a shared head keeps idle workers, and is checked when it ends
        assert not still_running(set(psutil.Process().children()) - before)
    assert signal.getsignal(signal.SIGTERM) is handler
    assert all(
        os.environ.get(name) == environment.get(name)
        for name in ("HOME", "RAY_AUTH_TOKEN", *session.LOOPBACK_ENVIRONMENT)
    )


@pytest.fixture(scope="module")
def shared_head(warm_server):
    """A private Ray with three CPUs, started as a run starts its own. Yields its log, address and token."""
    before = set(psutil.Process().children(recursive=True))
    token = secrets.token_hex(32)
    with pytest.MonkeyPatch.context() as monkeypatch:
        warm_server.enable(monkeypatch)
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", token)
        head, address = session._start_head(3, [])
    yield head.log, address, token
    head.stop()
    assert not still_running(set(psutil.Process().children(recursive=True)) - before)


@pytest.fixture
def shared_ray(shared_head, monkeypatch):
    """Make the test's runs use `shared_head` as their private Ray. A new one takes about nine seconds of CPU time."""
    log, address, token = shared_head

    def reuse_head(cpus, gpus):
        os.environ["RAY_AUTH_TOKEN"] = token  # private_ray restores the variable
        return SimpleNamespace(log=log, stop=lambda: None), address

    monkeypatch.setattr(session, "_start_head", reuse_head)


def tokens(project, output):
    return [record["tokens"] for record in project.samples(output)]


def assert_like_one_process(project, *settings, output="run"):
    project.train(*settings, "output=alone")
    assert tokens(project, output) == tokens(project, "alone")
    assert relative_error(project.saved(output, "exp_avg"), project.saved("alone", "exp_avg")) < 1e-5
    for actual, expected in zip(*(project.lines(f"{run}/metrics.jsonl") for run in (output, "alone")), strict=True):
        keys = [key for key in expected if not key.startswith("time/") and key != "logprob_gap"]
        assert {key: actual[key] for key in keys} == pytest.approx({key: expected[key] for key in keys}, 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("workers", "sizes"),
    [
        (["train.workers=1", "rollout.workers=2"], ["train.prompts_per_step=5", "rollout.samples_per_prompt=7"]),
        (["train.workers=2"], ["train.prompts_per_update=1", "train.micro_batch_tokens=12", "algorithm.kl_coef=0.1"]),
        (["train.workers=3"], ["train.prompts_per_step=1", "rollout.samples_per_prompt=2"]),
    ],
)
def test_any_number_of_workers_gives_the_same_samples_and_gradient(project, workers, sizes, shared_ray):
    settings = GRADIENT, "train.lr=1e-6", "data.eval=test.jsonl", *sizes
    project.train(*settings, *workers)
    assert_like_one_process(project, *settings)


def test_a_cancelled_request_is_cancelled_on_its_worker(project, monkeypatch, shared_ray):
    generate, result = RemoteReplica.generate, RemoteWorker.result
    outcomes = []

    async def generate_after_a_cancelled_request(replica, request):
        monkeypatch.setattr(RemoteReplica, "generate", generate)
        object_refs = []
        with monkeypatch.context() as spying:
            spying.setattr(RemoteWorker, "result", lambda self, ref: object_refs.append(ref) or result(self, ref))
            task = asyncio.create_task(generate(replica, replace(request, num_samples=10_000)))
            await asyncio.sleep(0.3)
        task.cancel()
        outcomes.extend(await asyncio.gather(task, *object_refs, return_exceptions=True))
        return await generate(replica, request)

    monkeypatch.setattr(RemoteReplica, "generate", generate_after_a_cancelled_request)
    project.train("rollout.workers=1", "train.steps=1", "train.prompts_per_step=1")
    assert len(outcomes) == 2 and "TaskCancelledError" in type(outcomes[1]).__name__


def test_a_run_moves_from_three_workers_to_one_and_back(project, shared_ray):
    configure(project, GRADIENT, "algorithm.kl_coef=0.1", f"model.path={save_tiny(project.path / 'm', 'llama-tied')}")
    for steps, workers in ((1, 3), (2, 1), (3, 3)):
        run = project.train(f"train.steps={steps}", f"train.workers={workers}")
    project.assert_each_draw_trained_once("run")
    project.train("train.steps=3", "output=alone")
    assert tokens(project, "run") == tokens(project, "alone")
    assert relative_error(project.saved("run", "exp_avg_sq"), project.saved("alone", "exp_avg_sq")) < 1e-4
    start = flat_weights(tiny_model("llama-tied"))
    actual, expected = (AutoModelForCausalLM.from_pretrained(f"{output}/model") for output in ("run", "alone"))
    assert relative_error(flat_weights(actual) - start, flat_weights(expected) - start) < 1e-2
    assert actual.lm_head.weight is actual.model.embed_tokens.weight
    assert actual.generation_config.eos_token_id == expected.generation_config.eos_token_id
    assert AutoTokenizer.from_pretrained(run.model_path).chat_template == CHAT_TEMPLATE


def test_a_branch_starts_on_another_number_of_workers(project, shared_ray):
    configure(project, GRADIENT, "algorithm.name=ppo", "algorithm.kl_coef=0.1", "checkpoint.every=1")
    project.train("output=parent")
    project.train("train.workers=2", branch_from="parent:1")
    assert tokens(project, "run") == tokens(project, "parent")[8:]
    assert relative_error(project.saved("run", "exp_avg_sq"), project.saved("parent", "exp_avg_sq")) < 1e-4


def test_the_ranks_of_a_later_stage_begin_with_the_checkpoints_weights(project, shared_ray):
    save_tiny("teacher", seed=1)
    project.train("output=parent", "algorithm.name=distill", "teacher.path=teacher")
    configure(project, GRADIENT, "algorithm.name=ppo", "algorithm.kl_coef=0.1")
    project.train("train.workers=2", branch_from="parent")
    assert_like_one_process(project, "model.path=parent/model")


TWO_NODES = """
import time
from ray.cluster_utils import Cluster

cluster = Cluster()
options = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "dashboard_agent_listen_port": 0}
cluster.add_node(num_cpus=2, **options)
cluster.add_node(num_cpus=1, **options)
print("ready at", cluster.address, flush=True)
time.sleep(600)
"""


@pytest.fixture
def two_nodes(monkeypatch, warm_start):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    home, env = session.private_home()
    process = ManagedProcess(
        [sys.executable, "-c", TWO_NODES], env | {"RAY_TMPDIR": str(home)}, home / "log", scratch=home
    )
    try:
        while not (ready := re.search(r"ready at (\S+)", log := process.log_tail())):
            assert process.exit_status is None, log
            time.sleep(0.1)
        yield ready[1]
    finally:
        process.stop()
        monkeypatch.undo()


def test_joining_a_cluster_of_two_nodes(project, two_nodes, monkeypatch):
    with pytest.raises(InputError, match=r"train\.workers=4: the run needs 4 CPUs, and the Ray cluster has 3 of 3"):
        project.train("train.workers=4", f"cluster.address={two_nodes}")

    nodes, start = set(), RayWorkerGroup.start

    async def record_nodes(worker_group, spec):
        import ray

        nodes.update(ray.util.placement_group_table(worker_group._ray_context.group)["bundles_to_node_id"].values())
        await start(worker_group, spec)

    async def check_model_and_export(manager, export=CheckpointManager.export):
        if manager.config.checkpoint.save_model:  # workers that restart would load the user's model again
            assert Path("run/checkpoints/step-000001/model").exists()  # noqa: ASYNC240
            assert torch.equal(flat_weights(model), flat_weights(tiny_model()))
        return await export(manager)

    # Neither the model nor the reward is in any file that a node could read.
    objects = {"tokenizer": tiny_tokenizer(), "reward": lambda completion: len(set(completion))}
    model = tiny_model()
    monkeypatch.setattr(RayWorkerGroup, "start", record_nodes)
    monkeypatch.setenv("RAY_ADDRESS", two_nodes)
    monkeypatch.setattr(CheckpointManager, "export", check_model_and_export)
    run = project.train(GRADIENT, "train={workers: 3, steps: 1}", "checkpoint.save_model=true", model=model, **objects)
    project.train(GRADIENT, "train.steps=1", "output=alone", model=tiny_model(), **objects)
    assert len(nodes) == 2 and tokens(project, "run") == tokens(project, "alone")
    assert relative_error(project.saved("run", "exp_avg"), project.saved("alone", "exp_avg")) < 1e-5
    assert torch.equal(flat_weights(model), flat_weights(AutoModelForCausalLM.from_pretrained(run.model_path)))
    assert not torch.equal(flat_weights(model), flat_weights(tiny_model()))


def test_training_from_inside_a_ray_actor(project, shared_ray):
    class Caller:
        def train(self, folder):
            async def length(completion):
                return len(completion)

            os.chdir(folder)
            run = rollgrove.train("config.yaml", ["reward.workers=1"], reward=[length, "rewards.py:digits"])
            return run.summary

    with session.private_ray(1, [], lambda *_: None):
        import ray

        actor = ray.remote(Caller).remote()
        summary = ray.get(actor.train.remote(str(project.path)))
    assert (summary["steps"], summary["failed_rewards"]) == (2, 0)


def send_signals(monkeypatch, owner, method, signums, choose_worker):
    """Send `signums[n]` to the worker that `choose_worker` returns, before the n-th call of `method` that has one."""
    original, calls = getattr(owner, method), iter(range(1, 10**6))

    async def signal_and_call(self, *arguments):
        if (remote := choose_worker(self, *arguments)) and (signum := signums.get(next(calls))):
            os.kill((await remote.actor.locate.remote())[1], signum)
        return await original(self, *arguments)

    monkeypatch.setattr(owner, method, signal_and_call)


def lost_workers(project):
    return [record["message"] for record in project.lines("run/warnings.jsonl") if record["kind"] == "worker_lost"]


@pytest.mark.parametrize("during", ["generate", "load_weights"])
def test_a_sampler_that_dies_and_then_freezes_is_replaced(project, monkeypatch, during, shared_ray):
    signums = {"generate": {4, 12}, "load_weights": {2, 5}}[during]
    signums = dict(zip(sorted(signums), (signal.SIGKILL, signal.SIGSTOP), strict=True))
    send_signals(monkeypatch, RemoteReplica, "call", signums, lambda self, method, *_: method == during and self.remote)
    project.train("train.steps=6", "rollout={workers: 1, max_staleness: 1}", "cluster.timeout_s=8")
    died, froze = lost_workers(project)
    assert "sampler 0 (process" in died and "died" in died and "frozen" in froze
    project.assert_each_draw_trained_once("run")


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_restarts_the_run_from_its_checkpoint(project, monkeypatch, signum, shared_ray):
    send_signals(monkeypatch, RayWorkerGroup, "scatter", {4: signum}, lambda worker_group, *_: worker_group.ranks[1])
    settings = GRADIENT, "train={steps: 5, lr: 1e-6}", "checkpoint.every=2"
    project.train(*settings, "train.workers=2", "cluster.timeout_s=8")
    (message,) = lost_workers(project)
    assert "learner rank 1" in message and "checkpoint of step 2" in message
    project.assert_each_draw_trained_once("run")
    assert_like_one_process(project, *settings)


def test_restarts_are_bounded(project, monkeypatch, warm_start):
    send_signals(
        monkeypatch,
        RayWorkerGroup,
        "scatter",
        dict.fromkeys((1, 2), signal.SIGKILL),
        lambda worker_group, *_: worker_group.ranks[0],
    )
    with pytest.raises(RunError, match=r"learner rank 0 .* died .* had 1 restart, .*cluster\.max_restarts"):
        project.train("rollout.workers=1", "cluster.max_restarts=1")
    assert json.loads((project.path / "run/summary.json").read_text())["stop_reason"] == "failed"
    assert list(project.path.glob("run/logs/ray-worker-*.log"))
    outcome = reported_outcome("run")
    assert (outcome["status"], outcome["step"], outcome["checkpointStep"]) == ("failed", 1, None)
    assert re.match(r"RunError: learner rank 0 .* died .* had 1 restart", outcome["error"])


def test_an_error_in_one_rank_arrives_as_one_cause(project, monkeypatch, shared_ray):
    train = LearnerWorker.train

    def failing(worker, batch, step_params):
        if worker._sharding.rank == 1:
            raise KeyError("injected")
        return train(worker, batch, step_params)

    monkeypatch.setattr(LearnerWorker, "train", failing)
    with pytest.raises(RunError, match=r"^learner rank 1 .* failed: KeyError: 'injected'\n") as caught:
        project.train("train.workers=2")
    assert "in failing" in str(caught.value) and len(str(caught.value).splitlines()) < 15
    outcome = reported_outcome("run")
    assert (outcome["status"], outcome["step"], outcome["phase"]) == ("failed", 1, "training")
    assert "learner rank 1" in outcome["error"] and "in failing" in outcome["traceback"]


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_the_driver_or_leaves_loopback(project, signum, warm_start):
    configure(project, "train={steps: 40, workers: 2}", "rollout={workers: 1, max_staleness: 2}", "checkpoint.every=2")
    command = [sys.executable, "-m", "rollgrove", "train", "config.yaml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as driver:
        next(line for line in driver.stdout if line.startswith("step  5/"))
        processes = warm_start.process_tree(psutil.Process(driver.pid))
        sockets = [conn for process in processes if process.is_running() for conn in process.net_connections()]
        warm_start.program_of(driver).send_signal(signum)
        errors = driver.communicate(timeout=120)[1]
    assert len(processes) > 6 and not still_running(processes) and "Traceback" not in errors
    assert driver.returncode == (-signum if signum == signal.SIGKILL else 128 + signum)
    addresses = {ipaddress.ip_address(end.ip) for conn in sockets for end in (conn.laddr, conn.raddr) if end}
    assert addresses and all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses)
    assert max(project.path.glob("run/checkpoints/*")).name >= "step-000004"
    project.train("train.workers=1", "rollout.workers=0")
    project.assert_each_draw_trained_once("run")


def test_plain_errors_before_ray_starts(project, monkeypatch):
    with pytest.raises(InputError, match=r"Ray cluster at 127\.0\.0\.1:\d+ can't be joined"), closed_port() as port:
        project.train(f"cluster.address=127.0.0.1:{port}")
    with pytest.raises(InputError, match="one of the cluster's nodes"):
        project.train("cluster.address=ray://127.0.0.1:10001")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"train\.workers needs the `ray` extra.*pip install .ray>="):
        run_preflight(rollgrove.load_config("config.yaml", ["train.workers=2"]), UserObjects())


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("workers", ["train.workers=2", "rollout={workers: 1, max_staleness: 1}"])
def test_it_learns_on_two_gpus(project, workers):
    run = project.train("model.device=cuda", "train={steps: 30, lr: 5e-3}", workers)
    assert run.metrics[-1]["reward/mean"] > 0.8


def test_lora_a_critic_and_episodes_on_ranks_and_a_sampler(project, shared_ray):
    settings = GRADIENT, "train.lr=1e-6", "model.lora.rank=2", "algorithm={name: ppo, kl_coef: 0.1}", "critic.lr=1e-7"
    settings += "episode.environment=support.episodes:Chatty", "rollout.max_new_tokens=80", "reward=null"
    project.train(*settings, "train.steps=1", "train.workers=2", "rollout.workers=1")
    run = project.train(*settings, "train.workers=2")
    project.train(*settings, "output=alone")
    assert tokens(project, "run") == tokens(project, "alone") and run.adapter_path.exists()
    assert relative_error(project.saved("run", "exp_avg"), project.saved("alone", "exp_avg")) < 1e-4
    assert torch.allclose(project.weights("run"), project.weights("alone"), atol=1e-5)


def test_an_agents_branches_on_ranks_and_a_sampler(project, shared_ray):
    # GSPO's loss needs all branches of an episode, and these micro-batches are too small for them.
    settings = GRADIENT, "train={steps: 1, lr: 1e-6, prompts_per_update: 1, micro_batch_tokens: 40}", *FORKING
    run = project.train(*settings, "algorithm.name=gspo", "train.workers=2", "rollout.workers=1")
    assert run.metrics[0]["episode/forks"] == 2 and run.metrics[0]["logprob_gap"] < 1e-4
    assert_like_one_process(project, *settings, "algorithm.name=gspo")


def test_the_check_of_the_kernels_runs_on_a_worker(project, shared_ray):
    class Check:
        def __init__(self, fails):
            self.fails = fails

        def run(self):
            if self.fails:
                raise ValueError("planted")
            return {"process": os.getpid()}

    with open_ray_context(
        run_preflight(rollgrove.load_config("config.yaml", ["train.workers=2"]), UserObjects()), Console(0)
    ) as ray_context:
        assert ray_context.check_kernels(Check(fails=False))["process"] != os.getpid()
        with pytest.raises(RunError, match="GPU kernels failed on a worker: ValueError: planted"):
            ray_context.check_kernels(Check(fails=True))
