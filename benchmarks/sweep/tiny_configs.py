"""Shrinking the default config of a model family, so that it keeps every kind of layer but has few parameters."""

import dataclasses
import re
from collections.abc import Iterator

from transformers import CONFIG_MAPPING, PreTrainedConfig

from sweep.family_settings import FAMILY_SETTINGS

VOCABULARY = 448
# Shorter than the sweep's sequences, so that a window which is not applied changes the result.
WINDOW = 8
PATCHES_PER_SIDE = 4


@dataclasses.dataclass(frozen=True)
class Width:
    hidden: int
    heads: int
    head_size: int | None
    """None keeps the family's own head sizes. Some models have constants that depend on them."""


NARROW = Width(hidden=64, heads=4, head_size=16)
WIDE = Width(hidden=256, heads=2, head_size=None)

_HIDDEN = ("hidden_size", "d_model", "n_embd", "emb_dim", "embed_dim")
_LAYERS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "depth", "layers")
_HEADS = r"(num_|n_|)(|encoder_|decoder_|sliding_|swa_num_)(attention_|)heads?"
_KEY_HEADS = r"(|swa_|encoder_|decoder_)num_(key_value|kv)_heads|kv_n_heads|num_query_groups"
_HEAD_SIZE = r"(|swa_|v_|swa_v_|attention_|global_)head_(dim|size)|kv_channels|d_head|dim_head|d_kv"

