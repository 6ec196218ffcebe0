"""The files of a wrapper's processor, which prepares images, video and audio. Servers load them with the model.

They are copied as they are. To load the processor and save it again would need torchvision for most models.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_import_files

from rollgrove.config import FROM_PYTHON
from rollgrove.errors import InputError
from rollgrove.model.loading.adapter_files import find_file
from rollgrove.utils.text import error_summary

ProcessorFiles = Mapping[str, bytes]
"""The content of each file, by its name."""

_TEMPLATE_FILE = "chat_template.json"
_PROCESSOR_FILE = "processor_config.json"
_CONFIG_FILES = (
    _PROCESSOR_FILE,
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
# An entry of `auto_map` that names a class in a Python file of the model's own.
_OWN_CLASS = re.compile(rb'"Auto\w+":\s*"(\w+)\.\w+"')


def set_up_processor_files(tokenizer: PreTrainedTokenizerBase, paths: Sequence[str | None]) -> ProcessorFiles:
    """Return the processor's files from the first of `paths` that has any.

    If the tokenizer has no chat template, it gets the one in those files.
    """
    for path in paths:
        if not path or path == FROM_PYTHON:
            continue
        files = _read_processor_files(path)
        template = processor_chat_template(files, path)
        if template and not tokenizer.chat_template:
            tokenizer.chat_template = template
        if template and not _has_published_template(tokenizer, files, path):
            return _without_chat_template(files)  # A server must use the template with which the model was trained.
        if files:
            return files
    return {}


def has_processor(path: str) -> bool:
    return any(find_file(path, name) for name in _CONFIG_FILES)


def tokenizer_of_processor(processor: Any) -> PreTrainedTokenizerBase:
    """Return a processor object's tokenizer. If that has no chat template, it gets the processor's."""
    tokenizer = getattr(processor, "tokenizer", None)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(f"the processor, a {type(processor).__name__}, has no tokenizer. Pass the model's tokenizer.")
    if not tokenizer.chat_template:
        tokenizer.chat_template = processor.chat_template
    return tokenizer


def _read_processor_files(path: str) -> dict[str, bytes]:
    """Return the processor's files in a folder or a hub repository, with any Python files that they name."""
    found = filter(None, (find_file(path, name) for name in (*_CONFIG_FILES, _TEMPLATE_FILE)))
    files = {file.name: file.read_bytes() for file in found}
    for module in set(_OWN_CLASS.findall(b"".join(files.values()))):
        code = find_file(path, f"{module.decode()}.py")
        if code:
            files |= {file.name: file.read_bytes() for file in [code, *_imported_files(code)]}
    return files


def _imported_files(code: Path) -> list[Path]:
    try:
        return list(map(Path, get_relative_import_files(code)))
    except FileNotFoundError:  # the hub's cache has them only after the processor was loaded
        return []


def processor_chat_template(files: ProcessorFiles, path: str) -> str | None:
    """Return the chat template that only a processor reads, or None. A tokenizer reads chat_template.jinja itself."""
    for name in (_PROCESSOR_FILE, _TEMPLATE_FILE):
        try:
            template = json.loads(files.get(name, b"{}")).get("chat_template")
        except (ValueError, AttributeError) as error:
            raise InputError(
                f"{name} of {path} can't be read ({error_summary(error)}). Copy or download the model again."
            ) from error
        if isinstance(template, str):
            return template
    return None


def _without_chat_template(files: ProcessorFiles) -> dict[str, bytes]:
    """Return the files without a template of their own. The processor then uses the tokenizer's chat_template.jinja."""
    kept = {name: content for name, content in files.items() if name != _TEMPLATE_FILE}
    settings = json.loads(kept.get(_PROCESSOR_FILE, b"{}"))
    if settings.pop("chat_template", None):
        kept[_PROCESSOR_FILE] = json.dumps(settings, indent=2).encode()
    return kept


def _has_published_template(tokenizer: PreTrainedTokenizerBase, files: ProcessorFiles, path: str) -> bool:
    """Return whether the tokenizer has one of the chat templates in the model's files, and not one of the user's."""
    published = [processor_chat_template(files, path)]
    template_file = find_file(path, "chat_template.jinja")
    if template_file:
        published.append(template_file.read_text("utf-8"))
    config_file = find_file(path, "tokenizer_config.json")
    if config_file:
        published.append(json.loads(config_file.read_bytes()).get("chat_template"))
    return tokenizer.chat_template in published
