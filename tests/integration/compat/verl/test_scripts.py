"""Launch scripts, run by a real shell."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time

import pandas
import psutil
import pytest
import yaml
from support.paths import SHARED

import rollgrove
from rollgrove.compat.verl import script as script_command
from rollgrove.compat.verl.command import Options, run_trainer

SETTINGS = """algorithm.adv_estimator=grpo data.train_files=train.parquet data.val_files=[test.parquet] \\
  data.train_batch_size=4 data.max_response_length=6 actor_rollout_ref.model.path=$MODEL \\
  actor_rollout_ref.rollout.n=3 actor_rollout_ref.actor.ppo_mini_batch_size=2 trainer.total_epochs=2 \\
  custom_reward_function.path=score.py +custom_reward_function.reward_kwargs.bonus=2 trainer.default_local_dir=out"""
TRAIN = f"python3 -u -m verl.trainer.main_ppo {SETTINGS}"
SCORE = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    return {"score": len(solution_str) + bonus, "saw": f"{data_source} {ground_truth} {extra_info['index']}"}

async def batched(data_sources, solution_strs, ground_truths, extra_infos, bonus):
    return [compute_score(*row, bonus) for row in zip(data_sources, solution_strs, ground_truths, extra_infos)]
"""


def write_parquet(path, pairs, source="sums"):
    path.parent.mkdir(exist_ok=True)
    rows = [
        {
            "data_source": source,
            "prompt": [{"role": "user", "content": prompt}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": {"split": "train", "index": index},
        }
        for index, (prompt, answer) in enumerate(pairs)
    ]
    pandas.DataFrame(rows).to_parquet(path)


def sums(number):
    return [(f"{n}+1=", str(n + 1)) for n in range(number)]


@pytest.fixture
def launch(project, monkeypatch, model_folder):
    monkeypatch.setenv("MODEL", str(model_folder))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_parquet(project.path / "train.parquet", sums(9))
    write_parquet(project.path / "test.parquet", sums(2))
    (project.path / "score.py").write_text(SCORE)

    def launch(script, *arguments):
        (project.path / "run.sh").write_text(script)
        return project.command("verl", "run.sh", *arguments)

    return launch


def run_without_script(*more, action="train", rollgrove_overrides=()):
    arguments = SETTINGS.replace("\\", "").replace("$MODEL", os.environ["MODEL"]).split()
    return run_trainer([*arguments, *more], Options(action, list(rollgrove_overrides)))


@pytest.mark.slow
def test_a_script_trains_and_its_own_output_goes_to_stderr(launch, project):
    script = (
        f"echo $1 $2\npython -c 'print(6 * 7)'\nPATH=/usr/bin:/bin\n{TRAIN}\npython -m verl.model_merger merge\nfalse"
    )
    result = launch(script, "marker", "trainer.total_epochs=1", "--set", "seed=5", "reward.workers=0", "--", "--flag")
    assert result.returncode == 0, result.stderr
    assert result.stderr.startswith("marker --flag\n42\n") and "ended with status 1" in result.stderr
    assert "Finished 2 steps" in result.stdout and "marker" not in result.stdout and "asks for 8 GPUs" in result.stdout
    assert rollgrove.load_config("out/config.yaml").seed == 5
    project.assert_each_draw_trained_once("out")
    for sample in project.samples("out"):
        assert sample["reward"] == len(sample["text"]) + 2
        assert sample["reward_fields"]["compute_score/saw"] == f"sums {sample['row_index'] + 1} {sample['row_index']}"


def test_the_printed_config_is_the_same_run_and_so_is_the_batch_manager(launch, project):
    run_without_script(rollgrove_overrides=["reward.workers=0"])
    (project.path / "native.yaml").write_text(run_without_script(action="config"))
    rollgrove.train("native.yaml", ["output=native"])
    run_without_script(
        "reward_model.reward_manager=batch", "custom_reward_function.name=batched", rollgrove_overrides=["output=batch"]
    )
    assert project.weights("out").equal(project.weights("native")) and project.weights("out").equal(
        project.weights("batch")
    )


def test_a_data_source_without_a_scorer_is_refused_first(launch, project):
    with pytest.raises(rollgrove.InputError, match="data_source 'sums', for which there is no built-in scorer"):
        run_without_script("custom_reward_function.path=null")
    for name in ("train", "test"):
        write_parquet(project.path / f"{name}.parquet", sums(4), "math_dapo")
    run_without_script("custom_reward_function.path=null")
    assert {sample["reward"] for sample in project.samples("out")} == {-1}


def test_several_nodes_are_never_shrunk_to_one(launch, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(rollgrove.InputError, match=r"(?s)can't be joined.*trainer\.nnodes"):
            run_without_script("trainer.nnodes=2", action="plan")
        assert (
            json.loads(run_without_script("trainer.nnodes=2", action="json", rollgrove_overrides=["train.workers=1"]))[
                "steps"
            ]
            == 4
        )


@pytest.mark.parametrize(
    "script",
    [
        f"{TRAIN} 2>&1 | tee log",
        f"exec 3>log; nohup {TRAIN} > log 2>&1 &",
        f"ray stop\nray job submit --no-wait --runtime-env=absent.yaml --working-dir . -- {TRAIN}",
        f"uv sync\nuv run --frozen {TRAIN}",
        f"PY={sys.executable}; exec $PY {TRAIN.removeprefix('python3')}",
        f"cat > job.sh <<EOF\n{TRAIN}\nEOF\nray job submit -- bash job.sh",
        f"python3 -m recipe.dapo.main_dapo {SETTINGS}",
    ],
)
def test_the_config_is_printed_however_the_trainer_is_called(launch, script):
    result = launch(f"MODEL=absent/model; echo hello\n{script}", "data.train_files=absent.parquet", "--print-config")
    assert result.returncode == 0, result.stderr
    config = rollgrove.load_config(yaml.safe_load(result.stdout))
    assert (config.model.path, config.data.train, config.train.epochs) == ("absent/model", ("absent.parquet",), 2)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{TRAIN} data.trian_files=x\necho done", "Did you mean data.train_files"),
        ("echo nothing", "never called verl's trainer"),
        ("python3 -m recipe.prime.main_prime a=1; true", "recipe.prime.main_prime"),
        (f"{TRAIN} data.trian_files=x > log 2>&1", "Did you mean data.train_files"),
        (f"ray job submit --runtime-env-json=[1] -- {TRAIN}", "a mapping as its runtime environment"),
        (f"{TRAIN}\n".replace("\n", "\r\n"), "Windows line endings"),
    ],
)
def test_the_exit_status_is_the_trainers(launch, script, message):
    result = launch(script, "--print-config")
    assert (
        (result.returncode, result.stdout) == (2, "") and message in result.stderr and "Traceback" not in result.stderr
    )


