import copy
import functools
import json
import pickle
import sys

import pytest
from reasoning_gym import create_dataset
from reasoning_gym.factory import DATASETS
from support.gym import gym_rows, shared_generator  # noqa: F401
from support.project import invoke

import rollgrove
from rollgrove import InputError
from rollgrove.data.dataset import PromptDataset
from rollgrove.data.reasoning_gym.options import REFUSED_TASKS
from rollgrove.rewards import reasoning_gym
from rollgrove.rewards.builtin.gym import audit, graders
from rollgrove.rewards.builtin.gym.reward import _read_question, needs_sandbox
from rollgrove.sandbox import Result, SandboxConfig, SandboxError
from rollgrove.types import Prompt

pytestmark = pytest.mark.slow

TASKS = sorted(DATASETS.keys() - REFUSED_TASKS.keys())
REWARD = "reward.functions=reasoning_gym"


@functools.cache
def row_of(task):
    """Return a task's first row, after it has been stored as a run stores it."""
    dataset = PromptDataset("train")
    dataset.add(Prompt(0, [1], "", None, gym_rows(f"{task}:size=1")[0], []))
    return dataset[0].row


def library_score(row, answer):
    return graders._dataset(row["data_source"], pickle.dumps({})).score_answer(answer, copy.deepcopy(row))


def score(row, answer, **options):
    return reasoning_gym(f"<answer>{answer}</answer>", row, **options)


def test_each_gold_answer_gets_a_full_score_and_nonsense_gets_none(monkeypatch):
    monkeypatch.setattr(graders, "is_safe", lambda task: True)  # these answers are harmless, and sandboxes take time
    without_gold = [task for task in TASKS if row_of(task)["answer"] is None]
    assert without_gold == ["boxnet", "graph_color", "rush_hour"]
    for task in TASKS:
        question = _read_question(row_of(task))
        gold = question.entry["answer"]
        assert gold is None or graders.grade(question, gold, None).score == 1, task
        for nonsense in ("no idea", "nan", "[]", '{"a": 1}'):
            assert graders.grade(question, nonsense, None).score < 1, (task, nonsense)
    coloring = row_of("graph_color")
    assert score(coloring, json.dumps(coloring["metadata"]["possible_answer"]))["acc"] == 1


def test_the_safe_tasks_are_exactly_those_whose_graders_run_no_code():
    events = None

    def hook(event, arguments):  # An audit hook can't be removed, so it is idle outside this test.
        is_eval = event == "compile" and arguments[1] == "<string>"
        if events is not None and (is_eval or event in ("pickle.find_class", "os.system", "subprocess.Popen")):
            events.append(event)

    sys.addaudithook(hook)
    running_code = set()
    for task in TASKS:
        row = row_of(task)
        gold = row["answer"] or "1"
        graders._dataset(task, pickle.dumps({}))
        canaries = ["len('a')", "[len('a')]", "[1, 2]", '["1+1"]', '{"a": "1+1"}', "1+1", "(1+1, 2)", "A=1+1", "P"]
        events = []
        for answer in [*canaries, gold, f"{gold}+0", f"[{gold}]"]:
            graders._grade_here(_read_question(row), answer)
            if events:
                running_code.add(task)
                break
        events = None
    assert len(running_code) == 11 and set(TASKS) - running_code == audit.SAFE_TASKS - REFUSED_TASKS.keys()


def test_no_grader_of_another_release_is_trusted(monkeypatch):
    assert not needs_sandbox(row_of("gcd")) and needs_sandbox(row_of("countdown"))
    monkeypatch.setattr(audit, "AUDITED_VERSION", "0.1.0")
    assert needs_sandbox(row_of("gcd"))


@pytest.mark.parametrize(
    ("task", "wrong_answer"),
    [
        ("coin_flip", lambda gold: "0"),
        ("complex_arithmetic", lambda gold: "nan"),
        ("game_of_life_halting", lambda gold: str(gold != "True")),
        ("number_sorting", lambda gold: json.dumps(["nan"] * len(gold.split(",")))),
        ("puzzle24", lambda gold: "6*4*1*1"),
        ("spell_backward", lambda gold: f"{gold} or not"),
    ],
)
def test_wrong_answers_that_the_library_accepts_score_0(task, wrong_answer, monkeypatch):
    monkeypatch.setattr(graders, "is_safe", lambda task: True)
    rows = gym_rows(f"{task}:size=40") if task in ("coin_flip", "spell_backward") else [row_of(task)]
    row = next(row for row in rows if library_score(row, wrong_answer(row["answer"])) > 0.999)
    assert score(row, wrong_answer(row["answer"]))["score"] == 0


def test_the_sandbox_gives_the_librarys_scores():
    countdown = row_of("countdown")
    assert score(countdown, f"({countdown['answer']})") == {"score": 1, "acc": 1, "has_answer": 1}
    insertion = row_of("string_insertion")
    as_list = repr(list(insertion["answer"]))
    assert score(insertion, as_list)["score"] == library_score(insertion, as_list) == 0.1


