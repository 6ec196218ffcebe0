"""The performance settings for a GPU. Shared code reaches them through `model/device.py`."""

import math

import torch
from transformers import PreTrainedModel

from rollgrove.model.cuda.fast_path import expected_fast_path
from rollgrove.model.cuda.fast_path_check import check_fast_path
from rollgrove.model.device import CheckRunner, DeviceTuning
from rollgrove.model.fast_path import FastPath
from rollgrove.model.hardware import Hardware


class CudaTuning(DeviceTuning):
    """The sizes and methods that suit an NVIDIA GPU. `DeviceTuning` describes each of them."""

    max_decode_batch_size = 1024
    target_micro_batch_tokens = 16384
    max_kv_cache_bytes = math.inf
    logits_per_chunk = 2**27
    attention_block_tokens = 1024
    has_grouped_query_sdpa = False
    keeps_gradient_buffers = False
    can_offload = True

    def fast_path_for_probe(self) -> FastPath:
        return FastPath()

    def expected_fast_path(self, meta_model: PreTrainedModel, hardware: Hardware) -> FastPath:
        return expected_fast_path(meta_model, hardware)

    def find_fast_path(self, model: PreTrainedModel, hardware: Hardware, run_check: CheckRunner) -> FastPath:
        return check_fast_path(model, hardware, run_check)

    def release_cached_memory(self) -> None:
        # The KV cache and the activations take turns in the same memory, and cached blocks would fragment it.
        torch.cuda.empty_cache()


TUNING = CudaTuning()
