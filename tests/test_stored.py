"""What earlier releases stored still opens. Nothing under stored/ may ever be changed.

For a new format, `python tests/test_stored.py NAME` adds runs of the present code.
"""

import contextlib
import shutil
import sys
from pathlib import Path

import pytest
from reference import relative_error
from tiny import save_tiny
from transformers import AutoModelForCausalLM

import rollgrove
from rollgrove.reporting.content import run_content
from rollgrove.runs.folder import RunFolder

STORED = Path(__file__).parent / "stored"
SETTINGS = {
    "model": {"device": "cpu"},
    "reward": {"workers": 0},
    "rollout": {"samples_per_prompt": 4, "max_new_tokens": 4},
    "algorithm": {"kl_coef": 0.1},
    "train": {"steps": 2, "prompts_per_step": 2, "lr": 1e-3},
}
# By the name of their folder. Together they store every kind of state.
RUNS = {
    "run": [],
    "parts": ["algorithm.name=ppo", "model.lora.rank=2", "ttrl={votes_per_prompt: 4, extractor: exact}"],
}


def digits(completion):
    return sum(map(str.isdigit, completion))


def agrees(completion, answer):
    return (completion.strip() == answer) + len(completion) / 10


def train(name, config, *overrides):
    """With objects, so that no path is stored."""
    rows = [{"prompt": f"{n}+1=", **({"answer": n + 1} if name == "parts" else {})} for n in range(3)]
    model, reward = AutoModelForCausalLM.from_pretrained("start"), agrees if name == "parts" else digits
    return rollgrove.train(config, overrides, model=model, data=rows, eval_data=rows[:2], reward=reward)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("stored", sorted(STORED.glob("*")), ids=lambda path: path.name)
def test_a_stored_run_reports_and_resumes(stored, name, project):
    shutil.copytree(stored, project.path, dirs_exist_ok=True)
    content, before = run_content(Path(name), 1e6), RunFolder(Path(name)).history()
    assert (content["step"], len(content["groups"]), content["thinned"]) == (2, 7, []) and content["plan"]
    resumed = train(name, f"{name}/config.yaml", "train.steps=4")
    assert resumed.metrics[:3] == before and resumed.summary["steps"] == 4
    unbroken = train(name, SETTINGS, *RUNS[name], "train.steps=4", "output=unbroken")
    assert relative_error(project.saved(name, "exp_avg"), project.saved("unbroken", "exp_avg")) < 1e-3
    for key in ("eval/test_id", "ttrl/revisited"):
        assert resumed.metrics[-1].get(key) == unbroken.metrics[-1].get(key)
    assert resumed.summary["eval_reward_before"] is not None


if __name__ == "__main__":
    (folder := STORED / sys.argv[1]).mkdir(parents=True)
    with contextlib.chdir(folder):
        save_tiny("start", hidden_size=8, intermediate_size=8, num_hidden_layers=1)
        runs = [train(name, SETTINGS, *overrides, f"output={name}") for name, overrides in RUNS.items()]
    for run in runs:
        for product in (run.model_path, run.adapter_path):
            shutil.rmtree(product, ignore_errors=True)
        for path in (run.report_path, run.path / ".lock"):
            path.unlink()
        for path in (run.path / "config.yaml", run.path / "run.json"):
            path.write_text(path.read_text().replace(str(run.path), run.path.name))
