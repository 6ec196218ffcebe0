"""The working directory of a whole run, and helpers that configure, interrupt and compare runs."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import rollgrove
from rollgrove import cli
from rollgrove.config.yaml_text import dump_yaml
from rollgrove.plan.training_plan import Plan
from rollgrove.rollout import requests


@dataclass
class Project:
    """A user's working directory: config.yaml, train.jsonl, test.jsonl and rewards.py."""

    path: Path

    def train(self, *overrides, **objects):
        return rollgrove.train("config.yaml", overrides, **objects)

    def command(self, *arguments, **options):
        return subprocess.run(
            [sys.executable, "-m", "rollgrove", *arguments], capture_output=True, text=True, **options
        )

    def write_rows(self, name, rows):
        (self.path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def lines(self, name):
        return [json.loads(line) for line in (self.path / name).read_text().splitlines()]

    def timeless_metrics(self, output):
        lines = self.lines(f"{output}/metrics.jsonl")
        return [{key: value for key, value in line.items() if not key.startswith("time/")} for line in lines]

    def samples(self, output):
        return [line for path in sorted(self.path.glob(f"{output}/rollouts/*")) for line in self.lines(path)]

    def assert_each_visit_trained_once(self, output):
        config = rollgrove.load_config(f"{output}/config.yaml")
        plan = Plan(config, json.loads((self.path / output / "run.json").read_text())["plan"]["prompts"])
        steps = range(1, plan.steps + 1)
        visits = [(line["step"], line["row_index"]) for line in self.samples(output) if line["sample"] == 0]
        assert visits == [(step, visit.prompt_index) for step in steps for visit in plan.prompt_draws(step)]
        assert [line["step"] for line in self.lines(f"{output}/metrics.jsonl") if line["step"]] == list(steps)
        # The optimizer counts for itself.
        assert set(self.saved(output, "step").tolist()) == {
            sum(len(plan.split_into_updates(plan.prompt_draws(s))) for s in steps)
        }

    def saved(self, output, kind):
        """Of the latest checkpoint, end to end."""
        folder = max(self.path.glob(f"{output}/checkpoints/step-*"))
        tensors = {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
        return torch.cat([tensors[name].flatten() for name in sorted(tensors) if name.startswith(f"{kind}/")])

    def weights(self, output):
        tensors = load_file(self.path / output / "model" / "model.safetensors")
        return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def invoke(*arguments):
    return CliRunner().invoke(cli.app, arguments)


def configure(project, *overrides):
    config = rollgrove.load_config("config.yaml", overrides)
    (project.path / "config.yaml").write_text(dump_yaml(config.model_dump(mode="json")))


def assert_same_run(project, output, unbroken="unbroken"):
    assert torch.equal(project.weights(output), project.weights(unbroken))
    assert project.timeless_metrics(output) == project.timeless_metrics(unbroken)
    for kind in ("rollouts", "eval"):
        ours, theirs = (
            {p.name: p.read_text() for p in (project.path / run / kind).glob("*")} for run in (output, unbroken)
        )
        assert ours == theirs
    assert not list((project.path / output).rglob("*.scrap"))


def signal_at(monkeypatch, owner, method, call, signum=signal.SIGTERM):
    original, calls = getattr(owner, method), itertools.count(1)

    def signalling(*arguments):
        if next(calls) == call:
            os.kill(os.getpid(), signum)
            time.sleep(0.25)
        return original(*arguments)

    monkeypatch.setattr(owner, method, signalling)


def skew_the_sampler(monkeypatch, by):
    append = requests.SampleState.append
    monkeypatch.setattr(
        requests.SampleState, "append", lambda self, token, p, version: append(self, token, p - by * version, version)
    )
