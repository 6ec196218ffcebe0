"""Every way to store images gives the processor's tokens, and every bad image is named by its row."""

import base64
import copy
import csv
import functools
import gc
import http.server
import io
import json
import os
import pickle
import threading
import tracemalloc

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants
from PIL import Image, ImageOps
from support.image_data import BLUE, IMAGE, RED, assert_has_images, load, pil, processor_tokens, text, user
from support.vision_models import noise_png

from rollgrove.data.images.store import ImageStore
from rollgrove.errors import InputError
from rollgrove.utils.images import image_digest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    folder = tmp_path / "set"
    (folder / "pics").mkdir(parents=True)
    (folder / "pics/red.png").write_bytes(RED)
    (folder / "pics/blue.png").write_bytes(BLUE)
    return folder


def uri(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def row(prompt="What?", **columns):
    return {"prompt": prompt, "answer": "1", **columns}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(each) + "\n" for each in rows))
    return path


def test_every_form_of_one_image_gives_the_same_prompt(folder):
    path = folder / "pics/red.png"
    lazily_opened = Image.open(path)
    values = [str(path), path, "set/pics/red.png", "set\\pics\\red.png", path.as_uri(), RED, uri(RED), pil(RED)]
    values += [base64.b64encode(RED).decode(), np.array(pil(RED)), lazily_opened, [RED], {"image": str(path)}]
    values += [{"bytes": RED, "path": "only-a-name.png"}, {"bytes": None, "path": str(path)}]
    parts = [IMAGE | {"image": pil(RED)}, IMAGE | {"url": uri(RED)}, IMAGE | {"path": str(path), "text": None}]
    parts += [{"type": "image_url", "image_url": {"url": uri(RED), "detail": "low"}}]
    rows = [row(image=value) for value in values] + [row([user(part, text("What?"))]) for part in parts]
    rows += [row("<image>What?", Images=[RED]), row([user(IMAGE, text("What?"))], images=[RED], image=None)]
    rows += [row("<|vision_start|><|image_pad|><|vision_end|>What?", image=RED)]

    with lazily_opened:
        inputs = load(rows)
        assert lazily_opened.tile, "the pixels would stay in the user's object"
    expected = processor_tokens(inputs, [user(IMAGE, text("What?"))], [RED])
    assert len(inputs.train_dataset) == len(rows)
    for prompt in inputs.train_dataset:
        assert prompt.tokens == expected
        assert_has_images(inputs, prompt, [RED])


@pytest.mark.parametrize("family", ["smolvlm", "qwen2.5-vl", "gemma3-vl", "gemma4-vl"])
def test_several_images_keep_their_order_among_text_rows(family):
    history = [user(text("a"), IMAGE | {"image": BLUE}), {"role": "assistant", "content": "b"}]
    rows = [
        row("a<image>b<image>", images=[RED, BLUE]),
        row(images=[]),
        row([*history, user(IMAGE, text("c"))], images=[RED]),
    ]
    inputs = load(rows, family, data__system_prompt="Look.")
    first, plain, last = inputs.train_dataset
    system = {"role": "system", "content": "Look."}
    assert first.tokens == processor_tokens(inputs, [system, user(text("a"), IMAGE, text("b"), IMAGE)], [RED, BLUE])
    assert last.tokens == processor_tokens(inputs, [system, *rows[2]["prompt"]], [BLUE, RED])
    assert_has_images(inputs, first, [RED, BLUE])
    assert_has_images(inputs, last, [BLUE, RED])
    assert plain.images == ()


def test_a_prompt_template_can_place_the_image_or_be_the_whole_prompt():
    for template, parts in [("Count: <image>", [text("Count: "), IMAGE]), ("Q: {prompt}", [IMAGE, text("Q: What?")])]:
        inputs = load([row(photo=RED)], data__prompt_template=template, data__image_column="photo")
        assert inputs.train_dataset[0].tokens == processor_tokens(inputs, [user(*parts)], [RED])


