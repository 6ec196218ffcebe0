"""Turning a conversation into demonstrations: token ids with a loss mask."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from rollgrove.data.cells import BadRow, check_encoding
from rollgrove.data.chat_columns import AddNote
from rollgrove.data.rendering import PromptRenderer
from rollgrove.data.sft.conversations import reasoning_of, trained_indices, with_reasoning
from rollgrove.data.sft.replies import ReplyWriter, TurnMarkers
from rollgrove.data.sft.transcripts import Transcript, write_transcripts
from rollgrove.types import Demonstration, Message
from rollgrove.utils.images import PromptImages

# A piece of text is tokenized after this many characters of the text before it.
_LOOK_BACK_CHARACTERS = 64
# A tokenizer needs over 100 bytes of memory per character. No real text averages this many characters per token.
_MAX_CHARACTERS_PER_TOKEN = 50


class OverlongSequence(Exception):
    """A row has more tokens than a sequence may have. The message is its length, with the unit."""


@dataclass(frozen=True)
class DemonstrationSetup:
    """What all SFT datasets of a run are built with."""

    tokenizer: PreTrainedTokenizerBase
    markers: TurnMarkers
    max_tokens: int | None
    """The length limit of a sequence: `data.max_sequence_tokens`, or else the model's context length."""
    limit_name: str
    """The origin of `max_tokens`, for messages."""
    optional_in: Collection[str]
    """The config keys of the datasets whose rows may lack a completion, because rewards score them."""

    def demonstrations(
        self,
        renderer: PromptRenderer,
        prompt: Sequence[Message],
        prompt_tokens: Sequence[int],
        continuation: Sequence[Message],
        add_note: AddNote,
        prompt_images: PromptImages = (),
    ) -> list[Demonstration]:
        """Return the sequences that train the assistant's turns in `continuation`. The first has `prompt_tokens`."""
        messages = [*prompt, *(with_reasoning(message, reasoning_of(message)) for message in continuation)]
        indices = trained_indices(messages, start=len(prompt))
        if len(continuation) > 1 and not renderer.uses_chat_template:
            raise BadRow(f"has several turns, but {renderer.no_template_reason}. Give one turn, or use a chat model.")
        if indices[-1] < len(messages) - 1:
            add_note("the messages after the last trained turn are not used.")

        transcripts = write_transcripts(renderer, ReplyWriter(renderer, self.markers, add_note), messages, indices)
        if len(transcripts) > 1:
            add_note(
                "the chat template rewrites earlier turns, for example to drop their thinking. Such a row becomes "
                "several sequences, and each turn is trained once."
            )
        first, *others = transcripts
        demonstrations = [self._tokenize(renderer, first, list(prompt_tokens), prompt_images)]
        for transcript in others:
            context = transcript[0]
            tokens, images = renderer.tokens_with_images(context, _count_images(renderer, context))
            demonstrations.append(self._tokenize(renderer, transcript, tokens, images))
        return demonstrations

    def check_length(self, demonstration: Demonstration) -> None:
        if self.max_tokens and len(demonstration.tokens) > self.max_tokens:
            raise OverlongSequence(f"{len(demonstration.tokens):,} tokens")

    def _tokenize(
        self, renderer: PromptRenderer, transcript: Transcript, tokens: list[int], images: PromptImages
    ) -> Demonstration:
        """Tokenize piece by piece: the sampler gets a context's tokens as they are, so none can merge with a reply.

        `tokens` and `images` are those of the first piece.
        """
        context, *pieces = transcript
        num_characters = sum(map(len, pieces))
        if self.max_tokens and num_characters > self.max_tokens * _MAX_CHARACTERS_PER_TOKEN:
            raise OverlongSequence(f"over {num_characters:,} characters")

        loss_mask = [False] * len(tokens)
        before = context[-_LOOK_BACK_CHARACTERS:]
        for index, piece in enumerate(pieces):
            check_encoding(piece)
            if not _count_images(renderer, piece):
                piece_tokens = self._encode_after(before, piece)
            elif index % 2 == 0:
                raise BadRow("has the model's marker for an image in an assistant's message. Remove it.")
            else:
                piece_tokens, piece_images = self._encode_images_after(renderer, pieces[index - 1], piece, len(images))
                images += tuple(image.shifted(len(tokens)) for image in piece_images)
            tokens += piece_tokens
            loss_mask += [index % 2 == 0] * len(piece_tokens)
            before = f"{before}{piece}"[-_LOOK_BACK_CHARACTERS:]
        demonstration = Demonstration(tokens, loss_mask, images)
        self.check_length(demonstration)
        return demonstration

    def _encode_after(self, before: str, text: str) -> list[int]:
        """Return the tokens of `text` where it follows `before`. Alone, SentencePiece would put a space in front."""
        # If a token spans the boundary, the text is tokenized after something else, with which it does not merge.
        for anchor in (before, "\n", "0", "."):
            anchor_tokens = self._encode(anchor)
            tokens = self._encode(f"{anchor}{text}")
            if tokens[: len(anchor_tokens)] == anchor_tokens:
                return tokens[len(anchor_tokens) :]
        return self._encode(text)

    def _encode_images_after(
        self, renderer: PromptRenderer, reply: str, text: str, num_earlier: int
    ) -> tuple[list[int], PromptImages]:
        """Like `_encode_after`, for a text with images. The images' positions count from the start of the text."""
        assert renderer.image_tokenizer is not None
        files = renderer.image_files[num_earlier : num_earlier + _count_images(renderer, text)]
        anchor = reply[-_LOOK_BACK_CHARACTERS:]
        anchor_tokens = self._encode(anchor)
        tokens, images = renderer.image_tokenizer.encode(f"{anchor}{text}", files)
        if tokens[: len(anchor_tokens)] != anchor_tokens:
            return renderer.image_tokenizer.encode(text, files)
        return tokens[len(anchor_tokens) :], tuple(image.shifted(-len(anchor_tokens)) for image in images)

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _count_images(renderer: PromptRenderer, text: str) -> int:
    return text.count(renderer.image_tokenizer.marker) if renderer.image_tokenizer else 0