# The largest value of each setting whose name matches. The first match counts.
_LIMITS = {
    r"(.*_|)vocab_size(|_per_layer_input)": VOCABULARY,
    r"(sliding|attention)_window(|_size)|attention_chunk_size": WINDOW,
    r"(n|num|moe_num)_(|local_|routed_)experts|zero_expert_num": 4,
    r"num_experts_per_tok(|en)|moe_topk|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|mamba_n_?groups|num_expert_groups?|first_k_dense_replace|num_dense_layers": 1,
    r"(.*_|)(intermediate_size|ffn_dim|ffn_hidden_size|expert_dim|mlp_dim)(|_mlp)|moe_hidden_size": 32,
    r"d_ff|dff|dim_ff|d_inner|n_inner|feed_forward_size|block_multiple_of|projection_dim": 32,
    r"base_channels|latent_channels": 32,
    r"mm_tokens_per_image": (PATCHES_PER_SIDE // 2) ** 2,
    r".*_rank|hc_lowrank|hidden_size_per_layer_input|.*state_size|mamba_d_state": 16,
    r"(mamba_|)chunk_size": 4,
    r"linear_.*head_dim|mamba_(d_head|head_dim)": 16,
    r"linear_num_.*heads|index(|er)_(n|num)_heads": 4,
    r"mamba_(n|num)_heads": 8,
    r"(num_|)(encoder|decoder)_(|num_)layers|conf_num_hidden_layers|num_blocks|n_.*_layers|num_layers_per_stack": 2,
    r"num_nextn_predict_layers|num_mtp_layers|num_kv_shared_layers": 0,
    r"max_window_layers": 1,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab|codebook_size|index_pool_size": 64,
    r"max_position_embeddings|n_positions|max_seq_len": 4096,
}
# Settings that many defaults leave out, although the model needs them.
_IF_UNSET = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_NARROW_LIMITS = {r"qk_(nope|rope)_head_dim|rotary_dim": 8, r"qk_head_dim": 16}


def tiny_configs(family: str, token_ids: dict[str, int]) -> Iterator[dict]:
    """Yield the arguments of the family's config class, for each width that is worth a try."""
    own = FAMILY_SETTINGS.get(family, {})
    default = CONFIG_MAPPING[family]()
    for width in (NARROW, WIDE):
        yield _merged(_Shrinker(default, width, token_ids).settings(default), own)


class _Shrinker:
    def __init__(self, root: PreTrainedConfig, width: Width, token_ids: dict[str, int]) -> None:
        self._text = root.get_text_config(decoder=True)
        self._text_width = width
        self._token_ids = dict(token_ids)
        self._spare_ids = iter(range(VOCABULARY - 1, 0, -1))
        # Projectors repeat the hidden sizes of the parts that they connect, under many names.
        self._hidden_sizes = {_first(part, _HIDDEN): NARROW.hidden for part in _parts(root).values()}
        self._hidden_sizes[_first(self._text, _HIDDEN)] = width.hidden

    def settings(self, config: PreTrainedConfig) -> dict:
        """Return the arguments that make a small config of the same class as `config`."""
        parts = _parts(config)
        layers = _kept_layers(config, is_text=config is self._text)
        settings = {}
        for field in dataclasses.fields(config):
            name = field.name
            value = vars(config).get(name)
            if name in parts:
                part = parts[name]
                settings[name] = {"model_type": part.model_type} | self.settings(part)
            elif re.search(r"_token_(id|index)$|^im_\w+_id$", name):
                settings[name] = self._token_id(name, value)
            elif _is_per_layer(config, name, value):
                settings[name] = [self._shrunk(config, name, value[index]) for index in layers]
            elif name in _LAYERS and value:
                settings[name] = len(layers)
            elif name in _IF_UNSET and value is None:
                settings[name] = _IF_UNSET[name]
            elif name == "num_key_value_heads" and value is None and config is self._text:
                settings[name] = self._text_width.heads
            elif name == "head_dim" and value is None and config is self._text:
                settings[name] = self._text_width.hidden // self._text_width.heads
            elif field.default is None and config is self._text and name not in _HIDDEN:
                continue  # the class derives it from the others
            elif name == "is_decoder" and config is self._text:
                settings[name] = True
            elif type(value) is int:
                settings[name] = self._shrunk(config, name, value)
            elif isinstance(value, list | tuple) and re.search(r"layers?(_ids|_indices|)$|_(indexes|idxs)$", name):
                settings[name] = list(range(len(layers)))[-len(value) :][-2:] if value else []
        return settings

    def _token_id(self, name: str, value: object) -> int | None:
        role = re.sub(r"_index$", "_id", name)
        if role not in self._token_ids and value is not None:
            self._token_ids[role] = next(self._spare_ids)
        return self._token_ids.get(role)

    def _shrunk(self, config: PreTrainedConfig, name: str, value: object) -> object:
        if type(value) is not int:
            return value
        width = self._text_width if config is self._text else NARROW
        if name in _HIDDEN:
            return width.hidden
        if name == "image_size" and type(vars(config).get("patch_size")) is int:
            return PATCHES_PER_SIDE * config.patch_size
        if re.fullmatch(_HEADS, name.removesuffix("_per_layer")):
            return width.heads
        if re.fullmatch(_KEY_HEADS, name):
            is_grouped = value < (_first(config, ("num_attention_heads", "n_heads")) or value)
            return width.heads // 2 if is_grouped else width.heads
        if re.fullmatch(_HEAD_SIZE, name):
            return width.head_size or value
        for pattern, limit in (_LIMITS | (_NARROW_LIMITS if width.head_size else {})).items():
            if re.fullmatch(pattern, name):
                return limit if name == "vocab_size" else min(value, limit)
        if re.search(r"(hidden|embed|embedding|output|input|out|in|proj)_(size|dim)|lru_width|hidden_size", name):
            own_sizes = {_first(config, _HIDDEN): width.hidden}
            return (self._hidden_sizes | own_sizes).get(value, min(value, NARROW.hidden))
        return value


def _parts(config: PreTrainedConfig) -> dict[str, PreTrainedConfig]:
    return {name: value for name, value in vars(config).items() if isinstance(value, PreTrainedConfig)}


def _first(config: PreTrainedConfig, names: tuple[str, ...]) -> int | None:
    """Return the first of these settings that is a number."""
    return next((vars(config)[name] for name in names if type(vars(config).get(name)) is int), None)


def _is_per_layer(config: PreTrainedConfig, name: str, value: object) -> bool:
    if not isinstance(value, list | tuple) or len(value) != _first(config, _LAYERS):
        return False
    return list(value) != list(range(len(value)))  # that would be a list of layer numbers


def _kept_layers(config: PreTrainedConfig, is_text: bool) -> list[int]:
    """Return the layers to keep: the first two, the last, and the first one of each kind. A tower keeps two."""
    count = _first(config, _LAYERS) or 2
    if not is_text:
        return [0, count - 1][:count]
    kept = {0, min(1, count - 1), count - 1}
    for name, values in vars(config).items():
        if _is_per_layer(config, name, values):
            kept |= {values.index(value) for value in values if isinstance(value, str) or value in (0, 1)}
    return sorted(kept)


def _merged(settings: dict, changes: dict) -> dict:
    merged = dict(settings)
    for name, value in changes.items():
        is_part = isinstance(value, dict) and isinstance(settings.get(name), dict)
        merged[name] = _merged(settings[name], value) if is_part else value
    return merged
