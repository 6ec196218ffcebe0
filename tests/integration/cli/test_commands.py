import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file
from support.project import invoke
from transformers import AutoConfig

from rollgrove.model.loading.source import ModelSource


def test_help_and_a_bad_key_need_no_torch(project):
    for arguments, status in ((["--help"], 0), (["train", "--help"], 0), (["train", "config.yaml", "x=1"], 2)):
        result = project.command(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.returncode == status and "typer" in imported and not imported & {"torch", "transformers"}


@pytest.mark.slow
def test_plan_as_json_is_all_that_is_printed(project, warm_start):
    with (project.path / "rewards.py").open("a") as file:
        file.write("import os\nprint('hello')\nos.write(1, b'from C')\n")
    result = project.command("plan", "config.yaml", "data.max_prompt_tokens=8", "train.epochs=3", "--json")
    plan = json.loads(result.stdout)
    assert (plan["prompts"], plan["rows_dropped"], plan["steps"], plan["prompt_visits"]) == (5, 1, 9, 15)
    assert "hello" in result.stderr and not (project.path / "run").exists()


def test_train_prints_the_plan_and_then_one_line_for_each_step(project):
    plan, output = invoke("plan", "config.yaml").stdout, invoke("train", "config.yaml").stdout
    for phrase in ("6 rows kept, 0 dropped", "2 prompts × 4 = 8 samples", "1 update", "ended by train.steps=2", "fp32"):
        assert phrase in plan and phrase in output
    assert [line[:8] for line in output.splitlines() if "grad_norm" in line] == ["step 1/2", "step 2/2"]
    assert "\x1b" not in output and "\r" not in output


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--verbose"]])
def test_a_terminal_shows_live_progress_and_text_stays_text(project, flags, warm_start):
    project.write_rows("train.jsonl", [{"prompt": "[red]x[/oops]\x1b]0;title\x07"}] * 2)
    (project.path / "rewards.py").write_text(
        "import time\ndef digits(tokens):\n    time.sleep(0.2)\n    return tokens[0]"
    )
    our_end, child_end = pty.openpty()
    command = [sys.executable, "-m", "rollgrove", "train", "config.yaml", *flags]
    environment = {"TERM": "xterm", "COLUMNS": "120", "PYTHONUTF8": "1"}
    screen = b""
    with subprocess.Popen(command, stdout=child_end, stderr=child_end, env=os.environ | environment) as process:
        os.close(child_end)
        with pytest.raises((OSError, EOFError)):
            while True:
                chunk = os.read(our_end, 4096)
                screen += chunk
                if not chunk:
                    raise EOFError
    os.close(our_end)
    assert process.returncode == 0
    for phrase in ("step 2/2 · sampling", "tokens/s", "reward ▁", " left", "in the first step,", "[red]x[/oops]"):
        assert phrase in screen.decode()
    assert b"\x1b]0;" not in screen
    # The status line is erased before each log record, so no record is printed after it on the same line.
    log_lines = [line for line in screen.decode().split("\n") if " INFO rollgrove" in line]
    assert bool(log_lines) == bool(flags)
    erase_line = "\x1b[2K"
    for line in log_lines:
        visible = re.sub(r"\x1b\[\??[\d;]*[A-Za-z]", "", line.rpartition(erase_line)[2])
        assert re.match(r"\d{4}-\d\d-\d\d ", visible), line


@pytest.fixture
def broken_models(project, model_folder):
    for name in ("no-weights", "no-tokenizer", "huge", "t5", "garbled"):
        shutil.copytree(model_folder, name)
    (project.path / "no-weights/model.safetensors").unlink()
    for path in (project.path / "no-tokenizer").glob("tokenizer*"):
        path.unlink()
    AutoConfig.for_model("llama", num_hidden_layers=100, hidden_size=32768, intermediate_size=2**17).save_pretrained(
        "huge"
    )
    AutoConfig.for_model("t5").save_pretrained("t5")
    (project.path / "garbled/config.json").write_text("{")


@pytest.mark.parametrize("command", ["plan", "train"])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lrr=1", "Did you mean train.lr?"),
        ("data.train=absent.jsonl", "data.train is absent.jsonl, but there is no such file"),
        ("data.eval=absent.jsonl", "data.eval is absent.jsonl"),
        ("data.max_prompt_tokens=2", "data.max_prompt_tokens"),
        ("reward.functions=absent.py:f", "there is no file absent.py"),
        ("reward.functions=rewards.py:digit", "Did you mean digits?"),
        ("model.path=./absent", "neither a folder nor a hub name"),
        ("model.path=.", "has no config.json"),
        ("model.path=no-weights", "has no weights"),
        ("model.path=no-tokenizer", "tokenizer"),
        ("model.path=garbled", "config.json can't be used"),
        ("model.path=t5", "not a causal language model"),
        ("model.path=huge", "does not fit in memory"),
        ("model.device=cuda:99", "model.device is cuda:99"),
        ("output=" + "x" * 300, "can't be a folder"),
        ("rollout.max_new_tokens=5000", "only 4,096 positions"),
    ],
)
def test_bad_input_is_refused_before_weights_load(project, broken_models, monkeypatch, command, override, message):
    monkeypatch.setattr(ModelSource, "load", lambda *_: pytest.fail("weights were loaded"))
    result = invoke(command, "config.yaml", override)
    assert result.exit_code == 2
    assert result.stderr.startswith("error: ") and message in result.stderr and len(result.stderr) < 600
    assert not (project.path / "run").exists()


@pytest.mark.slow
def test_a_model_that_is_not_on_the_hub(project):
    result = project.command("train", "config.yaml", "model.path=org/absent", env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 2 and "org/absent" in result.stderr and "Traceback" not in result.stderr


def test_missing_weights_are_not_made_up(project, model_folder):
    shutil.copytree(model_folder, "headless")
    tensors = load_file(model_folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, "headless/model.safetensors", {"format": "pt"})
    result = invoke("train", "config.yaml", "model.path=headless")
    assert result.exit_code == 2 and "lm_head.weight" in result.stderr
    assert not (project.path / "run").exists()


def test_a_failed_run_has_exit_status_1(project):
    (project.path / "rewards.py").write_text("def digits(completion):\n    raise KeyError('\\x1b[2J')")
    result = invoke("train", "config.yaml")
    assert result.exit_code == 1 and "KeyError" in result.stderr and "\x1b" not in result.stderr
