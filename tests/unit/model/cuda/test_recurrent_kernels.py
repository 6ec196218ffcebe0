"""The GPU kernels of hybrid models, and their check at load."""

import sys
from importlib.util import find_spec

import pytest
import torch
from support import reference
from support.components import hardware_of, sample
from support.gpu import off_by_a_tenth
from support.models import tiny_model

from rollgrove.model.cuda import operators
from rollgrove.model.cuda.fast_path import expected_fast_path
from rollgrove.model.cuda.kernel_check import KernelCheck
from rollgrove.model.cuda.operators import FLA
from rollgrove.model.recurrent.delta_rule import chunked_scan
from rollgrove.model.recurrent.sizes import RecurrentSizes
from rollgrove.types import GenerationRequest, SamplingParams

pytestmark = pytest.mark.gpu
HAS_FLA = find_spec("fla") is not None


def problems(kernel, dtype=torch.bfloat16):
    sizes = RecurrentSizes(layers=1, channels=600, taps=4, heads=2, key_size=96, value_size=40)
    return KernelCheck(frozenset([kernel]), [], 32, 100, dtype, torch.device("cuda"), sizes).run()


@pytest.mark.parametrize("function", ["convolve_step", "delta_rule_step"])
def test_the_check_at_load_finds_a_wrong_decode_kernel(function, monkeypatch):
    assert problems("recurrent") == problems("recurrent", torch.float32) == {}
    module = sys.modules["rollgrove.model.cuda.kernels.recurrent"]
    monkeypatch.setattr(module, function, off_by_a_tenth(getattr(module, function)))
    assert "differs from its torch reference" in problems("recurrent")["recurrent"]


def test_logprobs_through_the_triton_kernels():
    model = tiny_model("qwen3.5").cuda()
    (completions,) = sample(model, [GenerationRequest([4, 5, 6], 2, SamplingParams(4), (0,))], stop_ids=())
    expected = torch.cat(reference.logprobs(model, [([4, 5, 6], completion.tokens) for completion in completions]))
    assert [p for each in completions for p in each.logprobs] == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_check_at_load_finds_a_wrong_final_state_from_fla(monkeypatch):
    monkeypatch.setattr(operators, "fla_scan", off_by_a_tenth(chunked_scan))
    assert "differs from its torch reference" in problems(FLA)[FLA]


def test_fla_is_used_where_it_is_installed_and_is_named_where_it_is_not():
    model = tiny_model("qwen3.5").cuda()
    fast_path = expected_fast_path(model, hardware_of(model, torch.bfloat16))
    assert (FLA in fast_path.features.kernels) == HAS_FLA
    assert any("rollgrove[fla]" in notice for notice in fast_path.notices) != HAS_FLA
    assert (problems(FLA) == {}) == HAS_FLA
