"""Tokenizing a text that has images, and removing tokens from it without harming them."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollgrove.data.cells import IMAGE_MARKER, BadRow
from rollgrove.data.chat_template import ChatTemplate
from rollgrove.model.vision.processor import ImageProcessor
from rollgrove.types import Message
from rollgrove.utils.images import ImageFile, PromptImage, PromptImages


@dataclass(frozen=True)
class ImageTokenizer:
    """The model's processor, with the chat template for the prompts that have images."""

    processor: ImageProcessor
    template: ChatTemplate | None

    @property
    def marker(self) -> str:
        """The text that a rendered prompt has for an image."""
        return self.processor.marker

    def without_own_markers(self, message: Message) -> Message:
        """Return a message with `<image>` in place of the model's own marker, which text has if it is templated."""
        if message["role"] == "assistant":
            return message
        return message | {"content": message["content"].replace(self.marker, IMAGE_MARKER)}

    def encode(
        self, text: str, files: Sequence[ImageFile], *, add_special_tokens: bool = False
    ) -> tuple[list[int], PromptImages]:
        try:
            return self.processor.encode(text, files, add_special_tokens=add_special_tokens)
        except ValueError as error:
            raise BadRow(f"can't be given to the model: {error}. Correct the row.") from None

    def extent(self, image: PromptImage) -> range:
        """Return the positions of an image's placeholders, and of the tokens around and between them."""
        written = self.template.image_text if self.template else ""
        tokens, alone = self.processor.encode_alone(image.file, written if self.marker in written else None)
        num_before = alone.spans[0].start
        num_after = len(tokens) - alone.spans[-1].stop
        return range(image.spans[0].start - num_before, image.spans[-1].stop + num_after)