def test_an_answer_that_is_code_gains_nothing(tmp_path):
    row = row_of("string_insertion")
    canary = tmp_path / "canary"
    write = f"open({str(canary)!r}, 'w').close()"
    assert score(row, write)["score"] == 0 and not canary.exists()
    library_score(row, write)
    assert canary.exists()

    assert "ended the grader" in score(row, "print('1.0', flush=True) or __import__('os')._exit(0)")["reason"]
    slow = score(row, "__import__('time').sleep(5)", sandbox=SandboxConfig(timeout_s=1.5))
    assert slow["score"] == 0 and "limit on time" in slow["reason"]
    with pytest.raises(SandboxError, match="loading the grader of countdown exceeds"):
        score(row_of("countdown"), "1", sandbox=SandboxConfig(timeout_s=0.01))


def test_a_sandbox_without_the_library_is_a_failure_and_not_a_zero(project, monkeypatch):
    result = Result("", "ModuleNotFoundError: No module named 'reasoning_gym'", 1)
    monkeypatch.setattr(graders, "run_python", lambda *arguments, **options: result)
    with pytest.raises(SandboxError):
        score(row_of("n_queens"), "1")
    with pytest.raises(InputError, match="Install reasoning-gym"):
        project.train(REWARD, "data.train=reasoning-gym:n_queens:size=2")


def test_plan_needs_a_sandbox_only_for_a_task_that_runs_code(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project.path))  # which has no bwrap
    safe = "data.train=reasoning-gym:gcd:size=2"
    unsafe = "data.eval=reasoning-gym:string_insertion:size=2"
    assert invoke("plan", "config.yaml", REWARD, safe).exit_code == 0
    assert invoke("plan", "config.yaml", REWARD, safe, unsafe, "--hardware", "1xH100").exit_code == 0
    with pytest.raises(InputError, match=r"no sandbox can start.*sandbox\.url.*sandbox\.unsafe"):
        project.train(REWARD, safe, unsafe)


ROW = {"question": "40 + 2 =", "answer": "42", "metadata": {"source_dataset": "chain_sum"}}


@pytest.mark.parametrize(
    ("completion", "options", "expected"),
    [
        ("<answer>41</answer> No: <answer>\n42\n</answer>, in <answer> tags.", {}, 1),
        ("<answer>42</answer> No: <answer>41</answer>", {}, 0),
        ("<think><answer>42</answer></think>I don't know.", {}, 0),
        ("<think>41</think> 42.0", {}, 1),
        (r"It is \boxed{42}, since", {"finish_reason": "length"}, 1),
        ("<answer>42", {}, 1),
        ("<answer>42", {"finish_reason": "length"}, 0),
        ("42", {"finish_reason": "length"}, 0),
        ("It is 42", {}, 0.25),
        ("It is 42", {"partial_credit": False}, 0),
        (r"\boxed{42}", {"require_tags": True}, 0),
        ("42", {"require_tags": True}, 0),
        ("42</answer>", {"prefill": "<answer>", "require_tags": True}, 1),
        ("Yes.", {"prefill": "<answer>42</answer>"}, 0),
        ("41", {"answer": "41"}, 1),
    ],
)
def test_the_answer_is_extracted_from_the_response(completion, options, expected):
    result = reasoning_gym(completion, ROW, **options)
    assert (result["score"], result["acc"]) == (expected, expected == 1)


def test_a_grader_gets_the_options_of_its_source():
    source = "decimal_arithmetic:size=1:min_num_decimal_places=1:max_num_decimal_places=1"
    (row,) = gym_rows(source)
    near = float(row["answer"]) + 0.05  # the tolerance is one unit of the last decimal place
    assert score(row, near)["acc"] == 1 and score(row | {"task_options": {}}, near)["acc"] == 0


def test_rows_that_no_grader_can_score_are_refused(project):
    with pytest.raises(InputError, match=r"line 1 can't be scored .* not from reasoning-gym"):
        project.train(REWARD)
    project.write_rows("train.jsonl", [ROW | {"metadata": {"source_dataset": "chain_sun"}}])
    with pytest.raises(InputError, match="Did you mean chain_sum"):
        project.train(REWARD)
    project.write_rows("train.jsonl", [row_of("rearc")])  # JSON has no tuples
    with pytest.raises(InputError, match="metadata may have lost its types"):
        project.train(REWARD)
    with pytest.raises(InputError, match="which ttrl hides"):
        project.train(REWARD, "ttrl={}")


def test_the_librarys_own_datasets_can_be_passed_from_python(project):
    result = project.train(REWARD, "train.steps=1", data=create_dataset("gcd", size=2, seed=1))
    assert "reward/parts/reasoning_gym/acc" in result.metrics[0]


def test_a_run_counts_only_full_scores_as_correct_and_resumes(project):
    source = "reasoning-gym:count_bits:size=8:max_n=500"
    rollout = "rollout={samples_per_prompt: 64, max_new_tokens: 4}"
    settings = [REWARD, f"data.train={source}", f"data.eval={source}", rollout, "eval.temperature=1"]
    settings += ["eval.samples_per_prompt=128"]
    record = project.train(*settings, "train.steps=1", "reward.workers=1").metrics[-1]
    assert 0 < record["eval/pass@1"] < record["eval/reward"]

    rows = gym_rows(source.removeprefix("reasoning-gym:"))
    for sample in project.samples("run"):
        answer = sample["text"].strip() if sample["finish_reason"] == "stop" else None
        assert sample["reward"] == library_score(rows[sample["row_index"]], answer)
    resumed = rollgrove.train("config.yaml", [*settings, "train.steps=2", "eval.samples_per_prompt=1"])
    assert resumed.metrics[-1]["step"] == 2
