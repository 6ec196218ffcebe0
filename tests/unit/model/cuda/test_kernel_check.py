import sys
from dataclasses import replace

import pytest
import torch
from support.gpu import off_by_a_tenth

from rollgrove.model.cuda import flash_attention
from rollgrove.model.cuda.inspection import AttentionShape
from rollgrove.model.cuda.kernel_check import KernelCheck
from rollgrove.model.cuda.operators import ALL_KERNELS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("kernel", "function"),
    [
        ("norm", "rms_norm"),
        ("rotary", "rotary"),
        ("activation", "gated_activation"),
        ("logprobs", "logits_gradient"),
        ("paged_attention", "paged_attention"),
        ("sampling", "sample_tokens"),
        ("flash_attention", None),
    ],
)
def test_the_check_at_load_finds_a_wrong_kernel(kernel, function, monkeypatch):
    layer = AttentionShape(3, 1, 16, 16, 1.0, window=5, softcap=None, has_sinks=False)
    check = KernelCheck(frozenset([kernel]), [layer], 32, 1100, torch.bfloat16, torch.device("cuda"))
    assert kernel in ALL_KERNELS and check.run() == {}
    if function:
        module = sys.modules[f"rollgrove.model.cuda.kernels.{kernel}"]
        monkeypatch.setattr(module, function, off_by_a_tenth(getattr(module, function)))
    else:
        arguments = flash_attention._mask_arguments
        monkeypatch.setattr(
            flash_attention, "_mask_arguments", lambda options: arguments(replace(options, window=None))
        )
    assert "differs from its torch reference" in check.run()[kernel]


def test_the_check_logs_its_start_and_its_end(caplog):
    caplog.set_level("INFO", logger="rollgrove.model.cuda.kernel_check")
    layer = AttentionShape(3, 1, 16, 16, 1.0, window=None, softcap=None, has_sinks=False)
    KernelCheck(frozenset(["rotary"]), [layer], 32, 1100, torch.bfloat16, torch.device("cuda")).run()
    assert "compiling and checking 1 GPU kernels on cuda" in caplog.text and "0 failed" in caplog.text
