"""The names that `--hardware` takes."""

import pytest

from rollgrove import InputError
from rollgrove.plan.gpus import GPUS, parse_hardware

SPELLINGS = {
    (8, "H100 80GB"): "8xH100|8 x h100|8×H100|8*H100|H100x8|H100:8|gpu:h100:8|8 H100s|8X H100 SXM5|8xH100-80G|1x8xH100",
    (1, "H100 80GB"): "H100|1xH100|NVIDIA H100 80GB HBM3|h100_80gb",
    (16, "H100 80GB"): "16xH100|2x8xH100",
    (16, "V100 32GB"): "1x16xV100",
    (1, "GH200 96GB"): "GH200|NVIDIA GH200 480GB|NVIDIA GH200 120GB",
    (1, "RTX PRO 6000 96GB"): "NVIDIA RTX PRO 6000 Blackwell Server Edition|RTX PRO 6000 Workstation Edition",
    (2, "H100 NVL 94GB"): "2xH100-NVL",
    (2, "H100 PCIe 80GB"): "2xH100 PCIe|2xH100-PCIe-80GB|2xH100-80GB-PCIe",
    (4, "A100 40GB"): "4xA100-40GB|4xa100-40|4xA100_40G|4 x A100 (40 GB)|4xA100-SXM4-40GB|4xA100-PCIE-40GB|4xA100:40GB",
    (4, "A100 80GB"): "4xA100|4xA100-80GB|4xA100 80GiB|4xA10080GB",
    (2, "RTX 4090 24GB"): "2x4090|4090x2|2xRTX4090|2 RTX 4090|2xNVIDIA GeForce RTX 4090|rtx_4090:2",
    (1, "RTX 3090 24GB"): "3090|RTX3090|RTX 3090 24GB",
    (1, "RTX 4090 48GB"): "4090-48GB",
    (1, "RTX 6000 Ada 48GB"): "RTX 6000 Ada Generation|6000ada",
    (1, "A10G 24GB"): "A10G|a10g-24gb",
    (1, "A10 24GB"): "A10",
    (1, "L40S 48GB"): "L40S",
    (1, "L4 24GB"): "NVIDIA L4",
    (1, "T4 16GB"): "Tesla T4",
    (8, "V100 16GB"): "8xTesla V100-SXM2-16GB",
    (4, "48GB"): "4x48GB|4 x 48 gb|4x48G|48GBx4|4x48GiB",
    (1, "48GB"): "48GB|48 GB",
    (1, "11.5GB"): "1x11.5GB",
}


@pytest.mark.parametrize(("expected", "spellings"), SPELLINGS.items())
def test_usual_spellings(expected, spellings):
    for text in spellings.split("|"):
        target = parse_hardware(text)
        assert (target.count, target.gpu.name) == expected, text
        again = parse_hardware(target.argument)  # a cure prints this
        assert (again.count, again.gpu, again.gpus_per_node) == (target.count, target.gpu, target.gpus_per_node), text


def test_every_known_gpu_is_found_by_its_name_and_has_about_its_nominal_memory():
    for gpu in GPUS:
        assert parse_hardware(f"2x{gpu.name}").gpu == gpu
        assert 0.95 * gpu.gigabytes * 1e9 < gpu.total_bytes < gpu.gigabytes * 2**30


def test_a_size_is_taken_at_its_word():
    assert parse_hardware("48GB").gpu.total_bytes == 48 * 10**9
    assert parse_hardware("48GiB").gpu.total_bytes == 48 * 2**30


def test_one_node_may_have_more_than_eight_gpus():
    assert [parse_hardware(text).nodes_for(16) for text in ("1x16xV100", "16xV100")] == [1, 2]


def test_a_guess_is_reported():
    assert "--hardware 8xA100-40GB" in parse_hardware("8xA100").notices[0]
    assert "knows no RTX 4090 48GB" in parse_hardware("4090-48GB").notices[0]
    assert not parse_hardware("8xA100-80GB").notices


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("8xH1000", "Did you mean H100"),
        ("8xA1000", "not a GPU that rollgrove knows"),
        ("8xMI300X-192GB", "rollgrove knows|one kind"),
        ("cpu", "It knows B200"),
        ("4xH100+4xA100", "one kind"),
        ("", "one kind"),
        ("8x", "one kind"),
        ("4x48", "one kind"),
        ("1.5xH100", "one kind"),
        ("0xH100", "from 1 to"),
        ("-2xH100", "from 1 to"),
        ("999999999xH100", "from 1 to"),
        ("8xH100-640GB", "memory of one GPU"),
        ("4x0GB", "above 0"),
    ],
)
def test_anything_else_is_refused_with_an_example(text, cause):
    with pytest.raises(InputError, match=f"({cause}).*4x48GB"):
        parse_hardware(text)
