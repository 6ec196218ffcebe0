import json
import shutil
import time
from pathlib import Path

import pytest
from support.episodes import Chatty, letters
from support.models import save_tiny
from support.project import invoke

import rollgrove
from rollgrove import InputError
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.tools import ToolCall

COMPARED = ("row_index", "sample", "text", "finish_reason", "reward", "reward_fields", "answer", "vote", "turns")
BROKEN = """
def helper(completion):
    return 1 / (len(completion) % 2)

def sometimes(completion):
    print("noise")
    return helper(completion)

def always(completion):
    return {}[completion]
"""


def trial_of(*overrides, **options):
    return rollgrove.try_config("config.yaml", overrides, **options)


def samples_of(trial):
    return [sample for group in trial.groups for sample in group["samples"]]


def compared(samples):
    return [[sample.get(name) for name in COMPARED] for sample in samples]


def problems_of(trial):
    return {problem["kind"]: problem for problem in trial.verdict["problems"]}


def contents(folder):
    return {path: path.is_file() and (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*")}


def is_long(completion):
    return len(completion) > 5


@pytest.mark.parametrize(
    ("settings", "objects"),
    [
        ([], {"reward": is_long}),
        (["algorithm.name=remax"], {"reward": is_long}),
        (["algorithm.name=ppo", "rollout.samples_per_prompt=1"], {}),
        (["algorithm.mask_truncated=true"], {}),
        (["ttrl={votes_per_prompt: 8, early_stop: true}"], {"reward": "last_number"}),
        (["rollout.max_new_tokens=24"], {"environment": Chatty, "reward": "environment"}),
    ],
    ids=["grpo", "remax", "ppo", "masked", "ttrl", "episodes"],
)
def test_the_groups_and_their_signal_are_those_of_step_1(project, settings, objects):
    run = project.train(*settings, "train.steps=1", "train.prompts_per_step=5", **objects)
    trial = trial_of(*settings, prompts=5, **objects)
    trained = project.samples("run")
    assert compared(samples_of(trial)) == compared(trained)
    assert trial.verdict["truncated"] == run.metrics[0]["length/truncated"]

    is_masked = run.config.algorithm.mask_truncated
    rows = {s["row_index"] for s in trained if s["advantage"] and not (is_masked and s["finish_reason"] == "length")}
    assert rows and rows == {group["row_index"] for group in trial.groups if group["has_signal"]}
    assert trial.verdict["signal"] == len(rows) / 5 and not trial.failed


def test_a_run_is_sampled_at_any_step_and_left_as_it_is(project, capsys):
    run = project.train("train.lr=0.03", "checkpoint.every=1")
    shorter = project.train("train.lr=0.03", "train.steps=1", "output=shorter")
    Path("run/best.json").write_text('{"format": 1, "step": 1, "metric": "eval/reward", "value": 1}')
    before = contents(project.path)
    trials = {name: rollgrove.try_config(name) for name in ("config.yaml", "run:1", "run:best", "run:2", "run")}
    assert contents(project.path) == before
    assert [trial.step for trial in trials.values()] == [None, 1, 1, 2, 2]
    assert "For the trained one: rollgrove try run" in capsys.readouterr().out

    assert trials["run:1"].groups == trials["run:best"].groups == trial_of(model=shorter.model_path).groups
    assert trials["run:2"].groups == trials["run"].groups == trial_of(model=run.model_path).groups
    assert trials["config.yaml"].groups != trials["run:1"].groups != trials["run"].groups
    with pytest.raises(InputError, match="Saved steps: 1, 2"):
        rollgrove.try_config("run:3")
    for function in (rollgrove.try_config, rollgrove.evaluate):
        with pytest.raises(InputError, match=r"model\.lora\.rank: the weights of .* only with that run's own"):
            function("run:1", ["model.lora.rank=2", "data.eval=train.jsonl"])
    assert rollgrove.try_config("run", ["model.lora.rank=2"]).groups == trials["run"].groups
    assert "model.lora.rank has no effect" in capsys.readouterr().out


def test_an_adapter_is_sampled_from_its_checkpoint(project):
    run = project.train("model.lora.rank=2", "train.lr=0.1", "train.steps=1")
    shutil.move(run.model_path, "merged")
    assert rollgrove.try_config("run:1").groups == trial_of(model="merged").groups != trial_of().groups


def test_a_config_for_a_cluster_runs_here_and_says_so(project):
    cluster = ["train.workers=8", "rollout={workers: 4, engine: vllm, max_staleness: 2}", "train.lr=0.5"]
    trial = trial_of(*cluster, prompts=50)
    assert trial.groups == trial_of().groups and len(trial.groups) == 6
    notices = " ".join(trial.notices)
    assert "rollout.max_staleness, rollout.engine, rollout.workers, train.workers: not used here" in notices
    assert "train.lr: no effect" in notices and "only 6 prompts" in notices
    assert trial_of(prompts=2).groups == trial.groups[:2]
    assert invoke("try", "config.yaml", "--prompts", "0").exit_code == 2


def test_the_text_has_the_rendered_prompt_and_each_part(project, capsys):
    def marked(completion):
        return {"score": 2, "note": "\x1b[2J"}

    rows = [{"prompt": "1+1=", "answer": "2"}]
    trial = trial_of(data=rows, reward=["rewards.py:digits", {"function": marked, "weight": 0.5}])
    output = capsys.readouterr().out
    assert "  | <user>1+1=<eos><assistant>\n" in output and "\x1b" not in output
    for sample in samples_of(trial):
        digits = sample["reward_fields"]["digits"]
        assert f"{digits + 1:.4g}  [digits {digits:.4g}, marked 2, marked/note '\\x1b[2J', " in output
        assert repr(sample["text"]) in output
    assert "in 1 of 1 group (100%)" in output.partition("Verdict")[2]


def test_a_broken_reward_fails_the_command_with_its_traceback_and_writes_nothing(project, warm_start, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    Path("broken.py").write_text(BROKEN)
    before = contents(project.path)
    reward = "reward={functions: [rewards.py:digits, broken:sometimes], workers: 1}"
    result = project.command("try", "config.yaml", reward, "--json")
    assert result.returncode == 1 and contents(project.path) == before
    assert 'broken.py", line 3, in helper' in result.stderr and "noise" in result.stderr

    output = json.loads(result.stdout)
    samples = [sample for group in output["groups"] for sample in group["samples"]]
    failed = [sample for sample in samples if len(sample["text"]) % 2 == 0]
    (error,) = output["errors"]
    assert error["count"] == len(failed) < len(samples) and error["error"].endswith("division by zero")
    assert all(sample["reward"] is None and list(sample["reward_fields"]) == ["digits"] for sample in failed)


@pytest.mark.parametrize(
    ("code", "status", "expected"),
    [
        (BROKEN + "\nhelper('')", 2, "line 3, in helper\n"),
        ("def always(completion:", 2, "SyntaxError"),
        ("def always(completion, missing): return 1", 2, "missing"),
        (BROKEN, 1, "return {}[completion]"),
        ("def always(completion): return 'good'", 1, "'good', which is not a finite number"),
        ("def always(completion): pass", 1, "returned None for all"),
    ],
    ids=["import", "syntax", "signature", "raises", "text", "none"],
)
def test_a_reward_that_never_works(project, code, status, expected):
    Path("mine.py").write_text(code)
    result = invoke("try", "config.yaml", "reward.functions=mine.py:always")
    assert result.exit_code == status and expected in result.output
    assert "src/rollgrove" not in result.output


def test_every_broken_reward_is_shown_without_secrets(project, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_API_KEY", "a-long-secret")

    def first(completion):
        raise OSError("bad key " + "-".join(["a", "long", "secret"]))

    def second(completions):
        return [1]

    trial = trial_of(reward=[first, second])
    assert [(error["source"], error["count"]) for error in trial.errors] == [
        ("the reward first", 24),
        ("the reward second", 24),
    ]
    shown = json.dumps(trial.as_json()) + "".join(capsys.readouterr())
    assert "bad key <secret>" in shown and "a-long-secret" not in shown


def test_a_reward_that_hangs_is_called_once(project):
    calls = []
    trial = trial_of("reward.timeout_s=0.05", reward=lambda completion: calls.append(1) or time.sleep(1))
    assert trial.failed and len(calls) == 1 and "reward.timeout_s" in problems_of(trial)["failure"]["settings"]


def test_a_slow_reward_is_named(project):
    def slow(completion):
        time.sleep(0.3)
        return 0

    trial = trial_of(reward=["rewards.py:digits", slow], prompts=1)
    times = trial.verdict["reward_times"]
    assert times["slow"]["seconds_per_completion"] >= 0.3 > times["digits"]["seconds_per_completion"]
    problems = problems_of(trial)
    assert problems["slow_reward"]["settings"] == ["reward.workers"]
    assert "the reward slow teaches nothing" in problems["constant_reward"]["message"]


def by_prompt(completion, prompt):
    return len(prompt)


def length(completion):
    return {"score": len(completion), "acc": 0}


@pytest.mark.parametrize(
    ("settings", "reward", "setting"),
    [
        (["rollout.max_new_tokens=200"], by_prompt, "rollout.samples_per_prompt"),
        (["algorithm.advantage=reinforce_pp_baseline"], by_prompt, "data.train"),
        (["algorithm.name=ppo"], by_prompt, None),
        (["algorithm.name=ppo"], lambda completion: 1, "data.train"),
        (["algorithm.name=dapo", "algorithm.resample_by=length/acc"], length, "algorithm.resample_by"),
        (
            ["algorithm.mask_truncated=true", "rollout={max_new_tokens: 1, top_k: 2}"],
            "rewards.py:digits",
            "algorithm.mask_truncated",
        ),
    ],
)
def test_the_cure_for_a_lack_of_signal(project, settings, reward, setting):
    trial = trial_of(*settings, reward=reward)
    assert trial.verdict["signal"] == (0 if setting else 1) and not trial.failed
    if setting:
        problem = problems_of(trial)["signal"]
        assert setting in problem["settings"] and setting in problem["message"]


@pytest.mark.parametrize("key", ["rollout.max_new_tokens", "episode.max_turn_tokens"])
def test_the_limit_that_cuts_is_named(project, key):
    trial = trial_of(f"{key}=2", environment=Chatty, prompts=2)
    assert problems_of(trial)["truncated"]["settings"] == [key]


def test_votes_without_answers_and_a_failure_of_an_untrained_vote(project):
    trial = trial_of("ttrl.votes_per_prompt=6", reward="math")
    assert trial.verdict["signal"] == 0 and not trial.failed
    assert "ttrl.extractor" in problems_of(trial)["no_votes"]["settings"]

    calls = []

    def fails_last(completion):
        calls.append(completion)
        return 1 / (6 - len(calls))

    trial = trial_of("ttrl.votes_per_prompt=6", reward="last_number", extractor=fails_last, prompts=1)
    assert not any(sample["reward_error"] for sample in samples_of(trial))
    assert trial.failed and [(error["source"], error["count"]) for error in trial.errors] == [
        ("the extractor fails_last", 1)
    ]


def test_a_broken_environment(project):
    class World(Chatty):
        def reset(self):
            return self.missing

    trial = trial_of(environment=World, reward="environment", prompts=1)
    (error,) = trial.errors
    assert trial.failed and error["setting"] == "episode.environment" and "return self.missing" in error["error"]


def works(text: str):
    """Count."""
    return len(text)


def refuses(text: str):
    """Count."""
    if len(text) % 2:
        raise ValueError("odd")
    return len(text)


def has_a_bug(text: str):
    """Count."""
    yield 1 / (len(text) % 2)


async def never_returns(text: str):
    """Count."""
    raise ValueError(text)


def hangs(text: str):
    """Count."""
    time.sleep(1)


@pytest.mark.parametrize(
    ("tool", "failed", "expected"),
    [
        (works, False, None),
        (refuses, False, 'raise ValueError("odd")'),
        (has_a_bug, True, "yield 1 / (len(text) % 2)"),
        (never_returns, True, "raise ValueError(text)"),
        (hangs, True, "episode.timeout_s"),
    ],
)
def test_the_errors_of_tools(project, monkeypatch, tool, failed, expected):
    tokenizer = letters()
    save_tiny("letters", vocab_size=len(tokenizer))
    settings = ["model.path=letters", "rollout.max_new_tokens=600", "rollout.stop=[a, b, c, d, e, f, g, h, i, j]"]
    settings += ["episode={max_turns: 2, timeout_s: 0.1}" if tool is hangs else "episode.max_turns=2"]
    if tool is works:
        assert "tools_unused" in problems_of(trial_of(*settings, tools=[tool], tokenizer=tokenizer, prompts=1))

    # A random model never writes a call, so each of its turns is taken for one.
    def as_call(self, context, completion):
        return [ToolCall(tool.__name__, {"text": completion.response})]

    monkeypatch.setattr(ChatFormat, "tool_calls", as_call)
    trial = trial_of(*settings, tools=[tool], tokenizer=tokenizer, prompts=2)
    assert trial.failed == failed and "out_of_turns" in problems_of(trial)
    if expected:
        (error,) = trial.errors
        assert expected in error["error"] and error["count"] == trial.verdict["metrics"]["episode/tool_errors"]
    else:
        assert not trial.errors
        assert all(each["turns"][1]["content"] == str(len(each["turns"][0]["content"])) for each in samples_of(trial))
