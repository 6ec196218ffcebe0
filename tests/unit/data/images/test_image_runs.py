"""Images in the settings, the chat templates, SFT, episodes, saved samples and resumed runs."""

import asyncio
import json
import math
import shutil

import datasets
import pytest
from support.image_data import BLUE, IMAGE, RED, assert_has_images, load, model_path, processor_tokens, text, user
from support.prompts import prompt_texts
from support.vision_models import noise_png

import rollgrove
from rollgrove.episodes.setup import run_episodes
from rollgrove.errors import InputError
from rollgrove.orchestrator.group_trainer import train_samples_of
from rollgrove.orchestrator.questions import find_questions
from rollgrove.orchestrator.sft import demonstration_group
from rollgrove.preflight.inputs import load_inputs
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.runs.prompt_keys import prompt_key
from rollgrove.runs.samples import group_key, sample_lines
from rollgrove.types import GenerationRequest, Group, SamplingParams, Score, Trajectory
from rollgrove.utils.redaction import Redactor

SFT = {"algorithm__name": "sft", "reward__functions": []}
# SmolVLM's way: it reads only typed parts, and writes no space before an image.
PARTS_ONLY = (
    "{% for message in messages %}{{ message.role }}{{ ':' if message.content[0]['type'] == 'image' else ': ' }}"
    "{% for part in message.content %}{% if part['type'] == 'text' %}{{ part.text }}"
    "{% elif part['type'] == 'image' %}<image>{% endif %}{% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def row(prompt="What?", **columns):
    return {"prompt": prompt, "answer": "1", **columns}


def reply(words):
    return {"role": "assistant", "content": [text(words)]}


@pytest.mark.parametrize(
    ("family", "bad_row", "settings", "message"),
    [
        ("text", row("<image>What?", images=[RED]), {}, "row 1 has the marker <image>, but the model .* only text"),
        ("text", row([user(IMAGE, text("What?"))]), {}, "row 1 has an image in a message"),
        ("text", row(photo=RED), {"data__image_column": "photo"}, "data.image_column is photo, but the model"),
        ("text", row(), {"model__train_vision": True}, "model.train_vision is true, but the model .* only text"),
        ("smolvlm", row(), {"model__train_vision": True}, "model.train_vision is true, but no image is read"),
        ("smolvlm", row(image=RED), {"data__image_column": "photo"}, "no row has an image in such a column"),
        ("smolvlm", row(image=RED, images=[RED]), {}, "either could hold the images"),
        ("smolvlm", row(image=RED), {"data__max_prompt_tokens": 9}, "for images, which model.processor_kwargs"),
    ],
)
def test_what_can_not_work_is_refused(family, bad_row, settings, message):
    with pytest.raises(InputError, match=message):
        load([bad_row], family, **settings)


def test_what_has_no_effect_gets_a_notice():
    dataset = datasets.Dataset.from_list([row(image={"bytes": RED, "path": None}, video="a.mp4")])
    dataset = dataset.cast_column("image", datasets.Image())
    inputs = load(dataset, "text", model__processor_kwargs={"max_pixels": 9}, data__fetch_image_urls=True)
    notices = "\n".join(inputs.notices)
    for phrase in ("column image, since", "column video, since", "processor_kwargs: no effect", "urls: no effect"):
        assert phrase in notices
    assert inputs.train_dataset[0].row["image"].tobytes() == dataset[0]["image"].tobytes()
    assert inputs.train_dataset.fingerprint == load(list(dataset), "text").train_dataset.fingerprint
    assert "set data.image_column=photo" in "\n".join(load([row(photo="a.png")]).notices)

    turned_off = load([row("<image> is an SVG tag.", image="a docker image")], data__image_column=False)
    assert turned_off.model_source.image_processor is None
    assert not [notice for notice in turned_off.notices if "image" in notice]


@pytest.mark.parametrize(
    "content",
    [
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
        "{% if m.role == 'system' %}{{ m.content }}{% else %}{{ m.content[0].text }}{% endif %}",
        "{% if m.role == 'user' %}{{ m.content }}{% else %}{{ m.content[0].text }}{% endif %}",
    ],
)
def test_each_role_gets_its_text_in_the_form_that_the_template_reads(content):
    template = "{% for m in messages %}[" + content + "]{% endfor %}"
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    assert prompt_texts([{"prompt": messages}], template) == ["[0][1][2][3]"]


@pytest.mark.parametrize("tokenizer_template", [None, "{{ messages[0].content }}"])
def test_the_processors_template_is_used_if_the_tokenizers_has_no_images(tmp_path, tokenizer_template):
    folder = shutil.copytree(model_path("smolvlm"), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_ONLY}))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": tokenizer_template}))
    config = rollgrove.load_config(
        {}, {"model.path": str(folder), "data.train": "<python>", "reward.functions": "exact"}
    )
    inputs = load_inputs(config, UserObjects(rows={"data.train": [row(image=RED)]}), training=True)
    expected = processor_tokens(inputs, [user(IMAGE, text("What?"))], [RED], chat_template=PARTS_ONLY)
    assert inputs.train_dataset[0].tokens == expected

    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}"}))
    with pytest.raises(InputError, match="does not write a content part of the type image"):
        load_inputs(config, UserObjects(rows={"data.train": [row(image=RED)]}), training=True)


def test_sft_trains_the_replies_between_images():
    messages = [user(IMAGE, text("a")), reply("b"), user(text("c"), IMAGE), reply("d")]
    inputs = load([{"messages": messages, "images": [RED, BLUE]}], "smolvlm", PARTS_ONLY, **SFT)
    (sample,) = train_samples_of(demonstration_group(inputs.train_dataset[0]))
    assert sample.tokens.tolist() == processor_tokens(inputs, messages, [RED, BLUE], add_generation_prompt=False)
    assert inputs.model_source.tokenizer.decode(sample.tokens[sample.loss_mask]) == " b<eos> d<eos>"
    assert_has_images(inputs, sample, [RED, BLUE])


