"""The public interface, as programs rely on it. Names can be added here, and never changed or removed."""

import importlib
import inspect

import pytest
from typer.main import get_command

import rollgrove
from rollgrove import cli

NAMES = {
    "rollgrove": "Config Evaluation InputError Interrupted Run RunError evaluate load_config train",
    "rollgrove.rewards": "choice environment exact gsm8k judge last_number math overlong regex reward_model",
    "rollgrove.episodes": "RunningTotal calculator",
    "rollgrove.compat.trl": "GRPOConfig GRPOTrainer",
}


@pytest.mark.parametrize("name", NAMES)
def test_exports(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == NAMES[name].split() and all(getattr(module, each) for each in module.__all__)


def test_arguments_and_results():
    def parameters(function):
        return " ".join(inspect.signature(function).parameters)

    shared = "tools environment model tokenizer"
    assert parameters(rollgrove.train) == f"config overrides data eval_data reward extractor {shared} callback"
    assert parameters(rollgrove.evaluate) == f"config overrides data reward {shared}"
    assert (parameters(rollgrove.Run), parameters(rollgrove.Evaluation)) == (
        "path config summary metrics",
        "path scores",
    )


def test_commands_and_flags():
    commands = get_command(cli.app).commands
    flags = {name: [o for p in each.params for o in p.opts if o.startswith("-")] for name, each in commands.items()}
    assert flags == {
        **{name: [] for name in ("train", "verl", "recipes", "doctor")},
        **{name: ["--json"] for name in ("plan", "eval")},
        "report": ["--output", "-o"],
    }
