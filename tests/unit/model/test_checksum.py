import pytest
import torch

from rollgrove.model.weights import checksum


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checksum_adds_up_over_shards_and_sees_one_bit_or_a_wrong_order(dtype):
    weight = torch.randn(7, 7).to(dtype)
    whole = checksum(weight, dtype)
    assert whole == sum(checksum(weight[first : first + 3].float(), dtype, first) for first in (0, 3, 6, 9))
    flipped = weight.clone()
    flipped.view(torch.int16)[3, 2] ^= 1
    assert all(checksum(other, dtype) != whole for other in (flipped, weight.flip(0), weight.T.contiguous()))
