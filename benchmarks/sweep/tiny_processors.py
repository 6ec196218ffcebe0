"""Building a family's processor offline: from its classes and its tiny config, with a tokenizer of our own."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import transformers
from transformers import CONFIG_MAPPING, PROCESSOR_MAPPING, PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.smolvlm import processing_smolvlm
from transformers.utils import is_torchvision_available

from sweep.family_settings import FURTHER_TOKENS, PROCESSOR_SETTINGS
from sweep.tiny_configs import PATCHES_PER_SIDE
from sweep.tiny_models import byte_tokenizer

_TEMPLATE = (
    "{% for message in messages %}<bos>{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{% endfor %}:"
)
_TOKEN_COUNT_NAMES = ("image_seq_len", "image_seq_length", "num_image_tokens")
# SmolVLM's processor refuses to start without this package, which it uses only for videos.
processing_smolvlm.num2words = str


class TinyProcessor:
    """A family's processor. It has no parts for video or audio, which need further packages."""

    def __init__(self, family: str) -> None:
        self._family = family
        self._class = PROCESSOR_MAPPING[CONFIG_MAPPING[family]]
        backends = (
            IMAGE_PROCESSOR_MAPPING_NAMES.get(family) or IMAGE_PROCESSOR_MAPPING_NAMES[family.removesuffix("_moe")]
        )
        # `AutoImageProcessor` makes the same choice. The two back ends give slightly different pixels.
        order = ("torchvision", "pil") if is_torchvision_available() else ("pil", "torchvision")
        self._image_class = getattr(transformers, backends.get(order[0]) or backends[order[1]])
        self._parts = self._class.get_attributes()  # raises ImportError if the class needs a missing package
        self.tokenizer, self._asked_tokens = _tokenizer_for(self._class, FURTHER_TOKENS.get(family, ()))
        self.processor = self._build({}, {})
        self._settings: dict = {}

    def token_ids(self) -> dict[str, int]:
        """Return the ids of the special tokens, by the names that a config has for them."""
        ids = {}
        for name, value in (vars(self.processor) | self._asked_tokens).items():
            if name.endswith("_token") and value:
                ids[f"{name}_id"] = self.tokenizer.convert_tokens_to_ids(str(value))
        if "img_patch_token_id" in ids:  # Llama 4's `image_token` is only a marker
            ids["image_token_id"] = ids["img_patch_token_id"]
        own_ids = {name: value for name, value in vars(self.processor).items() if name.endswith("_token_id")}
        ends = {f"{role}_token_id": getattr(self.tokenizer, f"{role}_token_id") for role in ("pad", "eos", "bos")}
        return {name: value for name, value in (own_ids | ids | ends).items() if isinstance(value, int)}

    def marker(self, config: PreTrainedConfig) -> str:
        """Return the text that stands for an image."""
        borders = [getattr(config, f"vision_{side}_token_id", None) for side in ("start", "end")]
        start, end = ("" if token is None else self.tokenizer.decode([token]) for token in borders)
        return f"{start}{self.processor.image_token}{end}"

    def attempts(self, config: PreTrainedConfig) -> Iterator[None]:
        """Fit the processor to the config, in each way that is worth a try. The number of tokens is a guess."""
        own = dict(PROCESSOR_SETTINGS.get(self._family, {}))
        image_settings = _image_settings(self._image_class(), config) | own.pop("image_processor", {})
        parameters = inspect.signature(self._class.__init__).parameters
        settings = {name: value for name, value in _config_values(config).items() if name in parameters}
        count_names = [name for name in _TOKEN_COUNT_NAMES if name in parameters]
        if count_names:
            guesses = [dict.fromkeys(count_names, side**2) for side in (PATCHES_PER_SIDE, PATCHES_PER_SIDE // 2, 1)]
        elif "num_additional_image_tokens" in parameters:
            guesses = [{"num_additional_image_tokens": count} for count in (1, 0)]
        else:
            guesses = []
        for guess in [*guesses, {}]:
            self._settings = settings | guess | own
            self.processor = self._build(image_settings, self._settings)
            yield

    def save(self, config: PreTrainedConfig, folder: Path) -> None:
        self.tokenizer.chat_template = _TEMPLATE.replace("MARKER", self.marker(config))
        self.tokenizer.save_pretrained(folder)
        self.processor.image_processor.save_pretrained(folder)
        (folder / "processor_config.json").write_text(json.dumps(self._settings))

    def _build(self, image_settings: dict, settings: dict) -> ProcessorMixin:
        allowing_none = type(self._class.__name__, (self._class,), {"check_argument_for_proper_class": lambda *_: None})
        parts = dict.fromkeys(self._parts)
        parts |= {"tokenizer": self.tokenizer, "image_processor": self._image_class(**image_settings)}
        return allowing_none(**parts, **settings)


def _tokenizer_for(processor_class: type, further: Iterable[str]) -> tuple[PreTrainedTokenizerBase, dict[str, str]]:
    """Return a tokenizer with the special tokens in the processor's code, and those that it asks for by name."""
    source = inspect.getsource(inspect.getmodule(processor_class))
    spelled = re.findall(r'"(<[^\s"<>{}]+>|\[[A-Z_]+\])"', source)
    asked = re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source)
    optional = re.findall(r'(?:has|get)attr\(\s*tokenizer, "(\w+_token)(?:_id)?"', source)
    names = set(asked) - set(optional) - {"pad_token", "eos_token", "bos_token", "unk_token"}
    names = {name for name in [*names, *further] if not name.startswith("add_")}
    by_name = {name: f"<{name}>" for name in sorted(names)}
    tokenizer = byte_tokenizer(extra_special_tokens=dict(by_name))
    tokenizer.add_tokens(sorted({*spelled, "<|vision_start|>", "<|vision_end|>"}), special_tokens=True)
    return tokenizer, by_name


def _config_values(config: PreTrainedConfig) -> dict:
    """Return the settings of the model and of its tower that a processor may have too."""
    values = vars(getattr(config, "vision_config", None) or config) | vars(config)
    shared = r"\w*patch_size|\w*merge_size|vision_feature_select_strategy|image_grid_pinpoints|pooling_kernel_size"
    values = {name: value for name, value in values.items() if re.fullmatch(shared, name) and value is not None}
    return values | ({"merge_size": values["spatial_merge_size"]} if "spatial_merge_size" in values else {})


def _image_settings(default: object, config: PreTrainedConfig) -> dict:
    """Return the settings with which an image processor gives small images, of the size that the tower expects."""
    defaults = default.to_dict()
    settings = {
        name: value for name, value in _config_values(config).items() if type(defaults.get(name)) is type(value)
    }
    side = getattr(getattr(config, "vision_config", None), "image_size", None)
    side = side[0] if isinstance(side, list | tuple) else side
    for name in ("size", "crop_size", "max_image_size", "pad_size"):
        size = defaults.get(name)
        if isinstance(size, dict) and size.keys() == {"shortest_edge", "longest_edge"} and size["longest_edge"] > 10**4:
            settings[name] = {"shortest_edge": 56 * 56, "longest_edge": 128 * 128}  # these are numbers of pixels
        elif isinstance(size, dict) and isinstance(side, int):
            settings[name] = dict.fromkeys(size, side)
    limits = {"max_patches": 2, "max_num_tiles": 2, "max_soft_tokens": 70, "max_slice_nums": 2}
    return settings | {name: limit for name, limit in limits.items() if name in defaults}
