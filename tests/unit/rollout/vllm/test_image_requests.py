"""The prompt with markers that a vLLM server expands, and the flags of a server for a model with a vision tower."""

import pytest
import torch
from support.components import config_with
from support.vision_models import VISION, noise_image, save_tiny_vlm, vlm_source

from rollgrove import InputError
from rollgrove.rollout.vllm.images import ImageRequests
from rollgrove.rollout.vllm.launch import VllmLauncher, check_extra_flags


@pytest.mark.parametrize("family", ["smolvlm", "qwen3-vl", "gemma3-vl", "gemma4-vl"])
def test_collapsing_undoes_the_processors_expansion(tmp_path, family):
    source = vlm_source(save_tiny_vlm(tmp_path, family))
    if family == "gemma3-vl":  # The line breaks around an image merge with those next to them.
        for tokenizer in (source.tokenizer, source.image_processor._processor.tokenizer):
            tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])
    marker = VISION[family][2]
    text = f"<user>a\n{marker}{marker}\nb {marker}<eos>"
    files = [noise_image(0), noise_image(1, (16, 32)), noise_image(0)]
    tokens, images = source.image_processor.encode(text, files)

    collapsed = ImageRequests(source.image_processor, source.tokenizer).collapse(tokens, images)
    assert collapsed == source.tokenizer.encode(text, add_special_tokens=False) != tokens


def test_the_flags_follow_what_the_run_sends(tmp_path):
    def flags(**settings):
        return VllmLauncher(config_with({}).vllm, torch.float32, 64, None, None, tmp_path, **settings)._flags("m", 1, 0)

    assert flags(has_vision_tower=True) == [*flags(), "--language-model-only"]
    with_images = set(flags(has_vision_tower=True, processor_kwargs={"do_resize": False})) - set(flags())
    assert {
        "--enable-scale-out",
        "--no-mm-device-do-normalize",
        '--mm-processor-kwargs={"do_resize": false}',
    } < with_images
    assert "--language-model-only" not in with_images
    with pytest.raises(InputError, match=r"model\.processor_kwargs"):
        check_extra_flags(["--mm_processor_kwargs.max_pixels=9"])
