"""Loading data with images as a run does, for a tiny VLM whose weights are never read."""

import copy
import functools
import io
import tempfile
from dataclasses import replace
from pathlib import Path

from PIL import Image

from rollgrove import load_config
from rollgrove.model.loading.find import find_model
from rollgrove.preflight.inputs import load_inputs
from rollgrove.preflight.user_objects import UserObjects
from support.models import save_tiny
from support.vision_models import noise_png, save_tiny_vlm

RED, BLUE = noise_png(1), noise_png(2, (16, 32))
IMAGE = {"type": "image"}
_FOLDER = tempfile.TemporaryDirectory()


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def pil(data):
    return Image.open(io.BytesIO(data))


@functools.cache
def model_path(family):
    """`family` is one of `VISION`, or "text"."""
    folder = Path(_FOLDER.name, family)
    return str(save_tiny(folder) if family == "text" else save_tiny_vlm(folder, family))


@functools.cache
def _source(family):
    return find_model(load_config({}, _settings(family, "<python>")).model)


def _settings(family, train):
    return {"model.path": model_path(family), "model.device": "cpu", "data.train": train, "reward.functions": "exact"}


def load(data, family="qwen2.5-vl", template=None, functions=None, **sections):
    """Return the inputs of a run. `data` is a path or rows, and `data__overlong` sets `data.overlong`."""
    is_path = isinstance(data, str | Path)
    overrides = {key.replace("__", "."): value for key, value in sections.items()}
    config = load_config({}, _settings(family, str(data) if is_path else "<python>") | overrides)
    source = _source(family)
    if template:
        source = replace(source, tokenizer=copy.deepcopy(source.tokenizer))
        source.tokenizer.chat_template = template
    objects = UserObjects(rows={} if is_path else {"data.train": data}, functions=functions or {})
    return load_inputs(config, objects, training=True, model_source=source)


def processor_tokens(inputs, messages, images, **options):
    """Return the tokens that `transformers` makes of messages with typed parts, and of the images' real pixels."""
    source = inputs.model_source
    rendered = source.tokenizer.apply_chat_template(
        messages, tokenize=False, **{"add_generation_prompt": True} | options
    )
    return source.image_processor(rendered, [pil(data) for data in images])["input_ids"][0].tolist()


def assert_has_images(inputs, sequence, images):
    """Check that a prompt, a demonstration or a request has these pixels, in just the places of its placeholders."""
    assert [image.file.open().tobytes() for image in sequence.images] == [pil(data).tobytes() for data in images]
    placeholder = inputs.model_source.image_processor.placeholder_id
    positions = [position for image in sequence.images for position in image.positions]
    assert positions == [position for position, token in enumerate(sequence.tokens) if token == placeholder]