def test_text_without_a_chat_template_gets_the_models_marker():
    inputs = load([row("a<image>b", image=RED)], data__chat_template=False)
    processor = inputs.model_source.image_processor
    assert inputs.train_dataset[0].tokens == processor(f"a{processor.marker}b", [pil(RED)])["input_ids"][0].tolist()


def test_files_and_datasets_give_the_same_images(folder):
    names = [["pics/red.png", "pics/blue.png"], [], ["pics/blue.png"]]
    contents = [[RED, BLUE], [], [BLUE]]
    embedded = [row(images=[{"bytes": data, "path": None} for data in each]) for each in contents]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(embedded), folder / "rows.parquet")
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "answer", "images"], *(["What?", "1", each or ""] for each in names)])
    dataset = datasets.Dataset.from_list(embedded).cast_column("images", datasets.List(datasets.Image()))
    dataset.save_to_disk(folder / "saved")
    jsonl = write_jsonl(folder / "rows.jsonl", [row(images=each) for each in names])

    for source in (jsonl, folder / "rows.csv", folder / "rows.parquet", folder / "saved", dataset):
        digests = [[image.file.digest for image in prompt.images] for prompt in load(source).train_dataset]
        assert digests == [list(map(image_digest, each)) for each in contents], source


def test_rewards_get_lazy_pil_images_as_datasets_decodes_them(folder):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = io.BytesIO()
    pil(noise_png(3, (64, 32))).save(sideways, "JPEG", exif=exif)
    mask = pil(BLUE).convert("P")
    dataset = datasets.Dataset.from_list([row(image={"bytes": sideways.getvalue(), "path": None})])
    dataset = dataset.cast_column("image", datasets.Image()).map(lambda _: {"mask": mask})

    prompt = load(dataset).train_dataset[0]
    assert prompt.images[0].file.size == prompt.row["image"].size == (32, 64)
    for values in (pickle.loads(pickle.dumps(prompt.row)), copy.deepcopy(prompt.row), prompt.row):
        for name, expected in (("image", ImageOps.exif_transpose(pil(sideways.getvalue()))), ("mask", mask)):
            assert isinstance(values[name], Image.Image)
            assert values[name].mode == expected.mode
            assert np.array_equal(values[name].convert("RGB"), expected.convert("RGB"))
    prompt.row["image"].putpixel((0, 0), (1, 2, 3))
    assert copy.deepcopy(prompt.row)["image"].getpixel((0, 0)) == (1, 2, 3)
    assert load([row(image="set/pics/red.png")]).train_dataset[0].row["image"] == "set/pics/red.png"


def test_memory_does_not_hold_the_images_of_a_parquet_file(folder):
    images = [noise_png(seed, (200, 200)) for seed in range(12)]
    table = pyarrow.Table.from_pylist([row(image={"bytes": data, "path": None}) for data in images])
    pyarrow.parquet.write_table(table, folder / "rows.parquet")
    load([row(image=RED)])  # this loads the libraries
    tracemalloc.start()
    dataset = load(folder / "rows.parquet").train_dataset
    prompts = list(dataset)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < sum(map(len, images)) / 4
    assert [prompt.images[0].file.read() for prompt in prompts] == images


def test_the_fingerprint_has_the_images_content_and_not_their_place(folder):
    def fingerprint(*rows, **options):
        return load(list(rows), **options).train_dataset.fingerprint

    same_size = noise_png(9)
    assert fingerprint(row(image=RED)) == fingerprint(row(image="set/pics/red.png"))
    assert fingerprint(row(image=RED)) != fingerprint(row(image=same_size))
    as_part = row([user(IMAGE | {"path": "set/pics/red.png"}, text("What?"))])
    before = fingerprint(as_part)
    (folder / "pics/red.png").write_bytes(same_size)
    assert fingerprint(as_part) != before
    assert fingerprint(row(), row(images=[])) == fingerprint(row(), row(images=[]), data__image_column=False)


