"""A VLM's processor, which turns images into pixel tensors, and gives each its placeholder tokens in the prompt."""

import copy
import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import (
    PROCESSOR_MAPPING,
    AutoImageProcessor,
    AutoProcessor,
    BatchFeature,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from rollgrove.errors import InputError
from rollgrove.utils.images import ImageFile, PromptImage, PromptImages
from rollgrove.utils.text import did_you_mean, error_summary, pluralize

_MAX_REMEMBERED_SIZES = 100_000
# These settings change only the values of the pixels. Where only the tokens are needed, they save most of the time.
_QUICK_PIXELS = {"resample": Image.Resampling.NEAREST, "do_rescale": False, "do_normalize": False}
# Any text would do. It keeps an image from being the first or the last token.
_EXAMPLE_WORD = "a"


def reads_images(config: PreTrainedConfig) -> bool:
    """Return whether the model has a vision tower."""
    return placeholder_id(config) is not None or getattr(config, "vision_config", None) is not None


def placeholder_id(config: PreTrainedConfig) -> int | None:
    """Return the id of the token in whose places the model sees an image, or None if it has no such token."""
    ids = (getattr(config, name, None) for name in ("image_token_id", "image_token_index"))
    return next((token for token in ids if isinstance(token, int)), None)


class ImageProcessor:
    """The part of a `transformers` processor that handles text and images, with `model.processor_kwargs` applied."""

    def __init__(self, processor: Any, config: PreTrainedConfig, settings: Mapping[str, Any]) -> None:
        placeholder = placeholder_id(config)
        image_token = getattr(processor, "image_token", None)
        if placeholder is None or image_token is None:
            raise InputError(
                f"{config.model_type} models can't be given images, since they have no placeholder token for one. Use "
                "another model, or set data.image_column=false to train on the text alone."
            )
        self.placeholder_id = placeholder
        self._processor = processor
        self._image_token = str(image_token)
        self._settings = _image_settings(processor, settings)
        known = processor.image_processor.valid_kwargs.__annotations__
        self._quick_settings = self._settings | {name: value for name, value in _QUICK_PIXELS.items() if name in known}
        self._expansions: dict[tuple[int, int], tuple[str, int]] = {}
        self._expansions_are_right: dict[int, bool] = {}

        start, end = (
            processor.tokenizer.decode([token]) if (token := getattr(config, name, None)) is not None else ""
            for name in ("vision_start_token_id", "vision_end_token_id")
        )
        self.marker = start + self._image_token + end
        """The text that stands for an image in a rendered prompt, before it is expanded to placeholder tokens."""
        self.reserved_tokens = (self._image_token, str(processor.tokenizer.decode([placeholder])))
        """The tokens that a prompt's own text must not have."""

    def __call__(self, text: str, images: Sequence[Image.Image], *, add_special_tokens: bool = False) -> BatchFeature:
        """Return the model's inputs for a text with one marker for each image, as a batch of one."""
        return self._run(text, images, add_special_tokens, self._settings)

    def _run(
        self, text: str, images: Sequence[Image.Image], add_special_tokens: bool, settings: Mapping[str, Any]
    ) -> BatchFeature:
        inputs: BatchFeature = self._processor(
            text=[text],
            images=[list(images)],
            add_special_tokens=add_special_tokens,
            # A tokenizer stores its padding. To switch it fails while another thread uses the tokenizer.
            padding=False,
            return_tensors="pt",
            **settings,
        )
        return inputs.to(torch.float32)  # Llama 4's pixels are in bf16, which a tower in fp32 can't read

    def example_text(self, num_images: int) -> str:
        """Return a short text with this many markers, for processing images without their prompt."""
        return _EXAMPLE_WORD + (self.marker + _EXAMPLE_WORD) * num_images

    def example_expansions(self) -> list[str]:
        """Return the expansions of a small and a large image, for comparing two processors."""
        return [self._expansion(size)[0] for size in ((224, 168), (1500, 2000))]

    def encode(
        self, text: str, files: Sequence[ImageFile], *, add_special_tokens: bool = False
    ) -> tuple[list[int], PromptImages]:
        """Return the tokens that the processor gives for a text with one marker for each image, and the images' places.

        The tokens depend only on the sizes of the images, so no file is read. Raises `ValueError` with the cause if the
        text doesn't fit the images, or if the processor refuses one.
        """
        tokens, images = self._expand(text, files, add_special_tokens)
        if files and tokens[-1] == self.placeholder_id:  # a sampler starts to decode from the last token, as text
            raise ValueError("it ends with an image, but some text must follow")
        return tokens, images

    def encode_alone(self, file: ImageFile, text: str | None = None) -> tuple[list[int], PromptImage]:
        """Like `encode`, for a piece of a prompt that has one image and may end with it. Default: just the marker."""
        tokens, (image,) = self._expand(text or self.marker, [file], add_special_tokens=False)
        return tokens, image

    def _expand(
        self, text: str, files: Sequence[ImageFile], add_special_tokens: bool
    ) -> tuple[list[int], PromptImages]:
        pieces = text.split(self._image_token)
        if len(pieces) != len(files) + 1:
            raise ValueError(
                f"it has {pluralize(len(files), 'image')}, but its text has {self._image_token} "
                f"{pluralize(len(pieces) - 1, 'time')}"
            )
        expansions = [self._expansion(file.size) for file in files]
        expanded = pieces[0] + "".join(each + piece for (each, _), piece in zip(expansions, pieces[1:], strict=True))
        tokens: list[int] = self._processor.tokenizer(expanded, add_special_tokens=add_special_tokens)["input_ids"]
        counts = [count for _, count in expansions]
        if tokens.count(self.placeholder_id) != sum(counts):
            placeholder = self._processor.tokenizer.decode([self.placeholder_id])
            raise ValueError(f"its text has {placeholder}, which the model keeps for its images")

        # Most processors expand each marker by itself. Whether this one does is tested once for each number of images.
        if files and not self._expansions_are_right.get(len(files)):
            own_tokens = self._tokens_for_sizes(text, [file.size for file in files], add_special_tokens)
            self._expansions_are_right.setdefault(len(files), own_tokens == tokens)
            tokens = own_tokens
        return tokens, _place_images(files, np.flatnonzero(np.equal(tokens, self.placeholder_id)), counts)

    def _expansion(self, size: tuple[int, int]) -> tuple[str, int]:
        """Return the text that replaces the image token for an image of this size, and its number of placeholders."""
        if size not in self._expansions:
            if len(self._expansions) == _MAX_REMEMBERED_SIZES:
                self._expansions.clear()
            tokens = self._tokens_for_sizes(self._image_token, [size], add_special_tokens=False)
            text = self._processor.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            # Many sizes have the same text, which can be long.
            self._expansions[size] = (sys.intern(text), tokens.count(self.placeholder_id))
        return self._expansions[size]

    def _tokens_for_sizes(self, text: str, sizes: Sequence[tuple[int, int]], add_special_tokens: bool) -> list[int]:
        blank_images = [Image.new("RGB", size, "white") for size in sizes]
        try:
            inputs = self._run_for_tokens(text, blank_images, add_special_tokens)
        except Exception as error:  # each processor has its own checks, and its own types of exception
            shown = " and ".join(f"{width}×{height}" for width, height in sizes)
            raise ValueError(f"the model's processor fails on {shown} pixels ({error_summary(error)})") from error
        tokens: list[int] = inputs["input_ids"][0].tolist()
        return tokens

    def _run_for_tokens(self, text: str, images: Sequence[Image.Image], add_special_tokens: bool) -> BatchFeature:
        with suppress(Exception):  # a processor may need pixels that are floats
            return self._run(text, images, add_special_tokens, self._quick_settings)
        return self._run(text, images, add_special_tokens, self._settings)


def _place_images(files: Sequence[ImageFile], positions: np.ndarray, counts: Sequence[int]) -> PromptImages:
    """Divide the positions of the placeholders among the images, each of which has `counts[i]` when it is alone."""
    if not files:
        return ()
    if sum(counts) == len(positions):
        parts = np.split(positions, np.cumsum(counts)[:-1])
    else:  # Such a model runs on the fallback path, which only needs to know where all placeholders are.
        parts = np.array_split(positions, len(files))
    return tuple(PromptImage(file, _consecutive_runs(part)) for file, part in zip(files, parts, strict=True))


def _consecutive_runs(positions: np.ndarray) -> tuple[range, ...]:
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return tuple(range(int(run[0]), int(run[-1]) + 1) for run in runs if len(run))


def load_processor(
    path: str,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    settings: Mapping[str, Any],
    trust_remote_code: bool,
) -> Any:
    """Return the processor in a model's files, without its parts for video and audio, which need further packages."""
    if type(config) not in PROCESSOR_MAPPING:
        return AutoProcessor.from_pretrained(path, trust_remote_code=trust_remote_code)

    processor_class: Any = PROCESSOR_MAPPING[type(config)]
    if config.model_type == "smolvlm":  # Its own class treats images in the same way, but needs packages for video.
        processor_class = transformers.Idefics3Processor
    stored, _ = processor_class.get_processor_dict(path)
    arguments = {
        name: value for name, value in (stored | dict(settings)).items() if name in _own_names(processor_class)
    }
    arguments |= dict.fromkeys(processor_class.get_attributes())
    arguments["tokenizer"] = copy.deepcopy(tokenizer)  # some processors add tokens to it
    arguments["image_processor"] = AutoImageProcessor.from_pretrained(
        path, trust_remote_code=trust_remote_code, **settings
    )
    return _build_processor(processor_class, arguments)


def _build_processor(processor_class: Any, arguments: dict[str, Any]) -> Any:
    processor = _allowing_missing_parts(processor_class)(**arguments)
    processor.rebuild = (_build_processor, (processor_class, arguments))
    return processor


@functools.cache
def _allowing_missing_parts(processor_class: Any) -> Any:
    """Return a subclass that accepts None for a part. A pickle can't name it, so it holds the way to build it."""
    methods = {"check_argument_for_proper_class": lambda *_: None, "__reduce__": lambda self: self.rebuild}
    return type(processor_class.__name__, (processor_class,), methods)


def _own_names(processor_class: Any) -> set[str]:
    """Return the settings of the processor itself, such as `image_seq_len`, as opposed to those of its parts."""
    names = set(inspect.signature(processor_class.__init__).parameters)
    return names - {"self", "kwargs", "chat_template", *processor_class.get_attributes()}


def _image_settings(processor: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that each call must pass, and refuse those that the processor would ignore."""
    image_names = set(processor.image_processor.valid_kwargs.__annotations__) - {"return_tensors"}
    known = image_names | _own_names(type(processor))
    for name, value in settings.items():
        if name not in known:
            cure = did_you_mean(name, known) or f" It has {', '.join(sorted(known))}."
            raise InputError(
                f"model.processor_kwargs has {name}, which is no setting of {type(processor).__name__}.{cure}"
            )
        if name not in image_names and getattr(processor, name, value) != value:
            raise InputError(
                f"model.processor_kwargs has {name}, but the processor is already built. Set it on the processor."
            )
    if hasattr(processor, "rebuild"):  # Qwen-VL has taken these two in at loading, and warns if a call passes them.
        image_names -= {"min_pixels", "max_pixels"}
    return {name: value for name, value in settings.items() if name in image_names}
