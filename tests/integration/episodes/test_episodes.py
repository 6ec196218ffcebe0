import asyncio
import time

import pytest
import torch
from support.episodes import Chatty, letters
from support.models import EOS, save_tiny, tiny_model, tiny_tokenizer

import rollgrove
from rollgrove import InputError, RunError
from rollgrove.episodes import calculator


async def cancelled(self, completion):
    (task := asyncio.create_task(asyncio.sleep(1))).cancel()
    await task


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda self, completion: 1 / 0, "ZeroDivisionError"),
        (lambda self, completion: time.sleep(2), "episode.timeout_s"),
        (lambda self, completion: ("more", float("nan")), "finite reward"),
        (lambda self, completion: 1.0, "Return the next message"),
        (cancelled, "was cancelled"),
    ],
)
def test_a_failed_environment_is_no_zero_and_stops_the_run(project, step, message):
    world = type("World", (), {"reset": lambda self: None, "step": step})
    settings = "episode.timeout_s=0.2", "rollout={max_new_tokens: 200, samples_per_prompt: 8}"
    with pytest.raises(RunError, match=f"(?s)The environment failed.*{message}"):
        project.train(*settings, environment=world, reward="environment")


def test_votes_do_not_hide_a_failed_environment(project):
    world = type("World", (Chatty,), {"reset": lambda self: 1 / 0})
    with pytest.raises(RunError, match=r"(?s)The environment failed.*ZeroDivisionError"):
        project.train("ttrl.votes_per_prompt=4", environment=world, reward="last_number")


def test_a_warning_when_truncated_episodes_score_higher(project, capsys):
    costly = type("World", (Chatty,), {"step": lambda self, completion: (None, -1)})
    project.train(
        "rollout={max_new_tokens: 16, samples_per_prompt: 16}",
        "train={steps: 3, lr: 1e-6}",
        environment=costly,
        reward="environment",
    )
    assert "learning to run into it" in capsys.readouterr().err


def test_truncated_messages_have_a_metric_and_a_warning(project, capsys):
    wordy = type("World", (Chatty,), {"reset": lambda self: "1+" * 20, "step": lambda self, completion: (None, 1)})
    run = project.train("episode.max_observation_tokens=12", "train.steps=1", environment=wordy, reward="environment")
    assert run.metrics[-1]["episode/truncated_observations"] == run.metrics[-1]["samples/scored"]
    assert "episode.max_observation_tokens (12)" in " ".join(capsys.readouterr().err.split())


def test_some_failed_episodes_are_counted_and_left_out(project):
    class Flaky(Chatty):
        def step(self, completion):
            return None, 1 / (len(completion) % 5)

    settings = "rollout={max_new_tokens: 200, samples_per_prompt: 12}", "reward.max_failure_rate=0.9"
    run = project.train(*settings, environment=Flaky, reward="environment")
    failed = [sample for sample in project.samples("run") if sample["finish_reason"] == "error"]
    assert len(failed) == sum(record["episode/failed"] for record in run.metrics) > 0
    assert all(sample["reward"] is sample["advantage"] is None for sample in failed)


@pytest.mark.parametrize("settings", [[], ["rollout.max_staleness=1"], ["algorithm.name=ppo", "critic.lr=0.003"]])
def test_a_run_learns_from_its_environment(project, settings):
    model = tiny_model()
    model.generation_config.eos_token_id = [EOS, 17, 18, 19]
    sizes = "rollout={max_new_tokens: 60, samples_per_prompt: 8}", "train={steps: 15, lr: 3e-3}", "reward=null"
    objects = {"environment": {"function": Chatty, "kwargs": {"opening": "abc"}}, "tokenizer": tiny_tokenizer()}
    run = project.train(*sizes, *settings, "episode.max_turns=2", "data.eval=test.jsonl", model=model, **objects)
    rewards = [record["reward/mean"] for record in run.metrics[1:]]
    assert sum(rewards[-3:]) > sum(rewards[:3]) + 0.5 and run.metrics[-1]["eval/episode/turns"] >= 1
    assert all(record["logprob_gap"] < 1e-4 for record in run.metrics[1:])
    assert any(0 in sample["loss_mask"] and len(sample["turns"]) == 3 for sample in project.samples("run"))


def test_a_run_with_episodes_resumes_to_the_same_weights(project):
    (project.path / "world.py").write_text("from support.episodes import Chatty")
    settings = "episode.environment=world.py:Chatty", "rollout.max_new_tokens=80", "reward=null"
    for steps, output in ((1, "run"), (3, "run"), (3, "unbroken")):
        project.train(*settings, f"train.steps={steps}", f"output={output}")
    assert torch.equal(project.weights("run"), project.weights("unbroken"))
    assert rollgrove.evaluate("run").scores["episode/turns"] >= 1


def test_a_run_with_a_tool_describes_it_in_every_prompt(project, capsys):
    folder = save_tiny(project.path / "m", vocab_size=len(letters()))
    letters().save_pretrained(folder)
    run = project.train(
        f"model.path={folder}", "episode.tools=calculator", reward=lambda turns: len(turns[0]["content"])
    )
    assert "with the tool calculator" in capsys.readouterr().out and run.metrics[0]["episode/turns"] == 1
    assert "Work out an arithmetic" in letters().decode(project.samples("run")[0]["prompt_tokens"])


def untyped(x):
    """Has no types."""


@pytest.mark.parametrize(
    ("settings", "objects", "message"),
    [
        (["episode.max_turns=3"], {}, "no episode.tools or episode.environment"),
        (["episode.tools=calculater"], {}, "Did you mean calculator"),
        (["episode.tools=calculator", "data.chat_template=false"], {}, "which tools need"),
        (["reward.functions=environment"], {}, "episode.environment is not set"),
        ([], {"tools": [lambda x: x]}, "has no docstring"),
        ([], {"tools": [untyped]}, "its parameter x"),
        ([], {"tools": [calculator, "calculator"]}, "two functions called calculator"),
        ([], {"environment": untyped}, "should be a class"),
        ([], {"environment": {"function": Chatty, "kwargs": {"size": 1}}}, "entry's kwargs"),
        ([], {"environment": type("W", (Chatty,), {"reset": lambda self, total: None})}, "total in reset"),
    ],
)
def test_what_is_refused(project, settings, objects, message):
    with pytest.raises(InputError, match=message):
        project.train(*settings, **objects)
