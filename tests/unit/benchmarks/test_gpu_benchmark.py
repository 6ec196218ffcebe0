"""The GPU benchmark's formulas, its forced lengths and its handling of failures. Nothing here needs a GPU."""

import sys
from dataclasses import asdict

import gpu_offline
import pytest
import torch
from gpu_lengths import force_lengths
from gpu_models import END_OF_TEXT, MODELS, model_config
from gpu_report import figures_of
from gpu_roofline import decode_bytes, head_weights, layer_weights, training_flop
from gpu_work import Work
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM
from workloads import word_tokenizer

from rollgrove.model.detokenizer import Detokenizer
from rollgrove.rollout.requests import RequestState, SampleState
from rollgrove.types import GenerationRequest, SamplingParams


@pytest.mark.parametrize(
    ("name", "billions"), [("qwen3-0.6b", 0.60), ("qwen2.5-1.5b", 1.54), ("qwen3-1.7b", 1.72), ("qwen2.5-7b", 7.62)]
)
def test_the_models_have_their_published_sizes_and_the_formulas_count_their_matrices(name, billions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(model_config(name))
    assert round(model.num_parameters() / 1e9, 2) == billions
    matrices = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    assert layer_weights(MODELS[name]) + head_weights(MODELS[name]) == matrices


def test_training_flop_agrees_with_torchs_counter():
    model = AutoModelForCausalLM.from_config(model_config("tiny"), attn_implementation="eager")
    prompt_tokens = 5
    length = 7
    inputs = prompt_tokens + length - 1
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, inputs, dtype=torch.long), logits_to_keep=length).logits.sum().backward()
    counted = counter.get_flop_counts()["Global"]
    attention = counted[torch.ops.aten.bmm]
    rotary = sum(sum(each.values()) for key, each in counter.get_flop_counts().items() if key.endswith("rotary_emb"))
    # Eager attention also computes the masked pairs.
    causal_attention = (attention - rotary) * (inputs + 1) // (2 * inputs)
    assert training_flop(MODELS["tiny"], prompt_tokens, [[length]]) == counted[torch.ops.aten.mm] + causal_attention


def test_a_groups_prompt_is_trained_once():
    shape = MODELS["tiny"]
    apart = training_flop(shape, 50, [[3], [4]])
    prompt_alone = training_flop(shape, 50, [[1]]) - 6 * head_weights(shape)
    assert training_flop(shape, 50, [[3, 4]]) == apart - prompt_alone


def test_decode_bytes_are_the_weights_for_each_step_and_each_tokens_context():
    shape = MODELS["qwen3-1.7b"]
    weights = 2 * (layer_weights(shape) + head_weights(shape))
    # The first token comes from the prefill. So after a prompt of 10, the contexts are 11; and 11, 12 and 13.
    assert decode_bytes(shape, 10, [[2, 4]]) == 3 * weights + (11 + 11 + 12 + 13) * 112 * 1024


@pytest.mark.parametrize("chunk", [1, 3, 16])
def test_a_sample_ends_at_its_drawn_length_and_no_earlier(monkeypatch, chunk):
    # Set to themselves, so that the benchmark's patches are undone after the test.
    monkeypatch.setattr(SampleState, "append", SampleState.append)
    monkeypatch.setattr(SampleState, "extend", SampleState.extend)
    ends = []
    force_lengths({2: [5, 20]}, lambda: ends.append(1))
    vocabulary = Detokenizer(word_tokenizer(["<end>", "<unknown>", "a", "b"]), frozenset({END_OF_TEXT}))
    job = RequestState(GenerationRequest([2, 3], 2, SamplingParams(max_new_tokens=20), (0,)), vocabulary)
    for sample, token in zip(job.samples, (3, END_OF_TEXT), strict=True):
        while not sample.finished:
            if chunk == 1:
                sample.append(token, -1.0, 0)
            else:
                # After an end of text, the engine's tokens are not real and must not be taken.
                sample.extend([token] + [3] * (chunk - 1), [-1.0] * chunk, 0)
    assert [sample.trajectory.tokens for sample in job.samples] == [[3] * 4 + [END_OF_TEXT], [2] * 19 + [END_OF_TEXT]]
    assert len(ends) == 2


def test_the_ratio_is_against_trls_faster_mode_and_is_not_judged_if_one_failed():
    work = asdict(Work("tiny", 2, 2, 8, 4, 20))
    ours = {"fast_path": True, "kernels": True, "fallback_reason": None, "peak_allocated": 0}

    def result(part, kind, seconds):
        return {"part": part, "kind": kind, "seconds": seconds, "tokens": 50, "work": work, **ours}

    results = [result("trl-rollgrove", kind, 10) for kind in ("warm-up", "warm-up", "step")]
    results.append(result("trl-generate", "step", 50))
    assert figures_of(results)[-1].met is None
    ratio = figures_of([*results, result("trl-continuous", "step", 30)])[-1]
    assert (ratio.value, ratio.met) == ("3.00", False)


def test_the_offline_runner_names_unmet_requirements(tmp_path):
    metadata = tmp_path / "packed-1.dist-info" / "METADATA"
    metadata.parent.mkdir()
    requirements = ["pytest>=1", "pytest<1", "absent", "absent-too; extra == 'dev'"]
    metadata.write_text("Name: packed\nVersion: 1\n" + "".join(f"Requires-Dist: {each}\n" for each in requirements))
    assert gpu_offline.unmet_requirements(tmp_path, sys.path) == [
        f"packed requires pytest<1, but this host has {pytest.__version__}",
        "packed requires absent, but this host has None",
    ]
