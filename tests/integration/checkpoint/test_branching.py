"""`train --from`: a new run that goes on from another run's checkpoint."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support.models import save_tiny
from support.project import invoke

import rollgrove
from rollgrove import InputError, RunError
from rollgrove.config.yaml_text import dump_yaml
from rollgrove.runs import branching

METHODS = {
    "ppo": ["algorithm.name=ppo", "critic.warmup_steps=1"],
    "lora-kl": ["model.lora.rank=2", "algorithm={kl_coef: 0.1, kl_target: 0.001, kl_horizon: 8}"],
    "full-kl": ["algorithm.kl_coef=0.1", "train.schedule=cosine"],
}


def train_parent(project, *overrides, steps=4):
    settings = ["output=parent", f"train.steps={steps}", "checkpoint={every: 2, keep: null}", *overrides]
    Path("config.yaml").write_text(dump_yaml(rollgrove.load_config("config.yaml", settings).for_saving()))
    return project.train()


def branch(project, *overrides, source="parent:2", output="branch", **objects):
    return project.train(f"output={output}", *overrides, branch_from=source, **objects)


def plan(*overrides, source="parent:2"):
    result = invoke("plan", "config.yaml", "output=branch", "--from", source, *overrides)
    assert result.exit_code == 0, result.output
    return result.stdout


def rows_by_step(project, output):
    rows = {}
    for sample in project.samples(output):
        if sample["sample"] == 0:
            rows.setdefault(sample["step"], []).append(sample["row_index"])
    return rows


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in Path(folder).rglob("*")}


@pytest.mark.parametrize("method", METHODS)
def test_an_unchanged_branch_equals_its_parent_and_another_rate_differs_after_the_same_samples(project, method):
    train_parent(project, *METHODS[method])
    before = snapshot("parent")

    branch(project, output="same")
    for kind in ("weight", "exp_avg", "exp_avg_sq", "step"):
        assert torch.equal(project.saved("same", kind), project.saved("parent", kind))
    assert torch.equal(project.weights("same"), project.weights("parent"))
    assert project.metrics_without_timings("same") == project.metrics_without_timings("parent")

    branch(project, "train.lr=1e-4", output="slower")
    assert project.lines("slower/rollouts/step-000003.jsonl") == project.lines("parent/rollouts/step-000003.jsonl")
    assert not torch.equal(project.weights("slower"), project.weights("parent"))
    assert snapshot("parent") == before


def test_a_branch_records_its_parent_and_counts_only_its_own_steps(project):
    parent = train_parent(project, "data.eval=test.jsonl", "eval.every=1")
    result = invoke("train", "parent", "--from", "parent:2", "output=branch", "train.lr=1e-4", "train.steps=3")

    assert result.exit_code == 0, result.output
    for phrase in (
        "1 step more, up to step 3, 2 prompts in total",
        f"from {parent.path}, after step 2",
        "the data goes on in epoch 1, at prompt 5 of 6",
        "the learning rate goes from 0.001 in step 2 to 0.0001 in step 3",
        "changed: train.lr was 0.001 and is now 0.0001",
        "Finished 1 step in",
    ):
        assert phrase in result.stdout
    assert "takes the settings, not the weights" not in result.stdout
    assert json.loads(Path("branch/run.json").read_text())["parent"]["path"] == str(parent.path)
    summary = json.loads(Path("branch/summary.json").read_text())
    assert summary["parent"] == {"path": str(parent.path), "step": 2}
    assert (summary["steps"], summary["samples"]) == (3, 8)
    assert summary["eval_reward_before"] == parent.metrics[2]["eval/reward"]
    assert [record["step"] for record in project.lines("branch/metrics.jsonl")] == [0, 1, 2, 3]
    assert len(list(Path("branch/eval").glob("step-00000?.jsonl"))) == 4


def test_a_branch_resumes_with_or_without_its_parent(project):
    train_parent(project, steps=2)
    changes = ["train.prompts_per_step=1", "algorithm.name=ppo", "critic.warmup_steps=2"]
    branch(project, *changes, "train.steps=6", output="unbroken")

    branch(project, *changes, "train.steps=3")
    project.train("train.steps=4")  # `--from parent` would now mean step 4
    branch(project, *changes, "train.steps=4", source="parent")
    shutil.rmtree("parent")
    branch(project, *changes, "train.steps=5")
    rollgrove.train("branch", ["train.steps=6"])

    assert torch.equal(project.weights("branch"), project.weights("unbroken"))
    assert project.metrics_without_timings("branch") == project.metrics_without_timings("unbroken")


def test_the_data_goes_on_with_another_batch_size_and_in_a_branch_of_a_branch(project):
    train_parent(project, "data.shuffle=false", steps=2)
    branch(project, "train.prompts_per_step=5", "train.epochs=2", "data.system_prompt=1")
    assert rows_by_step(project, "branch") == {3: [4, 5], 4: [0, 1, 2, 3, 4], 5: [5]}

    branch(project, "train.steps=6", source="branch:4", output="second")
    assert rows_by_step(project, "second") == {5: [5], 6: [0, 1]}


def test_the_data_goes_on_if_a_new_setting_only_reads_the_same_rows_differently(project):
    train_parent(project, "data.shuffle=false", steps=2)
    for changes in (
        ["reward.functions=exact"],  # The parent's reward does not take the answer.
        ["reward.functions=exact", "ttrl.votes_per_prompt=4"],
        ["data.prompt_template=1+{prompt}"],
    ):
        assert "the data goes on in epoch 1, at prompt 5 of 6" in plan("train.steps=3", *changes)

    rows = project.lines("train.jsonl")
    branch(project, "train.steps=3", "data.system_prompt=1", data=rows)
    assert rows_by_step(project, "branch") == {3: [4, 5]}

    shutil.rmtree("branch")
    project.write_rows("train.jsonl", rows[::-1])
    assert "the training data is new" in plan("train.steps=3", "data.system_prompt=1")


def test_a_branch_compares_votes_with_its_parents_only_if_it_has_the_same_extractor(project):
    Path("votes.py").write_text("def one(completion): return '1'\ndef two(completion): return '2'")
    ttrl = "ttrl={votes_per_prompt: 4, extractor: 'votes.py:one'}"
    train_parent(project, ttrl, "reward.functions=exact", "train.prompts_per_step=6", steps=2)

    assert branch(project, "train.steps=3", output="same").metrics[-1]["ttrl/vote_moved"] == 0
    assert branch(project, "train.steps=3", "ttrl.extractor=votes.py:two").metrics[-1].get("ttrl/vote_moved") is None


def test_new_data_starts_at_its_first_row_and_a_new_reward_is_evaluated_first(project):
    train_parent(project, "data.shuffle=false", "data.eval=test.jsonl", steps=2)
    changes = ["data.train=test.jsonl", "train.epochs=1"]
    text = plan(*changes)
    assert "the training data is new, and starts at its first row" in text and "changed: the training data" in text
    assert not Path("branch").exists()

    run = branch(project, *changes, reward=lambda completion: 10 + len(set(completion)))
    assert rows_by_step(project, "branch") == {3: [0, 1], 4: [2, 3], 5: [4]}
    assert run.summary["eval_reward_before"] >= 10


def test_a_new_kl_coefficient_replaces_the_parents_and_the_reference_is_still_the_first_model(project):
    train_parent(project, "model.lora.rank=2", "algorithm.kl_coef=0.1", "train.lr=1e-2", steps=2)
    run = branch(project, "algorithm.kl_coef=0.5", "seed=7", "model.lora.alpha=4", "train.steps=3")
    assert run.metrics[-1]["kl_coef"] == 0.5
    assert run.metrics[-1]["kl"] > 1e-6  # it would be 0 if the reference were the checkpoint


def test_a_branch_may_add_a_critic_and_drop_it_again(project):
    train_parent(project, steps=2)
    changes = ["algorithm.name=ppo", "critic.warmup_steps=1", "train.steps=3"]
    assert "the critic is new" in plan(*changes)
    branch(project, *changes)
    assert torch.equal(project.weights("branch"), project.weights("parent"))  # the warm-up counts from the branch
    assert set(project.saved("branch", "step/critic").tolist()) == {1}

    branch(project, "train.steps=4", source="branch", output="second")
    assert set(project.saved("second", "step").tolist()) == {3}


def test_a_branch_may_turn_on_ttrl_and_asynchronous_sampling(project):
    train_parent(project, steps=2)
    changes = ["ttrl.votes_per_prompt=4", "reward.functions=exact", "rollout.max_staleness=1", "train.steps=4"]
    run = branch(project, *changes, extractor=lambda completion: completion[:1])
    assert [record["step"] for record in run.metrics if "ttrl/majority_ratio" in record] == [3, 4]


def test_bad_branches_are_refused_before_anything_is_written(project, monkeypatch):
    train_parent(project, "model.lora.rank=2")
    branch(project, "train.steps=3", output="taken")
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("keep")
    other_model = save_tiny(project.path / "other")
    before = snapshot(".")

    for overrides, source, message in [
        ([f"model.path={other_model}"], "parent:2", "must have the model of its parent.*model.path was"),
        (["model.overrides={rms_norm_eps: 0.1}"], "parent:2", "model.overrides was"),
        (["model.lora.rank=4"], "parent:2", "model.lora.rank was 2 and is now 4"),
        (["model.lora.targets=[q_proj]"], "parent:2", "model.lora.targets was"),
        (["model.lora=null"], "parent:2", "model.lora was on and is now off"),
        ([], "parent:3", "no checkpoint of step 3. Saved steps: 2, 4"),
        ([], "nowhere:2", "is not the folder of a run"),
        ([], "parent", "would train nothing.*train.steps=14 for 10 more"),
        (["train.epochs=1"], "parent:4", "would train nothing"),
        (["output=parent"], "parent:2", "never writes into its parent"),
        (["output=parent/inner"], "parent:2", "never writes into its parent"),
        (["output=parent"], "taken", "already holds another run"),
        (["output=taken", "train.steps=6"], "parent:4", "already holds a branch of .*parent:2"),
        (["output=taken", "train.lr=1"], "parent:2", "holds a different experiment: train.lr"),
        (["output=notes"], "parent:2", "holds files that are not a rollgrove run"),
    ]:
        with pytest.raises(InputError, match=message):
            branch(project, *overrides, source=source)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    with pytest.raises(InputError, match="Under SLURM a branch needs one"):
        branch(project, "output=null")
    assert snapshot(".") == before


def test_settings_that_a_branch_can_no_longer_apply_get_a_notice(project):
    train_parent(project, "algorithm.name=ppo", steps=2)
    shutil.copy("train.jsonl", "parent")
    text = plan("train={steps: 4, warmup_steps: 2}", "critic.warmup_steps=2", "seed=1", "data.train=parent/train.jsonl")
    for phrase in (
        "train.warmup_steps: no effect",
        "critic.warmup_steps: no effect",
        "a new seed can change the order",
        "data.train refers to files in the parent's folder",
    ):
        assert phrase in text
    assert "notice" not in plan("train={steps: 4, warmup_steps: 3}", "critic.warmup_steps=3")


def test_a_branch_that_has_made_no_step_can_start_again(project, monkeypatch):
    train_parent(project)

    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(branching.shutil, "copyfile", fill_the_disk)
        with pytest.raises(RunError, match="Make room on that disk"):
            branch(project)
    with pytest.raises(InputError, match=r"branch without a checkpoint.*--from .*parent:2"):
        rollgrove.train("branch")
    with pytest.raises(RunError, match="ZeroDivisionError"):
        branch(project, "train.steps=6", source="parent:4", reward=lambda completion: 1 / 0)

    branch(project)
    assert torch.equal(project.weights("branch"), project.weights("parent"))
    assert project.metrics_without_timings("branch") == project.metrics_without_timings("parent")
