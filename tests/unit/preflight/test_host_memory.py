"""The plan refuses what the host can't hold, and error messages advise only settings that exist."""

import ast
import re
import resource
from pathlib import Path

import pytest
from support.components import config_with
from support.project import invoke

import rollgrove
from rollgrove import InputError
from rollgrove.config.keys import FIELDS, SECTIONS
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight import host_memory


@pytest.fixture(autouse=True)
def sixteen_gigabytes(monkeypatch):
    monkeypatch.setattr(host_memory, "free_host_memory", lambda: 16 * 10**9)


def check(*overrides, prompts=10**7):
    return host_memory.check_training_host_memory(Plan(config_with(overrides), prompts), 100, starts_ray=True)


@pytest.mark.parametrize(
    "overrides",
    [
        ["rollout.samples_per_prompt=1000000000"],
        [f"rollout.samples_per_prompt={10**400}"],
        ["train.prompts_per_step=10000000"],
        ["ttrl.votes_per_prompt=1000000000"],
        ["eval.samples_per_prompt=1000000", "eval.temperature=1"],
        ["rollout.max_staleness=10000000", "train.steps=10000000"],
        ["reward.workers=100000"],
        ["train.workers=100000"],
        ["rollout.workers=100000"],
        ["rollout.workers=100000", "rollout.engine=vllm"],
        ["train.passes=1000000000"],
        [f"train.steps={10**400}", f"rollout.max_staleness={10**400}"],
        [f"train.epochs={10**20}"],
    ],
    ids=lambda overrides: overrides[0][:40],
)
def test_a_value_that_cannot_fit_is_named(overrides):
    with pytest.raises(InputError, match=re.escape(overrides[0])):
        check(*overrides)


def test_what_may_fit_gets_at_most_a_notice():
    assert check("train.prompts_per_step=1000000000", prompts=100).notices() == []
    assert "train.steps=1000000000" in check("train.steps=1000000000").notices()[0]
    long_run = ["train.prompts_per_step=512", "rollout.samples_per_prompt=16", "rollout.max_new_tokens=32768"]
    assert "8,192 samples" in check(*long_run).notices()[0]


def test_a_large_run_on_a_cluster_can_be_planned_on_a_small_machine(monkeypatch):
    monkeypatch.setattr(host_memory, "free_host_memory", lambda: 2 * 10**9)
    sizes = ["train.prompts_per_step=1536", "rollout.samples_per_prompt=64", "rollout.max_new_tokens=32768"]
    plan = Plan(config_with([*sizes, "train.workers=512", "rollout.workers=512", "rollout.max_staleness=2"]), 10**6)
    assert "294,912 samples" in host_memory.check_training_host_memory(plan, 30_000, starts_ray=False).notices()[0]


def test_reward_workers_need_open_files(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, 256))
    with pytest.raises(InputError, match="ulimit -n"):
        check("reward.workers=250")


def test_the_commands_count_the_host(project):
    assert "host: up to" in invoke("plan", "config.yaml").stdout
    for command in ("plan", "eval"):
        result = invoke(command, "config.yaml", "reward.workers=100000")
        assert result.exit_code == 2 and "host memory" in result.stderr


def test_messages_name_only_keys_that_exist():
    package = Path(rollgrove.__file__).parent
    key = re.compile(rf"(?<![\w./-])(?:{'|'.join(SECTIONS)})\.[a-z_.]*[a-z_]")
    named = set()
    for path in set(package.rglob("*.py")) - set(package.glob("compat/verl/*.py")):  # verl's messages have verl's keys
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and " " in str(node.value) and node not in docstrings:
                named.update(key.findall(str(node.value)))
    assert "train.steps" in named
    assert {name for name in named - FIELDS.keys() if not name.startswith("model.safetensors")} == set()
