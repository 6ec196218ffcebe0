import pydantic
import pytest
from support.components import MINIMAL, config_with

from rollgrove import InputError, load_config, recipes
from rollgrove.config.yaml_text import dump_yaml

FILE = "model: {path: org/model}\ndata: {train: rows.jsonl}\nreward: {functions: [last_number]}\n"


def from_text(folder, text, *overrides, encoding="utf-8"):
    (folder / "config.yaml").write_bytes(text.encode(encoding))
    return load_config(folder / "config.yaml", overrides)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lrr=1", "train.lrr is not a setting. Did you mean train.lr?"),
        ("trian.lr=1", "trian is not a setting. Did you mean train?"),
        ("train.learning_rate=1", "Did you mean train.lr?"),
        ("lr=1", "Did you mean critic.lr or train.lr?"),
        ("train.max_new_tokens=1", "Did you mean rollout.max_new_tokens?"),
        ("algorithm.discount=1", "algorithm.discount is not a setting"),
        ("algorithm.clip_low=0", "algorithm.clip_low is 0, but it should be greater than 0"),
        ("algorithm.clip_high=-1", "algorithm.clip_high is -1"),
        ("algorithm.clip_high=.nan", "algorithm.clip_high is nan"),
        ("algorithm.clip_high=NaN", "algorithm.clip_high is 'NaN'"),
        ("train.steps=true", "train.steps is True, but it should be a valid integer"),
        ("train.steps=1.5", "train.steps is 1.5"),
        ("train.steps=010", "train.steps is '010'"),
        ("train.schedule=cos", "'constant', 'linear' or 'cosine'"),
        ("train.betas=[0.9]", "train.betas"),
        ("data.shuffle=no", "data.shuffle is 'no', but it should be a valid boolean"),
        ("model.device=gpu", "`cuda:N`"),
        ("model=gpt2", "model is 'gpt2', but it should be a mapping. Did you mean model.path?"),
        ("critic=on", "critic is 'on', but it should be a mapping. Its keys are path, lr"),
        ("model=null", "model.path is missing"),
        ("reward.functions=[]", "reward.functions is missing"),
        ("reward.functions=[{function: f, wieght: 1}]", "Did you mean reward.functions.weight?"),
        ("reward.functions=[{function: f, weight: 0}]", "there is no reward"),
        ("reward.functions.0.weight=2", "Set reward.functions as a whole"),
        ("rollout.samples_per_prompt=1", "nothing would be learned"),
        ("rollout.top_k=1", "nothing would be learned"),
        ("rollout.temperature=0", "rollout.temperature is 0"),
        ("eval.samples_per_prompt=4", "eval.temperature is 0"),
        ("train.lr", "Write key=value"),
        ("train.lr=", "has no value"),
        ("rollout.stop=[", "not valid YAML"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(InputError) as error:
        config_with([override])
    assert message in str(error.value)


def test_all_problems_are_reported_together():
    with pytest.raises(InputError) as error:
        load_config({})
    assert [line.split()[0] for line in str(error.value).splitlines()] == ["model.path", "data.train"]


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("train.lr=1e-5", 1e-5),
        ("train.lr=1", 1.0),
        ("train.steps=1_000", 1000),
        ("output=007", "007"),
        ("output=a=b: c", "a=b: c"),
        ("output=null", None),
        ("data.prompt_template={prompt} in {}", "{prompt} in {}"),
        ("data.system_prompt=[Be brief] please", "[Be brief] please"),
        ("rollout.stop=###", ["###"]),
        ('rollout.stop=["\\n", "</a>"]', ["\n", "</a>"]),
        ("train.betas=[0.5, 0.75]", [0.5, 0.75]),
        ("train.activation_checkpointing=True", True),
    ],
)
def test_override_values(override, value):
    assert config_with([override]).flat()[override.partition("=")[0]] == value


def test_a_mapping_override_keeps_the_rest_of_its_section():
    train = config_with(["train.lr=0.5", "train={steps: 3}"]).train
    assert (train.lr, train.steps) == (0.5, 3)


def test_an_override_of_the_run_length_replaces_the_files(tmp_path):
    train = from_text(tmp_path, FILE + "train: {epochs: 3}", "train.steps=5").train
    assert (train.epochs, train.steps) == (None, 5)
    train = from_text(tmp_path, FILE + "train: {steps: 3}", "train.epochs=5").train
    assert (train.epochs, train.steps) == (5, None)
    with pytest.raises(InputError, match="only one thing can end the run"):
        from_text(tmp_path, FILE + "train: {steps: 3, epochs: 2}")
    with pytest.raises(InputError, match="only one thing can end the run"):
        from_text(tmp_path, FILE, "train.steps=1", "train.epochs=1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE + "train: {lr: 1}\ntrain: {steps: 2}", "line 5 is not valid YAML: train is set twice"),
        (FILE + "train:\n\tlr: 1", "not tabs"),
        (FILE + "train.lr: 1", "train: {lr: ...}"),
        (FILE + "seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        (FILE + "a: &a [*a]", "too deeply nested"),
        (FILE + "1: 2", "1"),
        ("- a\n- b", "should hold a mapping"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(InputError) as error:
        from_text(tmp_path, text)
    assert message in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_file_as_editors_save_it(tmp_path, encoding):
    text = (FILE + "output: café\neval:\n").replace("\n", "\r\n")
    assert from_text(tmp_path, text, encoding=encoding) == config_with(["output=café"])


def test_a_resolved_config_reads_back_the_same(tmp_path):
    config = config_with({"rollout.stop": ["1e5", "no", "\n", "null", "\x85"], "train.lr": 1e-7, "output": "1_000"})
    assert from_text(tmp_path, dump_yaml(config.model_dump(mode="json"))) == config
    assert load_config(config) == config


def test_paths_are_found_beside_the_config_file(tmp_path):
    for name in ("rows.jsonl", "mine.py"):
        (tmp_path / name).touch()
    config = from_text(tmp_path, FILE.replace("last_number", "'mine.py:score', last_number"))
    assert config.data.train == (str(tmp_path / "rows.jsonl"),)
    assert [entry.function for entry in config.reward.functions] == [f"{tmp_path}/mine.py:score", "last_number"]


def test_a_config_is_frozen_and_its_source_unchanged():
    with pytest.raises(pydantic.ValidationError):
        config_with(["data.shuffle=false"]).train.lr = 1.0
    assert MINIMAL["data"] == {"train": "rows.jsonl"}


def test_recipes_load_even_beside_a_folder_of_their_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in recipes.names():
        (tmp_path / name).mkdir()
        assert load_config(name).model.path
    with pytest.raises(InputError, match="Did you mean arithmetic"):
        load_config("arithmetics")
