"""The two cases of a family: text prompts, and prompts with images. Each has a model, data, and plain inputs."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig

from sweep.tiny_configs import tiny_configs
from sweep.tiny_models import byte_tokenizer, save_model
from sweep.tiny_processors import TinyProcessor


class TextCase:
    inputs = "text"
    # The prompts share a prefix, and their lengths differ.
    _PROMPTS = ("Count: one, two, three", "Count: ten", "Hi")

    def __init__(self, family: str) -> None:
        self.family = family
        self.rows = [{"prompt": prompt} for prompt in self._PROMPTS]
        self._tokenizer = byte_tokenizer()

    def attempts(self, folder: Path) -> Iterator[None]:
        """Save a model in `folder`, for each config that is worth a try."""
        ids = {f"{role}_token_id": getattr(self._tokenizer, f"{role}_token_id") for role in ("pad", "eos", "bos")}
        for _ in save_model(self.family, tiny_configs(self.family, ids), folder):
            self._tokenizer.save_pretrained(folder)
            yield

    def prompt_inputs(self, row_index: int) -> dict:
        return {"input_ids": torch.tensor([self._tokenizer.encode(self._PROMPTS[row_index])])}


class ImageCase:
    inputs = "images"
    # The same words with different images, two images, and none. A number stands for an image.
    _PROMPTS = (("See ", 0, "What?"), ("See ", 1, "What?"), (0, " or ", 2, "?"), ("Hi",))
    _SIZES = ((84, 56), (84, 56), (56, 112))

    def __init__(self, family: str) -> None:
        self.family = family
        rng = np.random.default_rng(0)
        self._images = [Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)) for size in self._SIZES]
        self.rows = [{"prompt": [{"role": "user", "content": list(map(self._part, parts))}]} for parts in self._PROMPTS]

    def attempts(self, folder: Path) -> Iterator[None]:
        """Save a model and a processor in `folder`, for each pair that is worth a try."""
        self._tiny = TinyProcessor(self.family)
        for _ in save_model(self.family, tiny_configs(self.family, self._tiny.token_ids()), folder):
            config = AutoConfig.from_pretrained(folder)
            for _ in self._tiny.attempts(config):
                self._tiny.save(config, folder)
                yield

    def prompt_inputs(self, row_index: int) -> dict:
        messages = self.rows[row_index]["prompt"]
        text = self._tiny.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        images = [self._images[part] for part in self._PROMPTS[row_index] if isinstance(part, int)]
        if not images:
            return {"input_ids": torch.tensor([self._tiny.tokenizer.encode(text)])}
        inputs = self._tiny.processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
        return dict(inputs.to(torch.float32))  # Llama 4's pixels are in bf16

    def _part(self, part: str | int) -> dict:
        return (
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": self._images[part]}
        )


Case = TextCase | ImageCase
