"""A critic on the fallback path, for models whose decoder does not end where the LM head begins."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollgrove.model.capabilities import fallback_policy
from rollgrove.model.loading.value_head import add_value_head
from rollgrove.model.policy import TargetSequence

_SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama4_text", {"head_dim": 8, "num_key_value_heads": 1, "num_local_experts": 2}),
        ("electra", {"embedding_size": 8, "is_decoder": True}),
    ],
)
def test_the_value_head_reads_what_the_lm_head_would(model_type, settings):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_SIZES, **settings)).eval()
    tokens = np.array([3, 7, 5, 9])
    first_logits = model(torch.from_numpy(tokens[None])).logits[0, 1:3, 0]
    first_row = model.get_output_embeddings().weight[:1]
    weight, bias = add_value_head(model).values()
    weight.detach().copy_(first_row)
    bias.detach().zero_()

    values = fallback_policy(model).values([TargetSequence(tokens, np.array([2, 3]))])
    torch.testing.assert_close(values, first_logits)