def test_bad_images_are_named_by_their_lines_and_can_be_dropped(folder):
    jpeg = io.BytesIO()
    pil(noise_png(4, (64, 64))).save(jpeg, "JPEG")
    files = {"cut.png": RED[:-200], "cut.jpg": jpeg.getvalue()[:-500], "page.png": b"<html>"}
    for name, data in (files | {"big.png": noise_png(5, (99, 99))}).items():
        (folder / name).write_bytes(data)
    faults = [
        (row(image="gone.png"), "'gone.png', but there is no such file"),
        (row(image="cut.png"), "'cut.png' whose file is damaged"),
        (row(image="cut.jpg"), "'cut.jpg' whose file is damaged"),
        (row(image="page.png"), "'page.png' whose bytes are not PNG"),
        (row(image="big.png"), "99×99 pixels, more than data.max_image_pixels"),
        (row(image=7), "has 7 as an image"),
        (row("<image><image>", image="pics/red.png"), "1 image in its column, but 2 places"),
        (row("<|image_pad|>?"), "the model's token for an image in its prompt, but no image"),
        (row([user({"type": "video", "video": "a.mp4"})]), "the type 'video'"),
        (row("<audio>?", audios=["a.wav"]), "the marker <audio> and the column audios"),
    ]
    path = write_jsonl(folder / "rows.jsonl", [row(image="pics/red.png"), *(each for each, _ in faults)])
    with pytest.raises(InputError) as error:
        load(path, data__max_image_pixels=5000)
    for line, (_, phrase) in enumerate(faults, 2):
        assert any(f"line {line} " in each and phrase in each for each in str(error.value).splitlines()), phrase

    inputs = load(path, data__max_image_pixels=5000, data__bad_rows="drop")
    assert (len(inputs.train_dataset), inputs.train_dataset.bad_rows) == (1, len(faults))


def test_a_url_is_fetched_only_on_request(folder):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        base = f"http://me:hunter2@127.0.0.1:{server.server_port}/pics"
        try:
            with pytest.raises(InputError, match=r"row 1 .* set data\.fetch_image_urls=true"):
                load([row(image=f"{base}/red.png")])
            assert not requests
            inputs = load([row(image=f"{base}/red.png")], data__fetch_image_urls=True)
            with pytest.raises(InputError, match=r"row 1 .* HTTP 404") as error:
                load([row(image=f"{base}/gone.png")], data__fetch_image_urls=True)
        finally:
            server.shutdown()
    assert_has_images(inputs, inputs.train_dataset[0], [RED])
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("mode", ["cut_left", "cut_right", "cut_middle"])
@pytest.mark.parametrize("family", ["smolvlm", "qwen2.5-vl"])
def test_only_text_is_cut(family, mode):
    rows = [row("abc<image>defg<image>hij", images=[RED, BLUE])]
    kept = {"cut_left": ("", "", "ij"), "cut_right": ("ab", "", ""), "cut_middle": ("a", "", "j")}[mode]
    limit = load(rows, family).train_dataset.longest - 8
    inputs = load(rows, family, data__overlong=mode, data__max_prompt_tokens=limit)
    parts = [text(kept[0]), IMAGE, text(kept[1]), IMAGE, text(kept[2])]
    assert inputs.train_dataset[0].tokens == processor_tokens(inputs, [user(*parts)], [RED, BLUE])
    assert_has_images(inputs, inputs.train_dataset[0], [RED, BLUE])
    with pytest.raises(InputError, match="an image is never cut"):
        load(rows, family, data__overlong=mode, data__max_prompt_tokens=limit - 3)


def test_the_store_repairs_damaged_files_and_removes_unused_ones():
    kept, unused = (ImageStore().add(image_digest(data), data) for data in (RED, BLUE))
    for path in (kept, unused):
        os.utime(path, (0, 0))
    ImageStore().add(kept.name, RED)
    assert unused.exists(), "the folder is searched once a day"
    os.utime(ImageStore().folder / "last-pruned", (0, 0))
    ImageStore().add("00", b"")
    assert (kept.exists(), unused.exists()) == (True, False)
    kept.write_bytes(RED[:9])
    assert ImageStore().add(kept.name, RED).read_bytes() == RED
