import os
from importlib import metadata

import pytest
from typer.testing import CliRunner

import rollgrove
from rollgrove import InputError, cli, doctor
from rollgrove.redaction import HIDDEN, without_secrets

IN_CONFIG, IN_URL, IN_ENVIRONMENT = "correct horse battery", "pa55-of-the-database", "Zq81-in-the-environment"
LEAKY = """
import os
def leaky(tokens, api_key, database):
    if tokens[0] % 4 == 0:
        raise PermissionError(f"{api_key} was refused at {database}")
    return {"score": tokens[0], "headers": f"Bearer {os.environ['MY_SERVICE_TOKEN']}"}
"""


def test_no_secret_reaches_the_folder_the_report_or_the_terminal(project, monkeypatch, capsys):
    monkeypatch.setenv("MY_SERVICE_TOKEN", IN_ENVIRONMENT)
    (project.path / "leaky.py").write_text(LEAKY)

    def settings(key):
        kwargs = {"api_key": key, "database": f"postgres://me:{IN_URL}@localhost/db"}
        entries = [{"function": "leaky.py:leaky", "kwargs": kwargs}]
        return {"reward.functions": entries, "reward.max_failure_rate": 0.9, "data.eval": "test.jsonl"}

    run = rollgrove.train("config.yaml", settings(IN_CONFIG) | {"log.trackers": "tensorboard"})
    rollgrove.evaluate(run, settings(IN_CONFIG))
    saved = b"".join(path.read_bytes() for path in run.path.rglob("*") if path.is_file())
    with pytest.raises(rollgrove.RunError, match=f"{HIDDEN} was refused") as failure:
        rollgrove.train("config.yaml", settings(IN_CONFIG) | {"reward.max_failure_rate": 0, "output": "failed"})
    saved += repr([capsys.readouterr(), failure.value]).encode()
    assert not [secret for secret in (IN_CONFIG, IN_URL, IN_ENVIRONMENT) if secret.encode() in saved]
    assert f"{HIDDEN} was refused".encode() in saved and f"Bearer {HIDDEN}".encode() in saved

    with pytest.raises(InputError, match="password or key was not saved"):
        rollgrove.train("run/config.yaml")
    assert rollgrove.train("config.yaml", settings("a newer key") | {"train.steps": 3}).summary["steps"] == 3


@pytest.mark.parametrize(
    ("name", "value", "kept"),
    [
        ("OPENAI_API_KEY", "x", HIDDEN),
        ("Authorization", "Bearer abc", HIDDEN),
        ("token", "0123456789abcdef0123", HIDDEN),
        ("anything", "hf_" + "aB3" * 11, HIDDEN),
        ("url", "https://host/v1?api_key=abcdefgh12&x=1", f"https://host/v1?api_key={HIDDEN}&x=1"),
        ("password", 12345678, HIDDEN),
        ("api_key", "EMPTY", None),
        ("api_key_env", "JUDGE_KEY", None),
        ("eos_token", "<|im_end_of_the_turn_2|>", None),
        ("answer_key", "reward_model.ground_truth", None),
        ("secret", "apple", None),
        ("ssh_key", "/home/someone/.ssh/id_ed25519", None),
        ("system_prompt", "Write to http://me@example.org please", None),
    ],
)
def test_what_counts_as_a_secret(name, value, kept):
    assert without_secrets({"kwargs": [{name: value}]}) == {"kwargs": [{name: kept or value}]}


def test_doctor_lists_the_machine_and_no_secret(monkeypatch):
    for name in ("HF_TOKEN", "WANDB_API_KEY", "SLURM_JOB_ID"):
        monkeypatch.setenv(name, IN_ENVIRONMENT)
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:{IN_URL}@127.0.0.1:1")
    result = CliRunner().invoke(cli.app, ["doctor"], env={"COLUMNS": "400"})
    assert result.exit_code == 0 and IN_ENVIRONMENT not in result.stdout and IN_URL not in result.stdout
    for phrase in (f"torch {metadata.version('torch')}", "available", "ray: ray 2", "HF_TOKEN is set"):
        assert phrase in result.stdout
    assert " needs " not in result.stdout


def test_doctor_names_conflicts(tmp_path, monkeypatch):
    for name, requirement in (("vllm", "torch==1.0"), ("torchvision", "torch")):
        (info := tmp_path / f"{name}-0.1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 0.1\nRequires-Dist: {requirement}\n")
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("COLUMNS", "400")
    text = doctor.diagnosis()
    assert "vllm needs torch==1.0, but" in text and "environment of its own" in text
    assert "torchvision can't be imported (RuntimeError: operator" in text and "none found" not in text


@pytest.mark.slow
def test_doctor_works_where_torch_does_not(project):
    (project.path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    done = project.command("doctor", env=os.environ | {"PYTHONPATH": str(project.path)})
    assert done.returncode == 0 and "torch can't be imported (OSError: libcudnn" in done.stdout
