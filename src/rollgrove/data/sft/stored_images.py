"""Finding the images of a saved sample again, for SFT on it."""

from dataclasses import replace

from rollgrove.data.cells import BadRow
from rollgrove.data.images.reading import ImageSetup
from rollgrove.data.images.store import ImageStore
from rollgrove.data.images.tokens import ImageTokenizer
from rollgrove.data.records import SourceRow
from rollgrove.errors import InputError, RunError
from rollgrove.types import Prompt
from rollgrove.utils.images import ImageFile, PromptImage


def with_stored_images(prompt: Prompt, record: SourceRow, setup: ImageSetup) -> Prompt:
    """Return the prompt of a saved sample, with images whose files are known to be intact."""
    if not prompt.images:
        return prompt
    if setup.tokenizer is None:
        raise InputError(f"{record.location} is a sample with images, but {setup.reason}. Use samples without images.")
    (demonstration,) = prompt.demonstrations
    images = tuple(replace(image, file=_find_file(image.file)) for image in prompt.images)
    tokenizer = setup.tokenizer()
    for image in images:
        _check_token_count(image, tokenizer, record)
        for span in image.spans:
            if list(demonstration.tokens[span.start : span.stop]) != [tokenizer.processor.placeholder_id] * len(span):
                raise BadRow("is a damaged sample: its images do not fit its token ids.")
    return replace(prompt, images=images, demonstrations=[replace(demonstration, images=images)])


def _find_file(file: ImageFile) -> ImageFile:
    """Return the image at its saved path, or else in this machine's store."""
    store = ImageStore()
    in_store = replace(file, source=store.path_of(file.digest))
    for candidate in (file, in_store):
        try:
            data = candidate.read()
        except RunError:
            continue
        if candidate.source == in_store.source:
            store.add(file.digest, data)  # this keeps it from being removed as unused
        return candidate
    raise BadRow(
        f"is a sample whose image {file.source!s} is missing or has changed. Restore the file. If the image was "
        "embedded in the run's data, `rollgrove plan` on that run's config writes it again."
    )


def _check_token_count(image: PromptImage, tokenizer: ImageTokenizer, record: SourceRow) -> None:
    try:
        _, expected = tokenizer.processor.encode_alone(image.file)
    except ValueError as error:
        raise BadRow(f"is a sample that can't be given to the model: {error}.") from None
    if len(expected.positions) != len(image.positions):
        raise InputError(
            f"{record.location} has an image of {len(image.positions):,} tokens, but the model's processor makes "
            f"{len(expected.positions):,} of it. Use the model.processor_kwargs with which it was sampled."
        )
