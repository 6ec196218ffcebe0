"""Requests with images. They go to vLLM's route for token ids, since `/v1/completions` takes no images.

That route takes the image files, and a prompt with one marker for each image. The server runs its own processor, and
expands the markers to placeholder tokens. It returns the result, which must be exactly the learner's prompt.
"""

import asyncio
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import ExifTags, Image
from transformers import PreTrainedTokenizerBase

from rollgrove.model.vision.processor import ImageProcessor
from rollgrove.utils.data_uris import to_data_uri, to_png
from rollgrove.utils.images import ImageFile, PromptImages

IMAGE_ROUTE = "/inference/v1/generate"
# On this route, the other fields of a completion request belong in `sampling_params`.
_TOP_LEVEL_FIELDS = ("model", "priority", "cache_salt", "return_token_ids")


@dataclass(frozen=True)
class ImageRequests:
    """The translation between completion requests and those of `IMAGE_ROUTE`, for one model."""

    processor: ImageProcessor
    tokenizer: PreTrainedTokenizerBase

    async def body(self, completion_body: dict[str, Any], images: PromptImages) -> dict[str, Any]:
        """Return the request that does the same as `completion_body`, whose prompt has these images."""
        sampling = dict(completion_body)
        token_ids = self.collapse(sampling.pop("prompt"), images)
        parts = await asyncio.to_thread(_image_parts, images)
        body = {name: sampling.pop(name) for name in _TOP_LEVEL_FIELDS}
        return body | {"token_ids": token_ids, "content_parts": parts, "sampling_params": sampling}

    def collapse(self, tokens: Sequence[int], images: PromptImages) -> list[int]:
        """Return the prompt with the marker in place of each image's placeholders and of the tokens that frame them."""
        marker = self._encode(self.processor.marker)
        collapsed: list[int] = []
        position = 0
        closing: list[int] = []
        for image in images:
            expansion, alone = self.processor.encode_alone(image.file)
            between = self._without_start(list(tokens[position : image.spans[0].start]), closing)
            collapsed += self._without_end(between, expansion[: alone.spans[0].start])
            collapsed += marker
            position = image.spans[-1].stop
            closing = expansion[alone.spans[-1].stop :]
        return collapsed + self._without_start(list(tokens[position:]), closing)

    # The outermost token of a frame may have merged with the text next to it, as Gemma's line breaks do.

    def _without_start(self, tokens: list[int], start: list[int]) -> list[int]:
        length = len(start)
        if tokens[:length] == start:
            return tokens[length:]
        return self._encode(self._decode(tokens[:length]).removeprefix(self._decode(start))) + tokens[length:]

    def _without_end(self, tokens: list[int], end: list[int]) -> list[int]:
        cut = len(tokens) - len(end)
        if tokens[cut:] == end:
            return tokens[:cut]
        return tokens[:cut] + self._encode(self._decode(tokens[cut:]).removesuffix(self._decode(end)))

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def _image_parts(images: PromptImages) -> list[dict[str, str]]:
    """Return the `content_parts` of a request. The server caches its work on an image under the `uuid`."""
    return [
        {"type": "image_url", "url": to_data_uri(_unambiguous_bytes(image.file)), "uuid": image.file.digest}
        for image in images
    ]


def _unambiguous_bytes(file: ImageFile) -> bytes:
    """Return a file that any program decodes to the learner's pixels.

    For example, vLLM puts a transparent image on white, while `transformers` drops the alpha channel.
    """
    data = file.read()
    image = Image.open(io.BytesIO(data))
    is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    if image.format in ("PNG", "JPEG") and image.mode == "RGB" and "transparency" not in image.info and is_upright:
        return data
    return to_png(file.open())


def as_completion_choices(response: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the choices of a response in the form that `/v1/completions` gives them."""
    choices = []
    for choice in response["choices"]:
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        choices.append(
            choice | {"logprobs": {"token_logprobs": logprobs}, "prompt_logprobs": response["prompt_logprobs"]}
        )
    return choices


def describe_difference(server_tokens: Sequence[int], tokens: Sequence[int], images: PromptImages) -> str:
    """Return how the server's prompt differs from the learner's, and the likely cure."""
    pairs = enumerate(zip(server_tokens, tokens, strict=False))
    position = next((index for index, (theirs, ours) in pairs if theirs != ours), min(len(server_tokens), len(tokens)))
    sizes = " and ".join("{}×{}".format(*image.file.size) for image in images)
    return (
        f"has made {len(server_tokens):,} tokens of a prompt with images of {sizes} pixels, and the learner has "
        f"{len(tokens):,}. They differ from position {position:,} on. The server must have the same processor files, "
        "and model.processor_kwargs as --mm-processor-kwargs. If it has, this prompt needs rollout.engine=builtin."
    )
