"""Writes slurm-tools-49cc34d/: a SLURM job with two runs, whose rows have tools and whose rewards are Python objects.

Run it with commit 49cc34d's source on PYTHONPATH. The tests call `train_job` again, as the requeued job.
"""

import contextlib
import json
import os
import runpy
import shutil
import tempfile
from pathlib import Path

import rollgrove

STORED = Path(__file__).absolute().parent
arguments = runpy.run_path(str(STORED / "write_prompt_runs.py"))["arguments"]
make_reward = runpy.run_path(str(STORED / "write_slurm.py"))["make_reward"]


def train_job(steps):
    """Train both runs in the working directory, which has the model `start`. Return the names of their folders."""
    names = []
    for weight in (1, 2):
        settings, objects = arguments("tools")
        objects |= {"reward": make_reward(weight), "eval_data": None}
        names.append(rollgrove.train(None, settings | {"train.steps": steps}, **objects).path.name)
    return names


if __name__ == "__main__":
    os.environ["SLURM_JOB_ID"] = "42"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(STORED / "prompts-49cc34d/start", "start")
        Path("folders.json").write_text(json.dumps(train_job(steps=1)) + "\n")
        not_needed = shutil.ignore_patterns("start", "model", "report.html", "logs", "rollouts", ".lock")
        shutil.copytree(folder, STORED / "slurm-tools-49cc34d", ignore=not_needed)
