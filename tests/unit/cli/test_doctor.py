from importlib import metadata

from support.secret_values import IN_ENVIRONMENT, IN_URL
from typer.testing import CliRunner

from rollgrove import cli
from rollgrove.cli import doctor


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