def test_each_sequence_of_a_rewritten_conversation_has_its_own_images():
    template = PARTS_ONLY.replace("{{ part.text }}", "{{ part.text if is_last else part.text[:1] }}").replace(
        "{{ message.role }}", "{% set is_last = loop.last %}{{ message.role }}"
    )
    messages = [user(IMAGE, text("a")), reply("bb"), user(IMAGE, text("c")), reply("d")]
    inputs = load([{"messages": messages, "images": [RED, BLUE]}], "smolvlm", template, **SFT)
    first, second = train_samples_of(demonstration_group(inputs.train_dataset[0]))
    assert_has_images(inputs, first, [RED])
    assert_has_images(inputs, second, [RED, BLUE])


@pytest.mark.parametrize(
    ("opening", "parts"),
    [
        (None, [IMAGE, text("What?")]),
        ("An <image>", [IMAGE, text("What?\n\nAn < image>")]),
        ([{"role": "user", "content": "New"}], [IMAGE, text("New")]),
        ([user(text("New"), IMAGE)], [text("New"), IMAGE]),
    ],
)
def test_every_turn_of_an_episode_sees_the_rows_image(opening, parts):
    class World:
        def reset(self):
            return opening

        def step(self, reply):
            return "<image> again"

    settings = {"episode__environment": "test:World", "episode__max_turns": 2}
    inputs = load([row(image=RED)], functions={"test:World": World}, **settings)
    prompt = inputs.train_dataset[0]
    requests = []

    async def generate(request):
        requests.append(request)
        return [Trajectory([0], [-1.0], [True], [0], "", "stop")]

    request = GenerationRequest(prompt.tokens, 1, SamplingParams(99), (0,), images=prompt.images)
    trajectories = asyncio.run(run_episodes(generate, inputs.tasks[0].episodes, prompt, request))
    (sample,) = train_samples_of(Group(prompt, trajectories, [Score(1.0)]))
    history = [user(*parts), reply(""), user(text("< image> again"))]
    assert requests[1].tokens == processor_tokens(inputs, history, [RED])
    for sequence in (*requests, sample):
        assert_has_images(inputs, sequence, [RED])


def test_the_same_words_with_another_image_are_another_prompt():
    inputs = load([row(image=RED), row(image=noise_png(9)), row(image=RED)])
    groups = [Group(prompt, [Trajectory()], [Score(1.0)]) for prompt in inputs.train_dataset]
    assert find_questions(inputs.config, inputs.tasks[0].rewards, groups) == [[0, 2], [1]]
    keys = [prompt_key(json.loads(line)) for line in sample_lines(1, groups, math.inf, Redactor())]
    assert keys[0] == keys[2] != keys[1]
    assert keys == [group_key(group, Redactor()) for group in groups]


def test_a_run_resumes_with_its_images_and_its_samples_train_sft(project):
    (project.path / "red.png").write_bytes(RED)
    rows = [row(image="red.png"), row(image=BLUE), row()]
    settings = [f"model.path={model_path('smolvlm')}", "train.prompts_per_step=3", "train.steps=1"]

    def width(completion, row):
        return len(completion) + (row["image"].convert("L").width if hasattr(row.get("image"), "size") else 0)

    project.train(*settings, data=rows, reward=width)
    project.train(*settings, "train.steps=2", data=rows, reward=width)
    samples = project.samples("run")
    assert {
        (each["row_index"], len(each.get("images", ())), each["reward"] - len(each["text"])) for each in samples
    } == {
        (0, 1, 0),
        (1, 1, 16),
        (2, 0, 0),
    }

    inputs = load("run", "smolvlm", **SFT)
    for sample, prompt in zip(samples, inputs.train_dataset, strict=True):
        assert [image.file.read() for image in prompt.demonstrations[0].images] == [[RED], [BLUE], []][
            sample["row_index"]
        ]
    with pytest.raises(InputError, match="with which it was sampled"):
        load("run", "smolvlm", model__processor_kwargs={"do_image_splitting": False}, **SFT)
    (project.path / "red.png").write_bytes(noise_png(77))
    with pytest.raises(InputError, match="has other rows"):
        project.train(*settings, "train.steps=3", data=rows, reward=width)


def test_a_run_that_ignored_its_image_column_goes_on_without_it(project):
    rows = [row(image="gone.png"), row("Why?", image="gone.png")]
    settings = [f"model.path={model_path('qwen2.5-vl')}", "train.steps=1"]
    project.train(*settings, "data.image_column=false", data=rows)
    run_file = project.path / "run/run.json"
    run_info = json.loads(run_file.read_text())
    del run_info["experiment"]["data.image_column"], run_info["plan"]["rendering"]  # as the first release wrote it
    run_file.write_text(json.dumps(run_info))

    for steps in (2, 3):
        project.train(*settings, f"train.steps={steps}", data=rows)
    assert [record["step"] for record in project.lines("run/metrics.jsonl")] == [1, 2, 3]


def test_sft_trains_on_rows_with_images(project):
    rows = [{"prompt": "What?", "image": data, "completion": "1"} for data in (RED, BLUE, None)]
    settings = [f"model.path={model_path('qwen2.5-vl')}", "algorithm.name=sft", "rollout=null", "reward=null"]
    project.train(*settings, data=rows)
    assert sorted(len(sample.get("images", ())) for sample in project.samples("run")) == [0, 1, 1]
