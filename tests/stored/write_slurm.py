"""Writes slurm-49cc34d/: one SLURM job with two runs, whose rewards are Python objects that differ in a closure.

Run it with commit 49cc34d's source on PYTHONPATH. The tests call `train_job` again, as the requeued job.
"""

import json
import os
import shutil
from pathlib import Path

from transformers import AutoModelForCausalLM

import rollgrove

SETTINGS = {
    "model": {"device": "cpu"},
    "reward": {"workers": 0},
    "rollout": {"samples_per_prompt": 4, "max_new_tokens": 4},
    "train": {"prompts_per_step": 2, "lr": 1e-3},
}


def make_reward(weight):
    def digits(completion):
        return weight * sum(map(str.isdigit, completion))

    return digits


def train_job(steps):
    """Train both runs in the working directory, which has the model `start`. Return the names of their folders."""
    rows = [{"prompt": f"{number}+1="} for number in range(4)]
    names = []
    for weight in (1, 2):
        model = AutoModelForCausalLM.from_pretrained("start")
        run = rollgrove.train(SETTINGS, {"train.steps": steps}, model=model, data=rows, reward=make_reward(weight))
        names.append(run.path.name)
    return names


if __name__ == "__main__":
    import tempfile

    stored = Path(__file__).absolute().parent
    os.environ["SLURM_JOB_ID"] = "42"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        shutil.copytree(stored / "49cc34d/start", "start")
        Path("folders.json").write_text(json.dumps(train_job(steps=1)) + "\n")
        not_needed = shutil.ignore_patterns("start", "model", "report.html", "logs", "rollouts", ".lock")
        shutil.copytree(folder, stored / "slurm-49cc34d", ignore=not_needed)
