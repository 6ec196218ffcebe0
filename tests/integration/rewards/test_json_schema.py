import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.project import invoke

import rollgrove
from rollgrove import InputError
from rollgrove.data.builtin import built_in_rows
from rollgrove.rewards import json_schema

REWARD = "reward.functions=json_schema"
SCHEMAS = [{"type": "integer", "minimum": 0}, {"type": "object", "properties": {"a": {"const": 1}}}]


def test_bad_schemas_are_named_by_their_rows(project):
    schemas = [SCHEMAS[0], {"type": "str"}, {"$ref": "other.json"}, None, SCHEMAS[1]]
    project.write_rows("train.jsonl", [{"prompt": "1+1=", "schema": schema} for schema in schemas])
    with pytest.raises(InputError) as error:
        project.train(REWARD)
    for line, fault in [
        (2, "the schema is not a valid"),
        (3, "the schema has the reference"),
        (4, "there is no schema"),
    ]:
        assert f"line {line} can't be scored by the reward json_schema: {fault}" in str(error.value)
    plan = invoke("plan", "config.yaml", REWARD, "data.bad_rows=drop", "--json")
    assert json.loads(plan.stdout)["prompts"] == 2


@pytest.mark.parametrize("file", ["rows.csv", "rows.parquet"])
def test_a_run_scores_each_sample_by_the_schema_of_its_row(project, file):
    pq.write_table(pa.Table.from_pylist([{"prompt": "1+1=", "schema": schema} for schema in SCHEMAS]), "rows.parquet")
    with (project.path / "rows.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("prompt", "schema"), *(("1+1=", json.dumps(schema)) for schema in SCHEMAS)])
    settings = ["rollout={samples_per_prompt: 32, max_new_tokens: 1}", "train.steps=1", f"data.train={file}"]
    (record,) = project.train(REWARD, *settings, f"reward.workers={int(file == 'rows.csv')}").metrics

    samples = project.samples("run")
    is_digit = [sample["text"].isdecimal() for sample in samples]
    expected = [digit and sample["row_index"] == 0 for digit, sample in zip(is_digit, samples, strict=True)]
    assert [sample["reward"] for sample in samples] == expected and 0 < sum(expected) < sum(is_digit)
    assert record["reward/parts/json_schema/is_json"] == pytest.approx(sum(is_digit) / len(samples))


def test_a_schema_in_the_config_is_saved_whole_and_gives_no_pass_at_k_next_to_gold_answers(project):
    schema = {"properties": {"password": {"const": None}, "api_key": {"type": "string"}}}
    entry = {"function": "json_schema", "kwargs": {"schema": schema}}
    result = project.train("data.eval=test.jsonl", "train.steps=1", reward=entry)
    assert rollgrove.load_config("run/config.yaml").reward.functions[0].kwargs == {"schema": schema}
    assert "eval/reward" in result.metrics[-1] and "eval/pass@1" not in result.metrics[-1]


def test_try_explains_why_no_sample_fits(project):
    entry = {"function": "json_schema", "kwargs": {"schema": {"type": "object"}}}
    trial = rollgrove.try_config("config.yaml", reward=entry)
    assert "Most responses are not JSON" in json.dumps(trial.verdict)


def test_ttrl_refuses_schemas_in_rows(project):
    with pytest.raises(InputError, match="Set schema in the reward's kwargs"):
        project.train("reward.functions=[exact, json_schema]", "ttrl={}")


def test_each_built_in_row_accepts_just_what_its_prompt_asks_for():
    train = built_in_rows("builtin:json/train")
    test = built_in_rows("builtin:json/test")
    assert len({row["prompt"] for row in train + test}) == len(train) + len(test) == 450
    for row in test:
        text_key, text, _, number_key, number = row["prompt"].removesuffix(".").split()[-5:]
        asked = {text_key: text, number_key: int(number)}
        answers = [asked, asked | {number_key: 0}, asked | {"more": 1}, {text_key: text}]
        assert [json_schema(json.dumps(answer), row)["score"] for answer in answers] == [1, 0, 0, 0]
