"""The checks of `train.routing_replay`, before any weights are loaded."""

from transformers import PreTrainedModel

from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.model.experts.replay import check_replay
from rollgrove.model.sizes import ModelSizes
from rollgrove.model.vision.tower import text_backbone


def check_routing_replay(config: Config, meta_model: PreTrainedModel) -> None:
    if not config.train.routing_replay:
        return
    if config.is_sft:
        raise InputError(
            "train.routing_replay is true, but SFT samples nothing that could be replayed. Set it to false."
        )
    if config.rollout.engine == "vllm":
        raise InputError(
            "train.routing_replay is true, but rollgrove doesn't read the chosen experts from vLLM. Set "
            "rollout.engine=builtin, or set train.routing_replay to false."
        )
    hidden_size = ModelSizes.from_config(meta_model.config).hidden
    check_replay(text_backbone(meta_model), meta_model.config.model_type, hidden_size)
