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
        """Train in this process, with config.yaml."""
        return rollgrove.train("config.yaml", overrides, **objects)

    def command(self, *arguments, **options):
        """Run the `rollgrove` command in a new process."""
        return subprocess.run(
            [sys.executable, "-m", "rollgrove", *arguments], capture_output=True, text=True, **options
        )

    def write_rows(self, name, rows):
        (self.path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def lines(self, name):
        """Return the records of a JSONL file."""
        return [json.loads(line) for line in (self.path / name).read_text().splitlines()]

    def metrics_without_timings(self, output):
        """Return a run's metrics records without the timings, which differ from run to run."""
        records = self.lines(f"{output}/metrics.jsonl")
        return [{key: value for key, value in record.items() if not key.startswith("time/")} for record in records]

    def samples(self, output):
        """Return the logged training samples of all steps."""
        return [sample for path in sorted(self.path.glob(f"{output}/rollouts/*")) for sample in self.lines(path)]

    def assert_each_draw_trained_once(self, output):
        """Check that the run has trained exactly the prompt draws of its plan, in order."""
        config = rollgrove.load_config(f"{output}/config.yaml")
        plan = Plan(config, json.loads((self.path / output / "run.json").read_text())["plan"]["prompts"])
        steps = range(1, plan.steps + 1)

        trained = [(sample["step"], sample["row_index"]) for sample in self.samples(output) if sample["sample"] == 0]
        assert trained == [(step, draw.prompt_index) for step in steps for draw in plan.prompt_draws(step)]
        assert [record["step"] for record in self.lines(f"{output}/metrics.jsonl") if record["step"]] == list(steps)

        # The optimizer's own step counter is independent of the logs.
        num_updates = sum(len(plan.split_into_updates(plan.prompt_draws(step))) for step in steps)
        assert set(self.saved(output, "step").tolist()) == {num_updates}

    def saved(self, output, kind):
        """Return the latest checkpoint's tensors whose names start with `kind/`, concatenated into one vector."""
        folder = max(self.path.glob(f"{output}/checkpoints/step-*"))
        tensors = {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
        return torch.cat([tensors[name].flatten() for name in sorted(tensors) if name.startswith(f"{kind}/")])

    def weights(self, output):
        """Return the exported model's weights, concatenated into one vector."""
        tensors = load_file(self.path / output / "model" / "model.safetensors")
        return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def invoke(*arguments):
    """Run the `rollgrove` command in this process."""
    return CliRunner().invoke(cli.app, arguments)


def configure(project, *overrides):
    """Write the overrides into the project's config.yaml."""
    config = rollgrove.load_config("config.yaml", overrides)
    (project.path / "config.yaml").write_text(dump_yaml(config.model_dump(mode="json")))


def assert_same_run(project, output, unbroken="unbroken"):
    """Check that a resumed run has the same weights, metrics and samples as one that was never interrupted."""
    assert torch.equal(project.weights(output), project.weights(unbroken))
    assert project.metrics_without_timings(output) == project.metrics_without_timings(unbroken)
    for kind in ("rollouts", "eval"):
        resumed_files, unbroken_files = (
            {p.name: p.read_text() for p in (project.path / run / kind).glob("*")} for run in (output, unbroken)
        )
        assert resumed_files == unbroken_files
    assert not list((project.path / output).rglob("*.scrap"))


def signal_at(monkeypatch, owner, method, call, signum=signal.SIGTERM):
    """Send this process a signal at the start of call number `call` of the method."""
    original = getattr(owner, method)
    calls = itertools.count(1)

    def signalling(*arguments):
        if next(calls) == call:
            os.kill(os.getpid(), signum)
            time.sleep(0.25)
        return original(*arguments)

    monkeypatch.setattr(owner, method, signalling)


def skew_the_sampler(monkeypatch, by):
    """Make the sampler report log-probs that are too low by `by` times the weight version."""
    append = requests.SampleState.append
    monkeypatch.setattr(
        requests.SampleState, "append", lambda self, token, p, version: append(self, token, p - by * version, version)
    )
