"""A new config key with a default leaves a run's experiment, its SLURM folder and its `eval/test_id` as they were."""

import json
from pathlib import Path

import pytest
from pydantic import Field

from rollgrove.config import Config
from rollgrove.config.algorithm import PRESETS, AlgorithmConfig
from rollgrove.config.base import FunctionEntry, Section
from rollgrove.config.model import LoraConfig, ModelConfig
from rollgrove.config.reward import RewardConfig, RewardEntry
from rollgrove.config.rollout import EpisodeConfig
from rollgrove.config.train import EvalConfig, TrainConfig
from rollgrove.config.ttrl import TtrlConfig
from rollgrove.orchestrator.evaluation import comparison_id
from rollgrove.runs.identity import default_output, differences, experiment

# What commit 49cc34d computed for a few configs. write_identity.py beside it recorded them.
RECORDED = json.loads((Path(__file__).parents[2] / "stored" / "identity-49cc34d.json").read_text())
CONTENTS = ["a/model", "a fingerprint", None]


# The schema of a later release, with a new key at every depth.
class LaterLora(LoraConfig):
    dropout: float = 0.0


class LaterModel(ModelConfig):
    lora: LaterLora | None = None


class LaterRewardEntry(RewardEntry):
    tasks: tuple[str, ...] = ()


class LaterReward(RewardConfig):
    functions: tuple[LaterRewardEntry, ...] = Field(strict=False)


class LaterFunctionEntry(FunctionEntry):
    options: dict[str, int] = Field(default_factory=dict)


class LaterEpisode(EpisodeConfig):
    environment: LaterFunctionEntry | None = None
    retries: int = 0


class LaterTtrl(TtrlConfig):
    extractor: LaterFunctionEntry | None = None
    quorum: int = 1


class LaterAlgorithm(AlgorithmConfig):
    tau: float = 1.0


class LaterTrain(TrainConfig):
    eps: float = 1e-8


class LaterEval(EvalConfig):
    min_p: float = 0.0


class NewSection(Section):
    weight: float = 1.0


class LaterConfig(Config):
    model: LaterModel
    reward: LaterReward
    episode: LaterEpisode = LaterEpisode()
    algorithm: LaterAlgorithm = LaterAlgorithm()
    ttrl: LaterTtrl | None = None
    train: LaterTrain = LaterTrain()
    eval: LaterEval = LaterEval()
    deterministic: bool = False
    images: NewSection = NewSection()
    teacher: NewSection | None = None


@pytest.fixture(autouse=True)
def slurm_job(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "42")


def later_config(key, value):
    """The recorded config that has every optional section, under the later schema, with one key set."""
    tree = json.loads(json.dumps(RECORDED["everything"]["config"]))
    *parents, last = key.split(".")
    section = tree
    for name in parents:
        section = section[int(name)] if name.isdigit() else section.setdefault(name, {})
    section[last] = value
    return LaterConfig.model_validate(tree)


def assert_same_identity(config, recorded):
    assert differences(recorded["experiment"], config) == []
    assert experiment(config) == recorded["experiment"]
    assert str(default_output(config, CONTENTS)) == recorded["folder"]
    assert comparison_id(config, []) == recorded["test_id"]


@pytest.mark.parametrize("schema", [Config, LaterConfig])
@pytest.mark.parametrize("name", RECORDED)
def test_the_identity_is_that_of_the_first_release(schema, name):
    assert_same_identity(schema.model_validate(RECORDED[name]["config"]), RECORDED[name])


@pytest.mark.parametrize(("key", "value"), [("model.lora.dropout", 0.0), ("images", {"weight": 1.0})])
def test_spelling_out_a_new_default_changes_nothing(key, value):
    assert_same_identity(later_config(key, value), RECORDED["everything"])


def test_a_preset_can_give_a_new_key_its_default(monkeypatch):
    monkeypatch.setitem(PRESETS["dapo"], "tau", 2.0)
    recorded = RECORDED["everything"]
    config = LaterConfig.model_validate(recorded["config"])
    assert config.algorithm.tau == 2.0
    assert_same_identity(config, recorded)
    assert differences(recorded["experiment"], later_config("algorithm.tau", 1.0))


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("model.lora.dropout", 0.1, "model.lora"),
        ("reward.functions.0.tasks", ("math",), "reward.functions"),
        ("episode.environment.options", {"size": 3}, "episode.environment"),
        ("episode.retries", 1, "episode.retries"),
        ("ttrl.extractor.options", {"size": 3}, "ttrl.extractor"),
        ("ttrl.quorum", 2, "ttrl.quorum"),
        ("algorithm.tau", 0.5, "algorithm.tau"),
        ("train.eps", 1e-6, "train.eps"),
        ("deterministic", True, "deterministic"),
        ("images.weight", 2.0, "images.weight"),
        ("teacher", {}, "teacher"),
        ("teacher.weight", 2.0, "teacher"),
    ],
)
def test_a_new_key_away_from_its_default_is_another_experiment(key, value, named):
    recorded = RECORDED["everything"]
    changed = later_config(key, value)
    unchanged = LaterConfig.model_validate(recorded["config"])
    assert [phrase.split()[0] for phrase in differences(recorded["experiment"], changed)] == [named]
    assert [phrase.split()[0] for phrase in differences(experiment(changed), unchanged)] == [named]
    assert differences(experiment(changed), changed) == []
    assert str(default_output(changed, CONTENTS)) != recorded["folder"]


def test_a_new_eval_key_away_from_its_default_changes_only_the_test_id():
    recorded = RECORDED["everything"]
    changed = later_config("eval.min_p", 0.1)
    assert comparison_id(changed, []) != recorded["test_id"]
    assert differences(recorded["experiment"], changed) == []


def test_a_new_placement_key_may_have_any_value():
    assert_same_identity(later_config("rollout.cuda_graphs", False), RECORDED["everything"])