def test_the_start_and_the_end_of_the_script_are_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(script_command, "STOP_SIGNALS", ())  # keep pytest's signal handlers
    monkeypatch.setattr(script_command.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(script_command.logger, "propagate", False)
    (tmp_path / "run.sh").write_text("exit 3")
    with caplog.at_level(logging.INFO, script_command.logger.name), pytest.raises(SystemExit):
        script_command.main([str(tmp_path / "run.sh"), "secret=hunter2"])
    assert "run.sh (pid " in caplog.text
    assert "ended with status 3" in caplog.text
    assert "hunter2" not in caplog.text


def test_the_module_takes_the_same_arguments():
    command = [sys.executable, "-m", "rollgrove.compat.verl", "async_training.require_batches=2", "--print-config"]
    printed = yaml.safe_load(subprocess.run([*command, "--set", "seed=3"], capture_output=True, check=True).stdout)
    assert (printed["seed"], printed["train"]["prompts_per_step"]) == (3, 2048)


@pytest.mark.slow
def test_a_signal_to_the_command_saves_and_ends_everything(launch, project):
    (project.path / "run.sh").write_text(f"{TRAIN} trainer.total_epochs=100000\ntouch went-on")
    with subprocess.Popen(
        [sys.executable, "-m", "rollgrove", "verl", "run.sh"], stdout=subprocess.PIPE, text=True
    ) as run:
        next(line for line in run.stdout if line.startswith("step") and "reward" in line)
        children = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(signal.SIGTERM)
        run.communicate()
    assert run.returncode == 128 + signal.SIGTERM and list(project.path.glob("out/checkpoints/step-*"))
    time.sleep(0.5)
    assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
    assert not (project.path / "went-on").exists()


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.skipif(not SHARED.exists(), reason="the reference scripts and data are not here")
def test_ttrls_script_plans_what_it_means(launch, project, monkeypatch):
    rows = json.loads((SHARED / "data/MATH-TTT.json").read_text())
    for name in ("train", "test"):
        write_parquet(
            project.path / f"data/{name}.parquet", [(row["prompt"], row["answer"]) for row in rows], "MATH-TTT"
        )
    for name, value in {"MODEL": "HuggingFaceTB/SmolLM2-135M-Instruct", "DATA": "data", "GPUS": "3"}.items():
        monkeypatch.setenv(name, value)
    result = project.command("verl", SHARED / "cases/ttrl-math.sh", "--plan", "--json")
    plan = json.loads(result.stdout)
    keys = ("prompts_per_step", "generated_per_step", "trained_per_step", "updates_per_step")
    assert [plan[key] for key in (*keys, "steps")] == [32, 2048, 1024, 32, 150]
    assert any("taken from ttrl.n_samples_per_prompt" in notice for notice in plan["notices"])


def test_verbose_shows_the_log(launch):
    result = launch(TRAIN, "--print-config", "--verbose")
    assert result.returncode == 0, result.stderr
    assert "started the launch script run.sh" in result.stderr
    assert "started the launch script" not in result.stdout
