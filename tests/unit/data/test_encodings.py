"""Data and config files that are not UTF-8."""

# ruff: noqa: RUF001

import gzip

import pytest
from support.components import config_with
from support.reading import read

from rollgrove import InputError, load_config
from rollgrove.preflight.checks import run_preflight
from rollgrove.preflight.describe import describe_training
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.runs.identity import differences, experiment

RUSSIAN = ["Сколько будет два плюс два?", "Найдите площадь квадрата со стороной пять.", "Чему равна сумма углов?"]


def write(path, prompts, encoding):
    path.write_bytes(("prompt,answer\n" + "".join(f"{prompt},4\n" for prompt in prompts)).encode(encoding))
    return path


def prompts_of(reading):
    return [row[0] for row in reading.rows]


@pytest.mark.parametrize(
    ("encoding", "prompts"),
    [
        ("cp1251", RUSSIAN),
        ("cp1251", [*["What is it?"] * 3000, *RUSSIAN, *["And this?"] * 1000]),
        ("cp1252", ["Combien coûte un café à Genève ?"] * 40),
        ("cp1252", ["Não sei qual é a ação"]),
        ("cp1252", ["Hvad er der på øen?"]),
        ("cp1252", ["It’s “5” – what is 3 × 4 at 20°?"]),
        ("cp1252", ["Qual è la metà di 12?", "Perché 7 è più grande di tre?"] * 150),
        ("cp1252", ["Tom has 3 apples. How many are left?", "A book costs £4."] * 150),
        ("cp1251", ["Скільки буде 3 плюс два?", "Знайдіть площу квадрата. Якою є її довжина?"] * 150),
        ("cp932", ["二たす二はいくつですか"]),
        ("gb18030", ["二加二等于多少？"]),
        ("utf_16_le", ["only ASCII"]),
    ],
)
def test_a_legacy_encoding_is_detected_and_named(tmp_path, encoding, prompts):
    reading = read(write(tmp_path / "a.csv", prompts, encoding))
    assert prompts_of(reading) == prompts
    assert f"is read as {encoding}. This is a guess" in reading.notices
    assert bool(reading.version_1_differences) == (encoding not in ("cp1252", "utf_16_le"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_utf8_and_marked_files_are_never_guessed_or_overridden(tmp_path, encoding):
    path = write(tmp_path / "a.csv", RUSSIAN, encoding)
    assert read(path) == ([(prompt, "4") for prompt in RUSSIAN], "", {})
    overridden = read(path, encoding="cp1251")
    assert prompts_of(overridden) == RUSSIAN
    assert "data.encoding: no effect on" in overridden.notices


@pytest.mark.parametrize("encoding", ["cp866", "mac_cyrillic", "iso2022_jp", "utf-16-be"])
def test_the_setting_replaces_the_guess(tmp_path, encoding):
    packed = tmp_path / "a.csv.gz"
    packed.write_bytes(gzip.compress(write(tmp_path / "a.csv", RUSSIAN, encoding).read_bytes()))
    reading = read(packed, encoding=encoding)
    assert prompts_of(reading) == RUSSIAN
    assert f"is read as {encoding}, from data.encoding" in reading.notices


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "utf-16"])
def test_a_codec_that_cannot_decode_the_file(tmp_path, encoding):
    with pytest.raises(InputError, match=rf"data.encoding is {encoding}, but .*a.csv is not valid in that encoding"):
        read(write(tmp_path / "a.csv", RUSSIAN, "cp1251"), encoding=encoding)


@pytest.mark.parametrize("name", ["cp9999", "base64", "rot13"])
def test_a_codec_that_is_not_a_text_encoding(name):
    with pytest.raises(InputError, match=f"data.encoding is {name}, which is not a text encoding"):
        config_with({"data.encoding": name})


def test_a_file_that_is_not_text(tmp_path):
    (tmp_path / "a.csv").write_bytes(bytes(range(1, 256)) * 9)
    with pytest.raises(InputError, match="encoding can't be detected"):
        read(tmp_path / "a.csv")


def test_the_setting_may_change_on_resume():
    assert differences(experiment(config_with()), config_with({"data.encoding": "cp1251"})) == []


def test_the_plan_names_the_guess_and_an_unused_setting(project):
    def plan(*overrides):
        config = load_config("config.yaml", ["reward.functions=exact", *overrides])
        return " ".join(describe_training(run_preflight(config, UserObjects())).split())

    write(project.path / "a.csv", RUSSIAN, "cp1251")
    assert "a.csv is not UTF-8, and is read as cp1251. This is a guess: if 'Сколько будет" in plan("data.train=a.csv")
    assert "data.encoding: no effect" in plan("data.train=builtin:arithmetic/test", "data.encoding=cp1251")
    assert "data.prompt_template has '\\x08oxed'" in plan(r'data.prompt_template="{prompt} \boxed{}"')


def test_the_guess_for_a_config_is_printed(tmp_path, capsys):
    text = f"model: {{path: a}}\nreward: {{functions: math}}\ndata:\n  train: a\n  system_prompt: {RUSSIAN[1]}\n"
    (tmp_path / "a.yaml").write_bytes(text.encode("cp1251"))
    assert load_config(tmp_path / "a.yaml").data.system_prompt == RUSSIAN[1]
    assert "a.yaml is not UTF-8, and is read as cp1251" in capsys.readouterr().err
