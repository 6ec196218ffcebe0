import gc
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import emulated_gpu
import pytest
import torch
import transformers
import yaml
from hypothesis import settings
from safetensors.torch import load_file
from tiny import save_tiny

import rollgrove
from rollgrove.plan import Plan

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
# No test may upload anything, whoever is logged in.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
for name in ("MLFLOW_TRACKING_URI", "TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL"):
    os.environ.pop(name, None)
os.environ["COLUMNS"] = "400"  # or plans would be wrapped within the phrases that tests look for

REWARDS = """
def digits(completion):
    return sum(map(str.isdigit, completion)) / max(1, len(completion))
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the tests that make whole runs, only those of the basics are quick."""
    for item in items:
        basic = item.path.stem in ("test_training", "test_cli", "test_data")
        if "project" in item.fixturenames and not basic:
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk through all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device. `make test-gpu` emulates one")


@pytest.fixture
def quick_kernels():
    """On the emulated GPU, torch references in place of Triton's slow interpreter. A real GPU runs the kernels."""
    if not emulated_gpu.active:
        yield
        return
    from emulated_gpu.stand_ins import references_for_kernels

    with references_for_kernels():
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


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
        assert visits == [(step, visit.prompt) for step in steps for visit in plan.visits(step)]
        assert [line["step"] for line in self.lines(f"{output}/metrics.jsonl") if line["step"]] == list(steps)
        # The optimizer counts for itself.
        assert set(self.saved(output, "step").tolist()) == {sum(len(plan.updates(plan.visits(s))) for s in steps)}

    def saved(self, output, kind):
        """Of the latest checkpoint, end to end."""
        folder = max(self.path.glob(f"{output}/checkpoints/step-*"))
        tensors = {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
        return torch.cat([tensors[name].flatten() for name in sorted(tensors) if name.startswith(f"{kind}/")])

    def weights(self, output):
        tensors = load_file(self.path / output / "model" / "model.safetensors")
        return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.fixture
def project(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    project = Project(tmp_path)
    rows = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a in (1, 12, 345, 6789) for b in (2, 30, 4)]
    project.write_rows("train.jsonl", rows[:6])
    project.write_rows("test.jsonl", rows[6:11])
    (tmp_path / "rewards.py").write_text(REWARDS)
    config = {
        "output": "run",
        "model": {"path": str(model_folder), "device": "cpu"},
        "data": {"train": "train.jsonl"},
        "reward": {"functions": ["rewards.py:digits"], "workers": 0},
        "rollout": {"samples_per_prompt": 4, "max_new_tokens": 6},
        "train": {"steps": 2, "prompts_per_step": 2, "lr": 1e-3},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    return project
